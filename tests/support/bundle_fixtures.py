"""The small bundles in tests/fixtures, which every release must open and answer from as before.

To add some: `python -m tests.support.bundle_fixtures tests/fixtures/v3 NAME…`. A new version needs
those that hold what it adds. This uses only the `foe` command, and leaves old bundles alone.
"""

import base64
import io
import json
import random
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from PIL import Image

from tests.support import invoices, itemised, taggers
from tests.support.servers import FOE

POLICIES = [
    "--budget 1",
    "--budget 2 --explain",
    "--all",
    "--all --max-cost 3",
    "--tolerance 0.2",
    "",
]
EXPERTS = {
    "a": {"cost": {"per_call": 0.5}},
    "b": {"cost": {"per_call": 1}},
    "c": {"cost": {"per_call": 4}},
}
BY_TOKEN = {"cost": {"per_million_input_tokens": 1000, "per_million_output_tokens": 20000}}
CLASSIFY = {"task": "classify", "labels": ["x", "y", "z"], "experts": EXPERTS}
REGRESS = {"task": "regress", "loss_range": 9, "experts": EXPERTS}
CHOOSE = {"task": "choose", "labels": ["x", "y", "z"], "experts": EXPERTS}
GENERATE = {
    "task": "generate",
    "answer_pattern": r"is (\w)",
    "experts": EXPERTS | {"c": BY_TOKEN | {"max_output_tokens": 100}},
}
EXTRACT = {"task": "extract", "schema": invoices.SCHEMA, "experts": EXPERTS}
NESTED = EXTRACT | {"schema": itemised.SCHEMA}
MULTILABEL = {"task": "multilabel", "labels": taggers.LABELS, "experts": EXPERTS}
CHAT_MODEL = {"kind": "openai", "url": "http://127.0.0.1:1", "model": "m"} | BY_TOKEN
IN_JSON = CLASSIFY | {"reference": "c", "experts": EXPERTS | {"c": CHAT_MODEL}}
SAMPLED = BY_TOKEN | {"max_output_tokens": 100, "samples": 2}
CALLS = {"task": "generate", "metric": "recorded", "experts": {"a": SAMPLED, "b": BY_TOKEN}}


def text(rng, topic):
    return f"{['tax law', 'sea birds'][topic]} question {rng.randrange(4)}"


def telling_text(rng, topic, target):
    """A text that mostly holds its answer."""
    return f"{text(rng, topic)} on {target if rng.random() < 0.8 else rng.choice('xyz')}"


def telling_numbers(rng, topic, target):
    return [round(rng.gauss(target, 0.3), 2), topic]


def numbers(rng, topic):
    return [round(rng.gauss(topic, 0.2), 2), round(rng.random(), 2)]


