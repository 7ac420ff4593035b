"""Reading a chat completion, whole or streamed."""

import re
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from itertools import accumulate
from statistics import fmean
from typing import Any

from pydantic import ValidationError

from experts.core.errors import Failure, Fault
from experts.core.parsing.answers import spelt_calls
from experts.core.parsing.thinking import CLOSING, OPENING, AnswerFilter, Thinking
from experts.core.types import THINKING_KEYS, Output
from experts.remote.errors import error_sent, unexpected
from experts.remote.openai.events import Counts, Event, Message, Token

# The reasons to finish that leave half a text.
BROKEN_OFF = {
    "error": "the reply ended in an error",
    "insufficient_system_resource": "the server was overloaded, and broke the reply off",
}
_END_TOKEN = re.compile(r"<[^<>\s]+>")  # some servers list it among the tokens


@dataclass
class Reply:
    """What has arrived of a chat completion."""

    key: str | None  # to keep out of errors
    on_text: Callable[[str], None] | None
    answer_filter: AnswerFilter
    has_stops: bool  # a stop sequence may end it in the middle of its thinking
    text: str = ""  # with any thinking that came between tags
    thinking: str = ""  # what came apart
    refusal: str = ""
    echo: dict[str, Any] = field(default_factory=dict)  # the thinking, as the provider put it
    tokens: list[Token] = field(default_factory=list)
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    usage: Counts = field(default_factory=Counts)
    finish_reason: str | None = None

    def read_whole(self, data: bytes) -> None:
        if not self.read(data).choices:
            raise unexpected(data, self.key, "a chat completion")

    def read(self, data: bytes) -> Event:
        try:
            event = Event.model_validate_json(data)
        except ValidationError:
            raise unexpected(data, self.key, "a chat completion") from None
        if event.error:
            raise error_sent(event.error, self.key)
        self.usage = event.usage or self.usage
        for choice in (event.choices or [])[:1]:
            if choice.error or choice.finish_reason in BROKEN_OFF:
                raise error_sent(choice.error or BROKEN_OFF[choice.finish_reason or ""], self.key)
            self._add(choice.message or Message())
            self.tokens += (choice.logprobs and choice.logprobs.content) or []
            self.finish_reason = choice.finish_reason or self.finish_reason
        return event

    def _add(self, message: Message) -> None:
        self.text += message.text
        self.thinking += message.thinking
        self.refusal += message.refusal or ""
        self.tool_calls += message.tool_calls or []
        self.echo |= message.model_dump(include=set(THINKING_KEYS), exclude_none=True)
        self.answer_filter.apart = bool(self.thinking)
        began = self.answer_filter.answering
        if self.on_text and (piece := self.answer_filter(message.text)):
            # Thinking waits for the answer: a model that never gives one can still be replaced.
            if not began and (thinking := self._split()[0]):
                self.on_text(Thinking(thinking))
            self.on_text(piece)

    def _split(self) -> tuple[str | None, str]:
        ended = bool(self.tool_calls) or (self.finish_reason == "stop" and not self.has_stops)
        tagged, answer = self.answer_filter.split(self.text, ended)
        return self.thinking or tagged, answer

    @property
    def only_closed_thinking(self) -> bool:
        return not self.thinking and CLOSING in self.text and OPENING not in self.text

    @property
    def answer_tokens(self) -> list[Token]:
        """The log-probabilities may cover the thinking too, even where the reply hides it."""
        (thinking, answer), texts = self._split(), [token.token for token in self.tokens]
        if thinking is not None and not answer:
            return []
        whole, answer = "".join(texts), answer.rstrip()
        unended = "".join(texts[:-1]) if texts and _END_TOKEN.fullmatch(texts[-1]) else whole
        if answer and unended.rstrip().endswith(answer):
            start = len(unended.rstrip()) - len(answer)
        elif CLOSING in whole and CLOSING not in answer:  # tokens may spell half characters
            start = whole.index(CLOSING) + len(CLOSING)
        else:
            return self.tokens if thinking is None else []
        ends = accumulate(map(len, texts))
        return [token for token, end in zip(self.tokens, ends, strict=True) if end > start]

    async def read_events(self, chunks: AsyncIterator[bytes]) -> None:
        done = False
        async for line in _lines(chunks):
            if line.startswith(b"data:") and (data := line.removeprefix(b"data:").strip()):
                done = done or data == b"[DONE]"
                if not done:
                    self.read(data)
        if not done and self.finish_reason is None:
            raise Failure(Fault.OUTAGE, "the stream ended before the reply did", retry=True)

    def output(self, cap: int) -> Output:
        """An empty reply is an output too: it answers nothing, and its tokens are billed."""
        (reasoning, text), message, tokens = self._split(), None, self.answer_tokens
        if self.tool_calls:
            message = {"content": text or None, "tool_calls": self.tool_calls} | self.echo
            text = spelt_calls(self.tool_calls)
        input_tokens, output_tokens = self._counts(wrote=bool(text or reasoning or self.refusal))
        # vLLM says `tool_calls` of a call that the cap cut off, and only the count shows it.
        ran_out = self.finish_reason != "stop" and self.usage.completion_tokens == cap
        return Output(
            text=text,
            confidence=fmean(t.bounded_logprob for t in tokens) if tokens else None,
            input_tokens=input_tokens,
            output_tokens=output_tokens,
            truncated=self.finish_reason == "length" or ran_out or None,
            message=message,
            reasoning=reasoning or None,
            cached_input_tokens=self.usage.cached_tokens or None,
            refusal=self.refusal or None,
            filtered=self.finish_reason == "content_filter" or None,
        )

    def _counts(self, wrote: bool) -> tuple[int | None, int | None]:
        """A count of zero for tokens that plainly exist is no count."""
        read, written = self.usage.prompt_tokens or None, self.usage.completion_tokens
        if read and self.usage.total_tokens:  # some servers count thinking only in the total
            written = max(written or 0, self.usage.total_tokens - read)
        return read, written if written or (read and not wrote) else None


async def _lines(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """Split as bytes: as text, U+2028 and its kin inside a token would also end a line."""
    rest = b""
    async for chunk in chunks:
        *lines, rest = (rest + chunk).split(b"\n")
        for line in lines:
            yield line
    yield rest
