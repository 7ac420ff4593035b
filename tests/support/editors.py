"""Made-up drafters, and an editor that can tell from their drafts what neither could alone.

The answer has two halves. `left` knows the first and `right` the second, so each alone is as good
as a guess at the other. `editor` puts the halves together, or, if it is `idle`, copies `left`.
"""

import random

PRICES = {"left": 1, "right": 1, "editor": 2, "large": 30}
asked = []  # each call's expert and input


def halves(question):
    rng = random.Random(question)
    return rng.randrange(100, 999), rng.randrange(100, 999), rng


def answer(question):
    return "{}-{}".format(*halves(question))


def say(name, question, drafts=None, idle=False):
    first, second, _ = halves(question)
    rng = random.Random(name + question)
    guess, is_lucky = rng.randrange(100, 999), rng.random() < 0.2
    if name == "left":
        return f"{first}-{second if is_lucky else guess}"
    if name == "right":
        return f"{first if is_lucky else guess}-{second}"
    if name == "large":
        return f"{first}-{second if rng.random() < 0.8 else guess}"
    return drafts["left"] if idle else drafts["left"][:4] + drafts["right"][4:]


def function(name):
    def ask(inputs):
        asked.extend((name, item) for item in inputs)
        if name != "editor":
            return [None if f"no {name}" in item else {"text": say(name, item)} for item in inputs]
        drafts = [{n: output["text"] for n, output in item["answers"].items()} for item in inputs]
        pairs = zip(inputs, drafts, strict=True)
        return [{"text": say(name, item["input"], own)} for item, own in pairs]

    return ask


left, right, editor, large = map(function, PRICES)


def config(**editors):
    experts = {
        name: {
            "kind": "python",
            "call": f"tests.support.editors:{name}",
            "cost": {"per_call": price},
        }
        for name, price in PRICES.items()
    }
    experts["editor"] |= {"reads": ["left", "right"]} | editors
    experts = {"editor": experts["editor"]} | experts  # the order in the config must not matter
    return {"task": "generate", "metric": "exact_match", "read_input": False, "experts": experts}


def examples(count, start=0):
    questions = (f"Question {number}" for number in range(start, start + count))
    return [{"input": question, "target": answer(question)} for question in questions]


def records(count, start=0, idle=False):
    rows = examples(count, start)
    for row in rows:
        texts = {name: say(name, row["input"]) for name in ("left", "right", "large")}
        texts["editor"] = say("editor", row["input"], texts, idle)
        row["outputs"] = {name: {"text": text} for name, text in texts.items()}
    return rows
