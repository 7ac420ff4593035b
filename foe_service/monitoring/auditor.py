"""Audits: asking the other experts after the reply, under a cap, and storing what they say."""

import asyncio
import logging
import math
import random
import time
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Mapping
from contextvars import Context
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from experts.chat.common import without
from experts.core.calls import Call
from experts.core.chat import json_bytes
from experts.core.drafts import is_draft, with_drafts
from experts.core.expert import Ticket
from experts.core.meter import BYTES_PER_TOKEN, Size
from experts.core.types import Input, Options, Output
from foe_service.config.abilities import able_experts
from foe_service.config.loader import STUDENT
from foe_service.core.errors import InputError, StoreError
from foe_service.core.inputs import digest
from foe_service.data.judging import cases_in, judged, judges_agreement
from foe_service.data.records import Record
from foe_service.engine.request import Caller, Result, State
from foe_service.engine.route import Route
from foe_service.monitoring.entries import outputs_of, record_of
from foe_service.monitoring.readings import Audit, Expectations
from foe_service.monitoring.recorder import Recorder
from foe_service.pool.payment import Account, PricedInput, paid_attempts
from foe_service.pool.pool import ReplicaSet
from foe_service.store.accounts import AUDITS, DAY_S, Amounts, Measure, Total, day_of
from foe_service.store.events import Alarm, Raised, add_readings, raised_alarms
from foe_service.store.limits import Cap, Reservation
from foe_service.store.requests import set_audited
from frugal.alarms import Reading

log = logging.getLogger(__name__)

LOOK_EVERY_S = 0.01

AT_ONCE, MAX_WAITING, MAX_WAITING_BYTES = 32, 2000, 100_000_000
LARGE_INPUT = 0.1  # of a day's cap
ANSWERED_SHARE = 0.75  # of its audits, below which an expert that no bundle knows is reported
MAX_REMEMBERED = 50_000  # inputs
FINISH_WITHIN_S, REMIND_S = 10, 600
SKIPPED = {
    "capped": "Audits are skipped, since they have reached --audit-max-spend for today",
    "limited": "Audits are skipped, since the gateway has reached its overall limit",
    "unchecked": "Audits are skipped, since the store is out of reach and their cap is kept there",
    "unjudged": "An audit is of no use, since the judge has failed",
    "busy": "Audits are skipped, since the experts have no time to spare for them",
}


