"""One request on its way through the loop.

The `Request` is what the caller sent, and the `Terms` are what its route has settled for it.
Neither changes. The `State` is its progress, and the `Result` is where it ends.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np

from experts.core.calls import Call, CallTable
from experts.core.drafts import Unpacked, is_draft, with_drafts
from experts.core.errors import Failure
from experts.core.meter import Charge, Meter
from experts.core.types import Input, Options, Output
from foe_service.bundle.pricing import CostEstimate
from foe_service.config.loader import STUDENT
from foe_service.core.constants import ROUNDING
from foe_service.core.policy import Policy
from foe_service.core.prediction import NO_ANSWER, Prediction
from foe_service.engine.baseline import Baseline
from foe_service.engine.conversations import Turn
from foe_service.pool.payment import Limit, PricedInput
from frugal.curve import Point
from frugal.steering import Steering
from fuser.arrays import Bools, Floats
from fuser.student import Guess

NOTHING: Floats = np.zeros(0)


@dataclass(frozen=True, slots=True)
class Caller:
    """Who has sent a request to a gateway, and when."""

    request_id: str
    route: str
    key: str  # its name
    time: float
    limit: Limit | None = None
    conversation: str | None = None  # as the caller has named it


class Request(NamedTuple):
    """What a caller asks."""

    input: Input | None
    policy: Policy
    id: str | None = None
    options: Options | None = None
    caller: Caller | None = None
    turn: Turn | None = None  # if it is a chat
    aim: float | None = None  # a mean cost below its budget, where a file has overspent

    @property
    def conversation(self) -> str | None:
        named = self.caller.conversation if self.caller else None
        return named or (self.turn.history.root if self.turn else None)


class Terms(NamedTuple):
    """Whom a request may ask, at what prices, and to what aim. Arrays are by column of `calls`."""

    calls: CallTable
    able: Bools
    options: Options | None  # as the experts get them
    estimate: CostEstimate
    max_cost: float | None  # the caller's, or the server's if that is lower
    baseline: Baseline
    point: Point
    notes: tuple[str, ...] = ()
    input_features: Floats = NOTHING
    guess: Guess | None = None  # the student's
    threshold: float = -math.inf  # the least confidence to answer with
    steering: Steering | None = None  # the account of its budget
    markup: Floats | None = None  # on the prices of those who now rarely answer

    @property
    def prices(self) -> Floats:
        """[columns, levels]: as the planner weighs them."""
        prices = self.estimate.prices
        return prices if self.markup is None else prices * self.markup[:, None]

    def with_guess(self, outputs: Mapping[str, Output | None]) -> Mapping[str, Output | None]:
        """Return recorded outputs with the student's, which is never taken from a record."""
        return {**outputs, STUDENT: self.guess.output} if self.guess else outputs

    def meter(self, call: Call) -> Meter:
        return self.estimate.meters[self.calls.column(call)].capped(call.token_cap)

    def reserve(self, call: Call) -> float:
        return self.estimate.reserves.item(self.calls.column(call), self.calls.level(call))


@dataclass(slots=True)
class Attempt:
    """One try at a call."""

    call: Call
    output: Output | None
    cost: float
    is_estimated: bool = False  # its tokens were not reported
    took_s: float = 0.0
    ran: bool = True  # if not, it is free
    cut: bool = False  # the planner's cap cut its text off
    is_cut_by_limit: bool = False  # the largest cap that the money afforded did
    failure: Failure | None = None
    doubt: float = 0.0  # what was reserved for it beyond such an estimate

    def as_capped(self) -> "Attempt":
        """Drop a text that the planner's cap cut off, so that no caller can get it."""
        output, cap = self.output, self.call.token_cap
        if output is None or cap is None:
            return self
        # Some servers report a tool call that the cap broke off as finished.
        is_broken_call = output.message and output.output_tokens == cap
        if not (output.truncated or is_broken_call):
            return self
        usage = output.usage._asdict()
        empty = Output(text="", truncated=True, latency_ms=output.latency_ms, **usage)
        return replace(self, output=empty, cut=True)

    @property
    def failed(self) -> bool:
        return self.output is None or not self.output.usable

    @property
    def outcome(self) -> str:
        if not self.ran:
            return "not_run"
        return "cut_off" if self.cut else "failed" if self.failed else "ok"


