"""Made-up support tickets. Most name their topic plainly, and some mix two."""

import random

PHRASES = {
    "billing": [
        "I was charged twice for",
        "I need an invoice for",
        "please refund",
        "the price was wrong on",
    ],
    "delivery": [
        "I am still waiting for",
        "the courier lost",
        "tracking shows nothing for",
        "where is",
    ],
    "account": [
        "I cannot log in to order",
        "my password fails when I open",
        "my profile no longer lists",
    ],
    "fault": ["there is a crack in", "smoke came out of", "I cannot switch on", "water leaks from"],
}
THINGS = ["kettle", "lamp", "heater", "blender", "radio", "printer", "fridge", "camera", "drill"]
OPENINGS = ["", "Hello, ", "Dear team, ", "Sorry to write again, but ", "Urgent: "]


def ticket(rng: random.Random) -> str:
    phrases = rng.sample([phrase for own in PHRASES.values() for phrase in own], 2)
    complaints = [f"{phrase} the {rng.choice(THINGS)}" for phrase in phrases]
    text = ", and ".join(complaints[: 1 + (rng.random() < 0.1)])
    return f"{rng.choice(OPENINGS)}{text}. Order {rng.randrange(10**6)}."


def topic_of(text: str) -> str:
    """Return the topic of its first complaint."""
    found = {text.find(p): topic for topic, own in PHRASES.items() for p in own if p in text}
    return found[min(found)] if found else "account"
