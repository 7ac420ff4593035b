"""Hard limits on spend, shared by every process on a store.

Invariant: before a call starts, its worst case is committed to the store as reserved, and what is
spent and reserved in the period is within the limit. A reservation is released in the transaction
that records the real charge. So one that a killed process leaves behind still counts.
"""

import asyncio
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial

from foe_service.config.settings import Period
from foe_service.core.constants import ROUNDING
from foe_service.core.errors import LimitError, StoreError
from foe_service.store.accounts import Amounts, Measure, Total, Transaction
from foe_service.store.writer import Writer

CHECK_WITHIN_S = 5
_PER = {"day": "a day", "month": "a month", "total": "in all"}


@dataclass
class Reservation:
    """What one request or audit holds of a limit. It is the `Limit` of its calls' accounts."""

    writer: Writer
    key: str
    day: str  # on which it began
    limit: float
    period: Period
    refusal: LimitError | StoreError | None = None
    _held: float = 0.0
    _free: float = 0.0  # of that, what no call has a claim on
    _released: bool = False

    async def reserve(self, amount: float) -> bool:
        own = min(self._free, amount)
        self._free -= own
        if own == amount and self._held:
            return True
        asked = self.writer.ask(partial(self._grant, amount - own))
        try:
            async with asyncio.timeout(CHECK_WITHIN_S):
                is_granted = await asyncio.wrap_future(asked)
        except (TimeoutError, StoreError, asyncio.CancelledError) as error:
            asked.add_done_callback(partial(self._give_back, amount - own))
            if isinstance(error, asyncio.CancelledError):
                raise
            cause = "the store is out of reach, so this key's limit cannot be checked"
            self.refusal = StoreError(cause)
            return False
        if self._released:  # the request has ended at its deadline
            self._give_back(amount - own, asked)
            return False
        if is_granted:
            self._held += amount - own
        else:
            self._free += own
            self.refusal = LimitError(
                f"the key {self.key!r} has reached its limit of {self.limit:g} {_PER[self.period]}"
            )
        return is_granted

    def settle(self, reserved: float, cost: float) -> None:
        self._free = max(self._free + reserved - cost, 0)

    def release(self) -> Amounts:
        """End the reservation, and return the amounts to write with the real charges."""
        self._released = True
        return {self._total: -self._held}

    @property
    def _total(self) -> Total:
        return Total(self.key, self.day, Measure.RESERVED)

    def _grant(self, amount: float, transaction: Transaction) -> bool:
        since = {"day": self.day, "month": self.day[:7], "total": ""}[self.period]
        used = transaction.used(self.key, since)
        # Once nothing is left, a free call is refused too.
        fits = used + amount <= self.limit * ROUNDING and used * ROUNDING < self.limit
        if fits:
            transaction.amounts[self._total] += amount
        return fits

    def _give_back(self, amount: float, asked: Future[bool]) -> None:
        if not asked.cancelled() and not asked.exception() and asked.result():
            self.writer.add({self._total: -amount})
