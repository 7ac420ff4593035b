"""Audits: asking the other experts after the reply, under a cap, and storing what they say."""

import asyncio
import logging
import math
import random
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from contextvars import Context
from dataclasses import dataclass, field, replace
from functools import partial

from experts.chat.common import without
from experts.core.expert import Ticket
from experts.core.meter import Size
from experts.core.types import Input, Options, Output
from foe_service.config.abilities import able_experts
from foe_service.core.errors import InputError, LimitError
from foe_service.data.judging import cases_in, judged, judges_agreement
from foe_service.data.records import Record
from foe_service.engine.request import Caller, Result
from foe_service.engine.route import Route
from foe_service.monitoring.entries import outputs_of, record_of
from foe_service.monitoring.readings import Audit, Expectations
from foe_service.pool.payment import Account, Limit, PricedInput, paid_attempts
from foe_service.pool.pool import ReplicaSet
from foe_service.store.accounts import AUDITS, Amounts, Measure, Total, day_of
from foe_service.store.events import add_readings
from foe_service.store.limits import Reservation
from foe_service.store.requests import set_audited
from foe_service.store.writer import Writer

log = logging.getLogger(__name__)

LOOK_EVERY_S = 0.01

AT_ONCE, MAX_WAITING = 32, 2000
FINISH_WITHIN_S, REMIND_S = 10, 600
SKIPPED = {
    "capped": "Audits are skipped, since they have reached --audit-max-spend for today",
    "unchecked": "Audits are skipped, since the store is out of reach and their cap is kept there",
    "unjudged": "An audit is of no use, since the judge has failed",
    "busy": "Audits are skipped, since the experts have no time to spare for them",
}


@dataclass
class AuditCalls:
    """The calls of one audit: to the experts that its request left out, and then to the judge."""

    limit: Limit | None
    queues: Mapping[str, asyncio.Lock]  # by expert: audits wait their turn for a spare slot
    _accounts: list[tuple[str, Account]] = field(default_factory=list)

    async def complete(self, route: Route, result: Result) -> dict[str, Output] | None:
        """Return every output that can be had, or None if the limit or the judge prevents it."""
        state, config, pool = result.state, route.config, route.started
        item, outputs = state.request.input or "", outputs_of(state)
        try:
            able, options, _ = able_experts(config, pool, _unstreamed(state.request.options))
        except InputError:  # only a gateway with no bundle takes this chat
            able, options = [], None
        wanted = {name: config.calls[name] for name in able if name not in outputs}
        if self.limit:  # all or none, so that no money goes on half a row
            specs = (config.experts[sample.expert] for sample in wanted.values())
            bound = Size.of(item, options).most_tokens
            worst = sum(spec.meter.under(options).worst(bound) for spec in specs)
            if not await self.limit.reserve(worst):
                return None
            self.limit.settle(worst, 0)
        said = await asyncio.gather(
            *(
                self._ask(pool[c.expert], item, route.options_for(c, options))
                for c in wanted.values()
            )
        )
        outputs |= {name: output for name, output in zip(wanted, said, strict=True) if output}
        if route.judge:
            row = Record(input=item, outputs=dict(outputs), options=options)
            agreement, judge = judges_agreement(config), route.judge
            cases = dict(cases_in(row, config, agreement))
            distinct = list(dict.fromkeys(cases.values()))
            said = await asyncio.gather(*(self._ask(judge, case, None) for case in distinct))
            for name, case in cases.items():
                if verdict := said[distinct.index(case)]:
                    outputs[name] = judged(outputs[name], verdict.value, judge.spec, agreement)
                else:
                    return None  # unjudged, the text would pass for a disagreement
        return outputs

    def spend(self) -> dict[str, float]:
        spend: dict[str, float] = defaultdict(float)
        for name, account in self._accounts:
            spend[name] += account.spent
        return spend

    async def _ask(self, expert: ReplicaSet, item: Input, options: Options | None) -> Output | None:
        async with self.queues[expert.name]:
            while expert.admits and not expert.has_spare_slot:
                await asyncio.sleep(LOOK_EVERY_S)
        account = Account(math.inf, self.limit)
        self._accounts.append((expert.name, account))
        call = PricedInput(item, Size.of(item, options), expert.spec.meter.under(options))
        ticket, output = Ticket(uses_breakers=True), None
        async for (receipt,) in paid_attempts(expert, [call], account, ticket, options):
            if isinstance(receipt.outcome, Output) and not receipt.is_cut_by_limit:
                output = receipt.outcome.timed(receipt.took_s)
        return output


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
    _loans: list[asyncio.Event] = field(default_factory=list)
    _expectations: Expectations | None = None
    _reminded: dict[str, float] = field(default_factory=dict)

    def submit(self, route: Route, result: Result, caller: Caller) -> None:
        if len(self._tasks) >= MAX_WAITING:
            self._skip("busy")
            return
        task = asyncio.create_task(self._run(route, result, caller), context=Context())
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

    async def _run(self, route: Route, result: Result, caller: Caller) -> None:
        async with self._turns:
            day, limit = day_of(time.time()), None
            if self.max_spend is not None:
                limit = Reservation(self.writer, AUDITS, day, self.max_spend, "day", self._loans)
            calls = AuditCalls(limit, self._queues)
            try:
                outputs = await calls.complete(route, result)
                if outputs is None:
                    refusal = limit and limit.refusal
                    if not refusal:
                        return self._skip("unjudged")
                    return self._skip("capped" if isinstance(refusal, LimitError) else "unchecked")
                audit = Audit(route, result, outputs, self.degraded)
                self._write(route, audit, caller)
                self.on_audit("done")
            except Exception:
                log.exception("An audit has failed")
            finally:  # a call that was given up is still owed
                amounts: Amounts = limit.release() if limit else {}
                for name, cost in calls.spend().items():
                    amounts[Total(AUDITS, day, Measure.SPEND, name)] = cost
                    self.on_spend(name, cost)
                self.writer.add(amounts)

    def _write(self, route: Route, audit: Audit, caller: Caller) -> None:
        record = None
        if self.keeps_inputs:
            more = {"degraded": sorted(self.degraded)} if self.degraded else {}
            answer = audit.result.answer["output"]
            record = record_of(
                audit.result.state, answer, audit.outputs, route.fingerprints, **more
            )
        self.writer.change(partial(set_audited, caller.request_id, record), len(record or ""))
        if audit.agreement is not None:
            total = partial(Total, caller.key, day_of(caller.time))
            self.writer.add({total(Measure.AUDITED): 1, total(Measure.AGREEMENT): audit.agreement})
        # The alarms' tests assume unrelated requests, so they get about one turn of a conversation.
        if route.bundle and random.random() >= route.bundle.continuing:
            if not self._expectations or self._expectations.bundle is not route.bundle:
                self._expectations = Expectations(route.bundle)
            readings = self._expectations.readings(audit)
            self.writer.change(lambda transaction: add_readings(transaction.connection, readings))


def _unstreamed(options: Options | None) -> Options | None:
    """Return a chat's options for a call that no caller waits for."""
    if not (options and options.original):
        return options
    body = without(options.original.body, "stream", "stream_options")
    return replace(options, original=replace(options.original, body=body), on_update=None)
