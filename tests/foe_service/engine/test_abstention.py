"""`min_accuracy`, through every way of asking."""

import json

import numpy as np
import pytest

import foe_service
from foe_service.data.records import read_records
from foe_service.data.sources import Source
from foe_service.engine.trained import TrainedRoute
from frugal.curve import aims
from frugal.replay import replay
from tests.support import crowd, invoices, taggers
from tests.support.gateways import ask, gateway
from tests.support.manual import ROOT

pytestmark = pytest.mark.slow

FRESH = crowd.records(1000, 5000)
LEAST = 0.93


@pytest.fixture(scope="module")
def model(project):
    return foe_service.load(project.bundle, project.config)


@pytest.mark.parametrize("policy", [{"budget": 0.3}, {"max_cost": 0.3}, {"all": True}])
def test_what_is_answered_is_right_often_enough(model, policy):
    plain = model.evaluate(FRESH, **policy).policy
    careful = model.evaluate(FRESH, min_accuracy=LEAST, **policy).policy
    assert careful.cost <= plain.cost
    assert careful.answered > 0.1
    assert careful.quality > max(LEAST - 0.03, plain.quality - 1e-9)


@pytest.mark.parametrize("max_cost", [None, 1.3])
def test_requests_abstain_where_the_replay_that_certifies_them_does(
    bundle, config, model, max_cost
):
    resolver, records = (
        TrainedRoute(bundle, config).resolver,
        list(read_records(Source.of(FRESH), config)),
    )
    point = resolver.curve.everyone if max_cost else resolver.curve.default
    rows, cap = resolver.cost_model.apply(bundle.encode(records)), max_cost and max_cost + 1e-9
    (confidence,) = replay(bundle.folds.pooled, rows, aims([point]), cap).confidence
    least = 0.97 if max_cost is None else LEAST
    said = model.predict_records(FRESH, min_accuracy=least, max_cost=max_cost)
    abstains = np.array([prediction.stop == "abstain" for prediction in said])
    assert confidence[abstains].max(initial=0) <= confidence[~abstains].min(initial=1) + 1e-6
    assert abstains.any() or max_cost is None


def test_abstaining_is_no_failure_on_any_route(project, model):
    policy = {"min_accuracy": LEAST, "max_cost": 0.3}
    said = zip(FRESH, model.predict_records(FRESH, **policy), strict=True)
    row = next(row for row, prediction in said if prediction.stop == "abstain")
    assert model.predict(row["input"], **policy).output is None
    with gateway(bundle=project.bundle, config=project.config) as client:
        reply = ask(client, row["input"], explain=True, **policy).raise_for_status().json()
        chat = {"messages": [{"role": "user", "content": row["input"]}], "foe": policy}
        (choice,) = client.post("/v1/chat/completions", json=chat).json()["choices"]
        outputs = {name: row["outputs"][name] for name in reply["queried"]}
        plan = client.post(
            "/v1/plan", json={"outputs": outputs, "input": row["input"], **policy}
        ).json()
    assert (reply["output"], reply["stop"], "probs" in reply) == (None, "abstain", False)
    assert (choice["message"]["content"], bool(choice["message"]["refusal"])) == (None, True)
    assert (plan["stop"], plan["next"]) == ("abstain", [])


def test_with_too_few_rows_nothing_is_answered_or_paid_and_it_says_how_many_would_do(
    project, tmp_path, foe
):
    rows = crowd.write_lines(tmp_path / "rows.jsonl", FRESH[:150])
    flags = "--all", "--min-accuracy", 0.9999, "--report", tmp_path / "report.html", "--json"
    evaluation = json.loads(foe("eval", project.bundle, rows, *flags).stdout)
    assert (evaluation["policy"]["answered"], evaluation["policy"]["cost"]) == (0, 0)
    assert "labelled rows" in evaluation["notes"][0]
    assert "no request is answered" in (tmp_path / "report.html").read_text()
    assert "Share of requests answered" in (project.bundle / "report.html").read_text()


def test_a_quality_that_comes_in_degrees_is_refused():
    folder = min(ROOT.glob("tests/fixtures/v1/regress*"))
    with pytest.raises(ValueError, match="right or wrong"):
        list(
            foe_service.load(folder / "bundle").predict_records([{"outputs": {}}], min_accuracy=0.9)
        )


@pytest.mark.parametrize(
    ("pool", "task"),
    [
        (invoices, {"task": "extract", "schema": invoices.SCHEMA}),
        (taggers, {"task": "multilabel", "labels": taggers.LABELS}),
    ],
)
def test_an_answer_with_several_parts_is_right_if_all_are(pool, task, tmp_path):
    rows, config = list(map(pool.record, range(2000))), {"experts": {n: {} for n in "abc"}}
    foe_service.train(rows[:1500], tmp_path, task | config, fuser="vote", planner="knn")
    said = foe_service.load(tmp_path).predict_records(rows[1500:], min_accuracy=0.85, all=True)
    given = [(p.output, row["target"]) for p, row in zip(said, rows[1500:], strict=True)]
    right = [output == target for output, target in given if output is not None]
    assert 50 < len(right) < 500
    assert np.mean(right) > 0.82
