"""How each class fares under the policy, beside how it does with the baseline alone."""

from dataclasses import dataclass
from typing import Literal

from foe_service.evaluation.runs import EvaluationRun, true_labels
from foe_service.evaluation.scores import ClassScore, Estimate
from fuser.tasks.classification import ClassificationTask
from fuser.tasks.multilabel import MultilabelTask


@dataclass(frozen=True)
class ClassLine:
    """One label. Its mark says that the policy finds fewer of its rows than the baseline does."""

    label: str
    score: ClassScore
    baseline_recall: float | None
    mark: Literal["clearly worse", "worse", ""]


def class_lines(run: EvaluationRun) -> list[ClassLine]:
    """List every label: those that do clearly worse first, and then the rarest."""
    task, examples, answers = run.bundle.task, run.rows.examples, run.answers
    if not (run.evaluation.classes and isinstance(task, ClassificationTask | MultilabelTask)):
        return []
    column, is_true = run.baseline_column, true_labels(run.rows, len(task.labels))
    fused = task.chosen(answers.belief) & (answers.answered & ~answers.abstained)[:, None]
    alone = task.chosen(task.alone(examples.evidence, column))
    alone = alone & examples.evidence.seen[:, [column]]
    lines = []
    for k, label in enumerate(task.labels):
        score, rows = run.evaluation.classes[label], is_true[:, k] & examples.asked[:, column]
        if not rows.any():
            lines.append(ClassLine(label, score, None, ""))
            continue
        gain = Estimate.of_gain(1.0 * fused[rows, k], 1.0 * alone[rows, k])
        recall = float(alone[rows, k].mean())
        if gain.mean >= 0:
            lines.append(ClassLine(label, score, recall, ""))
        else:
            lines.append(
                ClassLine(label, score, recall, "clearly worse" if gain.high < 0 else "worse")
            )
    return sorted(lines, key=lambda c: (c.mark != "clearly worse", not c.score.rows, c.score.rows))
