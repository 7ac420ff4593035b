"""A prediction as callers get it: from a model, from a client, and in OpenAPI."""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field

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

    model_config = ConfigDict(frozen=True, json_schema_extra={"examples": [EXAMPLE]})

    id: str | None
    output: Answer | None
    confidence: float | None
    cost: float
    queried: list[str] = Field(description="Every call that ran, in order, failed ones too.")
    failed: list[str]
    stop: str | None
    probs: dict[str, float] | None = None
    field_confidence: dict[str, float] | None = Field(None, description="For `extract`.")
    chosen: str | None = Field(None, description="For `generate`: whose text it is.")
    token_caps: dict[str, int] | None = Field(None, description="The calls whose cap was lowered.")
    interval: list[float] | None = Field(None, description="For `regress`.")
    input_truncated: list[str] | None = Field(None, description="Who read only the input's start.")
    cost_estimated: bool | None = Field(None, description="A call did not report its tokens.")
    note: str | None = None
    explain: list[dict[str, Any]] | None = None
    request_id: str | None = Field(None, description="From a server: what feedback refers to.")
    bundle: str | None = Field(None, description="From a server: the checksum of its bundle.")
    error: dict[str, Any] | None = Field(None, description="The problem with a batch's bad item.")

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
