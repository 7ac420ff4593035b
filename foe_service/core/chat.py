"""The settings of a chat request, whether it comes over HTTP or is a row of a file."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from experts.chat.common import IDLE, SAMPLING
from experts.core.types import HINTS, PENALTIES, TOOL_SETTINGS, Options

Penalty = Annotated[float | None, Field(ge=-2, le=2)]
Share = Annotated[float | None, Field(ge=0, le=1)]
Cap = Annotated[int | None, Field(ge=1)]
Word = Annotated[str | None, Field(pattern=r"^\w{1,20}$")]


def without_idle(data: Any, idle: Mapping[str, Any]) -> Any:
    if not isinstance(data, dict):
        return data
    return {key: value for key, value in data.items() if value not in (None, idle.get(key))}


class ChatSettings(BaseModel):
    """Those that reach the experts, under OpenAI's names."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    max_tokens: Cap = None
    max_completion_tokens: Cap = None
    temperature: Annotated[float | None, Field(ge=0, le=2)] = None
    top_p: Share = None
    top_k: Annotated[int | None, Field(ge=-1, le=10**6)] = None
    min_p: Share = None
    repetition_penalty: Annotated[float | None, Field(ge=0.1, le=10)] = None
    stop: str | list[str] | None = None
    seed: int | None = None
    presence_penalty: Penalty = None
    frequency_penalty: Penalty = None
    reasoning_effort: Word = None
    verbosity: Word = None

    tools: list[dict[str, Any]] | None = None
    tool_choice: Literal["none", "auto", "required"] | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    response_format: dict[str, Any] | None = None

    @model_validator(mode="before")
    @classmethod
    def _without_idle_settings(cls, data: Any) -> Any:
        return without_idle(data, IDLE)

    @field_validator("tools")
    @classmethod
    def _run_by_the_caller(cls, tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
        # Other types have the provider call an address, or spend money that no meter sees.
        if any(tool.get("type") not in ("function", "custom") for tool in tools):
            raise ValueError("only tools of the types `function` and `custom` are supported")
        return tools

    def options(self) -> Options:
        features = (
            self.model_dump(include={*TOOL_SETTINGS}, exclude_none=True) if self.tools else {}
        )
        needs = {name for name in PENALTIES if getattr(self, name)}
        if self.tools and self.tool_choice != "none":
            needs.add("tools")
        if self.response_format and self.response_format.get("type") != "text":
            features["response_format"] = self.response_format
            needs.add("response_format")
        caps = filter(None, [self.max_tokens, self.max_completion_tokens])
        return Options(
            sampling=self.model_dump(include={*SAMPLING, *PENALTIES, *HINTS}, exclude_none=True),
            max_output_tokens=min(caps, default=None),
            features=features,
            needs=frozenset(needs),
        )
