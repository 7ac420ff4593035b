import asyncio
import json
import random
import threading
from dataclasses import replace

import numpy as np
import pytest

from experts.core.expert import Expert
from experts.core.price import Price
from experts.core.types import Options, Output
from experts.python import FunctionExpert
from foe_service.core.aio import in_order
from foe_service.core.errors import InputError
from foe_service.core.policy import Policy
from foe_service.data.records import Record
from foe_service.engine.engine import Engine
from foe_service.engine.trained import TrainedRoute
from frugal.curve import Curve
from tests.support import crowd

EVERYONE = sum(crowd.PRICES.values())
ITEMS = [f"ticket {number}" for number in range(10_000, 12_000)]


def record(item, **latency_ms):
    said = {n: Output(**crowd.say(n, item), latency_ms=latency_ms.get(n)) for n in crowd.PRICES}
    return Record(item, item, outputs=said)


RECORDS = [record(item) for item in ITEMS]


def run(engine, records, **policy):
    async def predict_all():
        jobs = (engine.predict_record(r, Policy(**policy)) for r in records)
        return [result.prediction().to_json() async for result in in_order(jobs)]

    return asyncio.run(predict_all())


def mean_cost(predictions):
    return np.mean([prediction["cost"] for prediction in predictions])


def accuracy(predictions):
    return np.mean([p["output"] == crowd.row(p["id"])[0] for p in predictions])


def repriced(config, **prices):
    """With these prices, and without an expert whose price is None."""
    prices = crowd.PRICES | prices
    experts = {
        name: spec.model_copy(update={"cost": Price(prices[name])})
        for name, spec in config.experts.items()
        if prices[name] is not None
    }
    return replace(config, experts=experts)


@pytest.fixture(scope="module")
def engine(bundle, config):
    return Engine(TrainedRoute(bundle, config))


@pytest.mark.parametrize("budget", [0.1, 0.17, 0.5, 1.3, 3, 5.5, EVERYONE])
def test_a_budget_is_spent_as_far_as_more_money_buys_quality(engine, budget):
    most, predictions = (
        engine.route.resolver.curve.frontier[-1].cost,
        run(engine, RECORDS, budget=budget),
    )
    assert most > 1.3
    assert mean_cost(predictions) == pytest.approx(min(budget, most), rel=0.2)
    assert ("under budget" in predictions[0].get("note", "")) == (budget > 1.05 * most)


def test_a_budget_spends_more_on_hard_rows_and_beats_the_best_expert_for_less(engine):
    predictions = run(engine, RECORDS, budget=2)
    hard = [p for p in predictions if crowd.row(p["id"])[1] > 0.7]
    easy = [p for p in predictions if crowd.row(p["id"])[1] < 0.3]
    assert mean_cost(hard) > 2 * mean_cost(easy)
    dear = (max((p := crowd.say("dear", i)["probs"]), key=p.get) == crowd.row(i)[0] for i in ITEMS)
    assert accuracy(predictions) > np.mean(list(dear))


@pytest.mark.parametrize("name", ["max_cost", "budget"])
def test_a_policy_that_affords_nobody_names_the_least_that_would_do(engine, name):
    with pytest.raises(InputError, match=r"least that would do is 0\.1$"):
        run(engine, RECORDS[:1], **{name: 0.05})


def test_all_with_max_cost_buys_the_best_that_fits(engine):
    (both,) = run(engine, RECORDS[:1], all=True, max_cost=0.3)
    assert (sorted(both["queried"]), both["cost"], both["stop"]) == (
        ["cheap", "twin"],
        0.3,
        "max_cost",
    )
    assert run(engine, RECORDS[:1], all=True, max_cost=100)[0]["queried"] == list(crowd.PRICES)


def test_max_cost_alone_changes_only_what_it_bars_and_says_so(engine):
    free, capped = run(engine, RECORDS[:200]), run(engine, RECORDS[:200], max_cost=2)
    assert run(engine, RECORDS[:200], max_cost=100) == free
    wanted = [row["id"] for row in free if "dear" in row["queried"]]
    told = [row["id"] for row in capped if "barred dear" in row.get("note", "")]
    assert wanted
    assert told == wanted


