"""The codec of OpenAI's Responses API."""

import json
import time
from collections.abc import Callable, Iterator
from itertools import count, groupby
from typing import Any

from experts.chat.common import (
    BOOKKEEPING,
    ENVELOPE,
    OURS,
    SAMPLING,
    as_text,
    billed_cost,
    given,
    is_sealed,
    new_id,
    note_opaque,
    note_other_tools,
    openai_error,
    picked,
    seal,
    unknown,
    unseal,
    without,
)
from experts.core.chat import (
    Arguments,
    Chat,
    Event,
    Image,
    Json,
    Message,
    Opaque,
    Part,
    Refusal,
    Reply,
    Text,
    Thinking,
    ToolCall,
    ToolResult,
    Usage,
)
from experts.core.types import PENALTIES

NAME, PATH, MESSAGES, TEXT = "responses", "/responses", "input", "input_text"
CAP_KEYS: tuple[str, ...] = ("max_output_tokens",)
error_body = openai_error

ENCRYPTED = "reasoning.encrypted_content"
_AS_THEY_ARE = ("temperature", "top_p", "parallel_tool_calls", *BOOKKEEPING)
_KNOWN = {*_AS_THEY_ARE, *SAMPLING, *PENALTIES, *ENVELOPE, *CAP_KEYS, MESSAGES}
_KNOWN |= {"instructions", "reasoning", "text", "tools", "tool_choice", "include"}
_ECHOED = ("instructions", "max_output_tokens", "metadata", "temperature", "top_p", "reasoning")
_INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}
_ENDS = ("response.completed", "response.incomplete")
_TEXT_KEYS = {"output_text": "text", "refusal": "refusal"}  # by the type of a message's part


# Requests


def read_request(body: Json) -> Chat:
    chat = Chat([], _read_settings(body), unknown(body, _KNOWN))
    if set(body.get("include") or ()) - {ENCRYPTED}:
        chat.untranslatable["include"] = None
    note_other_tools(chat)
    if body.get("instructions"):
        chat.messages.append(Message("system", _read_content(body["instructions"])))
    for item in items_in(body):
        role, parts = _read_item(item)
        last = chat.messages[-1] if chat.messages else None
        # An assistant's thinking, text and calls are items of their own here, and are one turn.
        if last and last.role == role == "assistant":
            last.parts.extend(parts)
        else:
            chat.messages.append(Message(role, parts))
    note_opaque(chat, MESSAGES)
    return chat


def items_in(body: Json) -> list[Json]:
    items = body.get(MESSAGES) or []
    return [{"role": "user", "content": items}] if isinstance(items, str) else items


def is_reference(item: Json) -> bool:
    return item.get("type") == "item_reference" or not (item.get("type") or "role" in item)


def _read_settings(body: Json) -> Json:
    text, choice = body.get("text") or {}, body.get("tool_choice")
    form = text.get("format")
    renamed = {
        "max_tokens": body.get("max_output_tokens"),
        "reasoning_effort": (body.get("reasoning") or {}).get("effort"),
        "verbosity": text.get("verbosity"),
        "tools": list(map(_nested, body.get("tools") or ())) or None,
        "tool_choice": _nested(choice) if isinstance(choice, dict) else choice,
        "response_format": _nested(form) if form and form["type"] == "json_schema" else form,
    }
    return picked(body, (*_AS_THEY_ARE, *SAMPLING, *PENALTIES)) | given(renamed)


def _nested(flat: Json) -> Json:
    """Put the details under the name of the type, as chat completions do."""
    return {"type": flat["type"], flat["type"]: given(without(flat, "type"))}


def _flat(nested: Json) -> Json:
    return {"type": nested["type"]} | (nested.get(nested["type"]) or {})


def _read_item(item: Json) -> tuple[str, list[Part]]:
    match "item_reference" if is_reference(item) else item.get("type") or "message":
        case "message":
            role = "system" if item["role"] == "developer" else as_text(item["role"])
            return role, _read_content(item["content"])
        case "reasoning":
            return "assistant", [_read_thinking(item)]
        case "function_call":
            arguments, name, id = (as_text(item[key]) for key in ("arguments", "name", "call_id"))
            extra = item.get("extra_content")
            return "assistant", [ToolCall(id, name, arguments, extra)]
        case "function_call_output":
            return "user", [ToolResult(item["call_id"], _read_content(item["output"]))]
    return "user", [Opaque(item)]


