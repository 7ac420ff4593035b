"""Breakers, replicas, limits on calls, the ceiling and new bundles, in this process."""

import asyncio
import shutil
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from experts.core.errors import Failure, Fault
from experts.core.expert import Expert
from experts.core.types import Output
from foe_service.bundle.folder import save_bundle
from foe_service.config.loader import load_config
from foe_service.core.errors import InputError
from foe_service.core.policy import Policy
from foe_service.engine.engine import Engine
from foe_service.engine.trained import TrainedRoute
from foe_service.pool import monitor, pool
from foe_service.pool.replica import Health
from foe_service.rest.options import GatewayOptions
from tests.support import crowd
from tests.support.gateways import gateway_of

ALL = Policy(all=True)


class Scripted(Expert):
    """Answers as the crowd does, unless it is given a `fault` to raise or a `gate` to wait at."""

    def __init__(self, name):
        self.name, self.fault, self.gate, self.extra = name, None, None, {}
        self.calls = self.at_once = self.most_at_once = 0

    async def ask(self, inputs, options=None, ticket=None):
        self.calls += 1
        self.at_once += 1
        self.most_at_once = max(self.most_at_once, self.at_once)
        try:
            await (self.gate.wait() if self.gate else asyncio.sleep(0))
        finally:
            self.at_once -= 1
        if self.fault:
            raise self.fault
        return [Output(**crowd.say(self.name, item), **self.extra) for item in inputs]


@pytest.fixture
def build(project, bundle, config):
    def build(replicas=1, ceiling=None, folder=project.bundle, **settings):
        specs = {n: spec.model_copy(update=settings) for n, spec in config.experts.items()}
        experts = {name: [Scripted(name) for _ in range(replicas)] for name in specs}
        start = lambda _, name: experts[name]  # noqa: E731
        route = TrainedRoute(bundle, replace(config, experts=specs), start)
        options = GatewayOptions(bundle=folder, config=project.config, max_cost=ceiling)
        return gateway_of(route, options, start).served(None), experts

    return build


async def probed(gateway, item, policy=ALL):
    """A request's prediction, once the probes that it set off have ended."""
    result = await gateway.engine.predict(item, policy)
    checks = asyncio.all_tasks() - {asyncio.current_task()}
    await asyncio.gather(*checks, return_exceptions=True)
    return result.prediction().to_json()


def ask(gateway, policy=ALL, item="ticket 1"):
    return asyncio.run(probed(gateway, item, policy))


@pytest.fixture(autouse=True)
def _no_gap_between_probes(monkeypatch):
    monkeypatch.setattr(monitor, "PROBE_GAP_S", 0)


async def look_over(gateway):
    gateway.monitor.look_over(gateway.route.pool)
    await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()})


def metric(gateway, name, **labels):
    gateway.metrics.look_at(gateway.route.pool)
    return gateway.metrics.registry.get_sample_value(f"foe_{name}", labels)


def end_waits(gateway):
    for replica_set in gateway.route.pool.values():
        for replica in replica_set.replicas:
            replica.health.next_trial = 0


@given(st.lists(st.booleans()), st.integers(1, 4))
def test_a_replica_is_down_just_when_the_last_calls_were_all_refused(outcomes, most):
    health = Health("it", most, first_wait_s=3600)
    for succeeded in outcomes:
        health.note_call()
        health.note_answer(0) if succeeded else health.note_failure(
            Failure(Fault.OUTAGE, "no", billed=False, retry=True)
        )
    expected = len(outcomes) >= most and not any(outcomes[-most:])
    assert (health.is_down, health.admits) == (expected, not expected)


@pytest.mark.parametrize(
    "fault",
    [Failure(Fault.OUTAGE, "down"), Failure(Fault.INPUT, "a bug of its own", certain=False)],
)
def test_a_breaker_takes_an_expert_out_and_brings_it_back(build, fault):
    gateway, experts = build(breaker_failures=3, breaker_wait_s=3600)
    (dear,) = experts["dear"]
    dear.fault = fault
    assert [ask(gateway)["failed"] for _ in range(4)] == [["dear"]] * 3 + [[]]
    without = ask(gateway)
    assert (without["cost"], without["note"]) == (1.3, "out of service: dear")
    assert (dear.calls, metric(gateway, "breakers_open", expert="dear")) == (
        3 + 1,
        1,
    )  # with a probe

    end_waits(gateway)
    assert [ask(gateway)["failed"] for _ in range(2)] == [["dear"], []]
    end_waits(gateway)
    dear.fault = None
    assert [ask(gateway)["cost"] for _ in range(2)] == [6.3, 6.3]
    assert metric(gateway, "breakers_open", expert="dear") == 0


