"""The codec of OpenAI's chat completions. Records hold chats in this API's form too."""

import json
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from pydantic import AliasChoices, AliasPath, BaseModel, Field

from experts.chat.common import (
    BOOKKEEPING,
    ENVELOPE,
    SAMPLING,
    as_text,
    billed_cost,
    given,
    is_sealed,
    new_call_id,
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
from experts.core.parsing.answers import json_in
from experts.core.types import HINTS, PENALTIES, THINKING_KEYS, TOOL_SETTINGS

NAME, PATH, MESSAGES, TEXT = "chat", "/chat/completions", "messages", "text"
CAP_KEYS: tuple[str, ...] = ("max_tokens", "max_completion_tokens")
DONE = "[DONE]"
error_body = openai_error

_SETTINGS = {*SAMPLING, *PENALTIES, *HINTS, *TOOL_SETTINGS, *BOOKKEEPING, "response_format"}
_KNOWN = {*_SETTINGS, *ENVELOPE, *CAP_KEYS, MESSAGES}
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
# Other servers' words for a reply that is whole.
_FINISHES = dict.fromkeys(["eos", "eos_token", "end_turn", "stop_sequence"], "stop")
_FINISHES |= {"function_call": "tool_calls", "max_tokens": "length"}


class Counts(BaseModel):
    """The tokens that the provider counted."""

    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: int | None = None
    cached_tokens: int | None = Field(
        default=None,
        validation_alias=AliasChoices(
            AliasPath("prompt_tokens_details", "cached_tokens"), "prompt_cache_hit_tokens"
        ),
    )
    cache_write_tokens: int | None = Field(
        default=None,
        validation_alias=AliasChoices(
            AliasPath("prompt_tokens_details", "cache_write_tokens"), "cache_creation_input_tokens"
        ),
    )


# Requests


def read_request(body: Json) -> Chat:
    chat = Chat([], picked(body, (*_SETTINGS, *CAP_KEYS)), unknown(body, _KNOWN))
    for message in body[MESSAGES]:
        role, parts = message["role"], read_message(message)
        if role == "tool":
            parts = [ToolResult(message.get("tool_call_id") or "", parts)]
        elif role not in _ROLES or message.get("function_call"):
            chat.untranslatable[MESSAGES] = "function_call" if role in _ROLES else role
        if any("custom" in call for call in message.get("tool_calls") or ()):
            chat.untranslatable[MESSAGES] = "custom"
        chat.messages.append(Message(_ROLES.get(role, "user"), parts))
    note_opaque(chat, MESSAGES)
    note_other_tools(chat)
    return chat


def read_message(message: Json) -> list[Part]:
    content = message.get("content")
    if len(message) == 2 and "role" in message and content and isinstance(content, str):
        return [Text(content)]  # as most of a long chat's messages are
    if isinstance(content, list):
        said = list(map(_read_part, content))
    else:
        said = [Text(as_text(content))] if content else []
    refusal = [Refusal(as_text(message["refusal"]))] if message.get("refusal") else []
    calls = map(_read_call, message.get("tool_calls") or ())
    return [*_read_thinking(message), *said, *refusal, *calls]


def _read_part(part: Json) -> Part:
    cache = part.get("cache_control")
    match part.get("type", "text"):
        case "text":
            return Text(as_text(part["text"]), cache)
        case "image_url" if isinstance(part["image_url"], str):
            return Image(part["image_url"], None, cache)
        case "image_url":
            return Image(as_text(part["image_url"]["url"]), part["image_url"].get("detail"), cache)
        case "refusal":
            return Refusal(as_text(part["refusal"]))
        case "thinking":  # as Mistral gives it
            inner = read_message({"content": part.get("thinking")})
            return Thinking(Reply(inner).text)
    return Opaque(part)


def _read_thinking(message: Json) -> list[Part]:
    native = {key: message[key] for key in THINKING_KEYS if message.get(key)}
    text = native.get("reasoning_content") or native.get("reasoning")
    text = text if isinstance(text, str) else ""
    if sealed := _sealed_in(message):
        return [unseal(text if place == 0 else "", each) for place, each in enumerate(sealed)]
    return [Thinking(text, NAME, native)] if native else []


def _sealed_in(message: Json) -> list[str]:
    details = message.get("reasoning_details")
    details = details if isinstance(details, list) else []
    return [d["data"] for d in details if isinstance(d, dict) and is_sealed(d.get("data"))]


def _read_call(call: Json) -> ToolCall:
    said = call.get("function") or call.get("custom") or {}
    arguments = said.get("arguments", said.get("input")) or {}
    arguments = arguments if isinstance(arguments, str) else json.dumps(arguments)
    id = call.get("id") or new_call_id()
    return ToolCall(id, said.get("name") or "", arguments, call.get("extra_content"))


def write_request(chat: Chat) -> Json:
    return {MESSAGES: write_messages(chat.messages)} | write_settings(chat.settings)


def write_settings(settings: Json) -> Json:
    return picked(settings, sorted(_SETTINGS))


def write_messages(messages: list[Message]) -> list[Json]:
    written: list[Json] = []
    images: list[Part] = []  # of tools' results, which have no place for one here
    for message in messages:
        results = [part for part in message.parts if isinstance(part, ToolResult)]
        rest: list[Part] = [part for part in message.parts if not isinstance(part, ToolResult)]
        for result in results:
            images += [part for part in result.parts if isinstance(part, Image)]
            words = [part for part in result.parts if not isinstance(part, Image)]
            content = _write_content([Text("Error: "), *words] if result.is_error else words)
            written.append({"role": "tool", "tool_call_id": result.call_id, "content": content})
        if results and not rest:
            continue
        if images:
            written.append({"role": "user", "content": _write_content(images)})
            images = []
        if message.role == "assistant":
            written.append(write_assistant(rest))
        else:
            written.append({"role": message.role, "content": _write_content(rest)})
    return written + ([{"role": "user", "content": _write_content(images)}] if images else [])


def write_assistant(parts: list[Part]) -> Json:
    """Write an earlier turn. Providers want thinking back beside a tool call, and only there."""
    reply = Reply(parts)
    message: Json = {"role": "assistant", "content": _write_content(parts)}
    if not reply.tool_calls:
        return message
    message |= {"content": message["content"] or None}
    message["tool_calls"] = list(map(_write_call, reply.tool_calls))
    for part in parts:
        if isinstance(part, Thinking) and part.api == NAME and part.native:
            return message | picked(part.native, THINKING_KEYS)
    return message | given({"reasoning_content": reply.thinking or None})


def _write_content(parts: Sequence[Part]) -> str | list[Json]:
    written: list[Json] = []
    for part in parts:
        match part:
            case Text(text, cache):
                written.append(given({"type": "text", "text": text, "cache_control": cache}))
            case Refusal(text):
                written.append({"type": "text", "text": text})
            case Image(url, detail, cache):
                image = {"type": "image_url", "image_url": given({"url": url, "detail": detail})}
                written.append(given(image | {"cache_control": cache}))
            case Opaque(data):  # only a record gets this: no expert of this API is asked
                written.append(data)
    if len(written) == 1 and written[0].keys() == {"type", "text"}:
        return written[0]["text"]
    return written or ""


def _write_call(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": call.arguments}
    written = {"id": call.id, "type": "function", "function": function}
    return given(written | {"extra_content": call.extra})


def without_foreign(body: Json) -> Json:
    """Remove the thinking that we sealed for an expert of another API."""
    messages = body[MESSAGES]
    return body | {MESSAGES: [without(m, *THINKING_KEYS) if _sealed_in(m) else m for m in messages]}


# Replies


def read_reply(body: Json) -> Reply:
    choice = body["choices"][0]
    message = choice.get("message") or {}
    parts = read_message(message)
    calls = message.get("tool_calls") or ()
    is_mended = any(
        not call.get("id") or isinstance((call.get("function") or {}).get("arguments"), dict)
        for call in calls
    )
    finish = (choice.get("finish_reason") or "stop").lower()
    notes = (note.get("url_citation") for note in message.get("annotations") or ())
    usage = read_usage(body.get("usage") or {})
    return Reply(parts, _FINISHES.get(finish, finish), usage, list(filter(None, notes)), is_mended)


def read_usage(usage: Json) -> Usage:
    counts = Counts.model_validate(usage)
    read, written = counts.prompt_tokens, counts.completion_tokens
    if read and counts.total_tokens:  # some servers count thinking only in the total
        written = max(written or 0, counts.total_tokens - read)
    return Usage(billed_cost(usage), read, written, counts.cached_tokens, counts.cache_write_tokens)


def error_in(data: Json) -> Any:
    return data.get("error") or next((c.get("error") for c in data.get("choices") or ()), None)


def foe_place(data: Json) -> Json | None:
    """Return the object that carries `foe`, if this event closes a reply."""
    choices = data.get("choices")
    is_usage = data.get("usage") and not choices
    return data if is_usage or any(c.get("finish_reason") for c in choices or ()) else None


class Reader:
    """Puts a stream together. Of several choices, only the first is read."""

    def __init__(self) -> None:
        self.is_whole = False
        self._choice: Json = {}
        self._usage: Json | None = None
        self._texts: dict[str, list[str]] = defaultdict(list)
        self._lists: dict[str, list[Json]] = defaultdict(list)
        self._calls: dict[Any, Json] = {}
        self._sent: list[int] = []  # of each call that has begun, how much of its arguments
        self._owes_native = False

    def add(self, data: Json) -> list[Part]:
        """Take an event, and return what it adds to the reply."""
        self._usage = data.get("usage") or self._usage
        choice = next((c for c in data.get("choices") or () if not c.get("index")), None)
        if choice is None:
            return []
        delta = choice.get("delta") or choice.get("message") or {}
        self._lists["tokens"] += (choice.get("logprobs") or {}).get("content") or []
        for key in "reasoning_details", "annotations":
            self._lists[key] += delta.get(key) or []
        for call in delta.get("tool_calls") or ():
            self._add_call(call)
        if choice.get("finish_reason"):
            self.is_whole = True
            self._choice["finish_reason"] = choice["finish_reason"]
        said = Reply(read_message(delta | {"tool_calls": None}))
        key = "reasoning" if delta.get("reasoning") else "reasoning_content"
        texts = {key: said.thinking, "content": said.text, "refusal": said.refusal}
        for key, text in texts.items():
            self._texts[key].append(text)
        self._owes_native |= bool(said.thinking or delta.get("reasoning_details"))
        thinking = [Thinking(said.thinking)] if said.thinking else []
        pieces = [p for p in said.parts if isinstance(p, Text | Refusal)] + self._call_pieces()
        if self._owes_native and (pieces or self.is_whole):
            self._owes_native = False
            thinking.append(Thinking("", NAME, self._thinking()))
        return [*thinking, *pieces]

    def body(self) -> Json:
        """Return the reply as it would have come whole."""
        message = {key: "".join(self._texts[key]) for key in ("content", "refusal")}
        lists = {
            "tool_calls": list(self._calls.values()),
            "annotations": self._lists["annotations"],
        }
        choice = {"message": message | lists | self._thinking()}
        tokens = {"logprobs": {"content": self._lists["tokens"]}}
        return {"choices": [choice | tokens | self._choice], "usage": self._usage}

    def _thinking(self) -> Json:
        native: Json = {key: "".join(self._texts[key]) for key in THINKING_KEYS}
        native["reasoning_details"] = self._lists["reasoning_details"]
        return {key: value for key, value in native.items() if value}

    def _add_call(self, delta: Json) -> None:
        """Some servers number no call, or give each the number 0, so a new id is a new call."""
        index, id = delta.get("index"), delta.get("id")
        same = (
            key for key in reversed(self._calls) if key[0] == index and id in (None, "", key[1])
        )
        key = next(same, (index, id))
        call = self._calls.setdefault(key, {"id": id, "function": {"name": "", "arguments": ""}})
        call |= picked(delta, ["extra_content"])
        said = delta.get("function") or delta.get("custom") or {}
        more = said.get("arguments") or said.get("input") or ""
        call["function"]["name"] = call["function"]["name"] or said.get("name") or ""
        call["function"]["arguments"] += more if isinstance(more, str) else json.dumps(more)

    def _call_pieces(self) -> list[Part]:
        """Give the calls one after another, even where a server writes several at once."""
        pieces: list[Part] = []
        calls = list(self._calls.values())
        for place in range(max(len(self._sent) - 1, 0), len(calls)):
            call = calls[place]
            arguments = call["function"]["arguments"] or ("{}" if self.is_whole else "")
            if place == len(self._sent):
                pieces.append(replace(_read_call(call), arguments=""))
                self._sent.append(0)
            if len(arguments) > self._sent[place]:
                pieces.append(Arguments(arguments[self._sent[place] :]))
                self._sent[place] = len(arguments)
            if place + 1 < len(calls) and not self.is_whole and json_in(arguments) is None:
                break
        return pieces


class Writer:
    """Writes one reply, whole or as a stream."""

    kinds = "chat.completion", "chat.completion.chunk"

    def __init__(self, request: Json) -> None:
        self._request = request
        self._head = {"id": new_id("chatcmpl"), "created": int(time.time())}
        self._calls = self._details = 0

    def whole(self, reply: Reply, foe: Json) -> Json:
        content = reply.text or (None if reply.tool_calls or reply.refusal else "")
        message: Json = {"role": "assistant", "content": content, "refusal": reply.refusal or None}
        thoughts = [part for part in reply.parts if isinstance(part, Thinking)]
        message |= given(
            {
                _thinking_key(thoughts): reply.thinking or None,
                "reasoning_details": [d for t in thoughts for d in self._details_of(t)] or None,
                "tool_calls": list(map(_write_call, reply.tool_calls)) or None,
                "annotations": _write_citations(reply) or None,
            }
        )
        choice = self._choice("message", message, self._finish(reply))
        return self._of(self.kinds[0], choices=[choice], usage=write_usage(reply.usage), foe=foe)

    def begin(self) -> Iterator[Event]:
        yield self._chunk(
            {"role": "assistant", "content": None if "tools" in self._request else ""}
        )

    def add(self, piece: Part) -> Iterator[Event]:
        match piece:
            case Text(text):
                yield self._chunk({"content": text})
            case Refusal(text):
                yield self._chunk({"refusal": text})
            case Thinking(text):
                details = self._details_of(piece)
                delta = {_thinking_key([piece]): text or None, "reasoning_details": details or None}
                if text or details:
                    yield self._chunk(given(delta))
            case ToolCall():
                self._calls += 1
                yield self._chunk({"tool_calls": [_write_call(piece) | {"index": self._calls - 1}]})
            case Arguments(text):
                call = {"index": self._calls - 1, "function": {"arguments": text}}
                yield self._chunk({"tool_calls": [call]})

    def end(self, reply: Reply, foe: Json) -> Iterator[Event]:
        delta = given({"annotations": _write_citations(reply) or None})
        yield self._chunk(delta, self._finish(reply), foe=foe)
        if (self._request.get("stream_options") or {}).get("include_usage"):
            usage = write_usage(reply.usage)
            yield Event.of(self._of(self.kinds[1], choices=[], usage=usage, foe=foe))
        yield Event(None, DONE)

    def fail(self, message: str, foe: Json) -> Iterator[Event]:
        yield Event.of({"error": error_body(503, message, None, None)["error"] | {"foe": foe}})

    def _details_of(self, thinking: Thinking) -> list[Json]:
        """OpenAI's client joins a list in a stream only if its entries have an index."""
        if thinking.native is None:
            return []
        details = [{"type": "reasoning.encrypted", "data": seal(thinking)}]
        if thinking.api == NAME:
            details = thinking.native.get("reasoning_details") or []
        self._details += len(details)
        numbered = enumerate(details, self._details - len(details))
        return [detail | {"index": index} for index, detail in numbered]

    def _finish(self, reply: Reply) -> str:
        return reply.finish

    def _chunk(self, delta: Json, finish: str | None = None, **more: Any) -> Event:
        choices = [self._choice("delta", delta, finish)]
        return Event.of(self._of(self.kinds[1], choices=choices, **more))

    def _choice(self, key: str, said: Json, finish: str | None) -> Json:
        return {"index": 0, key: said, "logprobs": None, "finish_reason": finish}

    def _of(self, kind: str, **fields: Any) -> Json:
        return self._head | {"object": kind, "model": self._request["model"]} | fields


def _thinking_key(thoughts: list[Thinking]) -> str:
    """Return the provider's own name for its thinking, under which it may want it back."""
    is_bare = any(t.api == NAME and "reasoning" in (t.native or ()) for t in thoughts)
    return "reasoning" if is_bare else "reasoning_content"


def _write_citations(reply: Reply) -> list[Json]:
    return [{"type": "url_citation", "url_citation": citation} for citation in reply.citations]


def write_usage(usage: Usage) -> Json:
    read, written, cached, stored = usage.counts
    counts = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
    details = {"cached_tokens": cached} | given({"cache_write_tokens": stored or None})
    return counts | ({"prompt_tokens_details": details} if cached or stored else {})
