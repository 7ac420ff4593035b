"""The codec of Anthropic's Messages API."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from typing import Any

from experts.chat.common import (
    ENVELOPE,
    as_text,
    billed_cost,
    given,
    is_sealed,
    new_id,
    note_opaque,
    picked,
    seal,
    unknown,
    unseal,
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

NAME, PATH, MESSAGES, TEXT = "messages", "/messages", "messages", "text"
CAP_KEYS: tuple[str, ...] = ("max_tokens",)
VERSION = "2023-06-01"
# The tokens of thinking that stand for each `reasoning_effort`, where a model takes a budget.
BUDGETS = {"low": 2048, "medium": 8192, "high": 24_576}

_AS_THEY_ARE = ("temperature", "top_p", "top_k")
_KNOWN = {*_AS_THEY_ARE, *ENVELOPE, *CAP_KEYS, MESSAGES, "system", "stop_sequences", "thinking"}
_KNOWN |= {"tools", "tool_choice", "output_config", "cache_control"}
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_STOP_REASONS = {
    "stop": "end_turn",
    "tool_calls": "tool_use",
    "length": "max_tokens",
    "content_filter": "refusal",
}
_FINISHES = {theirs: ours for ours, theirs in _STOP_REASONS.items()}
_FINISHES |= {"stop_sequence": "stop", "pause_turn": "length"}
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    529: "overloaded_error",
}
_DATA_URL = re.compile(r"data:([^;,]*)[^,]*;base64,")


def error_body(status: int, message: str, param: str | None, code: str | None) -> Json:
    kind = _ERROR_TYPES.get(status, "api_error" if status >= 500 else "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message}}


# Requests


def read_request(body: Json) -> Chat:
    chat = Chat([], _read_settings(body), unknown(body, _KNOWN))
    for tool in body.get("tools") or ():
        if tool.get("type") not in (None, "custom"):
            chat.untranslatable["tools"] = str(tool["type"])
    if unknown(body.get("output_config") or {}, ("effort", "format")):
        chat.untranslatable["output_config"] = None
    if body.get("system"):
        chat.messages.append(Message("system", _read_content(body["system"])))
    chat.messages += [Message(m["role"], _read_content(m["content"])) for m in body[MESSAGES]]
    # A last turn of the assistant's is the start of the reply, which no other API goes on with.
    if chat.messages[-1].role == "assistant":
        chat.untranslatable[MESSAGES] = "prefill"
    note_opaque(chat, MESSAGES)
    return chat


def _read_settings(body: Json) -> Json:
    choice, output = body.get("tool_choice") or {}, body.get("output_config") or {}
    named = {"type": "function", "function": {"name": choice.get("name")}}
    form = output.get("format")
    schema = form and {"name": "answer", "schema": form["schema"]}
    renamed = {
        "max_tokens": body.get("max_tokens"),
        "stop": body.get("stop_sequences") or None,
        "user": (body.get("metadata") or {}).get("user_id"),
        "reasoning_effort": output.get("effort") or _read_effort(body.get("thinking") or {}),
        "tools": list(map(_read_tool, body.get("tools") or ())) or None,
        "tool_choice": _CHOICES.get(choice["type"], named) if choice else None,
        "parallel_tool_calls": False if choice.get("disable_parallel_tool_use") else None,
        "response_format": form and {"type": "json_schema", "json_schema": schema},
    }
    return picked(body, _AS_THEY_ARE) | given(renamed)


def _read_effort(thinking: Json) -> str | None:
    if thinking.get("type") == "disabled":
        return "none"
    if "budget_tokens" not in thinking:
        return None
    return next((e for e, most in BUDGETS.items() if thinking["budget_tokens"] <= most), "high")


def _read_tool(tool: Json) -> Json:
    function = picked(tool, ["name", "description", "strict"])
    function |= given({"parameters": tool.get("input_schema")})
    return {"type": "function", "function": function}


def _read_content(content: str | list[Json]) -> list[Part]:
    return [Text(content)] if isinstance(content, str) else list(map(_read_block, content))


def _read_block(block: Json) -> Part:
    cache, source = block.get("cache_control"), block.get("source")
    match block["type"]:
        case "text" if isinstance(block["text"], str):
            return Text(block["text"], cache)
        case "image" if source and source["type"] == "base64":
            return Image(f"data:{source['media_type']};base64,{source['data']}", None, cache)
        case "image" if source and source["type"] == "url":
            return Image(str(source["url"]), None, cache)
        case "thinking" if is_sealed(block.get("signature")):
            return unseal(as_text(block["thinking"]), block["signature"])
        case "thinking" | "redacted_thinking":
            return Thinking(as_text(block.get("thinking", "")), NAME, block)
        case "tool_use":
            return ToolCall(
                as_text(block["id"]),
                as_text(block["name"]),
                json.dumps(block["input"], ensure_ascii=False),
            )
        case "tool_result":
            parts = _read_content(block.get("content") or "")
            if cache and isinstance(parts[-1], Text | Image):
                parts[-1] = replace(parts[-1], cache=cache)
            return ToolResult(block["tool_use_id"], parts, bool(block.get("is_error")))
    return Opaque(block)


def write_request(chat: Chat) -> Json:
    """Write a request. A system message after the first turn can only be said as a user's."""
    opening = list(takewhile(lambda message: message.role == "system", chat.messages[:-1]))
    system = [block for message in opening for block in _write_blocks(message.parts)]
    turns: list[Json] = []
    for message in chat.messages[len(opening) :]:
        role = "assistant" if message.role == "assistant" else "user"
        blocks = _write_blocks(message.parts)
        if turns and turns[-1]["role"] == role:
            turns[-1]["content"] += blocks
        elif blocks:
            turns.append({"role": role, "content": blocks})
    return given({"system": system or None, MESSAGES: turns}) | write_settings(chat.settings)


