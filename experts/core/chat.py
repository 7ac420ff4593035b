"""A chat and its reply, in two forms: as they came over HTTP, and as typed parts.

Where a caller and an expert speak the same API, what came is relayed. Where they do not, it is read
into the typed form and written out again. `experts/chat/` has a codec for each API.
"""

import json
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from pydantic_core import PydanticSerializationError, to_json

Json = dict[str, Any]
COMMENT = ":"  # the name of an event that only keeps its connection open


class Usage(NamedTuple):
    """What a call reported of its cost. What it did not report is None, or NaN in arrays."""

    cost: float | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    cached_input_tokens: int | None = None  # among the input's
    cache_write_tokens: int | None = None  # likewise
    hour_cache_write_tokens: int | None = None  # among those

    @property
    def counts(self) -> list[int]:
        """The tokens that were read, written, read from the cache and written to it."""
        return [count or 0 for count in self[1:5]]


class Event(NamedTuple):
    """One server-sent event."""

    name: str | None
    data: str

    @classmethod
    def of(cls, data: Json, name: str | None = None) -> Self:
        return cls(name, json.dumps(data))

    def encoded(self) -> str:
        if self.name == COMMENT:
            return f":{self.data}\n\n"
        return (f"event: {self.name}\n" if self.name else "") + f"data: {self.data}\n\n"


@dataclass(frozen=True)
class Original:
    """A caller's request as it came."""

    api: str
    body: Json
    headers: dict[str, str] = field(default_factory=dict)  # those that belong to the API
    # The field that no expert of another API can take, if there is one, and why.
    untranslatable: tuple[str, str] | None = None


@dataclass(frozen=True)
class Transcript:
    """A provider's reply as it came: one body, or the events of a stream."""

    api: str
    status: int
    headers: dict[str, str]  # those that tell a client of rate limits and retries
    body: str = ""
    events: tuple[Event, ...] = ()


@dataclass(frozen=True, slots=True)
class Text:
    """Some words."""

    text: str
    cache: Json | None = None  # a mark that asks the provider to cache the prompt up to here


@dataclass(frozen=True, slots=True)
class Image:
    """A picture, at an address or in a data URL."""

    url: str
    detail: str | None = None
    cache: Json | None = None


@dataclass(frozen=True, slots=True)
class Refusal:
    """The words with which a model declines."""

    text: str


@dataclass(frozen=True, slots=True)
class Thinking:
    """A model's reasoning. Its provider may want the `native` form back, signature and all."""

    text: str
    api: str | None = None  # of that form
    native: Json | None = None


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A model's call to one of the caller's tools."""

    id: str
    name: str
    arguments: str  # JSON
    extra: Json | None = None  # where Gemini signs the thinking behind a call


@dataclass(frozen=True, slots=True)
class Arguments:
    """In a stream: more of the arguments of the last tool call."""

    text: str


@dataclass(frozen=True, slots=True)
class ToolResult:
    """What a tool gave back."""

    call_id: str
    parts: "list[Part]"
    is_error: bool = False


@dataclass(frozen=True, slots=True)
class Opaque:
    """A part that only its own API has, such as a file."""

    data: Json


Part = Text | Image | Refusal | Thinking | ToolCall | Arguments | ToolResult | Opaque


@dataclass(frozen=True, slots=True)
class Message:
    """One turn. Its role is `system`, `user` or `assistant`; tools' results are a user's parts."""

    role: str
    parts: list[Part]


@dataclass
class Chat:
    """A request in the typed form."""

    messages: list[Message] = field(default_factory=list)
    settings: Json = field(default_factory=dict)  # under the names of chat completions
    # The fields that only its own API has, or that hold a type of part or tool that only it has.
    untranslatable: dict[str, str | None] = field(default_factory=dict)


@dataclass(frozen=True)
class Reply:
    """A reply in the typed form."""

    parts: list[Part]
    finish: str = "stop"  # one of FINISHED, or else the provider's word for breaking it off
    usage: Usage = field(default_factory=Usage)
    citations: list[Json] = field(default_factory=list)  # each with a `url` and a `title`
    is_mended: bool = False  # a tool call came with no id, or with an object for its arguments

    @property
    def text(self) -> str:
        return "".join(part.text for part in self.parts if isinstance(part, Text))

    @property
    def refusal(self) -> str:
        return "".join(part.text for part in self.parts if isinstance(part, Refusal))

    @property
    def thinking(self) -> str:
        return "".join(part.text for part in self.parts if isinstance(part, Thinking))

    @property
    def tool_calls(self) -> list[ToolCall]:
        return [part for part in self.parts if isinstance(part, ToolCall)]


FINISHED = ("stop", "tool_calls", "length", "content_filter")


class Update(NamedTuple):
    """One event of a reply that is still being written, and what it adds."""

    api: str
    headers: dict[str, str]
    event: Event
    pieces: list[Part]
    is_closing: bool  # it ends the reply, or gives its usage


def json_bytes(value: Any) -> bytes:
    """Return JSON for the wire. Only the slower encoder can write half of a character."""
    try:
        return to_json(value)
    except PydanticSerializationError:
        return json.dumps(value).encode()