def _read_content(content: str | list[Json]) -> list[Part]:
    return [Text(content)] if isinstance(content, str) else list(map(_read_part, content))


def _read_part(part: Json) -> Part:
    match part["type"]:
        case "input_text" | "output_text" | "text" if isinstance(part["text"], str):
            return Text(part["text"], part.get("cache_control"))
        case "refusal":
            return Refusal(as_text(part["refusal"]))
        case "input_image" if isinstance(part.get("image_url"), str):
            return Image(part["image_url"], part.get("detail"))
    return Opaque(part)


def _read_thinking(item: Json) -> Thinking:
    text = "".join(part["text"] for part in item.get("content") or item.get("summary") or ())
    if is_sealed(item.get("encrypted_content")):
        return unseal(text, item["encrypted_content"])
    return Thinking(text, NAME, item)


def write_request(chat: Chat) -> Json:
    items = [item for message in chat.messages for item in _write_items(message)]
    # The caller's API keeps nothing, and so the thinking has to travel with the chat.
    stateless = {"store": False, "include": [ENCRYPTED]}
    return {MESSAGES: items} | stateless | write_settings(chat.settings)


def write_settings(settings: Json) -> Json:
    choice, form = settings.get("tool_choice"), settings.get("response_format")
    text = given({"format": form and _flat(form), "verbosity": settings.get("verbosity")})
    # Here a tool is strict unless it says otherwise, and in the other APIs it is not.
    defaults = {"strict": False, "parameters": {"type": "object", "properties": {}}}
    renamed = {
        "reasoning": given({"effort": settings.get("reasoning_effort")}) or None,
        "text": text or None,
        "tools": [defaults | _flat(tool) for tool in settings.get("tools") or ()] or None,
        "tool_choice": _flat(choice) if isinstance(choice, dict) else choice,
    }
    return picked(settings, _AS_THEY_ARE) | given(renamed)


def _write_items(message: Message) -> Iterator[Json]:
    for is_said, group in groupby(message.parts, lambda p: isinstance(p, Text | Image | Refusal)):
        parts = list(group)
        if is_said and message.role == "assistant":
            yield {"role": "assistant", "content": Reply(parts).text + Reply(parts).refusal}
        elif is_said:
            yield {"role": message.role, "content": _write_content(parts)}
        for part in parts:
            match part:
                case Thinking(_, api, native) if api == NAME and native:
                    yield native
                case ToolCall(id, name, arguments):
                    call = {"call_id": id, "name": name, "arguments": arguments}
                    yield {"type": "function_call"} | call
                case ToolResult(id, said, is_error):
                    output = _write_content([Text("Error: "), *said] if is_error else said)
                    yield {"type": "function_call_output", "call_id": id, "output": output}


def _write_content(parts: list[Part]) -> str | list[Json]:
    written: list[Json] = []
    for part in parts:
        if isinstance(part, Image):
            image = {"image_url": part.url, "detail": part.detail or "auto"}
            written.append({"type": "input_image"} | image)
        elif isinstance(part, Text | Refusal):
            written.append({"type": TEXT, "text": part.text})
    return written[0]["text"] if len(written) == 1 and "text" in written[0] else written or ""


def without_foreign(body: Json) -> Json:
    """Remove the ids and the thinking that we wrote for an expert of another API."""
    if not isinstance(body.get(MESSAGES), list):
        return body
    items = [item for item in body[MESSAGES] if not is_sealed(item.get("encrypted_content"))]
    lean = [
        without(item, "id", "status", "extra_content") if OURS in str(item.get("id")) else item
        for item in items
    ]
    return body | {MESSAGES: lean}


# Replies


def read_reply(body: Json) -> Reply:
    parts = [part for item in body["output"] for part in _read_output(item)]
    finish = body.get("status") or "completed"
    if finish == "completed":
        finish = "tool_calls" if Reply(parts).tool_calls else "stop"
    elif finish == "incomplete":
        reason = (body.get("incomplete_details") or {}).get("reason")
        finish = next((ours for ours, theirs in _INCOMPLETE.items() if theirs == reason), finish)
    counts = body.get("usage") or {}
    details = counts.get("input_tokens_details") or {}
    tokens = counts.get("input_tokens"), counts.get("output_tokens")
    usage = Usage(
        billed_cost(counts),
        *tokens,
        details.get("cached_tokens"),
        details.get("cache_write_tokens"),
    )
    said = (part for item in body["output"] for part in item.get("content") or ())
    notes = (note for part in said for note in part.get("annotations") or ())
    citations = [without(note, "type") for note in notes if note.get("type") == "url_citation"]
    return Reply(parts, finish, usage, citations)