@pytest.mark.slow
def test_a_running_server_holds_its_budget_when_the_hard_rows_come_last(bundle, config):
    items = sorted(ITEMS[:1200], key=lambda item: crowd.row(item)[1])[200:]

    async def costs(engine):
        return [(await engine.predict(item, Policy(budget=1))).cost for item in items]

    steered = asyncio.run(costs(Engine(TrainedRoute(bundle, config), steer=True)))
    unsteered = asyncio.run(costs(Engine(TrainedRoute(bundle, config))))
    assert np.mean(steered) == pytest.approx(1, rel=0.05)
    assert np.mean(steered[-250:]) < 1.2 < 1.5 < np.mean(unsteered[-250:])


def test_tolerance_saves_money_and_stays_near_everyone(engine):
    predictions = run(engine, RECORDS, tolerance=0.04)
    assert mean_cost(predictions) < EVERYONE / 2
    assert accuracy(predictions) > accuracy(run(engine, RECORDS, all=True)) - 0.04
    assert "note" not in predictions[0]


def test_with_too_few_rows_tolerance_asks_everyone_and_says_why(engine):
    (prediction,) = run(engine, RECORDS[:1], tolerance=0.001)
    assert prediction["queried"] == list(crowd.PRICES)
    assert (
        "too few rows to certify a tolerance of 0.001: training held out 300" in prediction["note"]
    )


def test_changed_prices_need_no_retraining(bundle, config):
    predictions = run(
        Engine(TrainedRoute(bundle, repriced(config, dear=0.05, cheap=4))), RECORDS, budget=0.4
    )
    assert mean_cost(predictions) == pytest.approx(0.4, rel=0.35)
    assert {prediction["queried"][0] for prediction in predictions} == {"dear"}


def test_a_removed_expert_is_planned_around_without_retraining(bundle, config):
    engine = Engine(TrainedRoute(bundle, repriced(config, twin=None)))
    predictions = run(engine, RECORDS, budget=2)
    assert mean_cost(predictions) == pytest.approx(2, rel=0.25)
    assert not any("twin" in prediction["queried"] for prediction in predictions)
    assert engine.route.resolver.curve.everyone.cost == pytest.approx(EVERYONE - 0.2)


def test_a_free_expert_makes_a_budget_of_zero_possible(bundle, config):
    predictions = run(
        Engine(TrainedRoute(bundle, repriced(config, twin=0))), RECORDS[:50], budget=0
    )
    assert {tuple(prediction["queried"]) for prediction in predictions} == {("twin",)}


def test_an_output_that_reports_its_cost_is_charged_that(engine):
    outputs = {"cheap": Output(label="red", cost=0.07)}
    assert run(engine, [Record(outputs=outputs)], all=True)[0]["cost"] == 0.07


@pytest.fixture(scope="module")
def timed(bundle, config):
    """As if every expert had taken 40 ms in training, but `dear` 500."""
    experts = [replace(e, latency_ms=500.0 if e.name == "dear" else 40.0) for e in bundle.experts]
    return Engine(TrainedRoute(replace(bundle, experts=tuple(experts)), config))


def test_a_short_deadline_asks_side_by_side_and_a_long_one_in_turn(timed):
    def waves(deadline_ms):
        predictions = run(timed, RECORDS[:100], budget=1.5, deadline_ms=deadline_ms, explain=True)
        return [[step["asked"] for step in p["explain"] if step["asked"]] for p in predictions]

    assert all(len(steps) == 1 and len(steps[0]) > 1 for steps in waves(60))
    assert not any("dear" in asked for steps in waves(400) for asked in steps)
    assert all(len(asked) == 1 for steps in waves(5000) for asked in steps)


def test_a_late_output_is_charged_and_not_used(timed):
    (prediction,) = run(timed, [record("ticket 1", twin=90)], all=True, deadline_ms=60)
    assert prediction["queried"] == ["cheap", "twin", "reds"]
    assert (prediction["failed"], prediction["cost"], prediction["stop"]) == (
        ["twin"],
        1.3,
        "deadline",
    )


