"""A made-up world that changes, and three experts in it.

An input such as "0.250 17" is a ticket, with how far the simulation has come. That fixes its
topic, and what each expert says.
"""

import random
from functools import partial

TOPICS = ["billing", "delivery", "account", "fault"]
PRICES = {"small": 0.1, "medium": 1, "large": 10}
SPOILED = {"small": (0.2, 0.35)}  # it answers at random, as surely as ever
FAILING = {"medium": (0.75, 0.8)}  # it gives no answer
IMPROVES_AT = 0.45  # from then on `small` has a longer reach


def ticket(time: float, number: object) -> str:
    return f"{time:.3f} {number}"


def topic_of(item: str) -> str:
    """The first topic becomes three times as common."""
    time = float(item.split()[0])
    return random.Random(f"topic {item}").choices(TOPICS, [1 + 2 * time, 1, 1, 1])[0]


def is_upset(time: float) -> bool:
    return any(start <= time < end for start, end in (*SPOILED.values(), *FAILING.values()))


def say(name: str, item: str) -> dict | None:
    """Tickets slowly get harder. An expert is right within its reach, and often beyond it."""
    time, rng = float(item.split()[0]), random.Random(f"{name} {item}")
    if _is_in(FAILING, name, time):
        return None
    difficulty = random.Random(item).random() ** (1 - 0.1 * time)
    reach = {"small": 0.9 if time >= IMPROVES_AT else 0.5, "medium": 0.8, "large": 0.95}[name]
    is_right = difficulty < reach or rng.random() < 0.4
    confidence = 0.5 + 0.3 * (1 - difficulty) + 0.05 * is_right + 0.15 * rng.random()
    is_right &= not _is_in(SPOILED, name, time)
    label = topic_of(item) if is_right else rng.choice(TOPICS)
    return {"label": label, "confidence": round(confidence, 3)}


def _is_in(periods: dict[str, tuple[float, float]], name: str, time: float) -> bool:
    return name in periods and periods[name][0] <= time < periods[name][1]


def _predict(name: str, items: list[str]) -> list[dict | None]:
    return [say(name, item if item[:1].isdigit() else ticket(0, item)) for item in items]


small, medium, large = (partial(_predict, name) for name in PRICES)