@dataclass
class AuditCalls:
    """The calls of one audit: to the experts that its request left out, and then to the judge."""

    route: Route
    result: Result
    limit: Reservation | None
    queues: Mapping[str, asyncio.Lock]  # by expert: audits wait their turn for a spare slot
    highest: dict[str | None, float]  # the highest number of each judge, by its fingerprint
    answered: dict[str, bool] = field(default_factory=dict)  # by each expert that was asked
    _accounts: list[tuple[Call, Account]] = field(default_factory=list)
    _usable: set[int] = field(default_factory=set)  # the places of those that got an answer

    def __post_init__(self) -> None:
        state, config = self.result.state, self.route.config
        self._item, self._outputs = state.request.input or "", outputs_of(state)
        try:
            asked = _unstreamed(state.request.options)
            able, self._options, _ = able_experts(config, self.route.started, asked)
        except InputError:  # only a gateway with no bundle takes this chat
            able, self._options = [], None
        if config.has_student and not (state.terms.guess and not state.terms.guess.is_strange):
            able = [name for name in able if name != STUDENT]  # it would never answer this one
        self._wanted = {name: config.calls[name] for name in able if name not in self._outputs}

    def worst(self, with_input: bool = True) -> float:
        """Return the most that the experts' calls can cost, or could with an empty input."""
        bound = Size.of(self._item, self._options).most_tokens * with_input
        experts, total = self.route.config.experts, 0.0
        for call in self._wanted.values():
            drafts = (experts[name].meter.max_output_tokens for name in experts[call.expert].reads)
            meter = experts[call.expert].meter.under(self._options)
            total += meter.worst(bound + BYTES_PER_TOKEN * sum(drafts))
        return total

    async def complete(self) -> dict[str, Output] | None:
        """Return every output that can be had, or None if the limit or the judge prevents it."""
        route, config = self.route, self.route.config
        item, options, outputs, asked = self._item, self._options, self._outputs, list[Call]()
        for stage in config.stages:
            calls = [c for c in self._wanted.values() if c.expert in stage and self._has_drafts(c)]
            said = await asyncio.gather(*map(self._ask_expert, calls))
            outputs |= {c.name: output for c, output in zip(calls, said, strict=True) if output}
            asked += calls
        firsts = (call.name for call in asked if call.sample == 1)
        self.answered = {name: name in outputs and outputs[name].usable for name in firsts}
        if self.limit and self.limit.refusal:  # of a retry, and the row would lack a hard answer
            return None
        if route.judge:
            row = Record(input=item, outputs=dict(outputs), options=options)
            agreement, judge = judges_agreement(config), route.judge
            cases = dict(cases_in(row, config, agreement))
            distinct = list(dict.fromkeys(cases.values()))
            said = await asyncio.gather(
                *(self._ask(Call(judge.name), judge, case, None) for case in distinct)
            )
            mark, values = judge.spec.fingerprint, (v.value or 0 for v in said if v)
            self.highest[mark] = highest = max([self.highest.get(mark, 0), *values])
            for name, case in cases.items():
                if verdict := said[distinct.index(case)]:
                    outputs[name] = judged(
                        outputs[name], verdict.value, judge.spec, agreement, highest
                    )
                else:
                    return None  # unjudged, the text would pass for a disagreement
        return outputs

    def spend(self) -> dict[str, float]:
        spend: dict[str, float] = defaultdict(float)
        for call, account in self._accounts:
            spend[call.expert] += account.spent
        return spend

    def listed(self) -> list[dict[str, Any]]:
        """Return the calls as the store keeps them."""
        listed = []
        for place, (call, account) in enumerate(self._accounts):
            outcome = "ok" if place in self._usable else "failed"
            listed.append({"expert": call.name, "cost": account.spent, "outcome": outcome})
        return [call | {"audit": True} for call in listed]

    def _has_drafts(self, call: Call) -> bool:
        return all(
            is_draft(self._outputs.get(d)) for d in self.route.config.experts[call.expert].reads
        )

    async def _ask_expert(self, call: Call) -> Output | None:
        expert, item = self.route.started[call.expert], self._item
        if expert.spec.reads:
            item = with_drafts(item, {name: self._outputs[name] for name in expert.spec.reads})
        return await self._ask(call, expert, item, self.route.options_for(call, self._options))

    async def _ask(
        self, call: Call, expert: ReplicaSet, item: Input, options: Options | None
    ) -> Output | None:
        async with self.queues[expert.name]:
            while expert.admits and not expert.has_spare_slot:
                await asyncio.sleep(LOOK_EVERY_S)
        account, place = Account(math.inf, self.limit), len(self._accounts)
        self._accounts.append((call, account))
        priced = PricedInput(item, Size.of(item, options), expert.spec.meter.under(options))
        ticket, output = Ticket(uses_breakers=True), None
        async for (receipt,) in paid_attempts(expert, [priced], account, ticket, options):
            if isinstance(receipt.outcome, Output) and not receipt.is_cut_by_limit:
                output = receipt.outcome.timed(receipt.took_s)
        if output and output.usable:
            self._usable.add(place)
        return output


