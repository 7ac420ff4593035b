"""The parts of a chat completion that we read. A whole one is like one event of a stream."""

from typing import Any

from pydantic import AliasChoices, AliasPath, BaseModel, Field

MIN_LOGPROB = -30.0  # -9999 stands for "very unlikely", and would swamp a mean


class Token(BaseModel):
    """One token of a reply, with its log-probability and its alternatives."""

    token: str = ""
    logprob: float | None = None
    top_logprobs: list["Token"] | None = None

    @property
    def bounded_logprob(self) -> float:
        is_real = self.logprob is not None and self.logprob > MIN_LOGPROB
        return min(self.logprob or 0, 0) if is_real else MIN_LOGPROB


class _Logprobs(BaseModel):
    """A choice's tokens."""

    content: list[Token] | None = None


class Message(BaseModel):
    """A message, or a piece of one."""

    content: str | list[dict[str, Any]] | None = None
    tool_calls: list[dict[str, Any]] | None = None
    refusal: str | None = None
    # Providers' names for the thinking. Some want it back beside a tool call, under the same name.
    reasoning_content: str | None = None
    reasoning: Any = None
    reasoning_details: Any = None

    @property
    def thinking(self) -> str:
        if said := self.reasoning_content or self.reasoning:
            return said if isinstance(said, str) else ""
        parts = self.content if isinstance(self.content, list) else []
        return "".join(_text(p.get("thinking")) for p in parts if p.get("type") == "thinking")

    @property
    def text(self) -> str:
        return _text(self.content)


def _text(content: Any) -> str:
    if not isinstance(content, list):
        return str(content or "")
    parts = (part for part in content if isinstance(part, dict) and part.get("type") == "text")
    return "".join(str(part.get("text") or "") for part in parts)


class _Choice(BaseModel):
    """One completion in a reply."""

    message: Message | None = Field(None, validation_alias=AliasChoices("message", "delta"))
    logprobs: _Logprobs | None = None
    finish_reason: str | None = None
    error: Any = None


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


class Event(BaseModel):
    """A whole reply, or one event of a stream."""

    choices: list[_Choice] | None = None
    usage: Counts | None = None
    error: Any = None
