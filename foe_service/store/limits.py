"""Hard limits on spend, shared by every process on a store.

Invariant: before a call starts, its worst case is committed to the store as reserved, and what is
spent and reserved in the period is within the limit. A reservation is released in the transaction
that records the real charge. So one that a killed process leaves behind still counts, until
an operator releases it.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import Future
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from datetime import date, timedelta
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
_ROOM = ", or has too little left for the most that a call may cost"
_PER = {"day": "a day", "month": "a month", "total": "in all"}


@dataclass(frozen=True)
class Cap:
    """A limit on what one key spends, or on what the whole gateway does."""

    key: str | None  # None for the whole gateway
    amount: float
    period: Period

    def since(self, day: str) -> str:
        """Return where the period of that day begins, in the order of days."""
        return {"day": day, "month": day[:7], "total": ""}[self.period]

    def resets_after(self, day: str) -> str | None:
        """Return the first day of the next period."""
        first = date.fromisoformat(day)
        next_month = (first.replace(day=1) + timedelta(31)).replace(day=1)
        later = {"day": first + timedelta(1), "month": next_month}.get(self.period)
        return later.isoformat() if later else None

    def refusal(self) -> LimitError:
        if self.key is None:  # with its amount, a key could work out what the others have spent
            return LimitError(f"the gateway has reached its overall limit{_ROOM}")
        limit = f"{self.amount:g} {_PER[self.period]}"
        return LimitError(f"the key {self.key!r} has reached its limit of {limit}{_ROOM}")


# By a cap's key: the calls of this process that borrow from it. What they hold is soon back.
Loans = defaultdict[str | None, list[asyncio.Event]]


@dataclass
class Reservation:
    """What one request, audit or probe holds under its caps. It is the `Limit` of its calls."""

    writer: Writer
    route: str
    key: str
    day: str  # on which it began
    caps: Sequence[Cap]
    loans: Loans = field(default_factory=lambda: defaultdict(list))
    refusal: LimitError | StoreError | None = None
    barred_by: Cap | None = None  # the last time that an amount did not fit
    _held: float = 0.0
    _free: float = 0.0  # of that, what no call has a claim on
    _released: bool = False

    async def reserve(self, amount: float) -> bool:
        own = min(self._free, amount)
        self._free -= own
        if own == amount and self._held:
            return True
        while True:
            earlier = {cap: self.loans[cap.key][:1] for cap in self.caps}
            if await self._take(amount - own) is not None:
                return True
            if self.refusal or self._released or not (cap := self.barred_by):
                return False
            if not (loans := earlier[cap] or self.loans[cap.key][:1]):
                self._free += own
                self.refusal = cap.refusal()
                return False
            await loans[0].wait()

    @asynccontextmanager
    async def borrow(self, amount: float) -> AsyncIterator[float]:
        """Hold as much of this amount as there is. If earlier loans hold it, wait for them."""
        loan, held = asyncio.Event(), None
        for cap in self.caps:
            self.loans[cap.key].append(loan)
        try:
            while not (self.refusal or self._released):
                first = {cap: self.loans[cap.key][0] for cap in self.caps}
                leads = [cap for cap in self.caps if first[cap] is loan]
                held = await self._take(amount, may_fall_short=leads)
                if held is not None or self.barred_by is None or self.barred_by in leads:
                    break
                await first[self.barred_by].wait()
            yield held or 0.0
            self._adjust(-(held or 0.0))  # if the call was given up, its charge takes over instead
        finally:
            for cap in self.caps:
                self.loans[cap.key].remove(loan)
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
        return Total(self.route, self.key, self.day, Measure.RESERVED, self.writer.name)

    def _adjust(self, amount: float) -> None:
        if amount and not self._released:
            self._held += amount
            self.writer.add({self._total: amount})

    async def _take(self, amount: float, may_fall_short: Sequence[Cap] = ()) -> float | None:
        """Reserve the amount in the store, or under some caps what is left. None if barred."""
        self.barred_by = None
        if not self._released:
            self.writer.holders.add(id(self))
        asked = self.writer.ask(partial(self._grant, amount, may_fall_short))
        try:
            async with asyncio.timeout(CHECK_WITHIN_S):
                granted = await asyncio.wrap_future(asked)
        except (TimeoutError, StoreError, asyncio.CancelledError) as error:
            asked.add_done_callback(self._give_back)
            if isinstance(error, asyncio.CancelledError):
                raise
            cause = "the store is out of reach, so the limit on spend cannot be checked"
            self.refusal = StoreError(cause)
            return None
        if self._released:  # the request has ended at its deadline
            self._give_back(asked)
            return None
        if isinstance(granted, Cap):
            self.barred_by = granted
            return None
        self._held += granted
        return granted

    def _grant(
        self, amount: float, may_fall_short: Sequence[Cap], transaction: Transaction
    ) -> float | Cap:
        """Return what is now reserved, or else the cap that bars it."""
        granted = amount
        for cap in self.caps:
            used = transaction.used(cap.key, cap.since(self.day))
            if used * ROUNDING >= cap.amount:  # then a free call is refused too
                return cap
            if cap in may_fall_short:
                granted = min(granted, cap.amount - used)
            elif used + amount > cap.amount * ROUNDING:
                return cap
        transaction.amounts[self._total] += granted
        return granted

    def _give_back(self, asked: Future[float | Cap]) -> None:
        granted = None if asked.cancelled() or asked.exception() else asked.result()
        if granted and not isinstance(granted, Cap):
            self.writer.add({self._total: -granted})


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
