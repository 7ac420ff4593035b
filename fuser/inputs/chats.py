"""A text or a chat as the input encoder sees it: a question, its context, and a few traits."""

from collections.abc import Callable
from dataclasses import dataclass
from math import log1p
from typing import Any, Self

from experts.core.inputs import media_in, messages_for, text_of
from experts.core.types import Input, Options

SYSTEM_ROLES = ("system", "developer")


@dataclass(frozen=True)
class Chat:
    """A plain text is a chat of one user message."""

    messages: list[Any]
    features: dict[str, Any]  # tools and a response format, as in `Options`
    question: str  # the last user message
    context: str  # all other messages

    @classmethod
    def of(cls, item: Input, options: Options | None) -> Self:
        messages = messages_for(None, item)
        asking = [i for i, message in enumerate(messages) if message["role"] == "user"]
        last = asking[-1] if asking else len(messages) - 1
        question, others = [messages[last]], messages[:last] + messages[last + 1 :]
        features = options.features if options else {}
        return cls(messages, features, text_of(question) or "", text_of(others) or "")

    @property
    def turns(self) -> int:
        return sum(message["role"] not in SYSTEM_ROLES for message in self.messages)


# Bundles store these names, so what each measures must not change.
TRAITS: dict[str, Callable[[Chat], float]] = {
    "length": lambda chat: log1p(len(chat.question)),
    "context length": lambda chat: log1p(len(chat.context)),
    "turns": lambda chat: log1p(chat.turns),
    "system message": lambda chat: chat.turns < len(chat.messages),
    "images": lambda chat: any(map(media_in, chat.messages)),
    "tools": lambda chat: "tools" in chat.features,
    "response format": lambda chat: "response_format" in chat.features,
}
