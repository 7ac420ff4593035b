"""The body of a chat request. A setting is honoured, or is harmless to drop, or is refused."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, field_validator

from experts.core.inputs import has_media
from experts.core.types import Name, Options
from foe_service.core.chat import ChatSettings
from foe_service.core.errors import InputError, Unquoted, describe
from foe_service.core.inputs import check_input
from foe_service.core.policy import PolicyFields

MODEL = "foe"


class ChatPolicy(PolicyFields):
    """The policy of a chat."""

    id: Name | None = Field(None, description="Echoed in the reply, and seeds a budget's draw.")


class StreamOptions(BaseModel):
    """What a stream should include."""

    include_usage: bool | None = None


class Envelope(BaseModel):
    """What the bodies of all OpenAI's routes have, with the policy in `foe`."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    model: str = MODEL
    foe: ChatPolicy = ChatPolicy.model_validate({})
    stream: bool | None = None
    stream_options: StreamOptions | None = None

    # These change no answer.
    user: str | None = None
    metadata: dict[str, Any] | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    prompt_cache_retention: str | None = None
    prompt_cache_options: dict[str, Any] | None = None

    @field_validator("stream_options")
    @classmethod
    def _needs_a_stream(cls, options: StreamOptions, info: ValidationInfo) -> StreamOptions:
        if not info.data.get("stream"):
            raise ValueError("is allowed only with `stream: true`")
        return options

    @property
    def streams_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)

    def _as_chat(self, own_names: Mapping[str, str], **given: Any) -> "ChatBody":
        """An error names the setting as this route does."""
        try:
            return ChatBody(**{key: getattr(self, key) for key in Envelope.model_fields}, **given)
        except ValidationError as failure:
            error: Any = failure.errors()[0]
            param = own_names.get(error["loc"][0], error["loc"][0])
            message = describe(error | {"loc": [param], "input": Unquoted(error["input"])})
            raise InputError(message, param=param) from None


class ChatBody(Envelope, ChatSettings):
    """A request for a chat completion."""

    messages: Annotated[list[dict[str, Any]], Field(min_length=1)]

    @field_validator("messages")
    @classmethod
    def _text_or_images(cls, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        check_input(messages)
        return messages

    def options(self) -> Options:
        options = super().options()
        return (
            replace(options, needs=options.needs | {"images"})
            if has_media(self.messages)
            else options
        )
