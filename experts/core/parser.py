"""Reading what an expert said as the task needs it.

A text from which no answer can be read is an abstention: the output is kept, so that it is charged
what it cost and can be read again with another pattern, but it is not `usable`.
"""

import re
from dataclasses import dataclass, replace

from experts.core.errors import SetupError
from experts.core.labels import Labels
from experts.core.tasks import TaskKind
from experts.core.types import Output

_NUMBER = re.compile(r"\s*([-+]?(?:\d{1,15}(?:\.\d+)?|\.\d+)(?:[eE]-\d{1,3})?)\.?\s*")
_DECORATION = " \t\r\n.,:;!*\"'`()[]"


@dataclass(frozen=True)
class OutputParser:
    """Reads one expert's outputs as the task's answers."""

    task: TaskKind
    labels: Labels
    answer_pattern: re.Pattern[str] | None = None

    def align(self, output: Output) -> Output:
        read = {"label": self._as_label, "number": self._as_number, "text": self._as_text}
        return read[self.task.answer](output)

    def _lacking(self, fields: str) -> SetupError:
        return SetupError(f"the task is `{self.task.name}`, so an output needs {fields}")

    def _short_answer(self, text: str) -> str:
        """The pattern's last match, since a model may weigh other answers before its own."""
        if self.answer_pattern is None:
            return text
        matches = list(self.answer_pattern.finditer(text))
        return (matches[-1][1] or "").strip() if matches else ""

    def _as_text(self, output: Output) -> Output:
        """For this task, `label` holds the part of the text that is judged."""
        text = output.label if output.text is None else output.text
        if text is None:
            raise self._lacking("`text`")
        answer = self._short_answer(text)
        label = answer if answer.strip() else None
        return replace(output, text=text, label=label, probs=None, value=None, derived=True)

    def _as_number(self, output: Output) -> Output:
        if output.value is not None:
            return output
        text = output.label if output.text is None else output.text
        if text is None:
            raise self._lacking("`value`")
        number = _NUMBER.fullmatch(self._short_answer(text))
        if number is None and output.text is None:
            raise SetupError(f"the task is `{self.task.name}`, and {text[:80]!r} is not a number")
        value, derived = number and float(number[1]), output.text is not None
        return replace(output, value=value, label=None, probs=None, derived=derived)

    def _as_label(self, output: Output) -> Output:
        if output.probs is None and output.label is None:
            if output.text is None:
                raise self._lacking("`probs` or `label`")
            label = self._label_in(self._short_answer(output.text))
            return replace(output, label=label, value=None, derived=True)
        if self.task.option_letters and output.probs is None and output.label is not None:
            if (label := self._label_in(output.label)) is not None:
                return replace(output, label=label)
            return replace(output, label=None, text=output.text or output.label)
        return self.labels.align(output)

    def _label_in(self, answer: str) -> str | None:
        return self.labels.find(answer) or self.labels.find(answer.strip(_DECORATION))
