"""The kinds of expert that `foe.yaml` may name, each with the class of its settings."""

import json
from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, JsonValue, ValidationInfo, field_serializer, field_validator

from experts.core.errors import Failure
from experts.core.meter import FEATURE_TOKENS, Meter
from experts.core.types import Name, Options
from experts.specs.base import Spec
from experts.specs.urls import Urls

NOT_EXTRA = {"model", "messages", "n", "stream", "stream_options", "tools", "logprobs"}
NOT_EXTRA |= {"max_tokens", "max_completion_tokens", "top_logprobs", "temperature", "best_of"}
Variables = dict[str, JsonValue]


class RemoteSpec(Spec):
    """An expert on a server."""

    url: Urls
    api_key_env: str | None = None

    @field_validator("url")
    @classmethod
    def _has_one(cls, urls: tuple[str, ...]) -> tuple[str, ...]:
        if not urls:
            raise ValueError("should name a server, such as http://127.0.0.1:8080")
        return urls

    def varies(self, options: Options | None = None) -> bool:
        return False


Datatype = Literal[
    "BYTES", "FP16", "FP32", "FP64",
    "INT8", "INT16", "INT32", "INT64", "UINT8", "UINT16", "UINT32", "UINT64",
]  # fmt: skip


class TeiSpec(RemoteSpec):
    """A classifier behind text-embeddings-inference."""

    takes_any_text = True

    kind: Literal["tei"]


class OipSpec(RemoteSpec):
    """A model behind the Open Inference Protocol."""

    identity = Spec.identity | {"model", "model_version", "output", "output_name", "classes"}

    kind: Literal["oip"]
    model: str
    model_version: str | None = None
    input_name: str = "input"
    input_shape: tuple[Annotated[int, Field(ge=1)], ...] | None = None  # without the batch axis
    datatype: Datatype | None = None
    output_name: str | None = None
    output: Literal["probs", "logits", "label", "value"] = "probs"
    # Never taken from `labels`: in another order than the model's, they would be wrong in silence.
    classes: Annotated[tuple[Name, ...], Field(validate_default=True)] = ()

    @field_validator("classes")
    @classmethod
    def _name_the_scores(cls, classes: tuple[str, ...], info: ValidationInfo) -> tuple[str, ...]:
        if info.data.get("output") not in ("probs", "logits"):
            if classes:
                raise ValueError("is for `output: probs` or `logits`; rename labels in `label_map`")
        elif len(classes) < 2 or len(set(classes)) < len(classes):
            raise ValueError(
                "should list the model's classes once each, in the order of its scores; "
                "or set `output` to `label` or `value`"
            )
        return classes


class OpenAISpec(RemoteSpec):
    """A chat model behind OpenAI's protocol."""

    identity = Spec.identity | {"model", "prompt", "max_output_tokens", "temperature", "logprobs"}
    identity |= {"top_logprobs", "reasoning_effort", "extra_body", "starts_thinking"}

    takes_options = takes_any_text = True

    kind: Literal["openai"]
    model: str
    prompt: str | None = None
    # The wrong field is refused if it is `max_tokens`, and silently ignored if it is the other.
    max_tokens_field: Literal["max_tokens", "max_completion_tokens"] = "max_tokens"
    temperature: Annotated[float, Field(ge=0, le=2)] = 0
    sampling: bool = True  # false for a model that refuses a temperature and the like
    logprobs: bool = True
    top_logprobs: Annotated[int, Field(ge=1, le=20)] = 20  # the most that the protocol allows
    reasoning_effort: str | None = None
    extra_body: dict[str, JsonValue] = Field(default_factory=dict)
    starts_thinking: bool = False  # its chat template opens `<think>`, so replies only close it
    supports: frozenset[Literal["tools", "response_format", "images"]] = frozenset()
    batch_size: Annotated[int, Field(ge=1)] = 1

    @field_validator("extra_body")
    @classmethod
    def _leaves_ours_alone(cls, body: dict[str, JsonValue]) -> dict[str, JsonValue]:
        for key in sorted(body.keys() & NOT_EXTRA):
            raise ValueError(f"cannot set `{key}`, on which replies and their cost depend")
        return body

    @property
    def meter(self) -> Meter:
        """A server may write the schema of a `response_format` into the prompt."""
        meter, form = super().meter, self.extra_body.get("response_format")
        if not isinstance(form, dict) or "json_schema" not in form:
            return meter
        added = FEATURE_TOKENS + len(json.dumps(form))
        return replace(meter, prompt_bytes=meter.prompt_bytes + added)

    def honours(self, need: str) -> bool:
        return need in self.supports or super().honours(need)

    def varies(self, options: Options | None = None) -> bool:
        """A model that refuses a temperature samples at one of its own."""
        return not self.sampling or (options or Options()).temperature(self.temperature) > 0


class TransformersSpec(Spec):
    """A model that `transformers` loads in this process."""

    # The settings that only a language model has.
    prompting: ClassVar[set[str]] = {"prompt", "max_output_tokens", "temperature", "embedding"}
    prompting |= {"reasoning_effort", "extra_body"}
    identity = Spec.identity | {"model", "max_input_tokens", "precision"} | prompting
    identity |= {"hypothesis_template"}

    takes_options = True

    kind: Literal["transformers"]
    model: str
    device: str = "auto"
    # Not half precision on a GPU by default: an expert would answer differently where it is moved.
    precision: Literal["float32", "bfloat16", "float16", "int8"] = "float32"
    max_batch_tokens: Annotated[int, Field(ge=1)] | None = None
    max_input_tokens: Annotated[int, Field(ge=1)] | None = None
    hypothesis_template: str | None = None  # makes an NLI model a zero-shot classifier
    prompt: str | None = None
    max_output_tokens: Annotated[int, Field(ge=1)] = 256
    temperature: Annotated[float, Field(ge=0, le=2)] = 0
    embedding: bool = False
    reasoning_effort: str | None = None
    # As vLLM takes them, so that an expert moves between the two kinds unchanged.
    extra_body: dict[Literal["chat_template_kwargs"], Variables] = Field(default_factory=dict)

    @field_validator("hypothesis_template")
    @classmethod
    def _has_a_gap(cls, template: str | None) -> str | None:
        if template is not None and "{}" not in template:
            raise ValueError('should have {} where the label goes, as in "This example is {}."')
        return template

    def honours(self, need: str) -> bool:
        return False  # its sampling has no penalties

    def varies(self, options: Options | None = None) -> bool:
        return (options or Options()).temperature(self.temperature) > 0


class PythonSpec(Spec):
    """A function of the user's."""

    identity = Spec.identity | {"call"}

    kind: Literal["python"]
    call: str | Callable[..., Any]  # a config made in Python may hold the function itself

    @field_serializer("call")
    def _by_name(self, call: str | Callable[..., Any]) -> str:
        named = call if hasattr(call, "__qualname__") else type(call)
        return call if isinstance(call, str) else f"{named.__module__}:{named.__qualname__}"

    def retry_in_s(self, failure: Failure, attempts: int) -> float | None:
        """Never repeat a call that may have run: the function may spend money on each."""
        return None if failure.billed else super().retry_in_s(failure, attempts)


KINDS: dict[str | None, type[Spec]] = {
    None: Spec,
    "oip": OipSpec,
    "openai": OpenAISpec,
    "python": PythonSpec,
    "tei": TeiSpec,
    "transformers": TransformersSpec,
}
