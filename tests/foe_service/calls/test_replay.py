"""Caps and samples on records: the curve's replay, the engine and `/v1/plan` must all agree."""

import asyncio
import csv
import json
import random
from dataclasses import replace

import numpy as np
import pytest

import foe_service
from experts.core.types import Options
from foe_service.bundle.dataset import read_collected
from foe_service.bundle.folder import load_bundle
from foe_service.core.aio import in_order
from foe_service.core.policy import Policy
from foe_service.data.sources import Source
from foe_service.engine.engine import Engine
from foe_service.engine.trained import TrainedRoute
from foe_service.training.targets import labelled
from frugal.curve import aims
from frugal.replay import replay
from tests.support import thinkers

pytestmark = pytest.mark.slow

TOOL_CALL = {"tool_calls": [{"id": "1", "type": "function", "function": {"name": "f"}}]}
# Each changes a third of the recorded outputs.
ODDITIES = {
    "plain": lambda said: said,
    "empty": lambda said: said | {"text": ""},
    "reporting their cost": lambda said: said | {"cost": said["output_tokens"] / 150},
    "cut short when recorded": lambda said: said | {"truncated": True},
    "tool calls that just fit": lambda said: said | {"message": TOOL_CALL, "output_tokens": 60},
    "failed": lambda said: None,
    "uncounted": lambda said: {"text": said["text"]},
}


@pytest.fixture(scope="module")
def engine(folder):
    return Engine(TrainedRoute(load_bundle(folder)))


def rows_with(oddity, count=60):
    rng, rows = random.Random(0), thinkers.records(count, seed=1)
    for outputs in (row["outputs"] for row in rows):
        outputs |= {n: ODDITIES[oddity](o) for n, o in outputs.items() if rng.random() < 1 / 3}
    return rows


@pytest.mark.parametrize("oddity", ODDITIES)
def test_the_engine_and_the_curves_replay_make_the_same_calls(engine, monkeypatch, oddity):
    bundle, resolver = engine.route.bundle, engine.route.resolver
    records = read_collected(Source.of(rows_with(oddity)), engine.config)
    records = labelled(records, engine.config, bundle.columns, bundle.truth)
    curve = resolver.curve
    points = [*curve.points[::6], curve.default, *curve.singles]
    priced = resolver.cost_model.apply(bundle.encode(records))
    outcomes = replay(bundle.folds.pooled, priced, aims(points))
    assert outcomes.levels.any()

    async def run():
        return [r async for r in in_order(engine.predict_record(r, Policy()) for r in records)]

    for place, point in enumerate(points):
        monkeypatch.setattr(resolver, "point", lambda *_, point=point: (point, None))
        results = asyncio.run(run())
        for row, result in enumerate(results):
            last = {bundle.calls.column(a.call): a.call.token_cap for a in result.state.attempts}
            turns, levels = outcomes.turns[place, row], outcomes.levels[place, row]
            assert last == {
                k: bundle.roster.caps[k, levels[k]] if levels[k] else None
                for k in turns.nonzero()[0]
            }
            assert len(result.state.attempts) == outcomes.calls[place, row]
        assert [result.cost for result in results] == pytest.approx(outcomes.cost[place])


def follow_plan(gateway, row, token_caps, **policy):
    """As a caller who runs the experts does. Returns the last reply, and what was spent."""
    outputs, spent, reply = {}, 0, {}
    while True:
        body = {"input": row["input"], "id": row["id"], "outputs": outputs, **policy}
        body |= {"token_caps": token_caps, "replaced_cost": reply.get("replaced_cost", 0)}
        reply = gateway.post("/v1/plan", json=body).json()
        if not reply["next"]:
            return reply, spent
        token_caps = reply.get("token_caps")
        for name in reply["next"]:
            said, cap = row["outputs"][name], (token_caps or {}).get(name, np.inf)
            if said["output_tokens"] > cap:
                said = said | {"text": thinkers.CUT, "output_tokens": cap, "truncated": True}
            outputs[name] = said
            spent += thinkers.bill(name.partition("#")[0], thinkers.READ, said["output_tokens"])


@pytest.mark.parametrize("policy", [{}, {"budget": 0.4}, {"max_cost": 2}])
def test_a_caller_who_follows_the_plan_gets_what_the_engine_gives(
    gateway, folder, provider, policy
):
    rows = thinkers.records(15, seed=1)
    model = foe_service.load(folder, thinkers.config(provider.url))
    predictions = list(model.predict_records(rows, **policy))
    assert any(prediction.failed for prediction in predictions)
    for row, prediction in zip(rows, predictions, strict=True):
        reply, spent = follow_plan(gateway, row, {}, **policy)
        assert reply == {"token_caps": {}, "next": []} | prediction.to_json()
        assert reply["cost"] == pytest.approx(spent)


