"""Keeping a gateway's view of its experts current, whatever the traffic.

A *ping* is free, and tells whether an idle replica can be reached. A *probe* is a paid call with an
input that should succeed. It tells a bad input from a broken expert, and finds out when a broken
one is back. Probes are PROBE_GAP_S or more apart, and stop after MAX_PAID_PROBES failures in a row.
"""

import asyncio
import math
import time
from collections.abc import Coroutine, Sequence
from contextvars import Context
from typing import Any, NamedTuple, Protocol
from weakref import WeakKeyDictionary

from experts.core.errors import Failure
from experts.core.expert import Outcome, Ticket
from experts.core.meter import Size
from experts.core.types import Input
from foe_service.pool.blame import blames_input
from foe_service.pool.payment import Limit
from foe_service.pool.pool import STALL_TIMES, Pool, ReplicaSet
from foe_service.pool.replica import Replica

PING_WITHIN_S = 3
PROBE_WITHIN_S = 5  # or as long as a stall takes, if that is longer
PROBE_GAP_S = 1
PROOF_S, MAX_PROVEN = 60, 100
PROMPT_PROBES, MAX_PAID_PROBES = 5, 12  # after the prompt ones, the wait doubles each time


class FailedCall(NamedTuple):
    """One failed attempt of a request."""

    expert: ReplicaSet
    error: Failure
    started: float


class Payer(Protocol):
    """Whoever pays for the probes."""

    def probe_limit(self) -> Limit | None:
        """Return what one probe is to be reserved under."""

    def probed(self, name: str, cost: float | None, limit: Limit | None) -> None:
        """Book an expert's probe, whose cost is None if it was never made."""


class _Check(NamedTuple):
    """A replica's latest ping or probe."""

    due: float
    task: asyncio.Task[None] | None


_NEVER = _Check(-math.inf, None)


