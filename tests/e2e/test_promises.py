"""What every request is promised, whatever its outputs and its policy."""

import asyncio
import json
from dataclasses import replace
from pathlib import Path

import httpx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from experts.core.types import Output
from foe_service.bundle.dataset import read_collected
from foe_service.core.policy import Policy
from foe_service.data.records import Record
from foe_service.data.sources import Source
from foe_service.engine.engine import Engine
from foe_service.engine.trained import TrainedRoute
from foe_service.rest.app import create_app
from foe_service.rest.options import GatewayOptions
from frugal.curve import aims
from frugal.replay import replay
from tests.support import crowd
from tests.support.gateways import gateway_of
from tests.support.servers import unstamped

pytestmark = pytest.mark.slow

NAMES = list(crowd.PRICES)

label = st.sampled_from(crowd.LABELS)
latency = st.floats(0, 100)
output = st.one_of(
    st.none(),
    st.builds(Output, label=label, confidence=st.none() | st.floats(-5, 5), latency_ms=latency),
    st.builds(Output, probs=st.dictionaries(label, st.floats(0.001, 1), min_size=1)),
)
outputs = st.dictionaries(st.sampled_from(NAMES), output, min_size=2)
aim = st.one_of(
    st.just({}),
    st.just({"all": True}),
    st.fixed_dictionaries({"budget": st.floats(0.1, 7)}),
    st.fixed_dictionaries({"tolerance": st.sampled_from([0.001, 0.03, 0.2])}),
)
cap = st.floats(0.1, 7) | st.sampled_from([0.1, 0.3, 1.1, 1.3, 5.3, 6.3])
deadline = st.none() | st.floats(1, 200)


@pytest.fixture(scope="module")
def engine(bundle, config):
    return Engine(TrainedRoute(bundle, config))


def predict(engine, record, **policy):
    return asyncio.run(engine.predict_record(record, Policy(**policy))).prediction().to_json()


@settings(max_examples=300)
@given(outputs, aim, cap, deadline)
def test_no_replay_passes_max_cost(engine, outputs, aim, cap, deadline):
    record = Record("1", outputs=outputs)
    prediction = predict(engine, record, max_cost=cap, deadline_ms=deadline, **aim)
    assert prediction["cost"] <= cap
    assert prediction["cost"] == pytest.approx(sum(crowd.PRICES[n] for n in prediction["queried"]))
    assert len(set(prediction["queried"])) == len(prediction["queried"])


@given(st.integers(0, 999), st.sets(st.sampled_from(NAMES)), aim, cap)
def test_no_live_request_passes_max_cost_whoever_fails(engine, number, broken, aim, cap):
    item = " ".join([f"ticket {number}", *(f"break {name}" for name in sorted(broken))])
    before = {name: replica_set.calls for name, replica_set in engine.route.pool.items()}
    prediction = predict(engine, Record(input=item), max_cost=cap, **aim)
    called = {
        name: replica_set.calls - before[name] for name, replica_set in engine.route.pool.items()
    }
    assert called == {name: prediction["queried"].count(name) for name in NAMES}
    assert sum(crowd.PRICES[name] * calls for name, calls in called.items()) <= cap + 1e-12
    assert set(prediction["failed"]) == broken & set(prediction["queried"])


@settings(max_examples=200)
@given(outputs, st.lists(output, min_size=4, max_size=4), aim, st.none() | cap, deadline)
def test_outputs_never_asked_for_change_nothing(engine, outputs, others, aim, cap, deadline):
    policy = {"max_cost": cap, "deadline_ms": deadline, "explain": True, **aim}
    first = predict(engine, Record("1", outputs=outputs), **policy)
    swapped = {
        name: said if name in first["queried"] else other
        for (name, said), other in zip(outputs.items(), others, strict=False)
    }
    assert predict(engine, Record("1", outputs=swapped), **policy) == first


@given(outputs, label, st.text(max_size=5), aim)
def test_a_rows_own_target_and_domain_change_nothing(engine, outputs, target, domain, aim):
    blind = Record("1", outputs=outputs)
    told = replace(blind, target=target, domain=domain)
    assert predict(engine, told, explain=True, **aim) == predict(engine, blind, explain=True, **aim)


