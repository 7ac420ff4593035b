"""The vocabulary that every layer shares: inputs, outputs, and what a chat asks for."""

import dataclasses
import datetime
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import field
from decimal import Decimal
from operator import attrgetter
from typing import Annotated, Any, Self

from pydantic import (
    BeforeValidator,
    ConfigDict,
    Field,
    InstanceOf,
    JsonValue,
    TypeAdapter,
    model_validator,
)
from pydantic.dataclasses import dataclass
from pydantic.json_schema import SkipJsonSchema

from experts.core.chat import Original, Transcript, Update, Usage

STRICT = ConfigDict(extra="forbid", allow_inf_nan=False)

# Ties the log lines of the gateway and its workers to the request that caused them.
REQUEST_ID = ContextVar("request_id", default="")
# `traceparent` and `tracestate`, for the calls that a request makes.
TRACE_HEADERS: ContextVar[tuple[tuple[str, str], ...]] = ContextVar("trace_headers", default=())

PENALTIES = frozenset({"presence_penalty", "frequency_penalty"})

HINTS = frozenset({"reasoning_effort", "verbosity"})  # settings that mean nothing to many models
OUT_OF_TOKENS = "it spent its whole token cap on thinking"
THINKING_KEYS = ("reasoning_content", "reasoning", "reasoning_details")  # of a chat message
TOOL_SETTINGS = frozenset({"tools", "tool_choice", "parallel_tool_calls"})
READ_FROM_TEXT = ("label", "value", "labels", "fields")  # the keys that a parser may fill

_NOTHING = (None,) * 5
_USAGE_OF = attrgetter(*Usage._fields)

# Text, chat messages, a list of numbers, {"image": "data:…"}, or several texts by name.
Input = str | list[dict[str, Any]] | list[float] | dict[str, str]


def as_name(value: Any) -> Any:
    """Labels and ids are names, also where a file or a function gives a number or a boolean."""
    if type(value) is str:
        return value
    if hasattr(value, "tolist"):  # a NumPy or torch scalar
        value = value.tolist()
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int) or (isinstance(value, float) and value.is_integer()):
        return str(int(value))
    if isinstance(value, float) and abs(value) < float("inf"):
        return str(value)
    return value