def test_the_plan_counts_both_tries_of_a_call_toward_max_cost(gateway):
    blank = {"text": "", "input_tokens": thinkers.READ}
    outputs = {name: blank | {"output_tokens": 400} for name in thinkers.CALLS}
    row = {"id": "1", "input": "Why?", "outputs": outputs | {"small": blank | {"output_tokens": 9}}}
    second_tries = 0
    for max_cost in np.arange(9, 16, 0.5).tolist():
        reply, spent = follow_plan(gateway, row, {}, budget=0.1, max_cost=max_cost)
        assert spent == pytest.approx(reply["cost"])
        assert spent <= max_cost
        second_tries += "replaced_cost" in reply
    assert second_tries


def test_the_plan_lowers_no_cap_unless_the_caller_opts_in(gateway):
    for row in thinkers.records(10, seed=1):
        reply, spent = follow_plan(gateway, row, None, explain=True)
        assert "token_caps" not in json.dumps(reply)
        assert (reply["failed"], reply["cost"]) == ([], pytest.approx(spent))


def test_the_plan_hides_a_cut_text_and_asks_again_without_the_cap(gateway):
    outputs = dict.fromkeys(thinkers.CALLS) | {"large": {"text": thinkers.CUT, "truncated": True}}
    body = {"outputs": outputs, "token_caps": {"large": 60}, "explain": True}
    reply = gateway.post("/v1/plan", json=body)
    assert (reply.json()["next"], reply.json()["token_caps"]) == (["large"], {})
    assert thinkers.CUT not in reply.text


@pytest.mark.parametrize(
    ("token_caps", "words"),
    [({"larg": 60}, "no expert is called 'larg'"), ({"large": 0}, "token_caps")],
)
def test_the_plan_refuses_caps_that_make_no_sense(gateway, token_caps, words):
    reply = gateway.post("/v1/plan", json={"token_caps": token_caps})
    assert reply.status_code == 422
    assert words in reply.json()["detail"]


def test_predicting_from_a_table_gives_the_same_token_caps(foe, folder, tmp_path):
    rows = thinkers.records(10, seed=1)
    cells = [
        {"id": row["id"], "input": row["input"]}
        | {f"{n}.{field}": v for n, said in row["outputs"].items() for field, v in said.items()}
        for row in rows
    ]
    with (path := tmp_path / "records.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, cells[0])
        writer.writeheader()
        writer.writerows(cells)
    printed = list(map(json.loads, foe("predict", folder, path).stdout.splitlines()))
    assert printed == [p.to_json() for p in foe_service.load(folder).predict_records(rows)]
    assert any("token_caps" in prediction for prediction in printed)


def test_a_budget_that_buys_no_clear_gain_is_left_unspent_with_a_note(folder, engine):
    curve, rows = engine.route.resolver.curve, thinkers.records(100, seed=1)
    model, most = foe_service.load(folder), curve.frontier[-1].cost
    ample = list(model.predict_records(rows, budget=4))
    assert {p.note for p in ample} == {
        f"under budget: spending more than {most:.3g} showed no clear gain in training"
    }
    assert np.mean([p.cost for p in ample]) < 2
    assert {p.note for p in model.predict_records(rows, budget=most / 2)} == {None}


def test_the_default_says_when_it_holds_back(engine, monkeypatch):
    resolver = engine.route.resolver
    single = replace(resolver.curve.default, cost=1, quality=0.8, justified=True)
    for justified, cost, note in (True, 4, None), (False, 1, "more than 1 showed no clear gain"):
        everyone = replace(resolver.curve.everyone, cost=4, quality=0.82, justified=justified)
        monkeypatch.setattr(
            resolver, "curve", replace(resolver.curve, points=(single, everyone), singles=())
        )
        point, said = resolver.point(Policy(), 0, None)
        assert (point.cost, said) == (cost, note and f"spending {note} in training")


@pytest.mark.parametrize(
    "features",
    [{"response_format": {"type": "json_object"}}, {"tools": [{"function": {"name": "add"}}]}],
    ids=["json", "tools"],
)
def test_tools_and_json_mode_pad_the_reserve_and_not_the_expected_price(engine, features):
    price = engine.route.resolver.price
    (plain, _), (featured, _) = (price("Why?", o, None) for o in (None, Options(features=features)))
    read = np.array([thinkers.bill(call.partition("#")[0], 1, 0) for call in thinkers.CALLS])
    assert ((featured.reserve - plain.reserve) / read > 500).all()
    extra_tokens = (featured.expected - plain.expected) / read
    assert ((extra_tokens >= 0) & (extra_tokens < len(json.dumps(features)))).all()