@dataclass(slots=True)
class Decision:
    """What a route says at one step: the calls to make now, or why to stop."""

    ask: list[Call]
    stop: str | None
    belief: Floats
    explanation: dict[str, Any] | None
    final: bool  # the one call to be made gives the answer, whatever it says
    barred: Sequence[Call] = ()  # those that it wanted, and that `max_cost` does not afford


@dataclass(slots=True)
class State:
    """How far a request has come."""

    request: Request
    terms: Terms
    unasked: Bools  # [columns]
    attempts: list[Attempt] = field(default_factory=list)
    outputs: dict[int, Output] = field(default_factory=dict)  # the usable ones, by column
    spent: float = 0.0  # on its attempts, and on any that a caller of /v1/plan no longer lists
    doubt: float = 0.0
    barred: dict[str, float] = field(default_factory=dict)  # with what each call needed
    streamed: bool = False  # the caller has some of an expert's reply, which commits us to it
    latency_ms: Floats | None = None  # [columns], under a deadline
    elapsed_ms: float = 0.0
    steps: list[dict[str, Any]] = field(default_factory=list)  # for `explain`

    @classmethod
    def start(cls, request: Request, terms: Terms) -> Self:
        return cls(request, terms, terms.able.copy())

    @property
    def limit(self) -> Limit | None:
        return self.request.caller.limit if self.request.caller else None

    @property
    def refusal(self) -> Exception | None:
        """Why the caller's limit allows no further call."""
        return self.limit.refusal if self.limit else None

    @property
    def money_left(self) -> float:
        max_cost = self.terms.max_cost
        return math.inf if max_cost is None else max_cost * ROUNDING - self.spent - self.doubt

    @property
    def time_left_ms(self) -> float:
        deadline_ms = self.request.policy.deadline_ms
        return math.inf if deadline_ms is None else deadline_ms - self.elapsed_ms

    @property
    def only_attempt(self) -> Attempt | None:
        """The last attempt, if only one expert has been asked."""
        experts = {attempt.call.expert for attempt in self.attempts}
        return self.attempts[-1] if len(experts) == 1 else None

    @property
    def cut(self) -> Bools:
        """[columns]: whose last call the planner's cap cut off."""
        cut = np.zeros(len(self.unasked), bool)
        for attempt in self.attempts:
            cut[self.terms.calls.column(attempt.call)] = attempt.cut
        return cut

    def baseline_cost(self, baseline: str) -> float:
        """Return what that expert would have cost, had it been asked about every turn."""
        own = [(a.output, a.cost) for a in self.attempts if a.ran and a.call == Call(baseline)]
        if own or not self.outputs:
            return self.terms.baseline.if_asked(own)
        return self.terms.baseline.if_not_asked(list(self.outputs.values()), self.terms.point)

    def counted(self) -> dict[str, int | None]:
        """Return the experts that have answered, with the input tokens that each reported."""
        return {a.call.expert: a.output.input_tokens for a in self.attempts if a.output}

    def priced(self, call: Call) -> PricedInput:
        """Return what a call is sent, with a reader's drafts, and what it may cost."""
        terms, item = self.terms, self.request.input or ""
        size, meter = terms.estimate.size, terms.meter(call)
        if reads := terms.calls.reads.get(call.expert):
            said = {name: self.outputs.get(terms.calls.column(Call(name))) for name in reads}
            item = with_drafts(item, {name: output for name, output in said.items() if output})
            size, meter = (
                size.with_drafts(Unpacked.of(item).quoted or ""),
                replace(meter, draft_tokens=0),
            )
        return PricedInput(item, size, meter, terms.reserve(call))

    def charge(self, call: Call, output: Output | None, written: float = 0) -> Charge:
        priced = self.priced(call)
        return priced.meter.charge(output, priced.size, written)

    @property
    def reserves(self) -> Floats:
        """[columns, levels]: as the terms have them, but more for drafts that came out longer."""
        terms, reserves = self.terms, self.terms.estimate.reserves
        if not (terms.calls.reads and self.outputs and self.money_left < math.inf):
            return reserves
        reserves = reserves.copy()
        for column, call in enumerate(terms.calls):
            if call.expert in terms.calls.reads:
                priced = self.priced(call)
                planned = terms.meter(call).worst(terms.estimate.size.most_tokens)
                reserves[column] += max(priced.meter.worst(priced.bound) - planned, 0)
        return reserves

    def keep_to(self, available: Bools) -> None:
        """Ask only these, and no reader of anyone else."""
        self.unasked = available
        for column in np.flatnonzero(~available).tolist() if self.terms.calls.reads else ():
            self.unasked[self.terms.calls.readers_of(self.terms.calls.at(column))] = False

    def absorb(self, attempts: list[Attempt]) -> None:
        self.attempts += attempts
        for attempt in attempts:
            column = self.terms.calls.column(attempt.call)
            self.spent += attempt.cost
            self.doubt += attempt.doubt
            self.unasked[column] = False
            if attempt.output and attempt.output.usable:
                self.outputs[column] = attempt.output
        for attempt in attempts if self.terms.calls.reads else ():
            if not is_draft(self.outputs.get(self.terms.calls.column(attempt.call))):
                self.unasked[self.terms.calls.readers_of(attempt.call)] = False


