"""The words in which the reference usually gives an answer, which an application already parses.

Only what is common to many rows is kept, so it holds nothing of any one input.
"""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from experts.core.types import Output

MIN_ROWS = 5  # and more than half of those that could have it

T = TypeVar("T")


@dataclass(frozen=True)
class ReplyForm:
    """What comes before and after the answer, and the usual reply for each label that has one."""

    frame: tuple[str, ...]  # those two, or nothing if there is no usual frame
    by_label: dict[str, str]

    @classmethod
    def fit(cls, outputs: Iterable[Output | None]) -> Self | None:
        """Find the form of the reference's parsed outputs. None if it has none."""
        said = [o for o in outputs if o and o.text and o.usable and not o.message]
        by_label = defaultdict(list)
        for output in said:
            if isinstance(output.answer, str):
                by_label[output.answer].append(output.text or "")
        usual = {label: _usual(texts) for label, texts in sorted(by_label.items())}
        frame = _usual(list(map(_frame_of, said))) or ()
        form = cls(frame, {label: text for label, text in usual.items() if text})
        return form if form.frame or form.by_label else None

    def put(self, answer: Any) -> str:
        """Return the answer as the reference would usually say it."""
        if isinstance(answer, str) and answer in self.by_label:
            return self.by_label[answer]
        before, after = self.frame or ("", "")
        return before + _spelt(answer, is_quoted=before.endswith('"')) + after


PLAIN_FORM = ReplyForm((), {})


def _spelt(answer: Any, is_quoted: bool = False) -> str:
    if not isinstance(answer, str):
        return json.dumps(answer, ensure_ascii=False)
    return json.dumps(answer, ensure_ascii=False)[1:-1] if is_quoted else answer


def _frame_of(output: Output) -> tuple[str, ...]:
    """Return what surrounds the answer in its text, or nothing if it cannot be found there."""
    text, answer = output.text or "", output.answer
    patterns = {
        str: rf"(?<!\w){re.escape(str(answer))}(?!\w)",
        dict: r"\{.*\}",
        list: r"\[.*\]",
        float: r"-?\d+(?:\.\d+)?",
    }
    pieces = re.split(patterns[type(answer)], text, flags=re.DOTALL)
    return tuple(pieces) if len(pieces) == 2 else ()


def _usual(values: Sequence[T]) -> T | None:
    if not values:
        return None
    value, count = Counter(values).most_common(1)[0]
    return value if count >= MIN_ROWS and 2 * count > len(values) else None