class Monitor:
    """Pings and probes replicas, and judges whose fault a request's failures were."""

    def __init__(self, payer: Payer) -> None:
        self._payer = payer
        # Refusals are free, so one that has been shown to be an input's earns no further probes.
        self._proven: dict[str, float] = {}
        self._pings: WeakKeyDictionary[Replica, _Check] = WeakKeyDictionary()
        self._probes: WeakKeyDictionary[Replica, _Check] = WeakKeyDictionary()

    def look_over(self, pool: Pool) -> None:
        """Start the checks that are due."""
        now = time.monotonic()
        for expert in pool.values():
            for replica in expert.replicas:
                health, ping_s = replica.health, expert.spec.ping_s
                last = self._pings.get(replica, _NEVER)
                if ping_s and now >= max(last.due, health.answered_at) + ping_s and _over(last):
                    self._pings[replica] = _Check(now, _start(self._ping(replica)))
                wait_s = health.first_wait_s * 2 ** max(health.paid_probes - PROMPT_PROBES, 0)
                has_waited = now >= self._probes.get(replica, _NEVER).due + wait_s
                is_due = health.doubtful or (has_waited and now >= health.opened_at + wait_s)
                if health.is_open and is_due and not health.unreachable:
                    self._probe_soon(expert, replica)

    async def close(self) -> None:
        """Wait for the probes that are under way, so that they are booked."""
        if tasks := [check.task for check in self._probes.values() if check.task]:
            await asyncio.wait(tasks, timeout=PROBE_GAP_S + PROBE_WITHIN_S)

    async def excuse(self, failed: Sequence[FailedCall], may_wait: bool) -> bool:
        """Return whether the input caused these failures. Those don't count toward a breaker."""
        if not blames_input([call.error for call in failed], is_final=False):
            return False
        if not await self._works_otherwise(failed, may_wait):
            return False
        for expert, error, _ in failed:
            if error.counts_against_expert:
                expert.failures -= 1
                max(expert.replicas, key=lambda replica: replica.health.doubtful).health.excuse()
        return True

    async def _works_otherwise(self, failed: Sequence[FailedCall], may_wait: bool) -> bool:
        """Return whether one of these experts answers other inputs, probing it if need be."""
        now = time.monotonic()
        refusals = {call.error.signature for call in failed if not call.error.billed}
        self._proven = {words: when for words, when in self._proven.items() if when > now - PROOF_S}
        if any(map(_names_the_input, failed)) or refusals & self._proven.keys():
            return True
        if may_wait and not any(map(_has_worked_since, failed)):
            expert = min(failed, key=lambda call: call.expert.spec.meter.worst(0)).expert
            replica = min(expert.replicas, key=lambda replica: replica.health.failures)
            await self._probe_after(expert, replica, max(call.started for call in failed))
        if not any(map(_has_worked_since, failed)):
            return False
        if len(self._proven) < MAX_PROVEN:
            self._proven |= dict.fromkeys(refusals, now)
        return True

    async def _probe_after(self, expert: ReplicaSet, replica: Replica, since: float) -> None:
        """Requests that fail together share one probe."""
        for _ in range(2):  # one that is under way may have begun too early
            check = self._probes.get(replica, _NEVER)
            if check.due < since:
                check = self._probe_soon(expert, replica)
            if check.task and not check.task.done():
                await asyncio.wait([check.task])

    def _probe_soon(self, expert: ReplicaSet, replica: Replica) -> _Check:
        last = self._probes.get(replica, _NEVER)
        if _over(last) and replica.health.paid_probes < MAX_PAID_PROBES:
            due = max(time.monotonic(), last.due + PROBE_GAP_S)
            last = self._probes[replica] = _Check(due, _start(self._probe(expert, replica, due)))
        return last

    async def _probe(self, expert: ReplicaSet, replica: Replica, due: float) -> None:
        await asyncio.sleep(due - time.monotonic())
        item, health = expert.probe_input, replica.health
        meter, size = expert.spec.meter, Size.of(item)
        limit, cost = self._payer.probe_limit(), None
        try:
            if limit and not await limit.reserve(meter.worst(size.most_tokens) + expert.overrun):
                return
            started = time.monotonic()
            if (outcome := await _ask_once(expert, replica, item)) is None:
                return
            cost = meter.charge(outcome, size).cost
        finally:
            self._payer.probed(expert.name, cost, limit)
        if not isinstance(outcome, Failure):
            health.note_answer(started)
            return
        if outcome.billed:
            health.paid_probes += 1
        is_fair = (
            expert.control is not None or expert.spec.warm_up is not None or expert.failed_alone
        )
        if is_fair or not outcome.may_be_input:
            health.note_failure(outcome, on_probe=True)
        elif health.is_open:  # nothing is known that it should answer, so it keeps the benefit
            health.close()

    async def _ping(self, replica: Replica) -> None:
        started = time.monotonic()
        try:
            is_up = await asyncio.wait_for(replica.expert.is_up(), PING_WITHIN_S)
        except TimeoutError:
            if replica.busy:  # its calls may hold it up, and their own time limits judge it
                return
            is_up = False
        if replica.health.answered_at < started:
            replica.health.note_ping(is_up)


async def _ask_once(expert: ReplicaSet, replica: Replica, item: Input) -> Outcome | None:
    """Make a probe's call. None if no slot came free."""
    usual_s = max(expert.stall_s, STALL_TIMES * expert.control_s)
    ticket = Ticket(timeout_s=min(expert.spec.timeout_s, max(PROBE_WITHIN_S, usual_s)))
    if not (replica.take_slot() or await replica.wait_for_slot(ticket.timeout_s)):
        return None
    try:
        said = await replica.ask([item], None, ticket, math.inf)
    finally:
        replica.release()
    return said if isinstance(said, Failure) else expert.aligned(said[0])


def awaits_check(expert: ReplicaSet) -> bool:
    """Return whether it is down, and a ping or a probe may bring it back without a request."""
    healths = (replica.health for replica in expert.replicas)
    return expert.is_down and any(h.unreachable or h.paid_probes < MAX_PAID_PROBES for h in healths)


def _start(work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    return asyncio.create_task(work, context=Context())  # not that of the request that caused it


def _over(check: _Check) -> bool:
    return check.task is None or check.task.done()


def _names_the_input(failure: FailedCall) -> bool:
    """A server says "too long" of every input if its token cap is set too high."""
    error = failure.error
    return error.is_our_check or (error.certain and failure.expert.control is not None)


def _has_worked_since(failure: FailedCall) -> bool:
    return any(replica.health.worked_at > failure.started for replica in failure.expert.replicas)
