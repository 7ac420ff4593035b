"""Receiving a chat model's reply, whole or streamed: passing it on, and reading it as an output."""

import json
import re
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from statistics import fmean

import aiohttp

from experts.chat import completions
from experts.chat.apis import MALFORMED, Api, data_of
from experts.chat.common import whole_characters, without
from experts.core.chat import (
    COMMENT,
    FINISHED,
    Event,
    Json,
    Part,
    Reply,
    Text,
    Thinking,
    ToolCall,
    Transcript,
    Update,
    Usage,
)
from experts.core.errors import Failure, Fault
from experts.core.expert import Ticket
from experts.core.parsing.answers import spelt_calls
from experts.core.parsing.thinking import CLOSING, OPENING, AnswerFilter
from experts.core.types import Options, Output
from experts.remote.chat.logprobs import Token, answer_tokens
from experts.remote.errors import error_sent, hidden, unexpected
from experts.remote.http import chunks

_RELAYED_HEADERS = re.compile(r"retry-after(-ms)?|x-should-retry|request-id|.*ratelimit.*")


def relayed(headers: Mapping[str, str]) -> dict[str, str]:
    """Return the headers that tell a client of rate limits and retries."""
    named = ((name.lower(), value) for name, value in headers.items())
    return {n: v for n, v in named if _RELAYED_HEADERS.fullmatch(n) and v.isascii()}


