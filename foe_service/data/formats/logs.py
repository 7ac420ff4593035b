"""Requests as batch files and logs hold them, in any of the three chat APIs."""

from typing import Any

from experts.chat import completions, messages, responses
from experts.chat.apis import MALFORMED, Api
from experts.core.inputs import is_chat
from foe_service.core.errors import InputError
from foe_service.data.chats import Row, parsed

_RESPONSES_KEYS = {"instructions", "max_output_tokens", "previous_response_id"}
_RESPONSES_TYPES = {"input_text", "output_text", "input_image", "input_file", "message"}
_RESPONSES_TYPES |= {"reasoning", "function_call", "function_call_output"}
_MESSAGES_KEYS = {"stop_sequences", "output_config"}
_MESSAGES_TYPES = {"tool_use", "tool_result", "image", "document"}
# The keys that translating a request uses up.
_TRANSLATED = {"input", "instructions", "system", "text", "reasoning", "thinking", "output_config"}
_TRANSLATED |= {"max_output_tokens", "stop_sequences", "tools", "tool_choice"}


def as_chat_completion(row: Row) -> Row:
    """Return the body of a chat completion, with any logged reply as its last message."""
    body, reply = _request_in(row), _reply_in(row)
    try:
        if _is_of_responses(body, is_request=body is not row or (bool(reply) and "model" in row)):
            body = _translated(body, responses)
        elif _is_of_messages(body):
            body = _translated(body, messages)
        return _with_reply(body, reply) if reply and is_chat(body.get("messages")) else body
    except MALFORMED as error:
        raise InputError(f"it looks like a logged chat, but cannot be read: {error!r}") from None


def _request_in(row: Row) -> Row:
    """Take the request out of its envelope, if it is in one."""
    if row.get("input") is not None or row.get("messages") is not None:
        return row
    for key in ("body", "params", "request"):
        body = parsed(row.get(key))
        if isinstance(body, dict) and body.keys() & {"messages", "input"}:
            named = {"id": row["custom_id"]} if "custom_id" in row else {}
            return named | _beside(row, key, body)
    return row


def _beside(row: Row, key: str, body: Row) -> Row:
    """Put a request's keys among the row's own, which give way to them under another name."""
    own = {name: value for name, value in row.items() if name != key}
    moved = {f"original_{k}": own[k] for k in own.keys() & body.keys() if own[k] != body[k]}
    return own | moved | body


def _reply_in(row: Row) -> Row | None:
    if is_chat(row.get("output")) and "model" in row:  # a response that repeats its request
        return row
    reply = parsed(row.get("response"))
    body = reply.get("body", reply) if isinstance(reply, dict) else None
    keys = ("choices", "content", "output") if isinstance(body, dict) else ()
    return body if body and any(is_chat(body.get(key)) for key in keys) else None


def _is_of_responses(row: Row, is_request: bool) -> bool:
    turns = row.get("input")
    if not (isinstance(turns, str) or is_chat(turns)):
        return False
    has_its_keys = "model" in row and bool(row.keys() & _RESPONSES_KEYS)
    return is_request or has_its_keys or bool(_types_in(turns) & _RESPONSES_TYPES)


def _is_of_messages(row: Row) -> bool:
    if row.get("input") is not None or not is_chat(turns := row.get("messages")):
        return False
    has_its_tools = is_chat(row.get("tools")) and "input_schema" in row["tools"][0]
    has_its_keys = isinstance(row.get("system"), list) or bool(row.keys() & _MESSAGES_KEYS)
    return has_its_tools or has_its_keys or bool(_types_in(turns) & _MESSAGES_TYPES)


def _types_in(turns: Any) -> set[str]:
    """Return the types of a chat's turns and of their parts."""
    types = set()
    for turn in turns if isinstance(turns, list) else ():
        if isinstance(turn, dict):
            types |= {str(turn.get("type")), *_types_in(turn.get("content"))}
    return types


def _translated(row: Row, api: Api) -> Row:
    for key in ("previous_response_id", "conversation", "prompt") if api is responses else ():
        if row.get(key) and (key != "prompt" or isinstance(row[key], dict)):
            raise InputError(
                f"it has a `{key}`, so its earlier turns are with the provider and not in the "
                "file; put them in its `input`, or leave the row out"
            )
    chat = api.read_request(row)
    for key in (api.MESSAGES, "tools"):
        if (kind := chat.untranslatable.get(key)) not in (None, "prefill"):
            raise InputError(f"its `{key}` holds a {kind}, which only its own API has")
    cap = {"max_tokens": chat.settings["max_tokens"]} if chat.settings.get("max_tokens") else {}
    others = {key: value for key, value in row.items() if key not in _TRANSLATED}
    return others | completions.write_request(chat) | cap


def _with_reply(row: Row, body: Row) -> Row:
    api: Api = completions if "choices" in body else responses if "output" in body else messages
    reply = api.read_reply(body)
    cut = {"weight": 0, "truncated": True} if reply.finish == "length" else {}  # so, no target
    turns = [*row["messages"], completions.write_assistant(reply.parts) | cut]
    model = {"model": body["model"]} if body.get("model") else {}
    others = {key: value for key, value in row.items() if key != "output"}
    return model | others | {"messages": turns, "usage": completions.write_usage(reply.usage)}
