"""One request on its way through the loop, and the prediction that it ends in."""

import math
from dataclasses import dataclass, field
from typing import Any

from experts.types import Output
from foe_service.offer import Offer
from foe_service.policy import Policy
from fuser.arrays import Bools, Floats


@dataclass(frozen=True, slots=True)
class Attempt:
    """A call that was started, and so is charged."""

    expert: int  # its position in the bundle
    output: Output | None
    cost: float

    @property
    def failed(self) -> bool:
        return self.output is None or not self.output.usable


@dataclass(frozen=True, slots=True)
class Decision:
    ask: list[int]
    belief: Floats
    stop: str | None  # why nobody is asked
    explanation: dict[str, Any] | None


@dataclass(slots=True)
class Request:
    id: str | None
    offer: Offer
    policy: Policy
    rate: float
    note: str | None
    context: Floats
    unasked: Bools  # [experts]
    latency_ms: Floats | None = None  # [experts], under a deadline
    elapsed_ms: float = 0.0
    attempts: list[Attempt] = field(default_factory=list)
    outputs: dict[int, Output] = field(default_factory=dict)
    steps: list[dict[str, Any]] = field(default_factory=list)

    @property
    def spent(self) -> float:
        return math.fsum(attempt.cost for attempt in self.attempts)

    @property
    def time_left_ms(self) -> float:
        deadline_ms = self.policy.deadline_ms
        return math.inf if deadline_ms is None else deadline_ms - self.elapsed_ms

    def absorb(self, attempts: list[Attempt]) -> None:
        self.attempts += attempts
        for attempt in attempts:
            self.unasked[attempt.expert] = False
            if attempt.output and not attempt.failed:
                self.outputs[attempt.expert] = attempt.output


@dataclass(frozen=True, slots=True)
class Prediction:
    request: Request
    decision: Decision

    @property
    def answered(self) -> bool:
        return bool(self.request.outputs)

    @property
    def cost(self) -> float:
        # Rounded so that 0.1 and 0.2 make 0.3, but never up past a cap that the sum was within.
        spent, cap = self.request.spent, self.request.policy.max_cost
        cost = float(f"{spent:.12g}")
        return cap if cap is not None and cap < cost <= cap * (1 + 1e-11) else cost

    def to_json(self) -> dict[str, Any]:
        request, bundle = self.request, self.request.offer.bundle
        answer: dict[str, Any] = {"output": None, "confidence": None}
        if self.answered:
            answer = bundle.task.answer(self.decision.belief, request.outputs, bundle.names)
        names = bundle.names
        fields = {
            "id": request.id,
            "output": answer.pop("output"),
            "confidence": answer.pop("confidence"),
            "cost": self.cost,
            "queried": [names[a.expert] for a in request.attempts],
            "failed": [names[a.expert] for a in request.attempts if a.failed],
            "stop": self.decision.stop,
        } | answer
        if request.note:
            fields["note"] = request.note
        if request.policy.explain:
            fields["explain"] = request.steps
        return fields
