"""Hard limits on spend, shared by every process on a store.

Invariant: before a call starts, its worst case is committed to the store as reserved, and what is
spent and reserved in the period is within the limit. A reservation is released in the transaction
that records the real charge. So one that a killed process leaves behind still counts, until
an operator releases it.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncIterator
from concurrent.futures import Future
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial

from foe_service.config.settings import Period
from foe_service.core.constants import ROUNDING
from foe_service.core.errors import LimitError, StoreError
from foe_service.store.accounts import Amounts, Measure, Total, Transaction
from foe_service.store.database import Store
from foe_service.store.schema import totals, writers
from foe_service.store.writer import HEARTBEAT_S, Writer

CHECK_WITHIN_S = 5
SILENT_S = 5 * HEARTBEAT_S  # a process that holds reservations and writes nothing so long is dead
_PER = {"day": "a day", "month": "a month", "total": "in all"}


@dataclass
class Reservation:
    """What one request or audit holds of a limit. It is the `Limit` of its calls' accounts."""

    writer: Writer
    key: str
    day: str  # on which it began
    limit: float
    period: Period
    # The calls of this process that borrow from the same limit. What they hold is soon back.
    loans: list[asyncio.Event] = field(default_factory=list)
    refusal: LimitError | StoreError | None = None
    _held: float = 0.0
    _free: float = 0.0  # of that, what no call has a claim on
    _released: bool = False

    async def reserve(self, amount: float) -> bool:
        own = min(self._free, amount)
        self._free -= own
        if own == amount and self._held:
            return True
        while True:
            earlier = self.loans[:1]
            if await self._take(amount - own, amount - own) is not None:
                return True
            if self.refusal or self._released:
                return False
            earlier = earlier or self.loans[:1]
            if not earlier:
                self._free += own
                limit = f"{self.limit:g} {_PER[self.period]}"
                self.refusal = LimitError(f"the key {self.key!r} has reached its limit of {limit}")
                return False
            await earlier[0].wait()

    @asynccontextmanager
    async def borrow(self, amount: float) -> AsyncIterator[float]:
        """Hold as much of this amount as there is. If earlier loans hold it, wait for them."""
        loan, held = asyncio.Event(), None
        self.loans.append(loan)
        try:
            while held is None and not (self.refusal or self._released):
                first = self.loans[0]
                held = await self._take(0 if first is loan else amount, amount)
                if first is loan:
                    break
                if held is None:
                    await first.wait()
            yield held or 0.0
            self._adjust(-(held or 0.0))  # if the call was given up, its charge takes over instead
        finally:
            self.loans.remove(loan)
            loan.set()

    def settle(self, reserved: float, cost: float) -> None:
        left = self._free + reserved - cost
        self._free = max(left, 0)
        self._adjust(max(-left, 0))  # what it has spent of a loan stays held

    def release(self) -> Amounts:
        """Return what to write with the real charges."""
        self._released = True
        self.writer.holders.discard(id(self))
        return {self._total: -self._held}

    @property
    def _total(self) -> Total:
        return Total(self.key, self.day, Measure.RESERVED, self.writer.name)

    def _adjust(self, amount: float) -> None:
        if amount and not self._released:
            self._held += amount
            self.writer.add({self._total: amount})

    async def _take(self, least: float, most: float) -> float | None:
        """Reserve an amount between these in the store. None if not even the least fits."""
        if not self._released:
            self.writer.holders.add(id(self))
        asked = self.writer.ask(partial(self._grant, least, most))
        try:
            async with asyncio.timeout(CHECK_WITHIN_S):
                granted = await asyncio.wrap_future(asked)
        except (TimeoutError, StoreError, asyncio.CancelledError) as error:
            asked.add_done_callback(self._give_back)
            if isinstance(error, asyncio.CancelledError):
                raise
            cause = "the store is out of reach, so this key's limit cannot be checked"
            self.refusal = StoreError(cause)
            return None
        if self._released:  # the request has ended at its deadline
            self._give_back(asked)
            return None
        self._held += granted or 0.0
        return granted

    def _grant(self, least: float, most: float, transaction: Transaction) -> float | None:
        since = {"day": self.day, "month": self.day[:7], "total": ""}[self.period]
        used = transaction.used(self.key, since)
        is_spent = used * ROUNDING >= self.limit  # then a free call is refused too
        if is_spent or used + least > self.limit * ROUNDING:
            return None
        granted = max(least, min(most, self.limit - used))
        transaction.amounts[self._total] += granted
        return granted

    def _give_back(self, asked: Future[float | None]) -> None:
        if not asked.cancelled() and not asked.exception() and asked.result():
            self.writer.add({self._total: -(asked.result() or 0.0)})


def release_abandoned(store: Store) -> dict[str, float]:
    """Free the reservations of processes that have died. Returns the amounts, by key."""
    with store.reading() as connection:
        before = set(connection.execute(writers.select()))
    time.sleep(SILENT_S)
    with store.writing() as connection:
        alive = {name for name, _ in set(connection.execute(writers.select())) - before}
        abandoned = (totals.c.measure == Measure.RESERVED) & totals.c.expert.not_in(alive)
        released: dict[str, float] = defaultdict(float)
        for row in connection.execute(totals.select().where(abandoned)):
            released[row.key] += row.amount
        connection.execute(totals.delete().where(abandoned))
    return {key: amount for key, amount in released.items() if amount > 1e-9}
