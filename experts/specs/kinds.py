"""The kinds of expert that `foe.yaml` may name, each with the class of its settings."""

import json
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    Field,
    JsonValue,
    ValidationInfo,
    field_serializer,
    field_validator,
    model_validator,
)

from experts.core.errors import Failure
from experts.core.meter import FEATURE_TOKENS, Meter
from experts.core.price import Price
from experts.core.types import PENALTIES, Name, Options
from experts.specs.base import ABILITIES, Spec, TokenCap
from experts.specs.urls import Urls

NOT_EXTRA = {"model", "messages", "n", "stream", "stream_options", "tools", "logprobs"}
NOT_EXTRA |= {"max_tokens", "max_completion_tokens", "top_logprobs", "temperature", "best_of"}
NOT_EXTRA |= {"input", "max_output_tokens"}
# The sampling settings of chat completions that each API has no place for.
LACKS = {"chat": set(), "messages": {*PENALTIES, "seed", "min_p", "repetition_penalty"}}
LACKS["responses"] = LACKS["messages"] | {"stop", "top_k"}
UNMARKED = {"temperature": 0, "max_output_tokens": 1024, "logprobs": True}
Variables = dict[str, JsonValue]


class RemoteSpec(Spec):
    """An expert on a server."""

    url: Urls
    """The server's base URL, or one for each replica."""
    api_key_env: str | None = None
    """The environment variable that holds the server's key."""
    headers: dict[str, str] = Field(default_factory=dict, repr=False)
    """Further headers, whose values are kept as secret as the key."""

    @field_validator("headers", mode="before")
    @classmethod
    def _can_be_sent(cls, headers: Any) -> Any:
        if not isinstance(headers, dict):
            raise ValueError('should map names to values, as in {api-key: "${AZURE_KEY}"}')
        for name, value in headers.items():
            if not re.fullmatch(r"[A-Za-z0-9_-]+", name):
                raise ValueError("a header's name is letters, digits and hyphens")
            if not (isinstance(value, str) and value.strip().isprintable() and value.isascii()):
                raise ValueError(f"the value of {name} is empty, or cannot go in a header")
        return {name: value.strip() for name, value in headers.items()}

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

    takes_any_text, takes_drafts = True, False

    kind: Literal["tei"]

    def _marks(self) -> dict[str, Any]:
        """Only its address tells which model it is, unless a `version` does."""
        return super()._marks() | ({} if self.version else {"url": self.url[0].rstrip("/")})


class OipSpec(RemoteSpec):
    """A model behind the Open Inference Protocol."""

    identity = Spec.identity | {"model", "model_version", "output", "output_name", "classes"}
    takes_drafts = False

    kind: Literal["oip"]
    model: str
    """The model's name on the server."""
    model_version: str | None = None
    """Its version there."""
    input_name: str = "input"
    """The name of its one input."""
    input_shape: tuple[Annotated[int, Field(ge=1)], ...] | None = None
    """One input's shape, without the batch axis. Unset, it is `[1]` for text, and else the count of
    numbers.

    `[]` sends texts as a vector.
    """
    datatype: Datatype | None = None
    """`BYTES`, or an `FP`, `INT` or `UINT` type. Unset, it is `BYTES` for text, and else `FP32`.

    `FP16` travels as bytes, so the server needs the protocol's binary extension.
    """
    output_name: str | None = None
    """The output to ask for, if there are several."""
    output: Literal["probs", "logits", "label", "value"] = "probs"
    """What that output holds: `probs`, `logits`, `label` or `value`."""
    classes: Annotated[tuple[Name, ...], Field(validate_default=True)] = ()
    """The model's classes, in the order of its scores.

    Of two classes with one score, the score is the second's. They are never taken from `labels`: in
    another order than the model's, they would be wrong in silence.
    """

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


