"""A gateway's side of the store: it is told of each finished request, and of what has changed."""

import asyncio
import logging
import math
import random
import time
from collections import defaultdict
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

import anyio
from sqlalchemy import Connection

from foe_service.config.settings import Key
from foe_service.core.errors import StoreError
from foe_service.core.inputs import digest
from foe_service.engine.request import Result, State
from foe_service.engine.route import Route
from foe_service.monitoring.auditor import Auditor
from foe_service.monitoring.entries import amounts_of, outputs_of, record_of
from foe_service.store import schema
from foe_service.store.accounts import DAY_S, PROBES, Measure, Total, day_of
from foe_service.store.events import Alarm, note_bundle, note_currency, raised_alarms
from foe_service.store.expiry import delete_before
from foe_service.store.histories import find_histories
from foe_service.store.limits import Reservation
from foe_service.store.writer import Writer

log = logging.getLogger(__name__)

T = TypeVar("T")

DELETE_EVERY_S = 600
FIND_WITHIN_S, MAX_LOOKUPS = 0.1, 32

in_background = partial(anyio.to_thread.run_sync, abandon_on_cancel=True)  # the store may hang


@dataclass
class Recorder:
    """Hands requests to the writer. A request waits for the store only to find its history."""

    writer: Writer
    auditor: Auditor
    audit_share: float
    keeps_inputs: bool
    keep_days: float | None
    _lookups: set[asyncio.Future[dict[str, str]]] = field(default_factory=set)
    _loans: dict[str, list[asyncio.Event]] = field(default_factory=lambda: defaultdict(list))

    def __post_init__(self) -> None:
        self.take_alarms(self.read_now(raised_alarms))

    @property
    def alarms(self) -> dict[Alarm, float]:
        return self.auditor.alarms

    @property
    def store_name(self) -> str:
        return self.writer.store.address.name

    def reservation(self, name: str, key: Key | None, now: float) -> Reservation | None:
        if key is None or key.limit is None:
            return None
        return Reservation(self.writer, name, day_of(now), key.limit, key.period, self._loans[name])

    def finished(self, route: Route, state: State, result: Result | None) -> None:
        """Store a request, and perhaps audit it. `result` is None if the caller hung up."""
        caller = state.request.caller
        if caller is None:
            return
        limit = caller.limit if isinstance(caller.limit, Reservation) else None
        released = limit.release() if limit else {}
        if limit and limit.refusal and not any(attempt.ran for attempt in state.attempts):
            self.writer.add(released)
            return
        record = None
        if self.keeps_inputs:
            answer = result.answer["output"] if result else None
            record = record_of(state, answer, outputs_of(state), route.fingerprints)
        row = {
            "id": caller.request_id,
            "time": caller.time,
            "key": caller.key,
            "bundle": route.checksum,
            "cost": state.spent,
            "audited": False,
            "record": record,
        }
        self.writer.add(
            amounts_of(state, route.baseline, caller.key, day_of(caller.time)) | released, row
        )
        if result and state.outputs and _draw_for(state) < self.audit_share:
            self.auditor.submit(route, result, caller)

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

    def probed(self, name: str, cost: float) -> None:
        self.writer.add({Total(PROBES, day_of(time.time()), Measure.SPEND, name): cost})

    def took_up(self, checksum: str | None, currency: str | None) -> None:
        if currency:
            self.writer.change(lambda transaction: note_currency(transaction.connection, currency))
        self.writer.change(lambda transaction: note_bundle(transaction.connection, checksum))

    def read_now(self, question: Callable[[Connection], T]) -> T:
        with self.writer.store.reading() as connection:
            return question(connection)

    async def read(self, question: Callable[[Connection], T]) -> T:
        return await in_background(self.read_now, question)

    def take_alarms(self, alarms: dict[Alarm, float]) -> None:
        """Take those that now stand in the store, whichever process raised them."""
        for alarm in alarms.keys() - self.alarms.keys():
            log.warning("Alarm: %s", alarm.message())
        for alarm in self.alarms.keys() - alarms.keys():
            log.info("Alarm cleared: %s", alarm.message(raised=False))
        self.auditor.alarms = alarms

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
        await self.auditor.close()
        await asyncio.to_thread(self.writer.close)


def _draw_for(state: State) -> float:
    """Draw a number from [0, 1), the same for a whole conversation.

    Its turns can then be replayed in order, and the audits' own calls find their caches warm.
    """
    turn = state.request.turn
    return int.from_bytes(digest(turn.history.root)[:6]) / 2**48 if turn else random.random()
