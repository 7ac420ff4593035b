"""Where one request's outputs come from: the live experts, or a record of what they said."""

import asyncio
import logging
import math
import time
from collections.abc import Coroutine, Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Any, Protocol

import numpy as np

from experts.core.calls import Call
from experts.core.chat import Update
from experts.core.expert import Ticket
from experts.core.types import Output
from foe_service.engine.request import Attempt, Decision, State
from foe_service.engine.route import Route
from foe_service.pool.monitor import FailedCall
from foe_service.pool.payment import Account, Receipt, paid_attempts
from fuser.arrays import Bools, Floats

log = logging.getLogger(__name__)

FINISHING_MS = 3  # of a deadline, kept back for fusing and replying

# Keeps alive the calls that missed a deadline: they run on, so that we learn how long they take.
_running: set[asyncio.Task[None]] = set()


class Executor(Protocol):
    """Supplies the outputs that a route asks for. Arrays are by column of its calls."""

    def available(self, able: Bools) -> Bools: ...

    def latency_ms(self) -> Floats: ...

    def elapsed_ms(self) -> float: ...

    async def ask(self, state: State, decision: Decision) -> list[Attempt]:
        """Make the calls side by side. One that is late is charged, and has no output."""
        ...


@dataclass(slots=True)
class LiveExecutor:
    """Calls the experts."""

    route: Route
    uses_breakers: bool
    started: float = field(default_factory=time.monotonic)
    failures: list[FailedCall] = field(default_factory=list)
    down: list[str] = field(default_factory=list)  # when the request began

    def available(self, able: Bools) -> Bools:
        pool = self.route.pool
        if self.uses_breakers:
            self.down = [name for name, expert in pool.items() if not expert.admits]
        calls = self.route.calls
        if self.down and all(call.expert in self.down for call in compress(calls, able)):
            # With nobody else to ask, missed pings are no reason not to try.
            self.down = [name for name in self.down if not pool[name].misses_pings]
            self.uses_breakers = False
        return able & [call.expert in pool and call.expert not in self.down for call in calls]

    def latency_ms(self) -> Floats:
        recent = {name: expert.latency_ms() for name, expert in self.route.pool.items()}
        return _latencies(self.route, recent)

    def elapsed_ms(self) -> float:
        return (time.monotonic() - self.started) * 1000 + FINISHING_MS

    async def ask(self, state: State, decision: Decision) -> list[Attempt]:
        step = _LiveStep(self, state, decision)
        try:
            if state.request.policy.deadline_ms is None and len(decision.ask) == 1:
                await step.ask(decision.ask[0])
            else:
                await _side_by_side(map(step.ask, decision.ask), state.time_left_ms)
        except asyncio.CancelledError:
            state.absorb(step.close())  # what was started is owed, though nobody waits
            raise
        self.failures += step.failures
        return step.close()


class _LiveStep:
    """The live calls of one decision, paid for out of what is left of `max_cost`."""

    def __init__(self, executor: LiveExecutor, state: State, decision: Decision) -> None:
        self.failures: list[FailedCall] = []
        self._route, self._state = executor.route, state
        self._account = Account(state.money_left, state.limit)
        if state.money_left < math.inf:
            reserved = sum(map(state.terms.reserve, decision.ask))
            self._account.spare = (state.money_left - reserved) / len(decision.ask)
        start_by = time.monotonic() + state.time_left_ms / 1000
        self._tickets = {call: Ticket(start_by, executor.uses_breakers) for call in decision.ask}
        self._attempts: dict[Call, list[Attempt]] = {call: [] for call in decision.ask}
        self._options = options = state.terms.options
        self._held: list[Update] = []  # the events of a reply that has said nothing yet
        if options and options.on_update:
            # A reply goes straight to the caller only if it is sure to be the answer.
            is_text = options.is_direct or self._route.config.settings.takes_any_text
            self._send = options.on_update
            relay = self._relay if decision.final and is_text else None
            self._options = replace(options, on_update=relay)

    async def ask(self, call: Call) -> None:
        expert, priced = self._route.pool[call.expert], self._state.priced(call)
        ticket, options = self._tickets[call], self._route.options_for(call, self._options)
        async for (receipt,) in paid_attempts(expert, [priced], self._account, ticket, options):
            self._held = []
            self._note(call, receipt)

    def _note(self, call: Call, receipt: Receipt) -> None:
        outcome = receipt.outcome
        attempt = Attempt(call, None, receipt.cost, receipt.is_estimated, receipt.took_s)
        attempt.doubt = receipt.doubt
        if receipt.is_overrun:
            message = "%s cost %g, more than was reserved; that is reserved from now on"
            log.warning(message, call.expert, receipt.cost)
        if isinstance(outcome, Output):
            attempt.output, attempt.is_cut_by_limit = outcome, receipt.is_cut_by_limit
            self._attempts[call].append(attempt.as_capped())
            return
        log.warning("expert %s failed (%s): %s", call.expert, outcome.fault, outcome.summary)
        self.failures.append(FailedCall(self._route.pool[call.expert], outcome, receipt.started))
        if outcome.billed or not receipt.retried:
            attempt.failure, attempt.ran = outcome, outcome.billed
            self._attempts[call].append(attempt)

    def close(self) -> list[Attempt]:
        """Return every attempt so far. Running calls are charged, and none starts later."""
        attempts = []
        for call, ticket in self._tickets.items():
            ticket.cancel()
            attempts += self._attempts[call]
            if ticket.started is not None and not ticket.queued:
                took_s = time.monotonic() - ticket.started
                written = self._route.pool[call.expert].written_by(ticket)
                cost, is_estimated = self._state.charge(call, None, written)
                attempts.append(
                    Attempt(call, None, min(cost, ticket.max_cost), is_estimated, took_s)
                )
            elif not self._attempts[call]:
                attempts.append(Attempt(call, None, 0.0, ran=False))
        return attempts

    def _relay(self, update: Update) -> None:
        """Pass an event on. Until the reply says something, another can still take its place."""
        self._held.append(update)
        if not self._state.streamed:
            if not (update.pieces or (self._options and self._options.is_direct)):
                return
            self._state.streamed = True
            for ticket in self._tickets.values():
                ticket.cancel()
        for held in self._held:
            self._send(held)
        self._held = []


