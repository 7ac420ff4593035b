"""The live calls of one step, with their retries.

Invariant: what is settled, plus a reservation for every call in flight or about to be retried, is
within `max_cost`. The planner saw to that for the first calls. A retry reuses its call's
reservation, so it must find the charge for the failed attempt in the money that nobody reserved.
"""

import asyncio
import logging
import math
import time

from experts.types import ExpertError, Input, Output
from foe_service.pool import Pool, Result
from foe_service.request import Attempt, Decision, Request

log = logging.getLogger(__name__)


class Wave:
    def __init__(self, pool: Pool, item: Input, request: Request, decision: Decision) -> None:
        self._pool = pool
        self._input = item
        self._request = request
        self._options = request.options_for(decision)
        self._until = time.monotonic() + request.time_left_ms / 1000
        self._retried = 0.0  # the charges for attempts that were followed by another
        # None stands for a call in flight.
        self._attempts: dict[int, list[Attempt | None]] = {k: [None] for k in decision.ask}

    async def ask(self, expert: int) -> None:
        name, attempts = self._request.offer.bundle.names[expert], self._attempts[expert]
        member = self._pool[name]
        while True:
            try:
                (result,) = await member.ask([self._input], self._options)
            except ExpertError as error:
                result = error
            attempts[-1] = attempt = self._settle(expert, result)
            if isinstance(result, Output):
                return
            log.warning("expert %s failed: %s", name, result)
            wait_s = member.spec.retry_in_s(result, len(attempts))
            if wait_s is None or not self._claim_retry(wait_s, attempt.cost):
                return
            await asyncio.sleep(wait_s)
            if time.monotonic() >= self._until:
                return
            attempts.append(None)

    def close(self) -> list[Attempt]:
        """Every attempt so far. Calls in flight are charged as failures, and none starts later."""
        self._until = -math.inf
        return [
            attempt or Attempt(expert, None, self._request.quote.charge(expert, None))
            for expert, attempts in self._attempts.items()
            for attempt in attempts
        ]

    def _settle(self, expert: int, result: Result) -> Attempt:
        quote = self._request.quote
        meter = quote.meters[expert]
        cost = meter.charge(result, quote.size)
        if cost > quote.reserve[expert] * (1 + 1e-9):
            name = self._request.offer.bundle.names[expert]
            log.warning(
                "%s cost %g, more than was reserved; that is reserved from now on", name, cost
            )
            self._request.offer.tariff.allow_for(expert, cost - meter.worst(quote.size))
        return Attempt(expert, result if isinstance(result, Output) else None, cost)

    def _claim_retry(self, wait_s: float, charged: float) -> bool:
        request = self._request
        if request.streamed or time.monotonic() + wait_s >= self._until:
            return False
        reserved = request.quote.reserve[list(self._attempts)].sum()
        if reserved + self._retried + charged > request.money_left:
            return False
        self._retried += charged
        return True
