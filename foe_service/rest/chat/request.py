"""Reading a chat request. Its body is kept as it came, and only what we must know is checked.

Whatever else is wrong with it is for the provider to say. If no expert speaks the caller's API, it
is for us to say, and the chat's `untranslatable` has the words.
"""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from experts.chat import completions, responses
from experts.chat.apis import MALFORMED, Api
from experts.chat.common import OURS, all_parts, without
from experts.core.chat import Chat, Image, Json, Original
from experts.core.types import Name, Options
from foe_service.core.chat import Cap, ChatSettings
from foe_service.core.constants import DEFAULT_ROUTE
from foe_service.core.errors import InputError, Unquoted, describe, shorten
from foe_service.core.inputs import check_length
from foe_service.core.policy import Policy, PolicyFields
from foe_service.rest.chat.memory import FORGOTTEN
from foe_service.rest.schemas import Conversation

PROVIDERS_HEADERS = ("anthropic-version", "anthropic-beta", "openai-beta")
# With these, a provider adds to the input what the request does not hold.
_ADDING = {"previous_response_id", "conversation", "prompt", "input", "tools", "mcp_servers"}
_ADDING |= {"web_search_options", "container"}
HIDDEN_TOKENS = 200_000  # what is reserved for that
STATELESS = "this server stores no response: send the whole conversation as `input`"


class ChatPolicy(PolicyFields):
    """The policy of a chat."""

    id: Name | None = Field(None, description="Echoed in the reply, and seeds a budget's draw.")
    conversation: Conversation = None


class StreamOptions(BaseModel):
    """What a stream should include."""

    include_usage: bool | None = None


class Envelope(BaseModel):
    """The fields that the gateway itself reads. Any other goes to the provider."""

    model_config = ConfigDict(extra="allow", strict=True)

    model: str = DEFAULT_ROUTE
    foe: Annotated[ChatPolicy | None, Field(strict=False)] = None
    stream: bool | None = None
    stream_options: Annotated[StreamOptions | None, Field(strict=False)] = None
    max_tokens: Cap = None
    max_completion_tokens: Cap = None
    max_output_tokens: Cap = None
    n: Annotated[int | None, Field(ge=1, le=128)] = None


@dataclass(frozen=True)
class ChatRequest:
    """A request to one of the chat routes."""

    api: Api
    body: Json  # without `foe`
    policy: ChatPolicy
    messages: list[Json]  # in the form of chat completions, as records and functions get them
    options: Options

    @property
    def is_stream(self) -> bool:
        return bool(self.body.get("stream"))

    @classmethod
    def read(cls, api: Api, sent: Json, headers: Mapping[str, str]) -> Self:
        """Raises InputError if it is no chat."""
        envelope = _envelope_of(sent)
        body = without(sent, "foe") | {"model": envelope.model}
        _check_turns(api, body)
        try:
            chat = api.read_request(body)
            messages: Any
            messages = (
                body["messages"]
                if api is completions
                else completions.write_messages(chat.messages)
            )
        except MALFORMED as error:
            raise _malformed(api, body, error) from None
        options, invalid = _options_of(chat)
        untranslatable = [
            (key, _why_untranslatable(api, kind)) for key, kind in chat.untranslatable.items()
        ]
        own_headers = {name: headers[name] for name in PROVIDERS_HEADERS if name in headers}
        original = Original(api.NAME, body, own_headers, next(iter(untranslatable + invalid), None))
        is_image = (isinstance(part, Image) for part in all_parts(chat.messages))
        options = replace(
            options,
            needs=options.needs | ({"images"} if any(is_image) else set()),
            original=original,
            choices=envelope.n or 1,
            hidden_tokens=_hidden_tokens(api, body, chat.untranslatable),
        )
        policy = envelope.foe or ChatPolicy.model_validate({})
        messages = messages or [{"role": "user", "content": ""}]  # all is at the provider's
        return cls(api, body, policy, messages, options)


def _envelope_of(sent: Json) -> Envelope:
    for name in sent.keys() & Policy.model_fields.keys():  # sent on, it would limit nothing
        raise InputError(f"`{name}` is not supported here; put it in the `foe` object", param="foe")
    try:
        envelope = Envelope.model_validate(sent)
    except ValidationError as failure:
        error: Any = failure.errors()[0]
        message = describe(error | {"input": Unquoted(error["input"])}, Policy.model_fields)
        raise InputError(message, param=".".join(map(str, error["loc"]))) from None
    if sent.get("background"):
        raise InputError(f"`background` is not supported, since {STATELESS}", param="background")
    if OURS in str(sent.get("previous_response_id")):
        message = f"`previous_response_id` names a response that no provider has, and {STATELESS}"
        raise InputError(message, param="previous_response_id")
    return envelope


def _check_turns(api: Api, body: Json) -> None:
    key, turns = api.MESSAGES, body.get(api.MESSAGES)
    if api is responses and (
        isinstance(turns, str) or (not turns and body.keys() & _ADDING - {key, "tools"})
    ):
        return
    if not isinstance(turns, list) or not turns:
        raise InputError(f"`{key}` should be a list with at least one message", param=key)
    check_length(turns, key)
    for place, turn in enumerate(turns):
        has_role = isinstance(turn, dict) and isinstance(turn.get("role"), str)
        if not (has_role or (api is responses and isinstance(turn, dict))):
            raise InputError(f"{key}.{place}: each chat message needs a `role`", param=key)


def _malformed(api: Api, body: Json, error: Exception) -> InputError:
    """Say what is wrong with the first turn that cannot be read, or else with the settings."""
    key, turns = api.MESSAGES, body.get(api.MESSAGES)
    for place, turn in enumerate(turns if isinstance(turns, list) else ()):
        try:
            api.read_request({key: [turn]})
        except KeyError as missing:
            return InputError(f"{key}.{place}: the key {missing} is missing", param=key)
        except MALFORMED:
            return InputError(f"{key}.{place}: this item is malformed", param=key)
    cause = f"lacks the key {error}" if isinstance(error, KeyError) else "has the wrong type"
    return InputError(f"a setting or a tool {cause}")


def _why_untranslatable(api: Api, kind: str | None) -> str:
    if kind == "item_reference":
        return FORGOTTEN
    what = "it" if kind is None else f"its {shorten(kind)}"
    return f"{what} is not supported in any other API, and no expert at hand speaks /v1{api.PATH}"


def _options_of(chat: Chat) -> tuple[Options, list[tuple[str, str]]]:
    """Return the settings as options, and any that only the caller's own API may take."""
    given = {key: value for key, value in chat.settings.items() if key in ChatSettings.model_fields}
    try:
        return ChatSettings.model_validate(given).options(), []
    except ValidationError as failure:
        errors: list[Any] = failure.errors()
    invalid = {str(e["loc"][0]): describe(e | {"input": Unquoted(e["input"])}) for e in errors}
    options = ChatSettings.model_validate(without(given, *invalid)).options()
    needs = options.needs | (invalid.keys() & {"tools", "response_format"})
    return replace(options, needs=needs), list(invalid.items())


def _hidden_tokens(api: Api, body: Json, untranslatable: Collection[str]) -> int:
    """Return a bound on the input that is in no message, such as a history at the provider's."""
    others = set(untranslatable) - {api.MESSAGES}
    size = sum(len(json.dumps(body[key])) for key in others)
    return size + (HIDDEN_TOKENS if _ADDING.intersection(untranslatable) else 0)
