"""Records at the edges of what is allowed still train, and answer within their limits."""

import json
import random

import pytest

from tests.support import crowd

pytestmark = pytest.mark.slow


def said(task, rng, target):
    answer = target if rng.random() < 0.7 else rng.randrange(3)
    if task == "regress":
        return {"value": answer}
    return {"text": f"It is {answer}"} if task == "generate" else {"label": "ABC"[answer]}


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("task", ["classify", "choose", "regress", "generate"])
@pytest.mark.parametrize("pool", ["lone", "ragged"])
def test_the_fewest_rows_train_and_answer(foe, tmp_path, task, pool):
    """A ragged pool has free experts, one that never varies, one seen once, gaps and failures."""
    rng, rows = random.Random(0), []
    prices = {"a": 0} if pool == "lone" else {"a": 0, "b": 1e-7, "stuck": 0, "once": 1e6}
    for number in range(24):
        target = rng.randrange(3)
        outputs = {"a": said(task, rng, target)}
        if pool == "ragged":
            outputs |= {"b": said(task, rng, target) if number % 5 else None}
            outputs |= {"stuck": said(task, random.Random(1), 0)}
            outputs.pop(rng.choice(["a", "b", "stuck", "nobody"]), None)
            outputs |= {"once": said(task, rng, target)} if number == 7 else {}
        truth = {"regress": target, "generate": f"It is {target}"}.get(task, "ABC"[target])
        rows.append({"target": truth, "outputs": outputs})
    config = {"task": task, "experts": {n: {"cost": {"per_call": p}} for n, p in prices.items()}}
    config |= {"labels": list("ABC")} if task == "classify" else {}
    path, bundle = tmp_path / "foe.yaml", tmp_path / "bundle"
    path.write_text(json.dumps(config))
    records = crowd.write_lines(tmp_path / "records.jsonl", rows)

    assert foe("train", records, "-c", path, "-o", bundle).status == 0
    assert "NaN" not in foe("eval", bundle, records, "--json").stdout
    for policy in (["--max-cost", 1], ["--budget", 0.5, "--max-cost", 1]):
        printed = foe("predict", bundle, records, "--explain", *policy).stdout
        predictions = [
            json.loads(line, parse_constant=pytest.fail) for line in printed.splitlines()
        ]
        assert len(predictions) == len(rows)
        assert all(p["output"] is not None and p["cost"] <= 1 for p in predictions)