async def _side_by_side(jobs: Iterable[Coroutine[Any, Any, None]], time_left_ms: float) -> None:
    tasks = list(map(asyncio.create_task, jobs))
    _running.update(tasks)
    for task in tasks:
        task.add_done_callback(_running.discard)
    try:
        done, _ = await asyncio.wait(tasks, timeout=min(time_left_ms / 1000, 1e6))
    except asyncio.CancelledError:
        for task in tasks:
            task.cancel()
        raise
    for task in done:
        task.result()


@dataclass(slots=True)
class ReplayExecutor:
    """Gives recorded outputs. Time passes as their latencies say, so a replay never varies."""

    route: Route
    outputs: Mapping[str, Output | None]
    clock_ms: float = 0.0

    def available(self, able: Bools) -> Bools:
        names, bundle = self.route.calls.names, self.route.bundle
        asked = np.fromiter(map(self.outputs.__contains__, names), bool)
        if bundle and bundle.roster.reads:
            answered = [bool(output and output.usable) for output in map(self.outputs.get, names)]
            asked = bundle.roster.with_stranded(asked, np.array(answered))
        return able & asked

    def latency_ms(self) -> Floats:
        return _latencies(self.route, {})

    def elapsed_ms(self) -> float:
        return self.clock_ms

    async def ask(self, state: State, decision: Decision) -> list[Attempt]:
        attempts = [self._attempt(state, call) for call in decision.ask]
        longest_ms = max(attempt.took_s for attempt in attempts) * 1000
        self.clock_ms += min(longest_ms, state.time_left_ms)
        return attempts

    def _attempt(self, state: State, call: Call) -> Attempt:
        terms, output = state.terms, self.outputs[call.name]
        # Only the count tells: a record's own `truncated` was no doing of this cap.
        is_cut = False
        if output and call.token_cap and (output.output_tokens or 0) > call.token_cap:
            is_cut = True
            output = terms.meter(call).cut_at(output, call.token_cap, terms.estimate.size)
        took_ms = output.latency_ms if output else None
        if took_ms is None:
            took_ms = self.route.profiles[call.expert].latency_ms or 0.0
        arrived = output if took_ms <= state.time_left_ms else None
        cost, is_estimated = state.charge(call, output)
        turn = state.request.turn
        if turn and turn.is_behind(call.expert):  # the record's own cache is not this replay's
            cost = max(cost + terms.estimate.beyond(terms.calls.column(call), output), 0)
        attempt = Attempt(call, arrived, cost, is_estimated, took_ms / 1000)
        return attempt.as_capped() if is_cut else attempt


def _latencies(route: Route, recent: Mapping[str, float | None]) -> Floats:
    """Return each column's latency: as it has been lately, or else in training."""
    experts = [call.expert for call in route.calls]
    return np.array([recent.get(e) or route.profiles[e].latency_ms or 0.0 for e in experts])