def write_settings(settings: Json) -> Json:
    stop, effort = settings.get("stop"), settings.get("reasoning_effort")
    schema = (settings.get("response_format") or {}).get("json_schema", {}).get("schema")
    output = {
        "effort": {"none": None, "minimal": "low"}.get(effort or "none", effort),
        "format": schema and {"type": "json_schema", "schema": schema},
    }
    user = settings.get("safety_identifier") or settings.get("user")
    tools = [_write_tool(tool) for tool in settings.get("tools") or ()]
    renamed = {
        "stop_sequences": [stop] if isinstance(stop, str) else stop,
        "metadata": user and {"user_id": user},
        "thinking": effort and {"type": "disabled" if effort == "none" else "adaptive"},
        "output_config": given(output) or None,
        "tools": tools or None,
        "tool_choice": _write_choice(settings) if tools else None,
    }
    return picked(settings, _AS_THEY_ARE) | given(renamed)


def _write_tool(tool: Json) -> Json:
    function = tool["function"]
    schema = {"type": "object"} | (function.get("parameters") or {})
    written = picked(function, ["name", "description"]) | picked(tool, ["cache_control"])
    return written | given({"input_schema": schema, "strict": function.get("strict") or None})


def _write_choice(settings: Json) -> Json | None:
    choice = settings.get("tool_choice") or "auto"
    if isinstance(choice, dict):
        written: Json = {"type": "tool", "name": choice["function"]["name"]}
    else:
        written = {"type": "any" if choice == "required" else choice}
    if settings.get("parallel_tool_calls") is False and choice != "none":
        written["disable_parallel_tool_use"] = True
    return None if written == {"type": "auto"} else written


def _write_blocks(parts: list[Part]) -> list[Json]:
    return list(filter(None, map(_write_block, parts)))


def _write_block(part: Part) -> Json | None:
    match part:
        case Text(text, cache) if text.strip():  # a blank one would be refused
            return given({"type": "text", "text": text, "cache_control": cache})
        case Refusal(text):
            return {"type": "text", "text": text}
        case Image(url, _, cache):
            source = {"type": "url", "url": url}
            if header := _DATA_URL.match(url):
                source = {"type": "base64", "media_type": header[1], "data": url[header.end() :]}
            return given({"type": "image", "source": source, "cache_control": cache})
        case Thinking(_, api, native) if api == NAME:
            return native
        case ToolCall(id, name, arguments):
            return {
                "type": "tool_use",
                "id": _plain_id(id),
                "name": name,
                "input": _object(arguments),
            }
        case ToolResult(id, said, is_error):
            result = {"type": "tool_result", "tool_use_id": _plain_id(id)}
            return result | given(
                {"content": _write_blocks(said) or None, "is_error": is_error or None}
            )
    return None


