"""The interface that each API's codec has, and what is done through it for any API."""

import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, Protocol

from experts.chat import completions, messages, responses
from experts.core.chat import (
    COMMENT,
    Chat,
    Event,
    Json,
    Part,
    Reply,
    Text,
    Thinking,
    ToolCall,
    Transcript,
)
from experts.core.types import Output


class StreamReader(Protocol):
    """Reads a reply that comes as a stream."""

    is_whole: bool  # the event that ends a reply has come

    def add(self, data: Json) -> list[Part]: ...

    def body(self) -> Json: ...


class ReplyWriter(Protocol):
    """Writes one reply: either `whole`, or from `begin` through `add` to `end` or `fail`."""

    def whole(self, reply: Reply, foe: Json) -> Json: ...

    def begin(self) -> Iterator[Event]: ...

    def add(self, piece: Part) -> Iterator[Event]: ...

    def end(self, reply: Reply, foe: Json) -> Iterator[Event]: ...

    def fail(self, message: str, foe: Json) -> Iterator[Event]: ...


class Api(Protocol):
    """A module that reads and writes one API, for callers and for experts alike.

    Its readers take the shape of their JSON on trust, and raise one of MALFORMED if it is wrong.
    """

    NAME: str
    PATH: str
    MESSAGES: str  # the key of a request's turns
    TEXT: str  # the type of a user's text part
    CAP_KEYS: tuple[str, ...]

    @property
    def Reader(self) -> Callable[[], StreamReader]: ...

    @property
    def Writer(self) -> Callable[[Json], ReplyWriter]: ...

    def read_request(self, body: Json) -> Chat: ...

    def write_request(self, chat: Chat) -> Json:
        """Write all but the model, the token cap and whether to stream."""
        ...

    def write_settings(self, settings: Json) -> Json: ...

    def without_foreign(self, body: Json) -> Json: ...

    def read_reply(self, body: Json) -> Reply: ...

    def error_in(self, data: Json) -> Any:
        """Return the error that a reply or an event holds, if any."""
        ...

    def foe_place(self, data: Json) -> Json | None: ...

    def error_body(
        self, status: int, message: str, param: str | None, code: str | None
    ) -> Json: ...


APIS: dict[str, Api] = {"chat": completions, "responses": responses, "messages": messages}
MALFORMED = (LookupError, TypeError, AttributeError, ValueError, RecursionError, OverflowError)


def data_of(event: Event) -> Json | None:
    """Return an event's JSON. A comment has none, and neither has `[DONE]`."""
    if event.name == COMMENT or event.data == completions.DONE:
        return None
    return dict(json.loads(event.data))


def read_transcript(transcript: Transcript) -> Reply:
    api = APIS[transcript.api]
    if not transcript.events:
        return api.read_reply(json.loads(transcript.body))
    reader = api.Reader()
    for data in filter(None, map(data_of, transcript.events)):
        reader.add(data)
    return api.read_reply(reader.body())


def reply_of(output: Output) -> Reply:
    """Return an expert's output as a reply, with any thinking that came between tags apart."""
    said = output.message or {"content": output.text, "refusal": output.refusal}
    reply = Reply(completions.read_message(said))
    if output.transcript:
        reply = read_transcript(output.transcript)
    parts = reply.parts
    if output.reasoning and not reply.thinking:
        text = said.get("content")
        others = [part for part in parts if not isinstance(part, Text)]
        parts = [Thinking(output.reasoning), *([Text(text)] if text else []), *others]
    if output.declined:
        parts = [part for part in parts if not isinstance(part, ToolCall)]
    finish = "tool_calls" if Reply(parts).tool_calls else "stop"
    finish = "content_filter" if output.filtered else "length" if output.truncated else finish
    return replace(reply, parts=parts, finish=finish, usage=output.usage)
