"""One request on its way through the loop, and where it ends."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from experts.core.types import Input, Options, Output
from foe_service.bundle.pricing import CostEstimate
from foe_service.core.policy import ROUNDING, Policy
from foe_service.core.prediction import NO_ANSWER, Prediction
from foe_service.engine.policy_resolver import PolicyResolver
from foe_service.pool.payment import Limit
from frugal.curve import Point
from fuser.arrays import Bools, Floats

USAGE = ("input_tokens", "output_tokens", "cached_input_tokens", "cost", "latency_ms")


@dataclass(slots=True)
class Attempt:
    """One try at asking an expert."""

    expert: int  # its position in the bundle
    output: Output | None
    cost: float
    took_s: float = 0.0
    ran: bool = True  # if not, it is free
    token_cap: int | None = None  # if the planner lowered it
    cut: bool = False  # that cap cut its text off

    def as_capped(self) -> "Attempt":
        """If our cap cut it off, only its usage is kept, so that no caller can get the text."""
        output, cap = self.output, self.token_cap
        # Some servers report a tool call that the cap broke off as finished.
        if not (
            output
            and cap
            and (output.truncated or (output.message and output.output_tokens == cap))
        ):
            return self
        usage = {name: getattr(output, name) for name in USAGE}
        return replace(self, output=Output(text="", truncated=True, **usage), cut=True)

    @property
    def failed(self) -> bool:
        return self.output is None or not self.output.usable


@dataclass(slots=True)
class Decision:
    """What the planner said at one step."""

    ask: dict[int, int]  # each expert, and the level of its token cap
    belief: Floats
    stop: str | None  # why nobody is asked
    explanation: dict[str, Any] | None
    final: bool  # the one expert to be asked gives the answer, whatever it says


@dataclass(slots=True)
class Caller:
    """Who has sent a request to a gateway, and when."""

    request_id: str
    key: str  # its name
    time: float
    limit: Limit | None = None


@dataclass(slots=True)
class Request:
    """A request's policy and prices, and the outputs that it has so far."""

    id: str | None
    resolver: PolicyResolver
    policy: Policy
    point: Point
    note: str | None
    input_features: Floats
    unasked: Bools  # [experts]
    estimate: CostEstimate
    options: Options | None = None
    streamed: bool = False  # the caller has some of an expert's text, which commits us to it
    latency_ms: Floats | None = None  # [experts], under a deadline
    elapsed_ms: float = 0.0
    attempts: list[Attempt] = field(default_factory=list)
    failures: list[Attempt] = field(default_factory=list)  # of those
    outputs: dict[int, Output] = field(default_factory=dict)
    markup: Floats | None = None  # [experts]: on the prices of those who now rarely answer
    steps: list[dict[str, Any]] = field(default_factory=list)
    input: Input | None = None
    spent: float = 0.0  # on its attempts, and on any that a caller of `plan` no longer lists
    caller: Caller | None = None
    limit: Limit | None = None  # the caller's
    threshold: float = -math.inf  # the least confidence to answer with

    @property
    def refusal(self) -> Exception | None:
        """Why the caller's limit allows no further call."""
        return self.limit.refusal if self.limit else None

    @property
    def baseline_cost(self) -> float:
        """What the expert that savings are stated against did cost, or would have."""
        baseline = self.resolver.baseline
        own = [a.cost for a in self.attempts if a.expert == baseline and a.ran and not a.token_cap]
        if own or not self.outputs:
            return math.fsum(own)
        return self.resolver.baseline_price(self.estimate, self.input, self.options)

    @property
    def prices(self) -> Floats:
        """[experts, levels]: as the planner weighs them."""
        prices = self.estimate.prices
        return prices if self.markup is None else prices * self.markup[:, None]

    @property
    def cut(self) -> Bools:
        """[experts]: whose last call our cap cut off."""
        cut = np.zeros(len(self.unasked), bool)
        for attempt in self.attempts:
            cut[attempt.expert] = attempt.cut
        return cut

    @property
    def money_left(self) -> float:
        max_cost = self.policy.max_cost
        return math.inf if max_cost is None else max_cost * ROUNDING - self.spent

    @property
    def time_left_ms(self) -> float:
        deadline_ms = self.policy.deadline_ms
        return math.inf if deadline_ms is None else deadline_ms - self.elapsed_ms

    def add_note(self, note: str) -> None:
        self.note = f"{self.note}; {note}" if self.note else note

    def absorb(self, attempts: list[Attempt]) -> None:
        self.attempts += attempts
        for attempt in attempts:
            self.spent += attempt.cost
            self.unasked[attempt.expert] = False
            if attempt.output and attempt.output.usable:
                self.outputs[attempt.expert] = attempt.output
            else:
                self.failures.append(attempt)