def _read_output(item: Json) -> list[Part]:
    """Read an item of a reply. Any call that the caller must answer counts as a tool call."""
    if item["type"] == "function_call" or not item.get("call_id"):
        return _read_item({"role": "assistant"} | item)[1]
    details = json.dumps(without(item, "id", "call_id", "status"))
    return [ToolCall(item["call_id"], item.get("name") or item["type"], details)]


def error_in(data: Json) -> Any:
    if data.get("type") == "error":
        return data.get("error") or data
    return data.get("error") or (data.get("response") or {}).get("error")


def foe_place(data: Json) -> Json | None:
    """Return the object that carries `foe`, if this event closes a reply."""
    return data["response"] if data.get("type") in _ENDS else None


class Reader:
    """Follows a stream, whose last event holds the whole reply."""

    def __init__(self) -> None:
        self.is_whole = False
        self._body: Json = {}
        self._items: list[Json] = []
        self._has_arguments = False

    def add(self, data: Json) -> list[Part]:
        """Take an event, and return what it adds to the reply."""
        item = data.get("item") or {}
        match data.get("type", "").removeprefix("response."), item.get("type"):
            case "output_text.delta", _:
                return [Text(data["delta"])]
            case "refusal.delta", _:
                return [Refusal(data["delta"])]
            case "reasoning_text.delta" | "reasoning_summary_text.delta", _:
                return [Thinking(data["delta"])]
            case "output_item.added", "function_call":
                self._has_arguments = False
                return [ToolCall(item["call_id"], item["name"], "")]
            case "function_call_arguments.delta", _:
                self._has_arguments = True
                return [Arguments(data["delta"])]
            case "output_item.done", kind:
                self._items.append(item)
                if kind == "function_call" and not self._has_arguments:
                    return [Arguments(item["arguments"])]
                return [Thinking("", NAME, item)] if kind == "reasoning" else []
            case "completed" | "incomplete", _:
                self.is_whole, self._body = True, data["response"]
        return []

    def body(self) -> Json:
        return self._body | {"output": self._body.get("output") or self._items}


