"""All that a report says, as plain data. No wording or drawing is done here."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from experts.chat.common import without
from experts.core.tasks import TASKS, TaskKind
from foe_service.bundle.bundle import TrainingSummary
from foe_service.config.loader import STUDENT
from foe_service.core.policy import Policy
from foe_service.evaluation.report.advice import Budget, Verdict, budgets
from foe_service.evaluation.report.breakdowns import (
    Coverage,
    Learning,
    Reliability,
    Skills,
    coverages,
    reliability,
    skills,
)
from foe_service.evaluation.report.calls import (
    Capping,
    QueryPath,
    SampleUse,
    StudentUse,
    capping,
    columns_of,
    commonest_paths,
    sample_uses,
    spend_by_expert,
    student_use,
)
from foe_service.evaluation.report.classes import ClassLine, class_lines
from foe_service.evaluation.report.dropping import Dropping, try_dropping
from foe_service.evaluation.runs import EvaluationRun, qualities_by_column
from foe_service.evaluation.scores import Estimate, Evaluation
from fuser.arrays import Floats
from fuser.tasks.classification import ClassificationTask
from fuser.tasks.multilabel import MultilabelTask
from fuser.tasks.regression import RegressionTask


@dataclass(frozen=True)
class Findings:
    """The contents of each section of a report. All are of one policy."""

    task: TaskKind
    training: TrainingSummary
    evaluation: Evaluation
    verdict: Verdict
    policy: Policy
    cost: Estimate
    budgets: list[Budget]
    oracle: Estimate | None
    asked: dict[str, float]  # the share of requests that each expert gets; the best expert first
    spend: dict[str, float]  # on each, for a request
    classes: list[ClassLine]
    skills: Skills | None
    paths: list[QueryPath]
    student: StudentUse | None
    capping: Capping | None
    samples: list[SampleUse]
    dropping: Dropping | None
    reliability: Reliability | None
    coverages: list[Coverage]
    learning: Learning | None  # only training has one

    @classmethod
    def of(cls, run: EvaluationRun, learning: Learning | None = None) -> Self:
        alone, asked = qualities_by_column(run.bundle.task, run.rows), _asked(run)
        ranked, plain = list(asked), _unweighted(run)
        return cls(
            task=TASKS[run.bundle.settings["task"]],
            training=run.bundle.training,
            evaluation=run.evaluation,
            verdict=Verdict.of(run),
            policy=run.policy,
            cost=run.usage.mean_cost,
            budgets=budgets(run),
            oracle=_oracle(run, alone),
            asked=asked,
            spend=spend_by_expert(run, ranked),
            classes=class_lines(run),
            skills=skills(plain, qualities_by_column(plain.bundle.task, run.rows), ranked),
            paths=commonest_paths(run),
            student=student_use(run),
            capping=capping(run, alone, ranked),
            samples=sample_uses(run, ranked),
            dropping=try_dropping(run, without(asked, STUDENT) if run.bundle.student else asked),
            reliability=reliability(run),
            coverages=coverages(run),
            learning=learning,
        )


def _unweighted(run: EvaluationRun) -> EvaluationRun:
    """Return the run with every row counting alike. Within a class, weights would confuse."""
    task, answers = run.bundle.task, run.answers
    if not (isinstance(task, ClassificationTask | MultilabelTask) and task.weights):
        return run
    quality = task.unweighted(answers.belief, run.rows.examples.truth) * answers.answered
    bundle = run.bundle.with_task(replace(task, weights=None))
    return replace(run, bundle=bundle, answers=replace(answers, quality=quality))


def _oracle(run: EvaluationRun, alone: Floats) -> Estimate | None:
    """Score the best output of each row, in hindsight.

    None where guessing would do about as well: one of many numbers is bound to be near, and one of
    many labels to be right.
    """
    task = run.bundle.task
    outputs = int(run.rows.examples.asked.any(0).sum())
    if outputs == 1 or isinstance(task, RegressionTask):
        return None
    if isinstance(task, ClassificationTask):
        miss = 1 - 1 / len(np.unique(run.rows.examples.truth))
        if miss**outputs < 0.1:
            return None
    return Estimate.of_quality(np.nan_to_num(alone, nan=task.worst).max(1))


def _asked(run: EvaluationRun) -> dict[str, float]:
    experts, made = run.evaluation.experts, run.usage.made
    ranked = sorted(experts, key=lambda name: -experts[name].quality)
    return {name: float(made[:, columns_of(run, name)].any(1).mean()) for name in ranked}
