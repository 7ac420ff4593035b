"""A gateway's side of the store: it is told of each finished request, and of what has changed."""

import asyncio
import logging
import math
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import anyio
from sqlalchemy import Connection, Row

from foe_service.core.errors import StoreError
from foe_service.engine.request import Caller, Result, State
from foe_service.engine.route import Route
from foe_service.monitoring.entries import amounts_of, calls_of, outputs_of, record_of
from foe_service.pool.payment import Limit
from foe_service.store import schema
from foe_service.store.accounts import DAY_S, PROBES, Amounts, Measure, Total, Transaction, day_of
from foe_service.store.events import note_bundle, note_currency
from foe_service.store.expiry import delete_before
from foe_service.store.histories import find_histories
from foe_service.store.limits import Cap, Loans, Reservation
from foe_service.store.requests import find_request
from foe_service.store.writer import GATHER_S, Writer

log = logging.getLogger(__name__)

T = TypeVar("T")

DELETE_EVERY_S = 600
FIND_WITHIN_S, MAX_LOOKUPS = 0.1, 32  # for histories
USE_WITHIN_S, CATCH_UP_S = 8, 0.5
FIND_TRIES = 8
LATELY_S = 300

in_background = partial(anyio.to_thread.run_sync, abandon_on_cancel=True)  # the store may hang


@dataclass
class Recorder:
    """Hands requests to the writer. A request waits for the store only to find its history."""

    writer: Writer
    keeps_inputs: bool
    keep_days: float | None
    overall: Cap | None = None  # it changes with the gateway's config
    _barred_at: dict[Cap, float] = field(default_factory=dict)  # when each last refused a call
    _lookups: set[asyncio.Future[dict[str, str]]] = field(default_factory=set)
    _loans: Loans = field(default_factory=lambda: defaultdict(list))

    @property
    def is_limited(self) -> bool:
        """Whether the overall limit has lately refused a call of this process."""
        barred_at = self._barred_at.get(self.overall, -math.inf) if self.overall else -math.inf
        return time.monotonic() < barred_at + LATELY_S

    def reservation(self, route: str, key: str, now: float, own: Cap | None) -> Reservation | None:
        """Return what a key's calls are reserved under, if it has a cap or the gateway has."""
        if not (caps := [cap for cap in (own, self.overall) if cap]):
            return None
        return Reservation(self.writer, route, key, day_of(now), caps, self._loans)

    def finished(self, route: Route, state: State, result: Result | None, caller: Caller) -> None:
        """Store a request. `result` is None if the caller hung up."""
        limit, released = caller.limit, _released(caller.limit)
        if isinstance(limit, Reservation) and limit.refusal and limit.barred_by:
            self._barred_at[limit.barred_by] = time.monotonic()
        if limit and limit.refusal and not any(attempt.ran for attempt in state.attempts):
            self.writer.add(released)
            return
        answer, record = result.answer if result else {}, None
        if self.keeps_inputs:
            record = record_of(state, answer.get("output"), outputs_of(state), route.fingerprints)
        row = {
            "id": caller.request_id,
            "time": caller.time,
            "route": caller.route,
            "key": caller.key,
            "conversation": schema.conversation_digest(state.request.conversation),
            "bundle": route.checksum,
            "cost": state.spent,
            "confidence": answer.get("confidence"),
            "calls": calls_of(state),
            "audited": False,
            "record": record,
        }
        self.writer.add(amounts_of(state, route.baseline, caller) | released, row)

    async def find_histories(self, digests: Collection[str]) -> dict[str, str]:
        """Look in the store, unless it is slow or down: a turn is then priced as a first one."""
        if self.writer.failure or len(self._lookups) >= MAX_LOOKUPS:
            return {}
        lookup = asyncio.create_task(self._find(digests))
        self._lookups.add(lookup)
        lookup.add_done_callback(self._lookups.discard)
        await asyncio.wait([lookup], timeout=FIND_WITHIN_S)
        return lookup.result() if lookup.done() else {}

    async def _find(self, digests: Collection[str]) -> dict[str, str]:
        with suppress(StoreError):
            return await self.read(partial(find_histories, digests))
        return {}

    def file_history(self, digest: str, history: str, is_final: bool) -> None:
        self.writer.file(digest, history, is_urgent=is_final)

    def probed(self, route: str, name: str, cost: float, limit: Limit | None) -> None:
        spend = Total(route, PROBES, day_of(time.time()), Measure.SPEND, name)
        self.writer.add({spend: cost} | _released(limit))

    def took_up(self, name: str, route: Route) -> None:
        checksum = route.checksum
        if currency := route.config.settings.currency:
            self.writer.change(lambda transaction: note_currency(transaction.connection, currency))
        self.writer.change(lambda transaction: note_bundle(transaction.connection, name, checksum))

    def read_now(self, question: Callable[[Connection], T]) -> T:
        with self.writer.store.reading() as connection:
            return question(connection)

    async def read(self, question: Callable[[Connection], T]) -> T:
        return await in_background(self.read_now, question)

    async def read_latest(self, question: Callable[[Connection], T]) -> T:
        """Read once this process has written what it holds, which a caller may be looking for."""
        if self.writer.waiting and not self.writer.failure:
            with suppress(StoreError):
                await self.commit(lambda _: None, CATCH_UP_S)
        return await for_callers(self.read(question))

    async def commit(self, change: Callable[[Transaction], T], within_s: float = USE_WITHIN_S) -> T:
        """Run a change after all that is waiting, and return its result once it is committed."""
        return await for_callers(asyncio.wrap_future(self.writer.ask(change)), within_s)

    async def find(self, id: str, key: str | None) -> Row[Any] | None:
        """Find a key's request, which another process may be about to write."""
        for _ in range(FIND_TRIES):
            if row := await self.read_latest(lambda connection: find_request(connection, id, key)):
                return row
            await asyncio.sleep(GATHER_S)
        return None

    async def delete_old_traffic(self) -> None:
        keep_s = math.inf if self.keep_days is None else self.keep_days * DAY_S
        while True:
            try:
                await in_background(self._delete_older_than, keep_s)
            except StoreError as error:
                log.error("Old traffic could not be deleted, and will be tried again: %s", error)
            await asyncio.sleep(1)
            due = time.monotonic() + min(DELETE_EVERY_S, keep_s / 2) - 1
            while time.monotonic() < due and not (self.keep_days and self._is_full):
                await asyncio.sleep(1)

    @property
    def _is_full(self) -> bool:
        return "full" in (self.writer.failure or "")

    def _delete_older_than(self, keep_s: float) -> None:
        store, now = self.writer.store, time.time()
        if self.keep_days is not None:
            delete_before(store, schema.requests, now - keep_s)
            store.forget_deleted()
        delete_before(store, schema.histories, now - min(keep_s, DAY_S))

    async def close(self) -> None:
        await asyncio.to_thread(self.writer.close)


async def for_callers(use: Awaitable[T], within_s: float = USE_WITHIN_S) -> T:
    """Wait for a use of the store, but not for long. Its own errors name it, and are not shown."""
    try:
        async with asyncio.timeout(within_s):
            return await use
    except (TimeoutError, StoreError):
        raise StoreError("the store is out of reach; try again later") from None


def _released(limit: Limit | None) -> Amounts:
    return limit.release() if isinstance(limit, Reservation) else {}