@dataclass
class Auditor:
    """Runs one route's audits in the background, on the slots that requests leave free."""

    recorder: Recorder
    name: str  # of the route
    max_spend: float | None  # for each day, on all routes together
    on_audit: Callable[[str], None]  # takes how it ended
    on_spend: Callable[[str, float], None]
    alarms: dict[Alarm, Raised] = field(default_factory=dict)  # that stand
    skipped: str | None = None  # why the latest audit was, if it was
    _tasks: set[asyncio.Task[None]] = field(default_factory=set)
    _turns: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(AT_ONCE))
    _queues: dict[str, asyncio.Lock] = field(default_factory=lambda: defaultdict(asyncio.Lock))
    _highest: dict[str | None, float] = field(default_factory=dict)
    _waiting_bytes: int = 0
    _admitting: asyncio.Lock = field(default_factory=asyncio.Lock)
    _paying: set[asyncio.Task[Any]] = field(default_factory=set)  # that hold some of the cap
    _capped_on: str | None = None  # the day whose cap has been reached
    _counted: OrderedDict[bytes, float] = field(default_factory=OrderedDict)  # when, by input
    _expectations: Expectations | None = None
    _reading: asyncio.Lock = field(default_factory=asyncio.Lock)
    _reminded: dict[str, float] = field(default_factory=dict)

    @property
    def degraded(self) -> list[str]:
        return [alarm.subject for alarm in self.alarms if alarm.kind == "expert"]

    def read_alarms(self) -> None:
        """Take those that now stand in the store, whichever process raised them."""
        alarms = self.recorder.read_now(partial(raised_alarms, route=self.name))
        for alarm in alarms.keys() - self.alarms.keys():
            log.warning("Alarm: %s", alarm.message(), extra={"model": self.name})
        for alarm in self.alarms.keys() - alarms.keys():
            log.info("Alarm cleared: %s", alarm.message(raised=False), extra={"model": self.name})
        self.alarms = alarms

    def consider(self, share: float, route: Route, result: Result, caller: Caller) -> None:
        """Audit this request, if it is among that share of them."""
        if not result.state.outputs or _draw_for(result.state) >= share:
            return
        if len(self._tasks) >= MAX_WAITING or self._waiting_bytes >= MAX_WAITING_BYTES:
            self._skip("busy")
            return
        size = _bytes_held(result)

        def ended(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            self._waiting_bytes -= size

        task = asyncio.create_task(self._run(route, result, caller), context=Context())
        self._tasks.add(task)
        self._waiting_bytes += size
        task.add_done_callback(ended)

    async def close(self) -> None:
        if self._tasks and (left := (await asyncio.wait(self._tasks, timeout=FINISH_WITHIN_S))[1]):
            log.warning("%d audits are given up, since the server is stopping", len(left))
            for task in left:
                task.cancel()
            await asyncio.wait(left)

    def _skip(self, why: str) -> None:
        self.on_audit(why)
        self.skipped = why
        if time.monotonic() > self._reminded.get(why, -math.inf) + REMIND_S:
            self._reminded[why] = time.monotonic()
            log.warning(SKIPPED[why])

    async def _run(self, route: Route, result: Result, caller: Caller) -> None:
        async with self._turns:
            now = time.time()
            cap = None if self.max_spend is None else Cap(AUDITS, self.max_spend, "day")
            limit = self.recorder.reservation(self.name, AUDITS, now, cap)
            calls = AuditCalls(route, result, limit, self._queues, self._highest)
            try:
                is_afforded = limit is None or await self._afford(calls, limit)
                outputs = await calls.complete() if is_afforded else None
                if outputs is None:
                    return self._skip(_why_skipped(limit, is_afforded))
                audit = Audit(route, result, outputs, self.degraded)
                self._write(audit, calls, caller, is_news := self._is_news(result))
                if is_news:
                    await self._count(audit, caller, calls.answered)
                self.on_audit("done")
                self.skipped = None
            except Exception:
                log.exception("An audit has failed")
            finally:  # a call that was given up is still owed
                amounts: Amounts = limit.release() if limit else {}
                for name, cost in calls.spend().items():
                    amounts[Total(self.name, AUDITS, day_of(now), Measure.SPEND, name)] = cost
                    self.on_spend(name, cost)
                self.recorder.writer.add(amounts)

    def _write(self, audit: Audit, calls: AuditCalls, caller: Caller, is_news: bool) -> None:
        route, record, disagreed = audit.route, None, None
        if audit.is_comparison and route.config.reference not in self.degraded:
            disagreed = audit.agreement != 1
        if self.recorder.keeps_inputs:
            more = {"degraded": sorted(self.degraded)} if self.degraded else {}
            answer = audit.result.answer["output"]
            record = record_of(
                audit.result.state, answer, audit.outputs, route.fingerprints, **more
            )
        columns = {"record": record, "disagreed": disagreed, "repeated": not is_news}
        change = partial(set_audited, caller.request_id, calls.listed(), columns)
        self.recorder.writer.change(change, len(record or ""))

    async def _afford(self, calls: AuditCalls, limit: Reservation) -> bool:
        """Reserve a whole audit. The first that does not fit ends the day's audits.

        Otherwise the cheap ones would go on, which are those of the hard requests.
        """
        async with self._admitting:
            worst = calls.worst()
            while self._capped_on != limit.day:
                paying = {task for task in self._paying if not task.done()}
                if await limit.reserve(worst):
                    limit.settle(worst, 0)
                    self._paying = paying | set(filter(None, [asyncio.current_task()]))
                    return True
                if not (cap := limit.barred_by) or cap.key != AUDITS:
                    return False
                is_large = worst - calls.worst(with_input=False) > LARGE_INPUT * cap.amount
                if is_large and not paying:
                    return False
                if paying:  # they will give back what they do not spend
                    limit.refusal = None
                    await asyncio.wait(paying, return_when=asyncio.FIRST_COMPLETED)
                else:
                    self._capped_on = limit.day
            return False

    def _is_news(self, result: Result) -> bool:
        """Return whether its input has not counted in the last day. A repeat proves nothing."""
        request, now = result.state.request, time.monotonic()
        name = digest(request.input, request.options and request.options.features)
        if now < self._counted.get(name, -math.inf) + DAY_S:
            return False
        self._counted[name] = now
        if len(self._counted) > MAX_REMEMBERED:
            self._counted.popitem(last=False)
        return True

    async def _count(self, audit: Audit, caller: Caller, answered: Mapping[str, bool]) -> None:
        """Add an audit to the day's agreement, and to the alarms' tests."""
        total, writer = (
            partial(Total, self.name, caller.key, day_of(caller.time)),
            self.recorder.writer,
        )
        if audit.is_comparison:
            writer.add({total(Measure.COMPARED): 1, total(Measure.AGREEMENT): audit.agreement or 0})
        elif not audit.route.bundle:
            writer.add({total(Measure.PASSED_ON): 1})
        bundle = audit.route.bundle
        readings = {
            Alarm("failing", name): Reading(float(is_so), ANSWERED_SHARE)
            for name, is_so in answered.items()
            if not bundle or name not in bundle.names or Alarm("failing", name) in self.alarms
        }
        # The tests assume unrelated requests, so they get about one turn of a conversation.
        if bundle and random.random() >= bundle.continuing:
            async with self._reading:
                if not self._expectations or self._expectations.bundle is not bundle:
                    self._expectations = await asyncio.to_thread(Expectations, bundle)
                readings |= await asyncio.to_thread(self._expectations.readings, audit)
        if readings:
            self.recorder.writer.change(lambda tx: add_readings(tx.connection, self.name, readings))


def _why_skipped(limit: Reservation | None, is_afforded: bool) -> str:
    if limit and isinstance(limit.refusal, StoreError):
        return "unchecked"
    if is_afforded and not (limit and limit.refusal):
        return "unjudged"
    return "limited" if limit and limit.barred_by and limit.barred_by.key is None else "capped"


def _draw_for(state: State) -> float:
    """Draw a number from [0, 1), the same for a whole conversation.

    Its turns can then be replayed in order, and the audits' own calls find their caches warm.
    """
    turn = state.request.turn
    return int.from_bytes(digest(turn.history.root)[:6]) / 2**48 if turn else random.random()


def _bytes_held(result: Result) -> int:
    """Return roughly what a request takes in memory, images and replies included."""
    request = result.state.request
    original = request.options and request.options.original
    copies = [request.input, original.body if original else None]
    return len(json_bytes(copies)) + sum(3 * o.bytes_written for o in result.state.outputs.values())


def _unstreamed(options: Options | None) -> Options | None:
    """Return a chat's options for a call that no caller waits for."""
    if not (options and options.original):
        return options
    body = without(options.original.body, "stream", "stream_options")
    return replace(options, original=replace(options.original, body=body), on_update=None)