def as_json(value: Any) -> Any:
    """A function's or a table's values as JSON would have given them. NaN is an empty cell."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {as_name(key): as_json(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return list(map(as_json, value))
    if isinstance(value, datetime.date):
        return value.isoformat()
    if isinstance(value, float | Decimal):
        return None if value != value else float(value)
    return value


Name = Annotated[str, BeforeValidator(as_name)]
Amount = Annotated[float, Field(ge=0, le=1e15)]
Number = Annotated[float, Field(ge=-1e15, le=1e15)]
Count = Annotated[int, Field(ge=0, le=10**12)]
Probability = Annotated[float, Field(ge=0, le=1.0001)]  # float32 softmax can round past 1


@dataclass(frozen=True, slots=True, config=STRICT)
class Output:
    """What one expert said about one input."""

    probs: dict[Name, Probability] | None = None
    label: Name | None = None
    value: Number | None = None
    text: str | None = None
    score: Number | None = None  # how good the text is: it teaches and judges, and never decides
    confidence: Number | None = None  # on any scale; for a text, its mean log-probability
    embedding: list[Number] | None = None
    cost: Amount | None = None
    latency_ms: Amount | None = None
    input_tokens: Count | None = None
    output_tokens: Count | None = None
    truncated: bool | None = None  # the text was cut off at the cap on output tokens
    input_truncated: bool | None = None  # the model read only the start of the input
    message: dict[str, Any] | None = None  # a chat reply as it came, where it calls tools
    derived: bool | None = None  # its answer was read from `text`
    reasoning: str | None = None  # its thinking, which is no part of `text`
    cached_input_tokens: Count | None = None  # among `input_tokens`
    refusal: str | None = None  # its words, where the provider marked them as a refusal
    filtered: bool | None = None  # the provider's content filter ended the text
    agrees: bool | None = None  # with the reference, in the judge's view; like `score`, it teaches
    labels: list[Name] | None = None  # those that it names, which may be none
    fields: Annotated[dict[str, JsonValue], BeforeValidator(as_json)] | None = None  # unchecked
    cache_write_tokens: Count | None = None  # among `input_tokens`
    hour_cache_write_tokens: Count | None = None  # among those
    # For relaying to the caller of a chat route. It is in no record.
    transcript: SkipJsonSchema[InstanceOf[Transcript] | None] = Field(
        default=None, exclude=True, repr=False
    )

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if self.probs is not None and self.labels is None and not any(self.probs.values()):
            raise ValueError("`probs` gives no label any probability")
        if not self.usable and self.text is None:
            raise ValueError(
                "an output needs `probs`, `label`, `labels`, `fields`, `value` or `text`"
            )
        return self

    @property
    def usable(self) -> bool:
        """Whether, once it has been parsed, it holds an answer and not only a text."""
        return (self.label, self.probs, self.value, self.labels, self.fields) != _NOTHING

    @property
    def answer(self) -> Any:
        """Once it has been parsed: its label, labels, fields or number, or its judged text."""
        if self.fields is not None:
            return self.fields
        if self.labels is not None:
            return self.labels
        if self.probs:
            return max(self.probs, key=self.probs.__getitem__)
        return self.value if self.label is None else self.label

    @property
    def usage(self) -> Usage:
        return Usage(*_USAGE_OF(self))

    @property
    def bytes_written(self) -> int:
        """The length of its reply, from which its tokens are estimated if none were reported."""
        words = filter(None, [self.text or self.label, self.reasoning, self.refusal])
        return len("".join(words).encode(errors="replace"))

    @property
    def declined(self) -> bool:
        return bool(self.refusal or self.filtered)

    @property
    def tool_calls(self) -> list[dict[str, Any]]:
        calls = self.message and self.message.get("tool_calls")
        return [call for call in calls if isinstance(call, dict)] if isinstance(calls, list) else []

    @property
    def why_no_answer(self) -> str | None:
        """Why it holds no answer, where that is not for want of a way to read its text."""
        if self.declined:
            return "it refused" if self.refusal else "its provider's content filter stopped it"
        if self.truncated and not (self.text or "").strip():
            return OUT_OF_TOKENS
        return None

    def timed(self, took_s: float) -> Self:
        """With this latency, unless it has reported its own."""
        if self.latency_ms is not None:
            return self
        return dataclasses.replace(self, latency_ms=round(took_s * 1000, 2))

    def to_json(self) -> dict[str, Any]:
        said = _OUTPUT.to_python(self, exclude_none=True)
        if said.pop("derived", False) and self.text is not None:
            # Only what the expert said is kept, so that another pattern can read it afresh.
            return {name: value for name, value in said.items() if name not in READ_FROM_TEXT}
        return said


_OUTPUT = TypeAdapter(Output).serializer


@dataclasses.dataclass(frozen=True)
class Options:
    """What a chat asks of the experts, under the names of chat completions."""

    sampling: dict[str, Any] = field(default_factory=dict)  # temperature, stop, seed…
    max_output_tokens: int | None = None
    features: dict[str, Any] = field(default_factory=dict)  # tools, response_format…
    needs: frozenset[str] = frozenset()  # what an expert must honour to be asked
    prefers: frozenset[str] = frozenset()  # likewise, unless no expert does
    # The rest is for chat experts. Requests that differ only in it can share a model's batch.
    original: Original | None = field(default=None, compare=False, repr=False)
    left_out: frozenset[str] = field(default=frozenset(), compare=False)  # of the original
    choices: int = 1  # how many replies it asks for
    hidden_tokens: int = 0  # the most that the provider may add to the input, such as a history
    is_direct: bool = False  # the gateway only passes it on, and should change nothing
    logprobs: bool = False  # the bundle reads them
    # Takes each event of the reply as it is written, on the event loop. An expert may ignore it.
    on_update: Callable[[Update], None] | None = field(default=None, compare=False, repr=False)

    def cap(self, own: int) -> int:
        """Return the lower of the caller's cap on output tokens and this one."""
        return min(own, self.max_output_tokens or own)

    def temperature(self, own: float) -> float:
        """Return the temperature to draw at. Under a `top_p` alone, that is 1 rather than 0."""
        return self.sampling.get("temperature", own or float(self.sampling.get("top_p", 1) < 1))

    def without(self, feature: str) -> Self:
        """Leave out the `tools` or the `response_format`."""
        if feature not in self.features:
            return self
        keys = TOOL_SETTINGS if feature == "tools" else {feature}
        return dataclasses.replace(
            self,
            features={key: value for key, value in self.features.items() if key not in keys},
            needs=self.needs - {feature},
            left_out=self.left_out | {feature},
        )