def _plain_id(id: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]", "_", id)


def _object(arguments: str) -> Json:
    """Return a call's arguments as the object that this API wants. Broken JSON is kept as text."""
    with suppress(ValueError, RecursionError):
        if isinstance(parsed := json.loads(arguments or "{}"), dict):
            return parsed
    return {"INVALID_JSON": arguments}


def without_foreign(body: Json) -> Json:
    """Remove the thinking that we sealed for an expert of another API."""
    return without_thinking(body, lambda block: is_sealed(block.get("signature")))


def without_thinking(body: Json, is_unwanted: Callable[[Json], bool]) -> Json:
    messages = []
    for message in body[MESSAGES]:
        blocks = message["content"]
        if isinstance(blocks, str) or not any(map(is_unwanted, blocks)):
            messages.append(message)
        elif kept := [block for block in blocks if not is_unwanted(block)]:
            messages.append(message | {"content": kept})
    return body | {MESSAGES: messages}


# Replies


def read_reply(body: Json) -> Reply:
    counts, reason = body.get("usage") or {}, body.get("stop_reason") or "end_turn"
    cached = counts.get("cache_read_input_tokens") or 0
    stored = counts.get("cache_creation_input_tokens") or 0
    long = (counts.get("cache_creation") or {}).get("ephemeral_1h_input_tokens")
    # Here the input's count leaves out what was read from the cache or written to it.
    read = (counts.get("input_tokens") or 0) + cached + stored
    usage = Usage(billed_cost(counts), read, counts.get("output_tokens"), cached, stored, long)
    notes = (note for block in body["content"] for note in block.get("citations") or ())
    citations = [picked(note, ["url", "title"]) for note in notes if note.get("url")]
    return Reply(_read_content(body["content"]), _FINISHES.get(reason, reason), usage, citations)


def error_in(data: Json) -> Any:
    return data.get("error")


def foe_place(data: Json) -> Json | None:
    """Return the object that carries `foe`, if this event closes a reply."""
    return data if data.get("type") == "message_delta" else None


class Reader:
    """Puts a stream together."""

    def __init__(self) -> None:
        self.is_whole = False
        self._body: Json = {"usage": {}}
        self._blocks: dict[int, Json] = {}
        self._added: dict[int, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))

    def add(self, data: Json) -> list[Part]:
        """Take an event, and return what it adds to the reply."""
        match data.get("type"):
            case "message_start":
                self._body["usage"] = dict(data["message"].get("usage") or {})
            case "content_block_start":
                block = self._blocks[data["index"]] = dict(data["content_block"])
                if block["type"] == "tool_use":
                    return [ToolCall(block["id"], block["name"], "")]
                return [Text(block["text"])] if block.get("text") else []
            case "content_block_delta":
                return self._add_delta(data["index"], data["delta"])
            case "content_block_stop":
                return self._close(data["index"])
            case "message_delta":
                self._body |= given(data["delta"])
                self._body["usage"] |= given(data.get("usage") or {})
                self.is_whole = "stop_reason" in self._body
        return []

    def body(self) -> Json:
        for index in list(self._added):
            self._close(index)
        return self._body | {"content": list(self._blocks.values())}

    def _add_delta(self, index: int, delta: Json) -> list[Part]:
        block = self._blocks[index]
        if "citation" in delta:
            block["citations"] = [*(block.get("citations") or ()), delta["citation"]]
        for key, text in picked(delta, ["text", "thinking", "signature", "partial_json"]).items():
            self._added[index][key].append(text)
        if delta.get("text"):
            return [Text(delta["text"])]
        if delta.get("thinking"):
            return [Thinking(delta["thinking"])]
        is_call = block["type"] == "tool_use" and delta.get("partial_json")
        return [Arguments(delta["partial_json"])] if is_call else []

    def _close(self, index: int) -> list[Part]:
        block = self._blocks[index]
        added = {key: "".join(texts) for key, texts in self._added.pop(index, {}).items()}
        arguments = added.pop("partial_json", "")
        block |= {key: (block.get(key) or "") + text for key, text in added.items()}
        if arguments:
            block["input"] = _object(arguments)
        elif block["type"] == "tool_use":
            return [Arguments(json.dumps(block["input"]))]
        return [Thinking("", NAME, block)] if block["type"].endswith("thinking") else []