def test_of_requests_that_come_together_one_pays_for_the_trial(build):
    gateway, experts = build(breaker_failures=1, breaker_wait_s=3600)
    experts["dear"][0].fault = Failure(Fault.OUTAGE, "down")
    ask(gateway)
    end_waits(gateway)

    async def together():
        return await asyncio.gather(*(gateway.engine.predict("ticket 1", ALL) for _ in range(8)))

    assert sorted(p.cost for p in asyncio.run(together())) == [1.3] * 7 + [6.3]


def test_inputs_that_nobody_can_answer_open_no_breaker(build):
    gateway, experts = build(breaker_failures=1, breaker_wait_s=3600)
    for (expert,) in experts.values():
        expert.fault = Failure(Fault.INPUT, "not a text", certain=False)
    assert [len(ask(gateway)["failed"]) for _ in range(3)] == [4] * 3


def test_some_bad_inputs_in_a_batch_open_no_breaker(project, bundle, config):
    gateway = gateway_of(
        TrainedRoute(bundle, config), GatewayOptions(bundle=project.bundle)
    ).served(None)

    async def batch():
        items = (f"ticket {i}" if i % 8 else "break dear" for i in range(64))
        return await asyncio.gather(*(gateway.engine.predict(item, ALL) for item in items))

    assert (
        sum(bool(answer.prediction().to_json()["failed"]) for answer in asyncio.run(batch())) == 8
    )
    assert metric(gateway, "breakers_open", expert="dear") == 0


def test_a_stalled_expert_is_soon_left_out_under_a_deadline(build):
    gateway, experts = build()

    async def twice():
        experts["dear"][0].gate = asyncio.Event()
        policies = Policy(all=True, deadline_ms=400), Policy(all=True, deadline_ms=300)
        return [(await gateway.engine.predict("x", policy)).cost for policy in policies]

    assert asyncio.run(twice()) == [6.3, 1.3]


def test_a_stall_opens_the_breaker_though_every_caller_hangs_up_first(build, monkeypatch):
    gateway, experts = build(breaker_failures=2, breaker_wait_s=3600)
    ask(gateway)
    monkeypatch.setattr(pool, "STALL_S", 0)
    monkeypatch.setattr(pool, "STALL_TIMES", 0)

    async def impatient():
        experts["dear"][0].gate = asyncio.Event()
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(gateway.engine.predict("x", ALL), 0.2)

    for _ in range(2):
        asyncio.run(impatient())
    experts["dear"][0].gate, experts["dear"][0].fault = (
        None,
        Failure(Fault.TIMEOUT, "the probe hangs too"),
    )
    asyncio.run(look_over(gateway))
    assert ask(gateway)["note"] == "out of service: dear"


def test_a_replica_keeps_its_limit_when_the_other_is_down(build):
    gateway, experts = build(replicas=2, concurrency=2, breaker_failures=1, breaker_wait_s=3600)
    experts["dear"][0].fault = Failure(Fault.OUTAGE, "refused", billed=False, retry=True)

    async def crowded():
        return await asyncio.gather(*(gateway.engine.predict("x", ALL) for _ in range(12)))

    assert {answer.cost for answer in asyncio.run(crowded())} == {6.3}
    assert (experts["dear"][1].calls, experts["dear"][1].most_at_once) == (12, 2)


def test_a_plain_function_gets_as_many_slots_as_threads(bundle, config):
    assert [replica.slots for replica in TrainedRoute(bundle, config).pool["dear"].replicas] == [4]


def test_an_overcharge_is_remembered_across_bundles(build, bundle):
    gateway, experts = build()
    experts["dear"][0].extra = {"cost": 50}
    assert ask(gateway)["cost"] == 51.3
    successor = Engine(TrainedRoute(bundle, gateway.route.config, before=gateway.route))
    assert asyncio.run(successor.predict("x", Policy(max_cost=7))).cost == 1.3


