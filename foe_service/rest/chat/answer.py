"""A result in the terms of a chat, and what each of OpenAI's routes must be able to write of it."""

import json
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

from experts.core.types import THINKING_KEYS, Output
from foe_service.engine.request import Result

ABSTAINED = "No answer is sure enough for `min_accuracy`."


@dataclass(frozen=True)
class Answer:
    """The chosen reply. Where nobody answered, a refusal or a filtered text stands in for it."""

    result: Result

    @cached_property
    def _fields(self) -> dict[str, Any]:
        return self.result.to_json()

    @property
    def foe(self) -> dict[str, Any]:
        return {name: value for name, value in self._fields.items() if name != "output"}

    @property
    def exists(self) -> bool:
        return self.result.answered or self._chosen.declined

    @cached_property
    def _chosen(self) -> Output:
        state = self.result.state
        if (name := self._fields.get("chosen")) is not None:
            return state.outputs[state.terms.calls.names.index(name)]
        if self.result.abstained:
            return Output(text="", refusal=ABSTAINED)
        if self.result.answered:
            said = self._fields["output"]
            return Output(
                text=said if isinstance(said, str) else json.dumps(said, ensure_ascii=False)
            )
        # Of a stream, only the last attempt has reached the caller.
        attempts = state.attempts[-1:] if state.streamed else state.attempts
        declined = (a.output for a in attempts if a.output and a.output.declined)
        return next(declined, Output(text=""))

    @property
    def content(self) -> str | None:
        if self._chosen.message:
            return self._chosen.message.get("content")
        return self._chosen.text or (None if self.refusal else "")

    @property
    def refusal(self) -> str | None:
        return self._chosen.refusal

    @cached_property
    def tool_calls(self) -> list[dict[str, Any]]:
        return [] if self._chosen.declined else list(map(_well_formed, self._chosen.tool_calls))

    @property
    def thinking(self) -> dict[str, Any]:
        """Beside a tool call it is as the provider put it, since the provider may want it back."""
        said = {k: v for k, v in (self._chosen.message or {}).items() if k in THINKING_KEYS}
        reasoning = self._chosen.reasoning
        return said or ({"reasoning_content": reasoning} if reasoning else {})

    @property
    def finish_reason(self) -> str:
        if self._chosen.filtered:
            return "content_filter"
        return "length" if self._chosen.truncated else "tool_calls" if self.tool_calls else "stop"

    @property
    def tokens(self) -> tuple[int, int, int]:
        """Of all the calls: those read, those written, and those read from a cache."""
        outputs = [attempt.output for attempt in self.result.state.attempts if attempt.output]
        return (
            sum(output.input_tokens or 0 for output in outputs),
            sum(output.output_tokens or 0 for output in outputs),
            sum(output.cached_input_tokens or 0 for output in outputs),
        )


def _well_formed(call: dict[str, Any]) -> dict[str, Any]:
    """Some servers give a call no id, or its arguments as an object. Clients take neither."""
    call = call | {"id": call.get("id") or f"call_{uuid.uuid4().hex[:24]}"}
    if not isinstance(function := call.get("function"), dict):
        return call
    given = function.get("arguments") or {}
    arguments = given if isinstance(given, str) else json.dumps(given)
    return call | {"type": "function", "function": function | {"arguments": arguments}}


class Writer(Protocol):
    """Writes one reply, whole or as the events of a stream."""

    def whole(self, answer: Answer) -> dict[str, Any]: ...

    def begin(self) -> Iterator[str]: ...

    def think(self, thinking: dict[str, Any]) -> Iterator[str]:
        """At most once, before any text. `thinking` has a chat message's keys for it."""
        ...

    def say(self, text: str) -> Iterator[str]: ...

    def end(self, answer: Answer) -> Iterator[str]:
        """All but its thinking and its text."""
        ...

    def fail(self, error: dict[str, Any]) -> Iterator[str]: ...
