"""Audits: running them after the reply and under their cap, and storing what they find."""

import asyncio
import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable, Collection
from contextvars import Context
from dataclasses import dataclass, field
from functools import partial

from foe_service.core.errors import LimitError
from foe_service.engine.request import Caller, Result
from foe_service.engine.runtime import Runtime
from foe_service.monitoring.calls import AuditCalls
from foe_service.monitoring.entries import record_of
from foe_service.monitoring.readings import Audit, Expectations
from foe_service.store.accounts import AUDITS, Amounts, Measure, Total, day_of
from foe_service.store.events import add_readings
from foe_service.store.limits import Reservation
from foe_service.store.requests import set_audited
from foe_service.store.writer import Writer

log = logging.getLogger(__name__)

AT_ONCE, MAX_WAITING = 32, 2000
FINISH_WITHIN_S, REMIND_S = 10, 600
SKIPPED = {
    "capped": "Audits are skipped, since they have reached --audit-max-spend for today",
    "unchecked": "Audits are skipped, since the store is out of reach and their cap is kept there",
    "unjudged": "An audit is of no use, since the judge has failed",
    "busy": "Audits are skipped, since the experts have no time to spare for them",
}


@dataclass
class Auditor:
    """Runs audits in the background, on the slots that requests leave free."""

    writer: Writer
    max_spend: float | None  # for each day
    keeps_inputs: bool
    on_audit: Callable[[str], None]  # takes how it ended
    on_spend: Callable[[str, float], None]
    degraded: Collection[str] = ()
    _tasks: set[asyncio.Task[None]] = field(default_factory=set)
    _turns: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(AT_ONCE))
    _queues: dict[str, asyncio.Lock] = field(default_factory=lambda: defaultdict(asyncio.Lock))
    _expectations: Expectations | None = None
    _reminded: dict[str, float] = field(default_factory=dict)

    def submit(self, runtime: Runtime, result: Result, caller: Caller) -> None:
        if len(self._tasks) >= MAX_WAITING:
            self._skip("busy")
            return
        task = asyncio.create_task(self._run(runtime, result, caller), context=Context())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def close(self) -> None:
        if self._tasks and (left := (await asyncio.wait(self._tasks, timeout=FINISH_WITHIN_S))[1]):
            log.warning("%d audits are given up, since the server is stopping", len(left))
            for task in left:
                task.cancel()
            await asyncio.wait(left)

    def _skip(self, why: str) -> None:
        self.on_audit(why)
        if time.monotonic() > self._reminded.get(why, -math.inf) + REMIND_S:
            self._reminded[why] = time.monotonic()
            log.warning(SKIPPED[why])

    async def _run(self, runtime: Runtime, result: Result, caller: Caller) -> None:
        async with self._turns:
            day, limit = day_of(time.time()), None
            if self.max_spend is not None:
                limit = Reservation(self.writer, AUDITS, day, self.max_spend, "day")
            calls = AuditCalls(limit, self._queues)
            try:
                if (outputs := await calls.complete(runtime, result)) is None:
                    if not (refusal := limit and limit.refusal):
                        return self._skip("unjudged")
                    return self._skip("capped" if isinstance(refusal, LimitError) else "unchecked")
                config = runtime.config
                audit = Audit(result, outputs, config.reference, self.degraded, config.plain_parser)
                self._write(runtime, audit, caller)
                self.on_audit("done")
            except Exception:
                log.exception("An audit has failed")
            finally:  # a call that was given up is still owed
                amounts: Amounts = limit.release() if limit else {}
                for name, cost in calls.spend().items():
                    amounts[Total(AUDITS, day, Measure.SPEND, name)] = cost
                    self.on_spend(name, cost)
                self.writer.add(amounts)

    def _write(self, runtime: Runtime, audit: Audit, caller: Caller) -> None:
        record = None
        if self.keeps_inputs:
            more = {"degraded": sorted(self.degraded)} if self.degraded else {}
            answer = audit.result.answer["output"]
            record = record_of(audit.request, answer, audit.outputs, runtime.fingerprints, **more)
        self.writer.change(partial(set_audited, caller.request_id, record), len(record or ""))
        if audit.agreement is not None:
            total = partial(Total, caller.key, day_of(caller.time))
            self.writer.add({total(Measure.AUDITED): 1, total(Measure.AGREEMENT): audit.agreement})
        if runtime.bundle.is_trained:
            if not self._expectations or self._expectations.bundle is not runtime.bundle:
                self._expectations = Expectations(runtime.bundle)
            readings = self._expectations.readings(audit)
            self.writer.change(lambda transaction: add_readings(transaction.connection, readings))