def test_mending_the_config_takes_up_the_bundle_that_it_held_back(project, bundle, tmp_path):
    folder, path = shutil.copytree(project.bundle, tmp_path / "b"), crowd.write_config(tmp_path)
    gateway = gateway_of(
        TrainedRoute(bundle, load_config(path)), GatewayOptions(bundle=folder, config=path)
    ).served(None)
    seeds = []
    for change in (
        lambda: path.write_text("task: [oops"),
        lambda: save_bundle(replace(bundle, training=bundle.training | {"seed": 7}), folder),
        lambda: crowd.write_config(tmp_path),
    ):
        change()
        asyncio.run(gateway.refresh())
        seeds.append(gateway.route.bundle.training["seed"])
    assert (seeds, metric(gateway, "bundle_reloads_total", outcome="refused")) == ([0, 0, 7], 1)


def test_with_everyone_down_nothing_is_spent(build):
    gateway, experts = build(breaker_failures=1, breaker_wait_s=3600)
    for (expert,) in experts.values():
        expert.fault = Failure(Fault.OUTAGE, "down")
    first, second = ask(gateway), ask(gateway, Policy(budget=1))
    assert (first["cost"], second["cost"], second["stop"]) == (6.3, 0, "no_answer")


def test_a_files_rows_are_all_put_to_a_failing_expert(bundle, config):
    engine = Engine(TrainedRoute(bundle, config))
    answers = [
        asyncio.run(engine.predict("break dear", ALL)).prediction().to_json() for _ in range(8)
    ]
    assert [answer["failed"] for answer in answers] == [["dear"]] * 8


def test_replicas_share_calls_and_one_that_refuses_costs_nothing(build):
    gateway, experts = build(replicas=2, breaker_wait_s=3600)
    for _ in range(6):
        ask(gateway)
    assert [replica.calls for replica in experts["dear"]] == [3, 3]
    experts["dear"][0].fault = Failure(Fault.OUTAGE, "refused", billed=False, retry=True)
    assert {(a["cost"], len(a["failed"])) for a in (ask(gateway) for _ in range(20))} == {(6.3, 0)}
    assert [replica.calls for replica in experts["dear"]] == [3 + 5, 3 + 20]


def test_concurrency_is_limited_and_a_call_that_never_starts_is_free(build):
    gateway, experts = build(concurrency=2)
    (dear,) = experts["dear"]

    async def crowded(policy):
        jobs = (gateway.engine.predict(f"ticket {i}", policy) for i in range(6))
        return sorted(prediction.cost for prediction in await asyncio.gather(*jobs))

    assert (asyncio.run(crowded(ALL)), dear.most_at_once) == ([6.3] * 6, 2)
    dear.gate = asyncio.Event()
    gateway.route.pool["dear"].timings.clear()
    assert asyncio.run(crowded(Policy(all=True, deadline_ms=500))) == [1.3] * 4 + [6.3] * 2


@pytest.mark.parametrize("policy", [ALL, Policy(budget=3)])
def test_an_abandoned_request_stops_and_what_it_started_is_counted(build, policy):
    gateway, experts = build()
    replicas = [replica for (replica,) in experts.values()]

    async def abandon():
        for replica in replicas:
            replica.gate = asyncio.Event()
        work = asyncio.create_task(gateway.engine.predict("ticket 1", policy))
        while not any(replica.calls for replica in replicas):
            await asyncio.sleep(0)
        work.cancel()
        await asyncio.wait(asyncio.all_tasks() - {asyncio.current_task()}, timeout=10)
        assert not any(replica.at_once for replica in replicas)

    asyncio.run(abandon())
    owed = sum(crowd.PRICES[replica.name] * replica.calls for replica in replicas)
    assert gateway.metrics.totals()["spend"] == pytest.approx(owed)
    assert metric(gateway, "predictions_total", stop="abandoned") == 1


def test_the_ceiling_caps_every_policy_and_raises_no_spend(build):
    capped, free, roomy = build(ceiling=1.25)[0], build()[0], build(ceiling=100)[0]
    for policy in (ALL, Policy(budget=6), Policy(max_cost=50), Policy(tolerance=0)):
        assert 0 < ask(capped, policy)["cost"] <= 1.25
    assert "at most 1.25" in ask(capped, Policy(max_cost=50))["note"]
    assert ask(capped, Policy(max_cost=0.1))["cost"] == 0.1
    for item in (f"ticket {i}" for i in range(20)):
        assert ask(roomy, Policy(), item) == ask(free, Policy(), item)
    with pytest.raises(InputError, match=r"the least that would do is 0\.1"):
        build(ceiling=0.05)