def test_a_live_request_is_answered_while_a_stalled_expert_is_still_at_work(bundle, config):
    release = threading.Event()
    engine = Engine(TrainedRoute(bundle, config))
    engine.route.pool["dear"].replicas[0].expert = FunctionExpert(
        lambda inputs: release.wait(60) and ["red"], 1
    )
    try:
        (prediction,) = run(engine, [Record(input="ticket 1")], all=True, deadline_ms=500)
    finally:
        release.set()
    assert (prediction["failed"], prediction["cost"]) == (["dear"], 6.3)
    assert prediction["output"] in crowd.LABELS


def test_explain_shows_the_candidates_the_path_and_why_it_stopped(engine):
    for prediction in run(engine, RECORDS[:30], budget=1, explain=True):
        *steps, last = prediction["explain"]
        assert [name for step in steps for name in step["outputs"]] == prediction["queried"]
        costs = [cost for step in steps for cost in step["costs"].values()]
        assert costs == [crowd.PRICES[name] for name in prediction["queried"]]
        for step in steps:
            best = step["candidates"][0]
            assert (step["path"][:1], sorted(step["path"])) == (
                step["asked"],
                sorted(best["experts"]),
            )
            assert best["length"] == min(candidate["length"] for candidate in step["candidates"])
            length = best["expected_loss"] + step["rate"] * best["cost"]
            assert best["length"] == pytest.approx(length, abs=1e-5)
            worth = {name: gain / crowd.PRICES[name] for name, gain in step["gains"].items()}
            assert (set(worth), worth[step["asked"][0]]) == (set(step["path"]), max(worth.values()))
        assert (last["stop"], last["path"], last["candidates"][0]["experts"]) == (
            prediction["stop"],
            [],
            [],
        )


@pytest.mark.slow
def test_two_experts_that_only_help_together_are_found_among_eight(foe, tmp_path):
    rng = np.random.default_rng(0)
    names = ["hunch", "a", "b", "c", "left", "d", "right", "e"]

    def row(number):
        bits = dict(zip(names, rng.integers(2, size=8).tolist(), strict=True))
        target = bits["left"] ^ bits["right"]
        bits["hunch"] = target ^ (rng.random() < 0.35)
        return {"id": number, "target": target, "outputs": {n: {"label": bits[n]} for n in names}}

    config, trained = tmp_path / "foe.yaml", tmp_path / "bundle"
    config.write_text(
        json.dumps({"task": "classify", "labels": [0, 1], "experts": dict.fromkeys(names)})
    )
    known = crowd.write_lines(tmp_path / "train.jsonl", map(row, range(1500)))
    unseen = crowd.write_lines(tmp_path / "test.jsonl", map(row, range(200)))
    assert foe("train", known, "-c", config, "-o", trained).status == 0
    score = json.loads(foe("eval", trained, unseen, "--json").stdout)["policy"]
    assert (score["quality"], score["calls"]) == (1, 2)


def test_the_costliest_report_in_any_record_is_reserved(project, foe, tmp_path):
    rows = crowd.records(130)
    del rows[0]["outputs"]["dear"]  # with a gap, it is not among the rows that the curve is from
    rows[0]["outputs"]["cheap"]["cost"] = 9
    records, trained = crowd.write_lines(tmp_path / "records.jsonl", rows), tmp_path / "bundle"
    foe("train", records, "-c", project.config, "-o", trained, "--fuser", "vote")
    first = foe("predict", trained, records, "--max-cost", 1).stdout.splitlines()[0]
    assert 0 < json.loads(first)["cost"] <= 1


def test_an_expert_that_reports_more_than_was_reserved_passes_the_cap_only_once(bundle, config):
    engine = Engine(TrainedRoute(bundle, config))
    engine.route.pool["cheap"].replicas[0].expert = FunctionExpert(
        lambda _: [{"label": "red", "cost": 0.5}], 1
    )
    costs = [run(engine, [Record(input="a")], max_cost=0.3)[0]["cost"] for _ in range(3)]
    assert costs[0] > 0.3 >= max(costs[1:])


