"""What a classifier's logits mean, by its config and the task: classes, tags or a number."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from experts.core.errors import SetupError
from experts.core.parsing.labels import Labels
from experts.core.parsing.parser import OutputParser
from experts.core.types import Input, Output
from experts.local.batching import Prepared
from experts.local.classifiers.classifier import Classifier

log = logging.getLogger(__name__)

Fields = dict[str, Any]  # of an output
Head = Callable[[Tensor], list[Fields]]  # from [inputs, logits]

_MULTI_LABEL = "multi_label_classification"
_ZERO_SHOT = "to have this NLI model choose among your labels, set `hypothesis_template`"


@dataclass(frozen=True)
class WithHead:
    """A classifier that answers as its own head was trained to."""

    classifier: Classifier
    head: Head

    def prepare(self, inputs: Sequence[Input]) -> list[Prepared]:
        return self.classifier.encoder.prepare(inputs)

    def __call__(self, batch: Sequence[Any]) -> list[Output]:
        logits, cuts = self.classifier.read(batch)
        return outputs(self.head(logits), cuts)


def outputs(rows: Sequence[Fields], cuts: Sequence[bool]) -> list[Output]:
    return [Output(**row, input_truncated=cut or None) for row, cut in zip(rows, cuts, strict=True)]


def head_of(classifier: Classifier, parser: OutputParser, source: str) -> Head:
    """The function that transformers' pipelines apply.

    But one logit without a `problem_type` stays as it is for `regress`. transformers trains it so,
    and the pipelines' sigmoid would squash the number.
    """
    names, problem = classifier.labels, classifier.problem_type
    if parser.task.answer == "number":
        if len(names) > 1:
            raise SetupError(
                f"the task `{parser.task.name}` needs one score, and {source} gives {len(names)}"
            )
        return partial(_value, squash=problem == _MULTI_LABEL)
    if problem == "regression":
        raise SetupError(
            f"{source} is a regression model, which gives no probabilities for the task "
            f"`{parser.task.name}`; use `task: regress`"
        )
    fix = [_ZERO_SHOT] if class_named("entail", names) is not None else []
    for name in names:
        parser.labels.match(name, *fix)
    has_one_answer = parser.task.answer == "label"
    if len(names) == 1 and has_one_answer:
        return partial(_either, [names[0], parser.labels.opposite(names[0])])
    if len(names) > 1 and problem != _MULTI_LABEL:
        if problem is None and not has_one_answer:
            log.warning(
                "%s is read with a softmax, so it names one label at most. If it was trained to "
                'name several, set "problem_type": "%s" in its config.json',
                source,
                _MULTI_LABEL,
            )
        return partial(softmax, names)
    if has_one_answer:
        log.warning(
            "%s is a multi-label model: its probabilities need not sum to 1, and its answer by "
            "itself is the likeliest of its labels, however unlikely. For a set of labels, use "
            "`task: multilabel`",
            source,
        )
    return partial(sigmoids, names, parser.labels)


def class_named(start: str, names: Sequence[str]) -> int | None:
    return next((i for i, name in enumerate(names) if name.lower().startswith(start)), None)


def softmax(names: Sequence[str], logits: Tensor) -> list[Fields]:
    rows = logits.softmax(-1).round(decimals=6).tolist()
    return [{"probs": dict(zip(names, row, strict=True))} for row in rows]


def _either(names: Sequence[str], logits: Tensor) -> list[Fields]:
    """The first name gets the logit's sigmoid, and the second gets the rest."""
    return softmax(names, logits * logits.new_tensor([1, 0]))


def sigmoids(names: Sequence[str], labels: Labels, logits: Tensor) -> list[Fields]:
    """Of names that map to one label, only the likeliest is kept: their sum is no probability."""
    if logits.isnan().any():
        raise ValueError("the model's scores are not finite; try `precision: bfloat16` or float32")
    groups: dict[str, list[int]] = {}
    for i, name in enumerate(names):
        groups.setdefault(labels.match(name), []).append(i)

    def probs(row: list[float]) -> dict[str, float]:
        kept = (max(group, key=row.__getitem__) for group in groups.values())
        # To six figures, since six decimals could leave no label any probability.
        return {names[i]: float(f"{row[i]:.6g}") for i in kept}

    return [{"probs": probs(row)} for row in logits.sigmoid().tolist()]


def _value(logits: Tensor, squash: bool) -> list[Fields]:
    values = (logits.sigmoid() if squash else logits)[:, 0].tolist()
    return [{"value": float(f"{value:.7g}")} for value in values]
