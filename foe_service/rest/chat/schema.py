"""The body of a chat request. A setting is honoured, or is harmless to drop, or is refused."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator, model_validator

from experts.core.prompts import media_in
from experts.core.types import PENALTIES, Name, Options
from foe_service.core.inputs import check_input
from foe_service.core.policy import PolicyFields

MODEL = "foe"

SAMPLING = {"temperature", "top_p", "stop", "seed", *PENALTIES}
TOOLS = {"tools", "tool_choice", "parallel_tool_calls"}
# Each is taken only at the value that clients send when they mean nothing by it.
IDLE = {
    "n": 1,
    "logprobs": False,
    "top_logprobs": 0,
    "logit_bias": {},
    "store": False,
    "modalities": ["text"],
    "service_tier": "auto",
}

Penalty = Annotated[float | None, Field(ge=-2, le=2)]
Cap = Annotated[int | None, Field(ge=1)]


class ChatPolicy(PolicyFields):
    """The policy of a chat."""

    id: Name | None = Field(None, description="Echoed in the reply, and seeds a budget's draw.")


class StreamOptions(BaseModel):
    """What a stream should include."""

    include_usage: bool | None = None


class ChatBody(BaseModel):
    """A request in OpenAI's form, with the policy in `foe`."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    model: str = MODEL
    messages: Annotated[list[dict[str, Any]], Field(min_length=1)]
    foe: ChatPolicy = ChatPolicy.model_validate({})
    stream: bool | None = None
    stream_options: StreamOptions | None = None

    max_tokens: Cap = None
    max_completion_tokens: Cap = None
    temperature: Annotated[float | None, Field(ge=0, le=2)] = None
    top_p: Annotated[float | None, Field(ge=0, le=1)] = None
    stop: str | list[str] | None = None
    seed: int | None = None
    presence_penalty: Penalty = None
    frequency_penalty: Penalty = None

    tools: list[dict[str, Any]] | None = None
    tool_choice: Literal["none", "auto", "required"] | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    response_format: dict[str, Any] | None = None

    # These change no answer.
    user: str | None = None
    metadata: dict[str, Any] | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _without_idle_settings(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {k: v for k, v in data.items() if v is not None and v != IDLE.get(k)}

    @field_validator("messages")
    @classmethod
    def _text_or_images(cls, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        check_input(messages)
        return messages

    @field_validator("tools")
    @classmethod
    def _run_by_the_caller(cls, tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
        # Other types have the provider call an address, or spend money that no meter sees.
        if any(tool.get("type") not in ("function", "custom") for tool in tools):
            raise ValueError("only tools of the types `function` and `custom` are supported")
        return tools

    @field_validator("stream_options")
    @classmethod
    def _needs_a_stream(cls, options: StreamOptions, info: ValidationInfo) -> StreamOptions:
        if not info.data.get("stream"):
            raise ValueError("is allowed only with `stream: true`")
        return options

    def options(self) -> Options:
        features = self.model_dump(include=TOOLS, exclude_none=True) if self.tools else {}
        if self.response_format and self.response_format.get("type") != "text":
            features["response_format"] = self.response_format
        needs = features.keys() & {"tools", "response_format"}
        needs |= {name for name in PENALTIES if getattr(self, name)}
        if any(map(media_in, self.messages)):
            needs.add("images")
        return Options(
            sampling=self.model_dump(include=SAMPLING, exclude_none=True),
            max_output_tokens=min(
                filter(None, [self.max_tokens, self.max_completion_tokens]), default=None
            ),
            features=features,
            needs=frozenset(needs),
        )
