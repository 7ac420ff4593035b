"""A made-up pool of experts, as `python` functions and as records.

An input such as "ticket 17" fixes the truth, how hard the row is, and what every expert says.
"""

import json
import random
import shutil
from pathlib import Path

LABELS = ["red", "green", "blue"]
PRICES = {"cheap": 0.1, "twin": 0.2, "reds": 1.0, "dear": 5.0}


def row(item):
    """The truth, and the difficulty from 0 to 1."""
    rng = random.Random(f"row {item}")
    return rng.choice(LABELS), rng.random()


def say(name, item):
    truth, difficulty = row(item)
    rng = random.Random(f"{name} {item}")
    slips = {"cheap": 0.6, "twin": 0.6, "reds": 0.05 if truth == "red" else 0.7, "dear": 0.2}[name]
    right = rng.random() > slips * difficulty
    label = truth if right else rng.choice([other for other in LABELS if other != truth])
    confidence = round(0.4 + 0.3 * rng.random() + 0.15 * right + 0.14 * (1 - difficulty), 3)
    if name == "dear":
        rest = round((1 - confidence) / 2, 4)
        return {"probs": {other: confidence if other == label else rest for other in LABELS}}
    return {"label": label, "confidence": confidence}


def expert(name):
    """Raises on any input that holds "break <name>"."""

    def predict(inputs):
        if any(f"break {name}" in item for item in inputs):
            raise RuntimeError(f"{name} broke")
        return [say(name, item) for item in inputs]

    return predict


cheap, twin, reds, dear = map(expert, PRICES)


def examples(count, start=0):
    items = (f"ticket {number}" for number in range(start, start + count))
    return [{"id": item[7:], "input": item, "target": row(item)[0]} for item in items]


def records(count, start=0):
    return [
        example | {"outputs": {name: say(name, example["input"]) for name in PRICES}}
        for example in examples(count, start)
    ]


def write_lines(path, rows):
    path.write_text("".join(json.dumps(value) + "\n" for value in rows))
    return path


def write_config(folder, prices=PRICES):
    """A `foe.yaml` with these experts live, beside a copy of this file."""
    shutil.copyfile(__file__, Path(folder, "crowd.py"))
    experts = "".join(
        f"  {name}:\n    kind: python\n    call: crowd:{name}\n    cost: {{per_call: {price}}}\n"
        for name, price in prices.items()
    )
    path = Path(folder, "foe.yaml")
    path.write_text(f"task: classify\nlabels: [{', '.join(LABELS)}]\nexperts:\n{experts}")
    return path