async def over_rest(engine, rows, policy):
    """Each row's prediction from /v1/predict, /v1/predict/batch and a walk along /v1/plan."""
    transport = httpx.ASGITransport(
        create_app(gateway_of(engine.route, GatewayOptions(bundle=Path(), no_steer=True)))
    )
    async with httpx.AsyncClient(transport=transport, base_url="http://foe") as client:

        async def post(route, **body):
            return (await client.post(route, json=body | policy)).raise_for_status().json()

        async def walk(row):
            said = {}
            while (reply := await post("/v1/plan", id=row["id"], input=row["input"], outputs=said))[
                "next"
            ]:
                said |= {name: row["outputs"][name] for name in reply["next"]}
            del reply["next"]
            return reply

        singly = [await post("/v1/predict", id=row["id"], input=row["input"]) for row in rows]
        inputs, ids = [row["input"] for row in rows], [row["id"] for row in rows]
        batch = await post("/v1/predict/batch", inputs=inputs, ids=ids)
        return singly, batch["predictions"], [await walk(row) for row in rows]


@pytest.mark.parametrize(
    "policy",
    [{}, {"all": True}, {"budget": 0.9}, {"max_cost": 1.2}, {"tolerance": 0.05, "max_cost": 5.1}],
    ids=str,
)
def test_rest_predict_and_eval_agree_row_for_row(project, engine, foe, tmp_path, policy):
    rows = crowd.records(60, start=5000)
    recorded = crowd.write_lines(tmp_path / "records.jsonl", rows)
    live = crowd.write_lines(tmp_path / "examples.jsonl", crowd.examples(60, start=5000))
    flags = ["-c", project.config]
    for name, value in policy.items():
        flags += ["--all"] if name == "all" else [f"--{name.replace('_', '-')}", value]

    def printed(*command):
        return [json.loads(line) for line in foe(*command, *flags).stdout.splitlines()]

    expected = printed("predict", project.bundle, recorded)
    assert [prediction["id"] for prediction in expected] == [row["id"] for row in rows]
    assert printed("predict", project.bundle, live) == expected
    singly, batch, walked = asyncio.run(over_rest(engine, rows, policy))
    assert list(map(unstamped, singly)) == list(map(unstamped, batch)) == expected
    # A step of /v1/plan cannot know whom `max_cost` barred at an earlier one.
    unnoted = {"note": None} if "max_cost" in policy else {}
    assert [unstamped(each) | unnoted for each in walked] == [each | unnoted for each in expected]
    (evaluation,) = printed("eval", project.bundle, recorded, "--json")
    right = [p["output"] == row["target"] for p, row in zip(expected, rows, strict=True)]
    assert evaluation["policy"]["quality"] == pytest.approx(np.mean(right))
    assert evaluation["policy"]["cost"] == pytest.approx(np.mean([p["cost"] for p in expected]))


def test_the_curve_is_what_the_request_loop_does_row_for_row(engine, bundle, config, tmp_path):
    rows = crowd.records(80, start=6000)
    for i, row in enumerate(rows):  # some gaps, and some failures
        row["outputs"].pop(NAMES[i % 7] if i % 7 < 4 else "nobody", None)
        row["outputs"] |= {NAMES[i % 4]: None} if i % 5 == 0 else {}
    records = read_collected(Source.of(rows), config)
    priced = engine.route.resolver.cost_model.apply(bundle.encode(records))
    points = engine.route.resolver.curve.frontier
    outcomes = replay(bundle.folds.pooled, priced, aims(points))
    for point, costs, qualities in zip(points, outcomes.cost, outcomes.quality, strict=True):
        served = [predict(engine, record, budget=max(point.cost, 0.1)) for record in records]
        assert [p["cost"] for p in served] == pytest.approx(costs)
        assert [p["output"] == r.target for p, r in zip(served, records, strict=True)] == list(
            qualities
        )