def image(rng, topic):
    pixels = bytes(200 * topic + rng.randrange(50) for _ in range(4))
    Image.frombytes("L", (2, 2), pixels).save(file := io.BytesIO(), "PNG")
    return {"image": f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"}


# Each fixture's config, form of input, training rows, fuser and planner.
RECIPES = {
    "agreement-text": (CLASSIFY, text, 400, "agreement", "lookahead"),
    "calls": (CALLS, text, 160, "agreement", "lookahead"),
    "wording": (CALLS, text, 160, "agreement", "lookahead"),
    "extract": (EXTRACT, None, 60, "parts", "lookahead"),
    "gate-numbers": (REGRESS, numbers, 240, "gate", "knn"),
    "linear": (REGRESS, None, 40, "linear", "knn"),
    "mlp-embeddings": (GENERATE, None, 40, "mlp", "knn"),
    "multilabel": (MULTILABEL, None, 60, "parts", "knn"),
    "neighbours": (CLASSIFY, None, 40, "neighbours", "knn"),
    "nested": (NESTED, None, 60, "parts", "knn"),
    "reply-form": (IN_JSON, None, 60, "vote", "knn"),
    "single": (CHOOSE, None, 40, "single", "knn"),
    "student": (
        CLASSIFY | {"class_weights": {"x": 3}},
        telling_text,
        160,
        "confusion",
        "lookahead",
    ),
    "student-numbers": (REGRESS, telling_numbers, 100, "linear", "lookahead"),
    "vote-image": (CHOOSE, image, 80, "vote", "lookahead"),
}


def record(rng, task, form):
    """Experts a and b each know one of two topics, and c knows both."""
    if made_up := {"extract": invoices, "multilabel": taggers}.get(task):
        return made_up.record(rng.randrange(10**6))
    topic, target = rng.randrange(2), rng.gauss(0, 1) if task == "regress" else rng.choice("xyz")
    outputs = {}
    for k, name in enumerate(EXPERTS):
        knows = rng.random() < (0.95 if k == topic else 0.8 if k == 2 else 0.1)
        if task == "regress":
            outputs[name] = {"value": round(target + rng.gauss(0, 0.1 if knows else 1), 3)}
            continue
        said = target if knows else rng.choice("xyz")
        outputs[name] = {"label": said, "confidence": round(rng.random() / 2 + knows / 4, 3)}
        if task == "generate":
            embedding = [round(rng.gauss(knows, 1), 1) for _ in range(3)]
            usage = {"input_tokens": 20, "output_tokens": rng.randrange(50, 100)}
            outputs[name] = {"text": f"It is {said}", "embedding": embedding} | usage
    row = {"target": target, "outputs": outputs}
    if form in (telling_text, telling_numbers):
        return row | {"input": form(rng, topic, target)}
    return row | {"input": form(rng, topic)} if form else row


def judged_record(rng, task, form):
    """Free texts that differ in little but a name. Long or hedged ones are mostly wrong."""
    topic, name, outputs = rng.randrange(2), rng.randrange(1000), {}
    for sample in ("a", "a#2", "b"):
        knows = rng.random() < (0.85 if (sample == "b") == topic else 0.35)
        sure = knows == (rng.random() < 0.8)
        filler = " ".join(rng.sample(sorted("abcdefghijklmnop"), 8))
        said = (
            f"**n{name if knows else rng.randrange(1000)}** {'' if sure else 'probably'} {filler}"
        )
        usage = {"input_tokens": 20, "output_tokens": rng.randrange(10, 25 if sure else 100)}
        outputs[sample] = {"text": said, "score": int(knows)} | usage
    return {"input": form(rng, topic), "outputs": outputs}


def foe(*arguments):
    return subprocess.run([FOE, *map(str, arguments)], stdout=subprocess.PIPE, text=True).stdout


def train(folder, config, form, count, fuser, planner):
    rng = random.Random(folder.name)
    make = judged_record if config.get("metric") == "recorded" else record
    rows = [{"id": i} | make(rng, config["task"], form) for i in range(count + 6)]
    rows = list(map(itemised.record, range(count + 6))) if config is NESTED else rows
    for row in rows if config is IN_JSON else ():
        said = {"text": json.dumps({"label": row["outputs"]["c"]["label"]})}
        row["outputs"]["c"] = said | {"input_tokens": 20, "output_tokens": 6}
    lines = [json.dumps(row) + "\n" for row in rows]
    with TemporaryDirectory() as scratch:
        (records := Path(scratch, "records.jsonl")).write_text("".join(lines[:count]))
        (path := Path(scratch, "foe.yaml")).write_text(json.dumps(config))
        flags = "--fuser", fuser, "--planner", planner
        foe("train", records, "-c", path, "-o", folder / "bundle", *flags)
    (folder / "bundle/report.html").unlink()
    (folder / "records.jsonl").write_text("".join(lines[count:]))


def predict(folder):
    """A line for each policy that the bundle accepts."""
    with (folder / "predictions.jsonl").open("w") as file:
        for policy in POLICIES:
            printed = foe("predict", folder / "bundle", folder / "records.jsonl", *policy.split())
            if predictions := list(map(json.loads, printed.splitlines())):
                print(json.dumps({"policy": policy, "predictions": predictions}), file=file)


if __name__ == "__main__":
    for name in sys.argv[2:]:
        if not (folder := Path(sys.argv[1], name)).exists():
            train(folder, *RECIPES[name])
            predict(folder)
