"""Where one request's outputs come from: the live experts, or a record of what they said."""

import asyncio
import time
from collections.abc import Coroutine, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from experts.core.types import Input, Output
from foe_service.bundle.bundle import Bundle
from foe_service.engine.request import Attempt, Decision, Request
from foe_service.engine.round import CallRound
from foe_service.pool.monitor import FailedCall
from foe_service.pool.pool import Pool
from fuser.arrays import Bools, Floats

FINISHING_MS = 3  # of a deadline, kept back for fusing and replying

# Keeps alive the calls that missed a deadline: they run on, so that we learn how long they take.
_running: set[asyncio.Task[None]] = set()


class Executor(Protocol):
    """Supplies the outputs that the planner asks for."""

    def available(self) -> Bools: ...

    def latency_ms(self) -> Floats: ...

    def elapsed_ms(self) -> float: ...

    async def ask(self, request: Request, decision: Decision) -> list[Attempt]:
        """Ask them side by side. One that is late is charged, and has no output."""
        ...


@dataclass(slots=True)
class LiveExecutor:
    """Calls the experts."""

    bundle: Bundle
    pool: Pool
    input: Input
    uses_breakers: bool
    started: float = field(default_factory=time.monotonic)
    failures: list[FailedCall] = field(default_factory=list)
    down: list[str] = field(default_factory=list)  # when the request began

    def available(self) -> Bools:
        if self.uses_breakers:
            self.down = [name for name, replica_set in self.pool.items() if not replica_set.admits]
        pool, down = self.pool, self.down
        return np.array([e.name in pool and e.name not in down for e in self.bundle.profiles])

    def latency_ms(self) -> Floats:
        recent = {name: replica_set.latency_ms() for name, replica_set in self.pool.items()}
        return np.array([recent.get(e.name) or e.latency_ms or 0.0 for e in self.bundle.profiles])

    def overruns(self) -> list[float]:
        pool = self.pool
        return [pool[e.name].overrun if e.name in pool else 0.0 for e in self.bundle.profiles]

    def elapsed_ms(self) -> float:
        return (time.monotonic() - self.started) * 1000 + FINISHING_MS

    async def ask(self, request: Request, decision: Decision) -> list[Attempt]:
        call_round = CallRound(self.pool, self.input, request, decision, self.uses_breakers)
        try:
            if request.policy.deadline_ms is None and len(decision.ask) == 1:
                await call_round.ask(*decision.ask)
            else:
                await _side_by_side(map(call_round.ask, decision.ask), request.time_left_ms)
        except asyncio.CancelledError:
            request.absorb(call_round.close())  # what was started is owed, though nobody waits
            raise
        self.failures += call_round.failures
        return call_round.close()


async def _side_by_side(jobs: Iterable[Coroutine[Any, Any, None]], time_left_ms: float) -> None:
    calls = list(map(asyncio.create_task, jobs))
    _running.update(calls)
    for call in calls:
        call.add_done_callback(_running.discard)
    try:
        done, _ = await asyncio.wait(calls, timeout=min(time_left_ms / 1000, 1e6))
    except asyncio.CancelledError:
        for call in calls:
            call.cancel()
        raise
    for call in done:
        call.result()


@dataclass(slots=True)
class ReplayExecutor:
    """Time passes as the recorded latencies say, so that a replay is the same every time."""

    bundle: Bundle
    outputs: Mapping[str, Output | None]
    clock_ms: float = 0.0

    def available(self) -> Bools:
        return np.fromiter(map(self.outputs.__contains__, self.bundle.columns), bool)

    def latency_ms(self) -> Floats:
        return np.array([expert.latency_ms or 0.0 for expert in self.bundle.profiles])

    def elapsed_ms(self) -> float:
        return self.clock_ms

    async def ask(self, request: Request, decision: Decision) -> list[Attempt]:
        attempts, longest_ms = [], 0.0
        estimate, time_left_ms = request.estimate, request.time_left_ms
        for expert, level in decision.ask.items():
            output, cap = (
                self.outputs[self.bundle.columns[expert]],
                estimate.token_cap(expert, level),
            )
            # Only the count tells: a record's own `truncated` was no doing of this cap.
            is_cut = False
            if output and cap:
                is_cut = (output.output_tokens or 0) > cap
                output = estimate.meters[expert].cut_at(output, cap, estimate.size)
            if (took_ms := output.latency_ms if output else None) is None:
                took_ms = self.bundle.profiles[expert].latency_ms or 0.0
            cost, in_time = estimate.charge(expert, output, cap), took_ms <= time_left_ms
            attempt = Attempt(expert, output if in_time else None, cost, token_cap=cap)
            attempts.append(attempt.as_capped() if is_cut else attempt)
            longest_ms = max(longest_ms, took_ms)
        self.clock_ms += min(longest_ms, time_left_ms)
        return attempts
