"""Made-up support tickets whose words mostly tell their topic, and two experts that read them."""

import random
from zlib import crc32

TOPICS = {
    "billing": ["invoice", "refund", "charged", "payment", "receipt", "overcharge"],
    "delivery": ["parcel", "courier", "shipping", "tracking", "arrived", "warehouse"],
    "account": ["password", "login", "locked", "username", "profile", "verify"],
}
FILLER = "hello please help with my the our since yesterday today again why still thanks".split()  # noqa: SIM905
TOPIC_OF = {word: topic for topic, words in TOPICS.items() for word in words}
STRANGE = "Quelle est la capitale du Pérou ?"


def ticket(number):
    """Its text and its topic. One in ten has only a word that may be of any topic."""
    rng = random.Random(number)
    topic = rng.choice(list(TOPICS))
    is_clear = rng.random() < 0.9
    telling = rng.sample(TOPICS[topic], 2) if is_clear else [rng.choice(list(TOPIC_OF))]
    words = rng.sample(FILLER, 6) + telling
    rng.shuffle(words)
    return " ".join(words), topic


TRUTH = dict(map(ticket, range(6000)))


def say(text, skill):
    rng = random.Random(crc32(f"{text} {skill}".encode()))
    return TRUTH.get(text, "account") if rng.random() < skill else rng.choice(list(TOPICS))


def small(inputs):
    return [say(text, 0.6) for text in inputs]


def large(inputs):
    return [say(text, 0.97) for text in inputs]


def config(live=True, **settings):
    experts = {"small": {"cost": {"per_call": 1}}, "large": {"cost": {"per_call": 20}}}
    for name in experts if live else ():
        experts[name] |= {"kind": "python", "call": f"tests.support.tickets:{name}"}
    return {"task": "classify", "labels": list(TOPICS), "experts": experts} | settings


def examples(count, start=0):
    pairs = map(ticket, range(start, start + count))
    return [{"input": text, "target": topic} for text, topic in pairs]


def records(count, start=0):
    return [
        row | {"outputs": {f.__name__: {"label": f([row["input"]])[0]} for f in (small, large)}}
        for row in examples(count, start)
    ]