class Writer:
    """Writes one reply, whole or as a stream."""

    def __init__(self, request: Json) -> None:
        head = {"id": new_id("msg"), "type": "message", "role": "assistant"}
        self._head = head | {"model": request["model"], "stop_sequence": None}
        self._index = -1
        self._open: str | None = None  # the type of the block that is being written
        self._thinking = Thinking("")  # with its native form, once that has come

    def whole(self, reply: Reply, foe: Json) -> Json:
        blocks = [
            {"type": "thinking", "thinking": part.text, "signature": seal(part)}
            if isinstance(part, Thinking)
            else _write_block(part)
            for part in reply.parts
        ]
        content = list(filter(None, blocks))
        first = next((block for block in content if block["type"] == "text"), {})
        first |= given({"citations": _write_citations(reply) or None})
        ending = {"stop_reason": _stop_reason(reply), "usage": _write_usage(reply.usage)}
        return self._head | {"content": content, "foe": foe} | ending

    def begin(self) -> Iterator[Event]:
        empty: Json = {"content": [], "stop_reason": None, "usage": _write_usage(Usage())}
        yield _event("message_start", message=self._head | empty)

    def add(self, piece: Part) -> Iterator[Event]:
        match piece:
            case Text(text) | Refusal(text):
                if self._open != "text":
                    yield from self._start(type="text", text="")
                yield self._delta(type="text_delta", text=text)
            case Thinking(text):
                if self._open != "thinking":
                    yield from self._start(type="thinking", thinking="", signature="")
                if text:
                    yield self._delta(type="thinking_delta", thinking=text)
                self._thinking = piece
                if piece.native is not None:
                    yield from self._stop()
            case ToolCall(id, name, arguments):
                yield from self._start(type="tool_use", id=_plain_id(id), name=name, input={})
                yield from self.add(Arguments(arguments))
            case Arguments(text) if text and self._open == "tool_use":
                yield self._delta(type="input_json_delta", partial_json=text)

    def end(self, reply: Reply, foe: Json) -> Iterator[Event]:
        for citation in _write_citations(reply) if self._open == "text" else ():
            yield self._delta(type="citations_delta", citation=citation)
        yield from self._stop()
        delta = {"stop_reason": _stop_reason(reply), "stop_sequence": None}
        yield _event("message_delta", delta=delta, usage=_write_usage(reply.usage), foe=foe)
        yield _event("message_stop")

    def fail(self, message: str, foe: Json) -> Iterator[Event]:
        yield _event("error", error=error_body(503, message, None, None)["error"] | {"foe": foe})

    def _start(self, **block: Any) -> Iterator[Event]:
        yield from self._stop()
        self._index += 1
        self._open = block["type"]
        yield _event("content_block_start", index=self._index, content_block=block)

    def _delta(self, **delta: Any) -> Event:
        return _event("content_block_delta", index=self._index, delta=delta)

    def _stop(self) -> Iterator[Event]:
        if self._open == "thinking":
            yield self._delta(type="signature_delta", signature=seal(self._thinking))
        if self._open:
            yield _event("content_block_stop", index=self._index)
        self._open = None


def _event(name: str, **fields: Any) -> Event:
    return Event.of({"type": name} | fields, name)


def _stop_reason(reply: Reply) -> str:
    return "refusal" if reply.refusal else _STOP_REASONS[reply.finish]


def _write_citations(reply: Reply) -> list[Json]:
    blank = {"type": "web_search_result_location", "cited_text": "", "encrypted_index": ""}
    return [blank | picked(citation, ["url", "title"]) for citation in reply.citations]


def _write_usage(usage: Usage) -> Json:
    read, written, cached, stored = usage.counts
    counts = {"input_tokens": max(read - cached - stored, 0), "output_tokens": written}
    return counts | {"cache_read_input_tokens": cached, "cache_creation_input_tokens": stored}