@dataclass(slots=True)
class Result:
    """Where the loop ended."""

    state: State
    decision: Decision
    answer: dict[str, Any]  # as fields of a prediction
    reasons: list[str]  # why experts gave no answer, where the caller can act on that
    notes: list[str]
    bundle: str | None  # its checksum
    bad_input: str | None = None  # why nobody answered, if that was the input's fault

    @property
    def abstained(self) -> bool:
        return self.decision.stop == "abstain"

    @property
    def answered(self) -> bool:
        """Whether the caller gets an answer. Abstaining is one too, and no failure."""
        return self.abstained or self.answer["output"] is not None

    @property
    def cost(self) -> float:
        # Rounded so that 0.1 and 0.2 make 0.3, but never up past a cap that the sum was within.
        cost, cap = float(f"{self.state.spent:.12g}"), self.state.terms.max_cost
        return cap if cap is not None and cap < cost <= cap * (1 + 1e-11) else cost

    @property
    def why_unanswered(self) -> str:
        return "; ".join([NO_ANSWER, *self.reasons])

    def prediction(self) -> Prediction:
        return Prediction(**self.to_json())

    def to_json(self) -> dict[str, Any]:
        """Return the fields of its prediction, which a server sends without building one."""
        state, request = self.state, self.state.request
        made = [attempt.call for attempt in state.attempts if attempt.ran]
        names = state.terms.calls.names
        fields = {
            "id": request.id,
            "output": self.answer["output"],
            "confidence": self.answer["confidence"],
            "cost": self.cost,
            "queried": [call.name for call in made],
            "failed": [attempt.call.name for attempt in state.attempts if attempt.failed],
            "stop": self.decision.stop,
            **self.answer,
        }
        optional = {
            "input_truncated": [names[k] for k, o in state.outputs.items() if o.input_truncated],
            "token_caps": {call.name: call.token_cap for call in made if call.token_cap},
            "cost_estimated": any(attempt.is_estimated for attempt in state.attempts),
            "note": "; ".join(self.notes + self.reasons),
            "explain": state.steps,
        }
        fields |= {key: value for key, value in optional.items() if value}
        if request.caller:
            fields |= {"request_id": request.caller.request_id, "bundle": self.bundle}
        return fields
