"""Simulated models. A ticket's number fixes its topic, how hard it is, and what each model says.

A model is right on every ticket within its reach, and may slip on a harder one. It is less sure
of harder tickets. While a file such as `spoil-small` lies beside this one, that model answers at
random, as surely as ever.
"""

import random
from functools import partial
from pathlib import Path

TOPICS = ["billing", "delivery", "account", "fault"]


def topic_of(ticket):
    return random.Random(f"topic {ticket}").choice(TOPICS)


def answer(name, reach, ticket):
    difficulty, rng = random.Random(ticket).random(), random.Random(f"{name} {ticket}")
    is_right = difficulty < reach or rng.random() < 0.4
    confidence = 0.5 + 0.4 * (1 - difficulty) + 0.05 * is_right + 0.05 * rng.random()
    label = topic_of(ticket) if is_right else rng.choice(TOPICS)
    if Path(__file__).with_name(f"spoil-{name}").exists():
        label = rng.choice(TOPICS)
    return {"label": label, "confidence": round(confidence, 3)}


def predict(name, reach, tickets):
    return [answer(name, reach, ticket) for ticket in tickets]


small = partial(predict, "small", 0.65)
medium = partial(predict, "medium", 0.85)
large = partial(predict, "large", 0.96)