def test_a_chats_token_cap_lowers_no_reservation_of_an_expert_that_is_not_told_of_it(config):
    spec = config.experts["cheap"].model_copy(update={"cost": Price(per_million_output_tokens=1)})
    assert spec.meter.under(Options(max_output_tokens=5)).worst(10) == spec.meter.worst(10)


def test_a_single_expert_is_an_operating_point_with_a_fallback(bundle, config):
    curve = bundle.operating_points.curve
    (dear,) = (point for point in curve.singles if bundle.names[point.first_expert] == "dear")
    assert (dear.cost, dear.calls) == (5, 1)
    only = replace(bundle.operating_points, curve=Curve((curve.everyone,), singles=(dear,)))
    engine = Engine(TrainedRoute(replace(bundle, operating_points=only), config))
    fine, broken = run(engine, [Record(input="a"), Record(input="break dear")], budget=5)
    assert (fine["queried"], broken["queried"]) == (["dear"], ["dear", "cheap"])


class Slow(Expert):
    """The crowd's expert, whose calls take some turns of the event loop."""

    def __init__(self, name, abstains=False):
        self.name, self.abstains, self.rng = name, abstains, random.Random(name)

    async def ask(self, inputs, options=None, ticket=None):
        for _ in range(self.rng.randrange(8)):
            await asyncio.sleep(0)
        said = ({"text": ""} if self.abstains else crowd.say(self.name, item) for item in inputs)
        return [Output(**fields) for fields in said]


def served(bundle, config, jobs, in_flight, steer=True, mute=""):
    specs = {n: s.model_copy(update={"concurrency": 1024}) for n, s in config.experts.items()}
    route = TrainedRoute(bundle, replace(config, experts=specs), lambda _, n: [Slow(n, n == mute)])
    engine, done, left = Engine(route, steer), {}, iter(jobs)

    async def caller():
        for item, budget in left:
            result = await engine.predict(item, Policy(budget=budget), item)
            done[item, budget] = result.prediction().to_json()

    async def callers():
        await asyncio.gather(*(caller() for _ in range(in_flight)))

    asyncio.run(callers())
    return done


@pytest.mark.parametrize("in_flight", [1, 64, 1000])
@pytest.mark.slow
def test_each_budget_holds_at_the_quality_of_replay_under_load(bundle, config, in_flight):
    most = bundle.operating_points.curve.frontier[-1].cost  # a budget beyond it is not spent
    budgets, items = (0.3, 0.8, 0.7 * most), [f"ticket {n}" for n in range(10_000, 14_000)]
    jobs = [(item, budget) for item in items for budget in budgets]
    steered, replayed = (
        served(bundle, config, jobs, in_flight),
        served(bundle, config, jobs, 999, False),
    )
    for budget in budgets:
        ours, theirs = ([done[item, budget] for item in items] for done in (steered, replayed))
        assert mean_cost(ours) == pytest.approx(budget, rel=0.05)
        assert accuracy(ours) > accuracy(theirs) - 0.0125


def test_a_budget_holds_by_avoiding_a_cheap_expert_that_has_stopped_answering(bundle, config):
    jobs = [(item, 0.22) for item in ITEMS[:1500]]
    for steer, cost in (True, 0.22), (False, 0.3):
        answers = list(served(bundle, config, jobs, 16, steer, mute="cheap").values())
        assert all(answer["output"] for answer in answers)
        assert mean_cost(answers[500:]) <= 1.05 * cost if steer else mean_cost(answers) >= cost


def test_a_budget_that_no_plan_can_meet_says_so(bundle, config):
    *_, last = served(
        bundle, config, [(item, 0.1) for item in ITEMS[:300]], 1, mute="cheap"
    ).values()
    assert (bool(last["output"]), "over budget" in last["note"]) == (True, True)


@pytest.mark.parametrize("price", [5, 5.0001])
def test_the_curve_starts_at_the_cheapest_expert(bundle, config, price):
    curve = TrainedRoute(bundle, repriced(config, dear=price)).resolver.curve
    assert min(point.cost for point in curve.points) == pytest.approx(0.1)
