"""Reading what an expert said as the task needs it.

A text from which no answer can be read is an abstention: the output is kept, so that it is charged
what it cost and can be read again with another pattern, but it is not `usable`.
"""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from experts.core.errors import SetupError
from experts.core.parsing import words
from experts.core.parsing.answers import (
    Parts,
    bare,
    field_in,
    final_answer,
    number_in,
    option_in,
    spelt_calls,
)
from experts.core.parsing.fields import Fields
from experts.core.parsing.labels import Labels, LabelSets
from experts.core.parsing.schemas import Schema
from experts.core.parsing.thinking import split_thinking
from experts.core.tasks import TaskKind
from experts.core.types import READ_FROM_TEXT, Output

MAX_NUMBER = 1e15
# Around a label, brackets need not pair. The point of ".5" is no decoration.
_BEFORE_LABEL = re.compile(
    rf"(?i)(?:[\s,:;!*\"'`()\[\]]|\.(?!\d))*(?:(?:{words.LABELS})\** ?[:\uff1a][\s*\"'`]*)?"
)
_AFTER_LABEL = " \t\r\n.,:;!*\"'`()[]"


@dataclass(frozen=True)
class OutputParser:
    """Reads one expert's outputs as the task's answers."""

    task: TaskKind
    labels: Labels
    answer_pattern: re.Pattern[str] | None = None
    schema: Schema | None = None

    @cached_property
    def parts(self) -> Parts | None:
        """For a task whose answers have several."""
        if self.schema:
            return Fields(self.schema)
        return LabelSets(self.labels) if self.task.answer == "labels" else None

    @property
    def made_up_output(self) -> Output:
        """One that fits the task, for examples and probes."""
        first = next(iter(self.labels.names), "")
        said: dict[str, Any] = {
            "label": first,
            "labels": [first],
            "value": 0.6,
            "fields": {},
            "text": "…",
        }
        return Output(**{self.task.field: said[self.task.field]})

    def prepare(self, said: Any) -> Any:
        """What a file or a function gives, before it is checked as an `Output`."""
        return self.parts.prepare(said) if self.parts else said

    def answer_of(self, output: Output) -> Any:
        """The answer of someone who takes a parsed output's word. None if there is none."""
        return self.parts.whole(output) if self.parts else output.answer

    def align(self, output: Output) -> Output:
        output = _without_thinking(output)
        if output.declined:
            unread: dict[str, Any] = dict.fromkeys(READ_FROM_TEXT)
            return replace(output, text=output.text or "", probs=None, **unread)
        for key in ("labels", "fields"):
            if getattr(output, key) is not None and key != self.task.field:
                raise SetupError(f"the task is `{self.task.name}`, so no output can have `{key}`")
        if self.parts:
            return self._as_parts(output, self.parts)
        if self.task.answer == "label":
            return self._as_label(output)
        return self._as_number(output) if self.task.answer == "number" else self._as_text(output)

    def answer_start(self, text: str) -> int | None:
        if self.answer_pattern is None:
            return final_answer(text)[0]
        return match.start(1) if (match := self._last_match(text)) else None

    def label_in(self, answer: str) -> str | None:
        find, answer = self.labels.find, field_in(answer)
        final = final_answer(answer)[1]
        undecorated = _BEFORE_LABEL.sub("", answer, count=1).rstrip(_AFTER_LABEL)
        readings = answer, bare(answer), undecorated, bare(final), bare(undecorated)
        if label := next(filter(None, map(find, readings)), None):
            return label
        letter = option_in(final) if self.task.option_letters else None
        return letter and find(letter)

    def answer_in_target(self, target: str) -> str:
        """A target may hold the working too. One word is the answer, whatever the pattern finds."""
        return (len(target.split()) > 1 and self._short_answer(target)) or target

    def _lacking(self, fields: str) -> SetupError:
        return SetupError(f"the task is `{self.task.name}`, so an output needs {fields}")

    def _last_match(self, text: str) -> re.Match[str] | None:
        """The last, since a model may weigh other answers before its own."""
        matches = list(self.answer_pattern.finditer(text)) if self.answer_pattern else []
        return matches[-1] if matches else None

    def _short_answer(self, text: str) -> str:
        if self.answer_pattern is None:
            return text
        return (match[1] or "").strip() if (match := self._last_match(text)) else ""

    def _as_parts(self, output: Output, parts: Parts) -> Output:
        text = output.label if output.text is None else output.text
        if (read := parts.read(output, text and self._short_answer(text))) is None:
            raise self._lacking(f"`{self.task.field}` or `text`")
        return read

    def _as_text(self, output: Output) -> Output:
        """For this task, `label` holds the part of the text that is judged."""
        text = output.label if output.text is None else output.text
        if text is None:
            raise self._lacking("`text`")
        answer = spelt_calls(calls) if (calls := output.tool_calls) else self._short_answer(text)
        label = answer if answer.strip() else None
        return replace(output, text=text, label=label, probs=None, value=None, derived=True)

    def _as_number(self, output: Output) -> Output:
        if output.value is not None:
            return output
        text = output.label if output.text is None else output.text
        if text is None:
            raise self._lacking("`value`")
        number = number_in(field_in(self._short_answer(text)))
        value = None if number is None or abs(number) > MAX_NUMBER else float(number)
        if value is None and output.text is None:
            raise SetupError(f"the task is `{self.task.name}`, and {text[:80]!r} is not a number")
        return replace(output, value=value, label=None, probs=None, derived=output.text is not None)

    def _as_label(self, output: Output) -> Output:
        if output.probs is None and output.label is None:
            if output.text is None:
                raise self._lacking("`probs` or `label`")
            label = self.label_in(self._short_answer(output.text))
            return replace(output, label=label, value=None, derived=True)
        if output.confidence is None and output.score is not None and 0 <= output.score <= 1:
            # A pipeline's `score`, which is never 0. Where it is, it marks the label right or
            # wrong, and no decision may read that: both marks become 1.
            output = replace(output, confidence=output.score or 1)
        if self.task.option_letters and output.probs is None and output.label is not None:
            if (label := self.label_in(output.label)) is not None:
                return replace(output, label=label)
            return replace(output, label=None, text=output.text or output.label)
        return self.labels.align(output)


def _without_thinking(output: Output) -> Output:
    """A function's bare string arrives as a `label`, and may hold thinking as a `text` does."""
    said = output.label if output.text is None else output.text
    if not said or output.reasoning is not None:
        return output
    reasoning, text = split_thinking(said)
    if reasoning is None:
        return output
    label = None if output.label == said else output.label
    return replace(output, text=text, label=label, reasoning=reasoning)
