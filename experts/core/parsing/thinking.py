"""Keeping a model's thinking apart from its answer, where both come in one text."""

import re
from dataclasses import dataclass

TAGS = {"<think>": "</think>", "<thought>": "</thought>", "[THINK]": "[/THINK]"}
OPENING, CLOSING = "<think>", "</think>"
# Where the chat template has opened the tag, only its end is in the reply. In the middle of a
# line, that is a text about the tag.
_LONE_CLOSING = re.compile(rf"^{CLOSING}|{CLOSING}$", re.MULTILINE)


def split_thinking(text: str, opened: bool = False) -> tuple[str | None, str]:
    """The thinking, and the answer, which is the text's end. It is empty if thinking never ends."""
    if not (opened or "<" in text or "[" in text):
        return None, text
    rest = text.lstrip()
    opening = next((tag for tag in TAGS if rest.startswith(tag)), None)
    if opening or opened:
        thinking, _, answer = rest.removeprefix(opening or "").partition(TAGS[opening or OPENING])
        return thinking.strip(), answer.lstrip()
    if (closing := _LONE_CLOSING.search(text)) and OPENING not in text[: closing.start()]:
        return text[: closing.start()].strip(), text[closing.end() :].lstrip()
    return None, text


@dataclass
class AnswerFilter:
    """Lets through only the answer, of a text that comes piece by piece."""

    opened: bool = False
    apart: bool = False  # the thinking came in a field of its own
    held: str = ""
    answering: bool = False

    def __call__(self, piece: str) -> str:
        if self.answering:
            return piece
        self.held += piece
        if any(tag.startswith(self.held.lstrip()) for tag in TAGS):
            return ""
        answer = self.split(self.held)[1]
        self.answering = bool(answer)
        return answer

    def split(self, text: str, ended: bool = False) -> tuple[str | None, str]:
        """A model that has `ended` by itself, with no closing tag, answered without thinking."""
        if self.apart and not text.lstrip().startswith(tuple(TAGS)):
            return None, text.lstrip()
        return split_thinking(text, self.opened and not (ended and CLOSING not in text))