class Writer:
    """Writes one reply as a stream. A whole one is what its stream would have ended with."""

    def __init__(self, request: Json, keep: Callable[[Json], None] | None = None) -> None:
        """`keep` takes each finished item."""
        self._request, self._keep = request, keep
        self._head = {"id": new_id("resp"), "object": "response", "created_at": int(time.time())}
        self._output: list[Json] = []
        self._numbers = count()

    def whole(self, reply: Reply, foe: Json) -> Json:
        for part in reply.parts:
            list(self.add(part))
        list(self.end(reply, foe))
        return self._ended(reply, foe)

    def begin(self) -> Iterator[Event]:
        for name in "created", "in_progress":
            yield self._event(name, response=self._response("in_progress"))

    def add(self, piece: Part) -> Iterator[Event]:
        match piece:
            case Text(text):
                yield from self._say(text, "output_text")
            case Refusal(text):
                yield from self._say(text, "refusal")
            case Thinking():
                yield from self._think(piece)
            case ToolCall(id, name, arguments, extra):
                fields = given({"call_id": id, "name": name, "extra_content": extra})
                yield from self._open("fc", "function_call", arguments="", **fields)
                yield from self.add(Arguments(arguments))
            case Arguments(text) if text and self._is_open("function_call"):
                self._output[-1]["arguments"] += text
                yield self._about_item("function_call_arguments.delta", delta=text)

    def end(self, reply: Reply, foe: Json) -> Iterator[Event]:
        said = (part for item in self._output for part in item.get("content", ()))
        first: Json = next((part for part in said if "annotations" in part), {})
        first["annotations"] = [{"type": "url_citation"} | each for each in reply.citations]
        yield from self._close("incomplete" if reply.finish in _INCOMPLETE else "completed")
        response = self._ended(reply, foe)
        yield self._event(response["status"], response=response)

    def fail(self, message: str, foe: Json) -> Iterator[Event]:
        # OpenAI's client raises only on an event that holds `error`, and its types have it flat.
        error = error_body(503, message, None, "server_error")["error"] | {"foe": foe}
        yield self._numbered(error | {"type": "error", "error": error})
        yield self._event("failed", response=self._response("failed", error=error))

    def _say(self, text: str, kind: str) -> Iterator[Event]:
        if not self._is_open("message"):
            yield from self._open("msg", "message", role="assistant", content=[])
        parts, key = self._output[-1]["content"], _TEXT_KEYS[kind]
        if not parts or parts[-1]["type"] != kind:
            yield from self._close_part()
            parts.append({"type": kind, key: ""} | ({"annotations": []} if key == "text" else {}))
            yield self._about_part("content_part.added", part=parts[-1])
        parts[-1][key] += text
        yield self._about_part(f"{kind}.delta", delta=text, logprobs=[])

    def _think(self, piece: Thinking) -> Iterator[Event]:
        if not self._is_open("reasoning"):
            content = [{"type": "reasoning_text", "text": ""}]
            sealed = seal(Thinking(""))
            yield from self._open(
                "rs", "reasoning", summary=[], content=content, encrypted_content=sealed
            )
        item = self._output[-1]
        if piece.text:
            item["content"][0]["text"] += piece.text
            yield self._about_part("reasoning_text.delta", delta=piece.text)
        if piece.native is not None:
            item["encrypted_content"] = seal(piece)
            yield from self._close()

    def _is_open(self, kind: str | None = None) -> bool:
        last = self._output[-1] if self._output else {}
        return last.get("status") == "in_progress" and kind in (None, last["type"])

    def _open(self, prefix: str, kind: str, **fields: Any) -> Iterator[Event]:
        yield from self._close()
        item = {"id": new_id(prefix), "type": kind, "status": "in_progress"} | fields
        self._output.append(item)
        yield self._event("output_item.added", output_index=len(self._output) - 1, item=item)

    def _close(self, status: str = "completed") -> Iterator[Event]:
        if not self._is_open():
            return
        item = self._output[-1]
        if item["type"] == "message":
            yield from self._close_part()
        elif item["type"] == "function_call":
            done = picked(item, ["name", "arguments"])
            yield self._about_item("function_call_arguments.done", **done)
        item["status"] = status
        if self._keep:
            self._keep(item)
        yield self._event("output_item.done", output_index=len(self._output) - 1, item=item)

    def _close_part(self) -> Iterator[Event]:
        for part in self._output[-1]["content"][-1:]:
            key = _TEXT_KEYS[part["type"]]
            yield self._about_part(f"{part['type']}.done", logprobs=[], **{key: part[key]})
            yield self._about_part("content_part.done", part=part)

    def _about_part(self, name: str, /, **fields: Any) -> Event:
        return self._about_item(name, content_index=len(self._output[-1]["content"]) - 1, **fields)

    def _about_item(self, name: str, /, **fields: Any) -> Event:
        place = {"item_id": self._output[-1]["id"], "output_index": len(self._output) - 1}
        return self._event(name, **place, **fields)

    def _event(self, name: str, /, **fields: Any) -> Event:
        return self._numbered({"type": f"response.{name}"} | fields)

    def _numbered(self, data: Json) -> Event:
        return Event.of(data | {"sequence_number": next(self._numbers)}, data["type"])

    def _ended(self, reply: Reply, foe: Json) -> Json:
        read, written, cached, stored = reply.usage.counts
        usage = {
            "input_tokens": read,
            "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": stored},
            "output_tokens": written,
            "output_tokens_details": {"reasoning_tokens": 0},  # they are not counted apart
            "total_tokens": read + written,
        }
        reason = _INCOMPLETE.get(reply.finish)
        status, details = ("incomplete", {"reason": reason}) if reason else ("completed", None)
        return self._response(status, usage=usage, incomplete_details=details, foe=foe)

    def _response(self, status: str, **fields: Any) -> Json:
        request = self._request
        echoed = {key: request.get(key) for key in _ECHOED}
        return (
            self._head
            | echoed
            | {
                "model": request["model"],
                "status": status,
                "output": self._output,
                "error": None,
                "incomplete_details": None,
                "store": False,
                "text": {"format": {"type": "text"}} | (request.get("text") or {}),
                "tools": request.get("tools") or [],
                "tool_choice": request.get("tool_choice") or "auto",
                "parallel_tool_calls": request.get("parallel_tool_calls") is not False,
                **fields,
            }
        )
