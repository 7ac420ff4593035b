"""Calls that wait for one of a plain function's threads."""

import asyncio
import math
import threading
import time

import pytest

from experts.core.errors import Failure, Fault
from experts.core.expert import Ticket
from experts.core.meter import Size
from experts.python import FunctionExpert
from foe_service.config.loader import load_config
from foe_service.pool.payment import Account, PricedInput, paid_attempts
from foe_service.pool.pool import start_pool

CONFIG = """
task: classify
labels: [a, b]
experts:
  one:
    kind: python
    call: unused:ask
    cost: {per_call: 2}
    concurrency: 1
    timeout_s: 3
    breaker_failures: 1
"""


@pytest.fixture
def expert_of(tmp_path):
    (tmp_path / "foe.yaml").write_text(CONFIG)

    def start(work, reply=lambda: ["a"]):
        def function(inputs):
            if inputs != ["warm up"]:
                work(*inputs)
            return reply()

        config, expert = load_config(tmp_path / "foe.yaml"), FunctionExpert(function, 1)
        asyncio.run(expert.ask(["warm up"]))
        return start_pool(config, ["one"], lambda *_: [expert])["one"]

    return start


async def started(expert, *items, ticket=None):
    async def receipt_of(item):
        call, own = (
            PricedInput(item, Size.of(item), expert.spec.meter),
            ticket or Ticket(uses_breakers=True),
        )
        ((receipt,),) = [r async for r in paid_attempts(expert, [call], Account(math.inf), own)]
        return receipt

    calls = asyncio.gather(*map(receipt_of, items))
    await asyncio.sleep(0)
    return calls


def test_a_thread_goes_on_to_the_next_call_while_the_event_loop_is_busy(expert_of):
    ran, last = [], threading.Event()
    expert = expert_of(lambda item: ran.append(item) or (item == "z" and last.set()))

    async def scenario():
        calls = await started(expert, *"xyz")
        assert last.wait(30)
        assert not expert.has_spare_slot
        return await calls

    assert [receipt.cost for receipt in asyncio.run(scenario())] == [2, 2, 2]
    assert ran == ["x", "y", "z"]


def test_a_plain_function_that_returns_a_coroutine_keeps_to_its_concurrency(expert_of):
    events = []

    async def reply():
        await asyncio.sleep(0.05)
        events.append("end")
        return ["a"]

    expert = expert_of(events.append, reply)

    async def scenario():
        await (await started(expert, *"xyz"))

    asyncio.run(scenario())
    assert events[1:] == ["x", "end", "y", "end", "z", "end"]


def test_the_wait_counts_neither_against_the_time_limit_nor_as_latency(expert_of):
    expert = expert_of(lambda item: time.sleep(1.6))

    async def scenario():
        return await (await started(expert, *"xy"))

    first, second = asyncio.run(scenario())
    assert second.outcome.label == "a"
    assert second.started >= first.started + 1.6


@pytest.mark.parametrize("cause", ["the expert goes down", "the request ends"])
def test_a_call_that_is_called_off_while_it_waits_never_runs_and_is_free(expert_of, cause):
    ran, running, release, ticket = [], threading.Event(), threading.Event(), Ticket(math.inf, True)
    expert = expert_of(lambda item: (ran.append(item), running.set(), release.wait(30)))

    async def scenario():
        first, second = await started(expert, "x"), await started(expert, "y", ticket=ticket)
        assert running.wait(30)
        if cause == "the request ends":
            ticket.cancel()
        else:
            expert.replicas[0].health.note_failure(Failure(Fault.OUTAGE, "down"), on_probe=True)
        release.set()
        time.sleep(1)  # or else the first answer might bring the expert back in time
        return await first + await second

    first, second = asyncio.run(scenario())
    assert (ran, first.cost, second.cost, second.outcome.fault) == (["x"], 2, 0, "not run")