@dataclass
class Incoming:
    """One reply, as it arrives."""

    api: Api
    options: Options
    ticket: Ticket
    secrets: Sequence[str]  # to keep out of errors
    answer_filter: AnswerFilter
    has_stops: bool  # a stop sequence may end it in the middle of its thinking

    def __post_init__(self) -> None:
        self.tokens: list[Token] = []  # of the answer, once it is read
        self.only_closed_thinking = False
        self._headers: dict[str, str] = {}
        self._text = ""
        self._events: list[Event] = []

    async def read(self, response: aiohttp.ClientResponse, cap: int | None) -> Output:
        """Return the reply as an output. Raises a Failure unless it is known to be finished."""
        self._headers = relayed(response.headers)
        is_stream = response.content_type == "text/event-stream"
        try:
            body = await (self._read_stream if is_stream else self._read_whole)(response)
            reply = self.api.read_reply(body)
            self.ticket.written = sum(map(_bytes_in, reply.parts))
            if reply.finish not in FINISHED:
                raise self._broken_off(reply)
            return self._output(reply, body, cap)
        except MALFORMED:
            raise unexpected(self._text.encode(), self.secrets, "a chat model's") from None

    async def _read_whole(self, response: aiohttp.ClientResponse) -> Json:
        pieces = [chunk async for chunk in self._chunks(response)]
        self._text = b"".join(pieces).decode(errors="replace")
        body: Json = json.loads(self._text)
        if error := self.api.error_in(body):
            self._text = hidden(self._text, self.secrets)
            raise self._with_transcript(error_sent(error, self.secrets))
        return body

    async def _read_stream(self, response: aiohttp.ClientResponse) -> Json:
        reader, is_done, error = self.api.Reader(), False, None
        async for event in _events(self._chunks(response)):
            data = None if is_done else data_of(event)
            is_done |= event.data == completions.DONE
            if data and self.api.error_in(data):
                error = error or self.api.error_in(data)
                event = event._replace(data=hidden(event.data, self.secrets))
            pieces = reader.add(data) if data and not error else []
            if not self._is_only_ours(data):
                self._events.append(event)
                is_closing = bool(is_done or error or (data and self.api.foe_place(data)))
                self._pass_on(event, pieces, is_closing)
        if error:
            raise self._with_transcript(error_sent(error, self.secrets))
        if not (reader.is_whole or is_done):
            raise Failure(Fault.OUTAGE, "the stream ended before the reply did", retry=True)
        return reader.body()

    async def _chunks(self, response: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
        async for chunk in chunks(response):
            self.ticket.heard_at = time.monotonic()
            yield chunk

    def _is_only_ours(self, data: Json | None) -> bool:
        """Return whether this is the chunk of usage that we asked for, and the caller did not."""
        if not (self.api.NAME == "chat" and data and data.get("usage") and not data.get("choices")):
            return False
        original = self.options.original
        is_relay = original is not None and original.api == "chat"
        asked = (original.body.get("stream_options") or {}) if original else {}
        return is_relay and not asked.get("include_usage")

    def _pass_on(self, event: Event, pieces: list[Part], is_closing: bool) -> None:
        self.ticket.written += sum(map(_bytes_in, pieces))
        if self.options.on_update:
            pieces = [each for piece in pieces for each in self._untagged(piece)]
            self.options.on_update(Update(self.api.NAME, self._headers, event, pieces, is_closing))

    def _untagged(self, piece: Part) -> list[Part]:
        """Tell thinking between tags from the text. It comes in one piece, as the text begins."""
        answer_filter = self.answer_filter
        answer_filter.apart |= isinstance(piece, Thinking)
        if not isinstance(piece, Text) or answer_filter.answering:
            return [piece]
        text = answer_filter(piece.text)
        thinking = answer_filter.split(answer_filter.held)[0] if text else None
        return [part for part in (Thinking(thinking or ""), Text(text)) if part.text]

    def _output(self, reply: Reply, body: Json, cap: int | None) -> Output:
        """An empty reply is an output too: it answers nothing, and its tokens are billed."""
        whole, apart = whole_characters(reply.text), whole_characters(reply.thinking)
        self.only_closed_thinking = not apart and CLOSING in whole and OPENING not in whole
        self.answer_filter.apart = bool(apart)
        has_ended = bool(reply.tool_calls) or (reply.finish == "stop" and not self.has_stops)
        tagged, text = self.answer_filter.split(whole, has_ended)
        self.tokens = answer_tokens(_tokens_in(body), apart or tagged, text)
        message = None
        if reply.tool_calls:
            others = [part for part in reply.parts if isinstance(part, Thinking | ToolCall)]
            message = without(completions.write_assistant([Text(text), *others]), "role")
            text = whole_characters(spelt_calls(message["tool_calls"]))
        usage = _believable(reply.usage, wrote=bool(text or apart or tagged or reply.refusal))
        # Of a reply that the cap cut off, vLLM may say `tool_calls`, and `transformers serve` says
        # that a response is `completed`. Only the count shows it.
        is_doubtful = reply.finish != "stop" or self.api.NAME == "responses"
        ran_out = is_doubtful and cap is not None and usage.output_tokens == cap
        return Output(
            text=text,
            confidence=fmean(t.bounded_logprob for t in self.tokens) if self.tokens else None,
            truncated=reply.finish == "length" or ran_out or None,
            message=message,
            reasoning=apart or tagged or None,
            refusal=whole_characters(reply.refusal) or None,
            filtered=reply.finish == "content_filter" or None,
            transcript=self._transcript(),
            **usage._asdict(),
        )

    def _broken_off(self, reply: Reply) -> Failure:
        detail = f"its finish reason is {reply.finish:.80}"
        failure = Failure(Fault.OUTAGE, "the reply was broken off", detail, retry=True)
        failure.certain = reply.finish == "insufficient_system_resource"
        failure.usage = _believable(reply.usage, wrote=True)
        return self._with_transcript(failure)

    def _with_transcript(self, failure: Failure) -> Failure:
        failure.transcript = self._transcript()
        return failure

    def _transcript(self) -> Transcript | None:
        if self.options.original is None:  # no caller waits for it
            return None
        return Transcript(self.api.NAME, 200, self._headers, self._text, tuple(self._events))


def _bytes_in(part: Part) -> int:
    text = part.arguments if isinstance(part, ToolCall) else getattr(part, "text", "")
    return len(text.encode(errors="replace"))


def _believable(usage: Usage, wrote: bool) -> Usage:
    """Return the counts, but not a zero for tokens that plainly exist."""
    read, written, *parts = (
        count if type(count) is int and count > 0 else None for count in usage[1:]
    )
    if written is None and read and not wrote:
        written = usage.output_tokens
    return Usage(usage.cost, read, written, *parts)


def _tokens_in(body: Json) -> list[Token]:
    with suppress(*MALFORMED):  # the reply is good without them
        return list(map(Token.model_validate, body["choices"][0]["logprobs"]["content"]))
    return []


async def _events(chunks: AsyncIterator[bytes]) -> AsyncIterator[Event]:
    name = None
    async for line in _lines(chunks):
        field, _, value = line.decode(errors="replace").rstrip("\r").partition(":")
        if field == "event":
            name = value.strip()
        elif field == "data" and value.strip():
            yield Event(name, value.strip())
            name = None
        elif line.startswith(b":"):
            yield Event(COMMENT, value)


async def _lines(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """Split as bytes: as text, U+2028 and the like inside a token would also end a line."""
    held: list[bytes] = []
    async for chunk in chunks:
        *ends, rest = chunk.split(b"\n")
        for end in ends:
            yield b"".join([*held, end])
            held = []
        held.append(rest)
    yield b"".join(held)