def test_the_metrics_add_up_to_the_replies(build):
    gateway, _ = build()
    answers = [ask(gateway, Policy(), f"ticket {i}") for i in range(30)]
    spent = sum(answer["cost"] for answer in answers)
    totals = {"predictions": 30, "spend": spent, "saved": 30 * crowd.PRICES["dear"] - spent}
    assert gateway.metrics.totals() == pytest.approx(totals | {"probe_spend": 0, "audit_spend": 0})
    calls = sum("twin" in answer["queried"] for answer in answers)
    assert metric(gateway, "expert_calls_total", expert="twin", outcome="ok") == calls
    assert metric(gateway, "expert_seconds_count", expert="twin") == calls


def test_a_broken_bundle_is_refused_and_a_new_one_taken_up(build, project, bundle, tmp_path):
    folder = shutil.copytree(project.bundle, tmp_path / "bundle")
    gateway, _ = build(folder=folder)
    old, answer = gateway.engine, ask(gateway)
    (arrays,) = folder.glob("*.npz")
    for damage in (
        lambda: arrays.write_bytes(b"half"),
        lambda: (folder / "manifest.json").write_text("{"),
        lambda: shutil.rmtree(folder),
        lambda: save_bundle(replace(bundle, settings=bundle.settings | {"task": "choose"}), folder),
    ):
        damage()
        asyncio.run(gateway.refresh())
        assert (gateway.engine, ask(gateway)) == (old, answer)

    save_bundle(replace(bundle, training=bundle.training | {"seed": 7}), folder)
    for _ in range(2):
        asyncio.run(gateway.refresh())
    assert gateway.route.bundle.training["seed"] == 7
    assert gateway.route.pool["dear"] is old.route.pool["dear"]
    reloads = [metric(gateway, "bundle_reloads_total", outcome=o) for o in ("refused", "loaded")]
    assert reloads == [4, 1]


def test_inputs_that_only_one_expert_fails_on_leave_it_in_service(project, bundle, config):
    gateway = gateway_of(
        TrainedRoute(bundle, config), GatewayOptions(bundle=project.bundle)
    ).served(None)
    assert all(ask(gateway, item=f"break dear {n}")["failed"] == ["dear"] for n in range(12))
    assert (ask(gateway)["cost"], metric(gateway, "expert_probes_total", expert="dear")) == (6.3, 2)
    spent = [metric(gateway, f"{name}_total", expert="dear") for name in ("spend", "probe_spend")]
    assert spent == [5 * 13, 5 * 2]


def test_an_expert_returns_without_traffic_and_failed_probes_are_bounded(build, monkeypatch):
    monkeypatch.setattr(monitor, "PROMPT_PROBES", 99)
    gateway, experts = build(breaker_failures=1, breaker_wait_s=1e-9)
    ask(gateway)
    (dear,), (reds,) = experts["dear"], experts["reds"]
    dear.fault = reds.fault = Failure(Fault.OUTAGE, "down")
    ask(gateway)
    reds.fault = None
    for _ in range(40):
        asyncio.run(look_over(gateway))
    assert [metric(gateway, "breakers_open", expert=name) for name in ("dear", "reds")] == [1, 0]
    assert (dear.calls, reds.calls) == (2 + monitor.MAX_PAID_PROBES, 2 + 2)


def test_a_call_that_gets_no_slot_is_free_and_is_listed_as_failed(build):
    gateway, experts = build(concurrency=1)

    async def behind_another():
        experts["dear"][0].gate = asyncio.Event()
        first = asyncio.create_task(gateway.engine.predict("x", ALL))
        while not experts["dear"][0].at_once:
            await asyncio.sleep(0)
        second = await gateway.engine.predict("x", Policy(all=True, deadline_ms=1000))
        first.cancel()
        return second.prediction()

    answer = asyncio.run(behind_another())
    assert (answer.cost, answer.failed, "dear" in answer.queried) == (1.3, ["dear"], False)


def test_pings_that_never_succeed_do_not_overrule_answers_and_one_miss_is_forgiven():
    health = Health("it", 5, first_wait_s=3600)
    health.note_answer(0)
    states = []
    for is_up in (False, False, True, False, False, True):
        health.note_ping(is_up)
        states.append(health.is_down)
    assert states == [False, False, False, False, True, False]
