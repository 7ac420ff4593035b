"""Where one request's outputs come from: the live experts, or a record of what they said."""

import asyncio
import logging
import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from experts.types import ExpertError, Input, Output, Price
from foe_service.bundle import Bundle
from foe_service.pool import Pool
from foe_service.request import Attempt
from fuser.arrays import Bools, Floats

log = logging.getLogger(__name__)

FINISHING_MS = 3  # of a deadline, kept back for fusing and replying

# Keeps alive the calls that missed a deadline: they run on, so that we learn how long they take.
_running: set[asyncio.Task[Attempt]] = set()


class Panel(Protocol):
    def available(self) -> Bools: ...

    def latency_ms(self) -> Floats: ...

    def elapsed_ms(self) -> float: ...

    async def ask(self, experts: list[int], time_left_ms: float) -> list[Attempt]:
        """Ask them side by side. One that is late is charged, and has no output."""
        ...


@dataclass(slots=True)
class LivePanel:
    bundle: Bundle
    pool: Pool
    input: Input
    started: float = field(default_factory=time.monotonic)

    def available(self) -> Bools:
        return np.array([name in self.pool for name in self.bundle.names])

    def latency_ms(self) -> Floats:
        recent = {name: member.latency_ms() for name, member in self.pool.items()}
        return np.array([recent.get(e.name) or e.latency_ms or 0.0 for e in self.bundle.experts])

    def elapsed_ms(self) -> float:
        return (time.monotonic() - self.started) * 1000 + FINISHING_MS

    async def ask(self, experts: list[int], time_left_ms: float) -> list[Attempt]:
        if time_left_ms == math.inf and len(experts) == 1:
            return [await self._attempt(experts[0])]
        calls = {expert: asyncio.create_task(self._attempt(expert)) for expert in experts}
        _running.update(calls.values())
        for call in calls.values():
            call.add_done_callback(_running.discard)
        await asyncio.wait(calls.values(), timeout=min(time_left_ms / 1000, 1e6))
        return [
            call.result() if call.done() else self._charged(k, None) for k, call in calls.items()
        ]

    async def _attempt(self, expert: int) -> Attempt:
        name = self.bundle.names[expert]
        try:
            (result,) = await self.pool[name].ask([self.input])
        except ExpertError as error:
            result = error
        if isinstance(result, Output):
            return self._charged(expert, result)
        log.warning("expert %s failed: %s", name, result)
        return self._charged(expert, None)

    def _charged(self, expert: int, output: Output | None) -> Attempt:
        return Attempt(expert, output, self.pool[self.bundle.names[expert]].spec.cost.of(output))


@dataclass(slots=True)
class RecordedPanel:
    """Time passes as the recorded latencies say, so that a replay is the same every time."""

    bundle: Bundle
    prices: Mapping[str, Price]
    outputs: Mapping[str, Output | None]
    clock_ms: float = 0.0

    def available(self) -> Bools:
        return np.array([name in self.outputs for name in self.bundle.names])

    def latency_ms(self) -> Floats:
        return np.array([expert.latency_ms or 0.0 for expert in self.bundle.experts])

    def elapsed_ms(self) -> float:
        return self.clock_ms

    async def ask(self, experts: list[int], time_left_ms: float) -> list[Attempt]:
        attempts, longest_ms = [], 0.0
        for expert in experts:
            profile = self.bundle.experts[expert]
            output = self.outputs[profile.name]
            took_ms = output.latency_ms if output else None
            took_ms = (profile.latency_ms or 0.0) if took_ms is None else took_ms
            cost = self.prices[profile.name].of(output)
            attempts.append(Attempt(expert, output if took_ms <= time_left_ms else None, cost))
            longest_ms = max(longest_ms, took_ms)
        self.clock_ms += min(longest_ms, time_left_ms)
        return attempts