class ChatSpec(RemoteSpec):
    """A chat model. It is sent no setting that neither this config nor the caller has given."""

    identity = Spec.identity | {"model", "prompt", "max_output_tokens", "temperature", "api"}
    identity |= {"reasoning_effort", "extra_body", "starts_thinking"}
    takes_options = takes_any_text = True

    api: str
    model: str
    """The model's name on the server."""
    prompt: str | None = None
    """A template in which `{input}` is the input, or a chat's last user message.

    If it has no `{input}`, the input follows it. All other braces are plain text.
    """
    max_output_tokens: TokenCap | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    """From 0 to 2. Unset, the provider chooses."""
    sampling: bool = True
    """Set it to `false` for a model that refuses sampling settings."""
    reasoning_effort: str | None = None
    """How much the model thinks, in the provider's words, such as `low`."""
    extra_body: dict[str, JsonValue] = Field(default_factory=dict)
    """Further keys for the request's body, other than those by which replies are read or billed."""
    starts_thinking: bool = False
    """Whether the chat template opens `<think>`, so that replies only close it."""
    supports: frozenset[Literal["tools", "response_format", "images"]] | None = None
    """Which of `tools`, `response_format` and `images` it can handle. Unset, it is taken to handle
    those that no other expert lists, and the reference to handle all.
    """
    batch_size: Annotated[int, Field(ge=1)] = 1
    timeout_s: Annotated[float, Field(gt=0)] = 600  # as the official clients allow
    _as_written: "ChatSpec | None" = None  # before the task `extract` added its schema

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

    @property
    def as_written(self) -> "ChatSpec":
        return self._as_written or self

    def rewritten(self, update: dict[str, Any]) -> Self:
        """Return it with settings that we add, remembering it as the user wrote it."""
        spec = self.model_copy(update=update)
        spec._as_written = self
        return spec

    def honours(self, need: str) -> bool:
        return need not in ABILITIES or self.supports is None or need in self.supports

    def cannot_say(self, options: Options) -> tuple[str, str] | None:
        if self.api == (options.original.api if options.original else "chat"):
            return None
        asked = {key for key, value in options.sampling.items() if value or key == "seed"}
        lacking = asked & LACKS[self.api] if self.sampling else set()
        is_loose = options.features.get("response_format", {}).get("type") == "json_object"
        if is_loose and self.api == "messages":
            lacking.add("response_format")
        if lacking:
            return min(lacking), "no expert speaks an API that has it"
        return super().cannot_say(options)

    def varies(self, options: Options | None = None) -> bool:
        """With no temperature given, a provider samples at one of its own."""
        own = 1.0 if self.temperature is None else self.temperature
        return not self.sampling or (options or Options()).temperature(own) > 0


class OpenAISpec(ChatSpec):
    """A chat model behind OpenAI's chat completions or its Responses API."""

    identity = ChatSpec.identity | {"logprobs", "top_logprobs"}

    kind: Literal["openai"]
    api: Literal["chat", "responses"] = "chat"
    """`chat` for chat completions, or `responses`."""
    max_tokens_field: Literal["max_tokens", "max_completion_tokens"] | None = None
    """Whether a cap is sent as `max_tokens` or `max_completion_tokens`. Unset, it is the caller's,
    or else the first.

    A server that refuses one is sent the other. Some silently ignore one, and would then write past
    a cap.
    """
    logprobs: bool | None = None
    """Whether to ask for log-probabilities. Unset, they are asked for only if the bundle reads
    them.
    """
    top_logprobs: Annotated[int, Field(ge=1, le=20)] = 20
    """How many alternatives to ask for at each token, up to 20."""

    @model_validator(mode="after")
    def _has_logprobs(self) -> Self:
        if self.logprobs and self.api != "chat":
            raise ValueError("`logprobs` are read only with `api: chat`")
        return self

    def _marks(self) -> dict[str, Any]:
        """Stored fingerprints take `UNMARKED` for granted, so any other value is marked."""
        marks = super()._marks() | {key: getattr(self, key) for key in UNMARKED}
        return {k: v for k, v in marks.items() if k not in UNMARKED or v != UNMARKED[k]}


