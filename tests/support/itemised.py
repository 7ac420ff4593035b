"""Made-up invoices with a nested seller and a list of lines, and three experts who misread them."""

import json
import random


def described(required, **properties):
    return {"type": "object", "properties": properties, "required": required}


TEXT, NUMBER = {"type": "string"}, {"type": "number"}
SCHEMA = described(
    ["lines"],
    seller=described(["name"], name=TEXT, town={"type": ["string", "null"]}),
    lines={"type": "array", "items": {"$ref": "#/$defs/line"}},
) | {"$defs": {"line": described(["item", "amount"], item=TEXT, amount=NUMBER, note=TEXT)}}


def invoice(number, lines=None):
    rng = random.Random(number)
    made = [
        {"item": f"item {rng.randrange(999)}", "amount": rng.randrange(999)}
        | ({"note": "used"} if rng.random() < 0.3 else {})
        for _ in range(lines or rng.randrange(5))
    ]
    return {"seller": {"name": f"Firm {number}", "town": rng.choice(["Ayr", None])}, "lines": made}


def misread(number, name):
    """Each value is wrong one time in eight, and now and then a line is skipped."""
    said, rng = invoice(number), random.Random(f"{name}{number}")
    for holder in [said["seller"], *said["lines"]]:
        for key in sorted(holder.keys() & {"name", "item", "amount"}):
            if rng.random() < 0.125:
                holder[key] = type(holder[key])(rng.randrange(1000, 9999))
    said["lines"] = said["lines"][rng.random() < 0.05 :]
    for line in said["lines"] if name == "c" else ():
        line["Amount"] = f"${line.pop('amount'):,.2f}"
    return {"text": json.dumps(said)}


def record(number):
    return {"target": invoice(number), "outputs": {name: misread(number, name) for name in "abc"}}
