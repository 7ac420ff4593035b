"""A prediction as callers get it: from a model, from a client, and in OpenAPI."""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict

Answer = str | float | list[str] | dict[str, Any]

NO_ANSWER = "no expert gave a usable output"
EXAMPLE: dict[str, Any] = {
    "id": "7",
    "output": "positive",
    "confidence": 0.97,
    "cost": 1.01,
    "queried": ["rules", "tweets"],
    "failed": [],
    "stop": "confident",
    "probs": {"negative": 0.03, "positive": 0.97},
}


class Prediction(BaseModel):
    """An answer, with who was asked for it and what that cost."""

    model_config = ConfigDict(
        frozen=True, use_attribute_docstrings=True, json_schema_extra={"examples": [EXAMPLE]}
    )

    id: str | None
    """The request's own `id`."""
    output: Answer | None
    """The label, number, text, list of labels or object, or null if there is no answer."""
    confidence: float | None
    """How sure the answer is. Its meaning depends on the task."""
    cost: float
    """What was charged."""
    queried: list[str]
    """The expert of every call that ran, in order, including failures and retries."""
    failed: list[str]
    """The experts of the calls that gave nothing usable or were cut off, even if they never ran."""
    stop: str | None
    """Why no more experts were asked."""
    probs: dict[str, float] | None = None
    """For a task with labels, their probabilities."""
    field_confidence: dict[str, float] | None = None
    """For `extract`, the chance that each field is right."""
    chosen: str | None = None
    """For `generate`, the expert whose text it is."""
    token_caps: dict[str, int] | None = None
    """Each call whose token cap the planner lowered, with that cap."""
    interval: list[float] | None = None
    """For `regress`, a range that is likely to hold the target."""
    input_truncated: list[str] | None = None
    """The experts that read only the start of the input."""
    cost_estimated: bool | None = None
    """True if part of `cost` is an estimate."""
    note: str | None = None
    """A remark, such as why a policy could not be met."""
    explain: list[dict[str, Any]] | None = None
    """The planner's steps, if the request asked for them."""
    request_id: str | None = None
    """From a gateway, the id to give feedback on. It is the reply's `X-Request-ID`, unless you sent
    that header or a batch.
    """
    bundle: str | None = None
    """From a gateway, the checksum of the bundle that answered, or null with none."""
    error: dict[str, Any] | None = None
    """In a batch, the problem with this input."""

    @classmethod
    def refused(cls, id: str | None, error: dict[str, Any]) -> Self:
        nothing: dict[str, Any] = {"output": None, "confidence": None, "queried": [], "failed": []}
        return cls(id=id, cost=0, stop="error", error=error, **nothing)

    def to_json(self) -> dict[str, Any]:
        fields = vars(self).copy()
        for name in fields.keys() - self.model_fields_set:
            del fields[name]
        return fields


class NoAnswerError(RuntimeError):
    """Nobody answered. `prediction` says who was asked, and what that cost."""

    def __init__(self, prediction: Prediction) -> None:
        super().__init__(prediction)
        self.prediction = prediction

    def __str__(self) -> str:
        asked = ", ".join(self.prediction.queried) or "nobody"
        return f"{NO_ANSWER}; {asked} could be asked, for {self.prediction.cost:g}"
