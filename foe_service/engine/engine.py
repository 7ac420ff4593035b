"""The one request loop, `Engine._answer`, which REST, files and `eval` share."""

import asyncio
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from experts.chat.common import without
from experts.core.calls import Call
from experts.core.inputs import is_chat
from experts.core.types import Input, Options, Output
from foe_service.config.loader import STUDENT
from foe_service.core.constants import DEFAULT_ROUTE
from foe_service.core.errors import InputError
from foe_service.core.policy import Policy
from foe_service.data.records import Record
from foe_service.engine.conversations import Conversations, Turn
from foe_service.engine.executors import FINISHING_MS, Executor, LiveExecutor, ReplayExecutor
from foe_service.engine.explain import explain_outputs
from foe_service.engine.request import Attempt, Caller, Decision, Request, Result, State
from foe_service.engine.route import Route
from foe_service.pool.monitor import FailedCall, Monitor


@dataclass
class Engine:
    """Answers requests. The defaults suit files, whose predictions should not depend on timing."""

    route: Route
    steer: bool = False
    ceiling: float | None = None  # on what any live request costs
    monitor: Monitor | None = None  # with one, experts that are down are left out
    # Told of each live request as it ends, without a result if its caller has hung up.
    observe: Callable[[Route, State, Result | None], None] | None = None

    conversations: Conversations = field(default_factory=Conversations)
    running: set[asyncio.Task[Any] | None] = field(default_factory=set)  # live requests' tasks
    name: str = DEFAULT_ROUTE  # of its route, at a gateway

    def __post_init__(self) -> None:
        self.config = self.route.config
        self._in_flight = 0
        self._is_warm = False

    async def predict(
        self,
        item: Input,
        policy: Policy,
        id: str | None = None,
        options: Options | None = None,
        caller: Caller | None = None,
        aim: float | None = None,
    ) -> Result:
        """Answer one live request. Raises LimitError if the key can't pay for any answer."""
        if policy.deadline_ms is not None:
            await self._prepare_for(policy.deadline_ms)
        executor = LiveExecutor(self.route, uses_breakers=self.monitor is not None)
        turn = await self._turn_of(item, options, caller)
        request = Request(item, policy, id, options, caller, turn, aim)
        state = State.start(request, await self.route.admit(request, self.ceiling, self.steer))
        if state.terms.options and state.terms.options.is_direct:
            executor.uses_breakers = False  # there is nobody else to ask
        result = None
        self.running.add(task := asyncio.current_task())
        try:
            with _steered(state):
                result = await self._answer(state, executor)
        finally:
            self.running.discard(task)
            if turn:
                self.conversations.file(turn, state.counted(), is_final=True)
            if self.observe:
                self.observe(self.route, state, result)
        if refusal := state.refusal:
            if not result.answered:
                raise refusal
            unasked = ", ".join(a.call.name for a in state.attempts if not (a.ran or a.failure))
            result.notes.append(f"{refusal}, which barred {unasked}" if unasked else str(refusal))
        if executor.down:
            result.notes.append(f"out of service: {', '.join(executor.down)}")
        if self.monitor and executor.failures:
            result.bad_input = await _blame(result, executor.failures, self.monitor)
            self.monitor.look_over(self.route.pool)
        return result

    async def predict_record(
        self, record: Record, policy: Policy, turn: Turn | None = None, aim: float | None = None
    ) -> Result:
        """Replay a row that has outputs, and ask the live experts about any other."""
        item = record.load_input()
        if record.outputs is None:
            return await self.predict(item or "", policy, record.id, record.options, aim=aim)
        request = Request(item, policy, record.id, record.options, None, turn, aim)
        state = State.start(request, await self.route.admit_recorded(request))
        return await self._answer(
            state, ReplayExecutor(self.route, state.terms.with_guess(record.outputs))
        )

    async def plan(
        self,
        outputs: Mapping[str, Output | None],
        item: Input | None,
        policy: Policy,
        id: str | None,
        token_caps: Mapping[str, int] | None = None,
        replaced_cost: float = 0.0,
    ) -> Result:
        """Take one turn of the loop for callers who run the experts. `deadline_ms` is what is left.

        `token_caps` are those that the outputs were made under. Without it, none is lowered.
        `replaced_cost` is that of the cut-off calls whose outputs a second try has replaced.
        """
        request = Request(item, policy, id)
        terms = await self.route.admit_recorded(request, lowers_caps=token_caps is not None)
        state = State.start(request, terms)
        state.spent = replaced_cost
        for name, output in (
            without(outputs, STUDENT) if self.config.has_student else outputs
        ).items():
            call = self.config.calls[name]._replace(token_cap=(token_caps or {}).get(name))
            state.absorb([Attempt(call, output, *state.charge(call, output)).as_capped()])
        if policy.deadline_ms is not None:
            state.latency_ms = ReplayExecutor(self.route, outputs).latency_ms()
        decision = await self._decide(state)
        if terms.guess and Call(STUDENT) in decision.ask:  # it is ours to ask
            state.absorb([Attempt(Call(STUDENT), terms.guess.output, 0.0)])
            decision = await self._decide(state)
        return self._result(state, decision)

    async def _turn_of(
        self, item: Input, options: Options | None, caller: Caller | None
    ) -> Turn | None:
        if not (is_chat(item) or (options and options.original)):
            return None
        about = (caller.key, caller.request_id, caller.time) if caller else ("", None, None)
        return await self.conversations.turn_of(item, options, *about)

    async def _warm_up(self) -> None:
        """Load or compile the planner's code, which no request should wait for."""
        await self.plan({}, None, Policy.of(explain=True), None, token_caps={})
        self._is_warm = True

    async def _answer(self, state: State, executor: Executor) -> Result:
        self._in_flight += 1
        try:
            await asyncio.sleep(0)  # so that requests which came together are planned together
            state.keep_to(executor.available(state.unasked))
            if state.request.policy.deadline_ms is not None:
                state.latency_ms = executor.latency_ms()
            while True:
                state.elapsed_ms = executor.elapsed_ms()
                decision = await self._decide(state)
                if not decision.ask:
                    return self._result(state, decision)
                if state.request.caller and (turn := state.request.turn):
                    # Now, so that another process knows of it before the next turn can come.
                    asked = dict.fromkeys(call.expert for call in decision.ask)
                    self.conversations.file(turn, asked | state.counted(), is_final=False)
                attempts = await executor.ask(state, decision)
                state.absorb(attempts)
                if decision.explanation:
                    state.steps.append(decision.explanation | explain_outputs(attempts))
        finally:
            self._in_flight -= 1

    async def _decide(self, state: State) -> Decision:
        decision = await self.route.decide(state, is_alone=self._in_flight <= 1)
        for call in decision.barred:
            state.barred[call.name] = state.reserves.item(state.terms.calls.column(call), 0)
        return decision

    def _result(self, state: State, decision: Decision) -> Result:
        if decision.explanation:
            state.steps.append(decision.explanation)
        answer: dict[str, Any] = {"output": None, "confidence": None}
        if state.outputs and decision.stop not in ("abstain", "no_answer"):
            answer = self.route.answer(state, decision)
        reasons = [
            f"{attempt.call.name} gave no answer: {attempt.output.why_no_answer}"
            for attempt in state.attempts
            if attempt.output
            and attempt.output.why_no_answer
            and attempt.failed
            and not attempt.cut
        ]
        parts = self.config.plain_parser.parts
        if parts and state.outputs and decision.stop == "no_answer":
            reasons += filter(None, [parts.shortfall(list(state.outputs.values()))])
        cut = [attempt.call.name for attempt in state.attempts if attempt.is_cut_by_limit]
        barred = without(state.barred, *(attempt.call.name for attempt in state.attempts))
        notes = [
            *state.terms.notes,
            *(
                f"`max_cost` barred {name}, whose worst case is {n:.3g}"
                for name, n in barred.items()
            ),
            *(f"the money left cut the reply of {name} short" for name in cut),
        ]
        return Result(state, decision, answer, reasons, notes, self.route.checksum)

    async def _prepare_for(self, deadline_ms: float) -> None:
        if deadline_ms <= FINISHING_MS:
            raise InputError(
                f"`deadline_ms` leaves no time to ask anyone: replying takes {FINISHING_MS} of it",
                param="deadline_ms",
            )
        if not self._is_warm:
            await self._warm_up()


