"""One request and a batch run the same compiled code, on every task, fuser and planner."""

import asyncio
import sys
from contextlib import contextmanager

import pytest
from numba.core.dispatcher import Dispatcher

from foe_service.bundle.dataset import read_collected
from foe_service.bundle.folder import load_bundle
from foe_service.core.policy import Policy
from foe_service.data.sources import Source
from foe_service.engine.batcher import PlanBatcher
from foe_service.engine.engine import Engine
from foe_service.engine.trained import TrainedRoute
from tests.support.manual import ROOT

FIXTURES = sorted(ROOT.glob("tests/fixtures/v*/*"))


@contextmanager
def compiled_calls():
    """Each compiled function that is called from Python, with the types that it is given."""
    calls = set()

    def noting(function):
        def call(*arguments):
            calls.add((function, *map(function.typeof_pyval, arguments)))
            return function(*arguments)

        return call

    modules = [m for name, m in sys.modules.items() if name.startswith(("fuser.", "frugal."))]
    with pytest.MonkeyPatch.context() as patch:
        for module in modules:
            for name, value in list(vars(module).items()):
                if isinstance(value, Dispatcher):
                    patch.setattr(module, name, noting(value))
        yield calls


@pytest.mark.parametrize("folder", FIXTURES, ids=lambda folder: folder.name)
def test_a_batch_answers_as_lone_requests_do_and_nothing_is_compiled_for_either(
    folder, monkeypatch
):
    engine, sizes = Engine(TrainedRoute(load_bundle(folder / "bundle"))), set()
    rows = read_collected(Source(folder / "records.jsonl"), engine.config)
    curve = engine.route.resolver.curve
    budgets = [point.cost * 1.01 for point in curve.frontier]
    policies = [
        *(Policy(budget=budget, explain=True) for budget in budgets[:: len(budgets) // 3 + 1]),
        Policy(all=True),
        Policy(max_cost=100 * curve.everyone.cost, deadline_ms=1e6),
    ]
    work = [(row, policy) for row in rows for policy in policies]

    async def answers():
        alone = [await engine.predict_record(*each) for each in work]
        assert sizes == {1}
        together = await asyncio.gather(*(engine.predict_record(*each) for each in work))
        assert max(sizes) > len(rows)
        for one, other in zip(alone, together, strict=True):
            assert one.prediction().to_json() == other.prediction().to_json()

    def plan(batcher, states, plan=PlanBatcher.plan):
        sizes.add(len(states))
        return plan(batcher, states)

    monkeypatch.setattr(PlanBatcher, "plan", plan)
    asyncio.run(answers())  # a function could not be compiled while those that it calls are watched
    if engine.route.bundle.training["planner"] == "knn":
        return  # it fuses stored rows too, in single precision, and only once it has an output
    with compiled_calls() as at_the_start:
        warm = Engine(TrainedRoute(load_bundle(folder / "bundle")))
        asyncio.run(warm.plan({}, None, Policy(), None, token_caps={}))
    sizes.clear()
    with compiled_calls() as later:
        asyncio.run(answers())
    assert later
    assert later <= at_the_start
