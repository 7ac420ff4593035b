"""An evaluation with the rows behind it, and what both kinds of evaluation measure alike."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from foe_service.bundle.bundle import Bundle
from foe_service.config.loader import Config
from foe_service.core.policy import Policy
from foe_service.evaluation.scores import (
    ClassScore,
    Estimate,
    Evaluation,
    Score,
    regression_measures,
)
from frugal.calibration import Folds
from frugal.curve import Curve
from frugal.replay import Outcomes, Priced
from fuser.arrays import Array, Bools, Floats, Ints, chunks
from fuser.tasks.base import Task
from fuser.tasks.classification import ClassificationTask
from fuser.tasks.multilabel import MultilabelTask
from fuser.tasks.regression import RegressionTask

Asked = tuple[int, ...] | None  # the experts asked, in order; None for everyone at once


@dataclass(frozen=True)
class Answers:
    """What one policy answered for each row."""

    answered: Bools
    belief: Floats
    quality: Floats
    cost: Floats
    made: Bools  # [rows, experts]: the calls that the answer came from
    abstained: Bools


@dataclass(frozen=True)
class Usage:
    """Whom the planner that serves asks about some rows, and what that costs."""

    planners: Folds
    rows: Priced
    paths: list[Asked]
    made: Bools  # [rows, experts]
    levels: Ints  # [rows, experts]: of the token cap under which each was asked
    cost: Floats
    mean_cost: Estimate


@dataclass(frozen=True)
class EvaluationRun:
    """One policy on some rows, which a report looks into."""

    evaluation: Evaluation
    policy: Policy
    bundle: Bundle
    rows: Priced
    domains: Sequence[str | None]  # one for each row, or none at all
    answers: Answers
    usage: Usage  # on the same rows if they are fresh, and else on all that were trained on
    folds: Folds  # planners that did not train on their rows
    config: Config
    curve: Curve  # that policies are met from

    @property
    def is_fresh(self) -> bool:
        """Whether its rows are new to the bundle, and not cross-validated."""
        return self.usage.rows is self.rows

    @property
    def baseline_column(self) -> int:
        return self.bundle.columns.index(self.evaluation.baseline)


def qualities_by_column(task: Task, rows: Priced) -> Floats:
    """Score each call's own answer, as [rows, columns], with NaN where it was not asked."""
    examples = rows.examples
    beliefs = (task.alone(examples.evidence, k) for k in range(examples.evidence.experts))
    quality = np.stack([task.quality(belief, examples.truth) for belief in beliefs], axis=1)
    return np.where(examples.asked, quality, np.nan)


def true_labels(rows: Priced, count: int) -> Bools:
    """[rows, labels]"""
    truth = rows.examples.truth
    return truth if truth.ndim > 1 else truth[:, None] == np.arange(count)


def class_scores(task: Task, rows: Priced, answers: Answers) -> dict[str, ClassScore]:
    """Return the policy's recall and precision for each label."""
    if not (isinstance(task, ClassificationTask | MultilabelTask) and task.answers_recur):
        return {}
    is_true, given = true_labels(rows, len(task.labels)), answers.answered & ~answers.abstained
    is_said = task.chosen(answers.belief) & given[:, None]
    weights = task.weights.judging if task.weights else np.ones(len(task.labels))
    return {
        label: ClassScore.of(is_true[:, k], is_said[:, k], weights.item(k))
        for k, label in enumerate(task.labels)
    }


def replayed_score(task: Task, rows: Priced, outcomes: Outcomes, place: int) -> Score:
    score = Score.of_rows(
        outcomes.quality[place], outcomes.cost[place], outcomes.calls[place], rows.turns
    )
    return with_measures(score, task, outcomes.value[place], rows.examples.truth)


def baselines(bundle: Bundle, rows: Priced) -> tuple[dict[str, Score], str, Score]:
    """Each expert, the name of the best, and their vote. A reader pays for its drafts too."""
    task, examples = bundle.task, rows.examples
    experts = {}
    for k, asked in enumerate((examples.asked & ~rows.stand_ins).T):
        if asked.any() and bundle.calls.at(k).sample == 1:
            belief, truth = task.alone(examples.evidence, k)[asked], examples.truth[asked]
            made = bundle.roster.with_drafts(np.arange(len(bundle.columns)) == k)
            cost, turns = rows.charge[asked] @ made, rows.turns.take(asked)
            score = Score.of_rows(task.quality(belief, truth), cost, made.sum(), turns)
            experts[bundle.columns[k]] = with_measures(score, task, belief[:, 0], truth)
    best = max(
        (e for e in bundle.single_experts if e.name in experts),
        key=lambda expert: expert.solo_quality,
    )

    parts = map(examples.evidence.take, chunks(len(rows), examples.evidence.numbers_per_row))
    belief = np.concatenate([task.believe(task.vote(part), part, np.zeros(0)) for part in parts])
    belief = task.as_given(belief) if isinstance(task, ClassificationTask) else belief
    quality = np.where(
        examples.evidence.answerable, task.quality(belief, examples.truth), task.worst
    )
    vote = Score.of_rows(
        quality, (rows.charge * examples.asked).sum(1), examples.asked.sum(1), rows.turns
    )
    return experts, best.name, with_measures(vote, task, belief[:, 0], examples.truth)


def with_measures(score: Score, task: Task, values: Floats, truth: Array) -> Score:
    if not isinstance(task, RegressionTask):
        return score
    return replace(score, measures=regression_measures(values, truth) | score.measures)