class AnthropicSpec(ChatSpec):
    """A chat model behind Anthropic's Messages API."""

    kind: Literal["anthropic"]
    api: Literal["messages"] = "messages"
    url: Urls = ("https://api.anthropic.com",)


class TransformersSpec(Spec):
    """A model that `transformers` loads in this process."""

    # The settings that only a language model has.
    prompting: ClassVar[set[str]] = {"prompt", "max_output_tokens", "temperature", "embedding"}
    prompting |= {"reasoning_effort", "extra_body", "reads"}
    identity = Spec.identity | {"model", "max_input_tokens", "precision"} | prompting
    identity |= {"hypothesis_template"}

    takes_options = True

    kind: Literal["transformers"]
    model: str
    """A folder, or a name on the Hugging Face hub."""
    device: str = "auto"
    """`cpu`, `cuda`, `cuda:N`, or `auto` for CUDA if there is one."""
    precision: Literal["float32", "bfloat16", "float16", "int8"] = "float32"
    """`float32`, `bfloat16`, `float16` or `int8`.

    The default is not half precision on a GPU, or an expert would answer differently where it is
    moved. `bfloat16` suits GPUs from Ampere on, and `float16` older ones, though some models, such
    as T5, overflow in it. `int8` quantizes a classifier in memory at each start. The result must be
    under 2 GB, and a model that cannot be traced, such as Longformer, fails to start.
    """
    max_batch_tokens: Annotated[int, Field(ge=1)] | None = None
    """The limit on a batch's rows times its longest row. Unset, it suits the device.

    The defaults are in experts/local/startup.py. For a model that writes, a row's length includes
    `max_output_tokens`. A longer input runs alone.
    """
    max_queue: Annotated[int, Field(ge=1)] = 4096  # several of a GPU's batches
    max_input_tokens: Annotated[int, Field(ge=1)] | None = None
    """A longer text loses its end, and is marked `input_truncated`. Unset, it is the model's limit,
    or 512.

    The `prompt` around it stays whole, and of a pair the longer text is cut first. A language model
    fails on a longer chat.
    """
    hypothesis_template: str | None = None
    """Makes an NLI model a zero-shot classifier."""
    prompt: str | None = None
    """As for a chat server."""
    max_output_tokens: Annotated[int, Field(ge=1)] = 256
    temperature: Annotated[float, Field(ge=0, le=2)] = 0
    """From 0, which is greedy, to 2."""
    embedding: bool = False
    """Adds a language model's last hidden state to its output, as `embedding`.

    It is averaged over the steps that wrote the reply.
    """
    reasoning_effort: str | None = None
    """`none` turns thinking off, and any other word turns it on."""
    extra_body: dict[Literal["chat_template_kwargs"], Variables] = Field(default_factory=dict)
    """Its `chat_template_kwargs` are variables for the chat template.

    vLLM takes them so, and an expert moves between the two kinds unchanged.
    """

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
    call: str | Callable[..., Any]
    """The function, as `module:function`. The module is looked for beside the config first.

    A config made in Python may hold the function itself.
    """

    @field_serializer("call")
    def _by_name(self, call: str | Callable[..., Any]) -> str:
        named = call if hasattr(call, "__qualname__") else type(call)
        return call if isinstance(call, str) else f"{named.__module__}:{named.__qualname__}"

    def retry_in_s(self, failure: Failure, attempts: int) -> float | None:
        """Never repeat a call that may have run: the function may spend money on each."""
        return None if failure.billed else super().retry_in_s(failure, attempts)


class StudentSpec(Spec):
    """The student that a bundle holds. No config lists it: a route adds it."""

    kind: Literal["student"] = "student"
    cost: Price = Price(per_call=0)
    ping_s: float = 0


KINDS: dict[str | None, type[Spec]] = {
    None: Spec,
    "anthropic": AnthropicSpec,
    "oip": OipSpec,
    "openai": OpenAISpec,
    "python": PythonSpec,
    "tei": TeiSpec,
    "transformers": TransformersSpec,
}