@dataclass(slots=True)
class Result:
    """Where the loop ended."""

    request: Request
    decision: Decision
    bad_input: str | None = None  # why nobody answered, if that was the input's fault
    _answer: dict[str, Any] | None = field(default=None, init=False)

    @property
    def answered(self) -> bool:
        """Abstaining is an answer too, and no failure."""
        return self.abstained or (bool(self.request.outputs) and self.decision.stop != "no_answer")

    @property
    def abstained(self) -> bool:
        return self.decision.stop == "abstain"

    @property
    def cost(self) -> float:
        # Rounded so that 0.1 and 0.2 make 0.3, but never up past a cap that the sum was within.
        spent, cap = self.request.spent, self.request.policy.max_cost
        cost = float(f"{spent:.12g}")
        return cap if cap is not None and cap < cost <= cap * (1 + 1e-11) else cost

    @property
    def lapses(self) -> list[str]:
        """Who gave no answer for a reason that the caller can act on, and that reason."""
        if not self.request.failures and self.decision.stop != "no_answer":
            return []
        names = self.request.resolver.bundle.columns
        said = [(names[a.expert], a.output) for a in self.request.failures if not a.cut]
        lapses = [f"{name} gave no answer: {o.lapse}" for name, o in said if o and o.lapse]
        outputs, parts = list(self.request.outputs.values()), self.request.resolver.parts
        shortfall = (
            parts and outputs and self.decision.stop == "no_answer" and parts.shortfall(outputs)
        )
        return [*lapses, shortfall] if shortfall else lapses

    @property
    def why_unanswered(self) -> str:
        return "; ".join([NO_ANSWER, *self.lapses])

    @property
    def answer(self) -> dict[str, Any]:
        """As fields of a prediction."""
        if self.abstained or not self.answered:
            return {"output": None, "confidence": None}
        if self._answer is None:
            bundle, outputs = self.request.resolver.bundle, self.request.outputs
            self._answer = bundle.task.answer(self.decision.belief, outputs, bundle.columns)
        return self._answer

    def prediction(self) -> Prediction:
        return Prediction(**self.to_json())

    def to_json(self) -> dict[str, Any]:
        """The fields of its prediction, which a server sends without building one."""
        request, bundle = self.request, self.request.resolver.bundle
        names, answer = bundle.columns, self.answer
        fields = {
            "id": request.id,
            "output": answer["output"],
            "confidence": answer["confidence"],
            "cost": self.cost,
            "queried": [names[a.expert] for a in request.attempts if a.ran],
            "failed": [names[a.expert] for a in request.failures],
            "stop": self.decision.stop,
            **answer,
        }
        if cut := [names[k] for k, output in request.outputs.items() if output.input_truncated]:
            fields["input_truncated"] = cut
        if caps := {
            names[a.expert]: a.token_cap for a in request.attempts if a.token_cap and a.ran
        }:
            fields["token_caps"] = caps
        if note := "; ".join(filter(None, [request.note, *self.lapses])):
            fields["note"] = note
        if request.policy.explain:
            fields["explain"] = request.steps
        if request.caller:
            fields |= {"request_id": request.caller.request_id, "bundle": bundle.checksum}
        return fields
