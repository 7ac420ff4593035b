"""Made-up invoices, and three experts who misread fields independently, each in its format."""

import json
import random

SCHEMA = {
    "type": "object",
    "properties": {
        "vendor": {"type": "string"},
        "total": {"type": "number"},
        "currency": {"enum": ["EUR", "GBP", "USD"]},
        "order": {"type": "string"},
    },
    "required": ["vendor", "total", "currency"],
    "additionalProperties": False,
}
SKILLS = {"a": 0.7, "b": 0.75, "c": 0.8}


def invoice(rng):
    fields = {
        "vendor": f"Firm {rng.randrange(10**4)}",
        "total": rng.randrange(10**6) / 100,
        "currency": rng.choice(["EUR", "GBP", "USD"]),
    }
    return fields | ({"order": f"{rng.randrange(10**4):05}"} if rng.random() < 0.5 else {})


def target(text):
    return invoice(random.Random(text))


def read(name, text):
    rng = random.Random(name + text)
    right, wrong = target(text), invoice(rng)
    sources = {key: right if rng.random() < SKILLS[name] else wrong for key in SCHEMA["properties"]}
    return {key: source[key] for key, source in sources.items() if key in source}


def a(texts):
    """Return bare fields, with no total on one invoice in ten."""
    unread = [{"total": "see over"} if text.endswith("0") else {} for text in texts]
    return [read("a", text) | own for text, own in zip(texts, unread, strict=True)]


def b(texts):
    return [f"Sure!\n```json\n{json.dumps(read('b', text))}\n```" for text in texts]


def c(texts):
    said = [read("c", text) for text in texts]
    return [{"fields": own | {"total": f"${own['total']:,.2f}"}} for own in said]


def record(number):
    text = f"invoice {number}"
    outputs = {"a": {"fields": a([text])[0]}, "b": {"text": b([text])[0]}, "c": c([text])[0]}
    return {"input": text, "target": target(text), "outputs": outputs}