@contextmanager
def _steered(state: State) -> Iterator[None]:
    """Count the request against its budget: as expected while it runs, and then as it was."""
    steering, calls = state.terms.steering, state.terms.calls
    if steering is None:
        yield
        return
    entry = steering.begin(state.terms.point.cost, state.request.policy.budget or 0)
    try:
        yield
    finally:
        steering.settle(entry, state.spent)
        ran = [calls.column(a.call) for a in state.attempts if a.ran and not a.cut]
        steering.answer_rates.note(ran, state.outputs)


async def _blame(result: Result, failures: list[FailedCall], monitor: Monitor) -> str | None:
    """Return why nobody answered, if that was the fault of the input."""
    if result.answered:
        for failed in failures:
            failed.expert.failed_alone = True
        return None
    only = result.state.only_attempt
    if only and only.failure and only.failure.transcript and not only.failure.billed:
        return None  # the caller gets the provider's own refusal, and need not wait for a probe
    causes = {failed.expert.name: failed.error.summary for failed in failures}
    asked = {attempt.call.expert for attempt in result.state.attempts}
    may_wait = result.state.request.policy.deadline_ms is None
    if len(causes) < len(asked) or not await monitor.excuse(failures, may_wait):
        return None
    listed = "; ".join(f"{name}: {cause}" for name, cause in causes.items())
    return f"no expert can answer this input ({listed})"
