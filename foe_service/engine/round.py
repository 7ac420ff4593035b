"""The live calls of one step, with their retries.

Invariant: what is settled, plus a reservation for every call in flight or about to be retried, is
within `max_cost`. The planner saw to that for the first calls. A retry reuses its call's
reservation, so it must find the charge for the failed attempt in the money that nobody reserved.
A call that never starts, for want of a place or because its breaker has opened, costs nothing.
"""

import asyncio
import logging
import math
import time

from experts.core.types import ExpertError, Input, OutageError, Output
from foe_service.engine.request import Attempt, Decision, Request
from foe_service.pool.pool import Outcome, Pool, ReplicaSet
from foe_service.pool.replica import Replica

log = logging.getLogger(__name__)

MISFIT = "its output does not fit the task or the labels; `foe check` shows how"


class CallRound:
    def __init__(
        self, pool: Pool, item: Input, request: Request, decision: Decision, heeds_breakers: bool
    ) -> None:
        # Who failed in a way that the input may have caused, and when that call began.
        self.suspects: list[tuple[ReplicaSet, float]] = []
        self._pool = pool
        self._heeds_breakers = heeds_breakers
        self._input = item
        self._request = request
        self._options = request.options_for(decision)
        self._until = time.monotonic() + request.time_left_ms / 1000
        self._retried = 0.0  # the charges for attempts that were followed by another
        self._attempts: dict[int, list[Attempt]] = {expert: [] for expert in decision.ask}
        self._in_flight: dict[int, float] = {}  # when each call started

    async def ask(self, expert: int) -> None:
        replica_set = self._pool[self._request.resolver.bundle.names[expert]]
        attempts = self._attempts[expert]
        while (result := await self._call(expert, replica_set)) is not None:
            started = self._in_flight[expert]
            attempts.append(attempt := self._settle(expert, result))
            if isinstance(result, Output):
                return
            cause = result.summary if isinstance(result, ExpertError) else MISFIT
            log.warning("expert %s failed: %s", replica_set.name, cause)
            if not isinstance(result, OutageError):
                self.suspects.append((replica_set, started))
            wait_s = replica_set.spec.retry_in_s(result, len(attempts))
            if wait_s is None or not self._claim_retry(wait_s, attempt.cost):
                return
            await asyncio.sleep(wait_s)

    def close(self) -> list[Attempt]:
        """Every attempt so far. Calls in flight are charged as failures, and none starts later."""
        self._until = -math.inf
        attempts = []
        for expert, settled in self._attempts.items():
            attempts += settled
            if expert in self._in_flight:
                cost = self._request.estimate.charge(expert, None)
                attempts.append(
                    Attempt(expert, None, cost, time.monotonic() - self._in_flight[expert])
                )
        return attempts

    async def _call(self, expert: int, replica_set: ReplicaSet) -> Outcome | None:
        def may_start(replica: Replica) -> bool:
            is_out = self._heeds_breakers and not replica.breaker.admits
            if is_out or time.monotonic() >= self._until:
                return False
            self._in_flight.setdefault(expert, time.monotonic())
            return True

        wait_s = min(replica_set.spec.timeout_s, max(self._until - time.monotonic(), 0))
        try:
            results = await replica_set.ask([self._input], self._options, may_start, wait_s)
        except ExpertError as error:
            return error
        return results[0] if results else None

    def _settle(self, expert: int, result: Outcome) -> Attempt:
        estimate = self._request.estimate
        meter = estimate.meters[expert]
        cost = meter.charge(result, estimate.size)
        if cost > estimate.reserve[expert] * (1 + 1e-9):
            name = self._request.resolver.bundle.names[expert]
            log.warning(
                "%s cost %g, more than was reserved; that is reserved from now on", name, cost
            )
            self._request.resolver.cost_model.allow_for(expert, cost - meter.worst(estimate.size))
        took_s = time.monotonic() - self._in_flight.pop(expert)
        return Attempt(expert, result if isinstance(result, Output) else None, cost, took_s)

    def _claim_retry(self, wait_s: float, charged: float) -> bool:
        request = self._request
        if request.streamed or time.monotonic() + wait_s >= self._until:
            return False
        reserved = request.estimate.reserve[list(self._attempts)].sum()
        if reserved + self._retried + charged > request.money_left:
            return False
        self._retried += charged
        return True
