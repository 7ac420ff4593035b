"""What the codecs share."""

import base64
import json
import uuid
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, TypeGuard

from experts.core.chat import Chat, Json, Message, Opaque, Part, Thinking, ToolResult

SAMPLING = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "stop", "seed")
# These change no answer. They go to any API that has a place for them.
BOOKKEEPING = (
    "user",
    "safety_identifier",
    "prompt_cache_key",
    "prompt_cache_retention",
    "prompt_cache_options",
)
ENVELOPE = ("model", "stream", "stream_options", "metadata")
# Each means nothing at this value, which some clients send unasked.
IDLE = {
    "n": 1,
    "logprobs": False,
    "top_logprobs": 0,
    "logit_bias": {},
    "store": False,
    "modalities": ["text"],
    "service_tier": "auto",
    "background": False,
    "truncation": "disabled",
}
OURS = "_foe_"  # in the id of a reply or an item that we wrote, and that no provider knows
_SEALED = "foe."


def new_id(prefix: str) -> str:
    return f"{prefix}{OURS}{uuid.uuid4().hex}"


def new_call_id() -> str:
    return f"call_{uuid.uuid4().hex[:24]}"


def given(fields: Mapping[str, Any]) -> Json:
    """Return the fields that have a value."""
    return {key: value for key, value in fields.items() if value is not None}


def picked(fields: Mapping[str, Any], keys: Iterable[str]) -> Json:
    return {key: fields[key] for key in keys if fields.get(key) is not None}


def unknown(fields: Mapping[str, Any], known: Container[str]) -> dict[str, str | None]:
    """Return the other fields as untranslatable, but for those whose value means nothing."""
    others = (key for key in fields if key not in known)
    return {key: None for key in others if fields[key] not in (None, [], IDLE.get(key))}


def whole_characters(text: str) -> str:
    """Join the halves of characters that a server cut in two, and replace a half that is alone."""
    if text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def seal(thinking: Thinking) -> str:
    """Pack a provider's own form of its thinking into a text that another API's client returns.

    It is no secret from that client.
    """
    packed = json.dumps([thinking.api, thinking.native]).encode()
    return _SEALED + base64.b64encode(packed).decode()


def is_sealed(value: Any) -> bool:
    return isinstance(value, str) and value.startswith(_SEALED)


def unseal(text: str, sealed: str) -> Thinking:
    with suppress(ValueError, TypeError, RecursionError):
        api, native = json.loads(base64.b64decode(sealed.removeprefix(_SEALED)))
        if isinstance(native, dict):
            return Thinking(text, api, native)
    return Thinking(text)


def all_parts(messages: Iterable[Message]) -> Iterator[Part]:
    """Give every part of the messages, and those within tools' results."""
    for message in messages:
        for part in message.parts:
            yield from part.parts if isinstance(part, ToolResult) else [part]


def note_opaque(chat: Chat, key: str) -> None:
    """Mark the chat's messages as untranslatable, if any of their parts is."""
    for part in all_parts(chat.messages):
        if isinstance(part, Opaque):
            chat.untranslatable[key] = str(part.data.get("type", "item_reference"))


def as_text(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError("text is expected")
    return value


def openai_error(status: int, message: str, param: str | None, code: str | None) -> Json:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    kind = code if code == "insufficient_quota" else kind
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


def without(fields: Mapping[str, Any], *keys: str) -> Json:
    return {key: value for key, value in fields.items() if key not in keys}


def note_other_tools(chat: Chat) -> None:
    """Mark the chat's tools as untranslatable, unless they are all functions."""
    choice = chat.settings.get("tool_choice")
    if isinstance(choice, dict) and choice.get("type") != "function":
        chat.untranslatable["tool_choice"] = str(choice.get("type"))
    for tool in chat.settings.get("tools") or ():
        if tool["type"] != "function":
            chat.untranslatable["tools"] = str(tool["type"])


def billed_cost(usage: Json) -> float | None:
    """Return what the provider says that it has billed, as OpenRouter and Perplexity do."""
    cost = usage.get("cost")
    cost = cost.get("total_cost") if isinstance(cost, dict) else cost
    if usage.get("is_byok"):  # then that is only the aggregator's fee
        upstream = (usage.get("cost_details") or {}).get("upstream_inference_cost")
        return cost + upstream if _is_amount(cost) and _is_amount(upstream) else None
    return cost if _is_amount(cost) else None


def _is_amount(value: Any) -> TypeGuard[float]:
    return type(value) in (int, float) and 0 <= value < 1e15
