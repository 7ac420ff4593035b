"""All that a report says, as plain data. No wording or drawing is done here."""

from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np

from experts.chat.common import without
from experts.core.tasks import TASKS, TaskKind
from foe_service.bundle.bundle import TrainingSummary
from foe_service.config.loader import STUDENT
from foe_service.evaluation.evaluate import DEFAULT_POLICY, EvaluationRun
from foe_service.evaluation.report.advice import (
    NEARLY,
    Budget,
    Setting,
    advised,
    budgets,
    cost_share,
    matching_cost,
)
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
    calls_made,
    capping,
    columns_of,
    commonest_paths,
    sample_uses,
    student_use,
)
from foe_service.evaluation.report.dropping import Dropping, try_dropping
from foe_service.evaluation.scores import MIN_TO_COMPARE, Estimate, Evaluation
from fuser.arrays import Bools, Floats
from fuser.tasks.classification import ClassificationTask
from fuser.tasks.multilabel import MultilabelTask
from fuser.tasks.regression import RegressionTask


@dataclass(frozen=True)
class Verdict:
    """The policy against the reference or best single expert, on the rows with its output."""

    kind: Literal["better", "cheaper", "trade", "no help", "too few"]
    rows: int
    gain: Estimate
    cost_share: Estimate | None  # None where that expert is free
    sole_expert: str | None  # the one expert that the policy comes down to, if it does
    matching_cost: float | None  # where the curve nears that expert's quality, if that is a saving


@dataclass(frozen=True)
class Findings:
    """The contents of each section of a report."""

    task: TaskKind
    training: TrainingSummary
    evaluation: Evaluation
    verdict: Verdict
    advice: Setting | None  # None where a policy was given
    budgets: list[Budget]
    oracle: Estimate | None
    asked: dict[str, float]  # the share of requests that each expert gets; the best expert first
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
        alone, paths, made = _alone(run), commonest_paths(run), calls_made(run)
        asked = _asked(run, made)
        ranked = list(asked)
        verdict = _verdict(run, alone, paths[0])
        is_default = run.evaluation.policy_name == DEFAULT_POLICY
        advice = advised(run, verdict.kind == "better") if is_default else None
        return cls(
            task=TASKS[run.bundle.settings["task"]],
            training=run.bundle.training,
            evaluation=run.evaluation,
            verdict=verdict,
            advice=advice,
            budgets=budgets(run, advice),
            oracle=_oracle(run, alone),
            asked=asked,
            skills=skills(plain := _unweighted(run), _alone(plain), ranked),
            paths=paths,
            student=student_use(run, made),
            capping=capping(run, made, alone, ranked),
            samples=sample_uses(run, made, ranked),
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


def _alone(run: EvaluationRun) -> Floats:
    """Score each sample's own answer, as [rows, columns], with NaN where it was not asked."""
    task, examples = run.bundle.task, run.rows.examples
    beliefs = (task.alone(examples.evidence, k) for k in range(examples.evidence.experts))
    quality = np.stack([task.quality(belief, examples.truth) for belief in beliefs], axis=1)
    return np.where(examples.asked, quality, np.nan)


def _verdict(run: EvaluationRun, alone: Floats, commonest: QueryPath) -> Verdict:
    evaluation = run.evaluation
    best = alone[:, run.bundle.columns.index(evaluation.baseline)]
    rows = np.flatnonzero(~np.isnan(best))
    quality, turns = run.answers.quality[rows], run.rows.turns.take(rows)
    gain = Estimate.of_gain(quality, best[rows]).within(turns, quality - best[rows])
    share = cost_share(run, run.answers.cost, evaluation.policy.cost)
    saves = share is not None and share.mean < NEARLY and share.high < 1
    sole_expert = commonest.sole_expert if commonest.share >= NEARLY else None
    verdict = Verdict("no help", len(rows), gain, share, sole_expert, matching_cost(run))
    if len(rows) < MIN_TO_COMPARE:
        return replace(verdict, kind="too few", matching_cost=None)
    if saves and gain.high < 0:
        return replace(verdict, kind="trade")
    if sole_expert or _outputs(run) == 1:
        return verdict
    if gain.low > 0:
        return replace(verdict, kind="better")
    return replace(verdict, kind="cheaper") if saves else verdict


def _outputs(run: EvaluationRun) -> int:
    """Count the outputs that there are to fuse. A lone expert has several if it has samples."""
    return int(run.rows.examples.asked.any(0).sum())


def _oracle(run: EvaluationRun, alone: Floats) -> Estimate | None:
    """Score the best output of each row, in hindsight.

    None where guessing would do about as well: one of many numbers is bound to be near, and one of
    many labels to be right.
    """
    task = run.bundle.task
    outputs = _outputs(run)
    if outputs == 1 or isinstance(task, RegressionTask):
        return None
    if isinstance(task, ClassificationTask):
        miss = 1 - 1 / len(np.unique(run.rows.examples.truth))
        if miss**outputs < 0.1:
            return None
    return Estimate.of_quality(np.nan_to_num(alone, nan=task.worst).max(1))


def _asked(run: EvaluationRun, made: Bools) -> dict[str, float]:
    experts = run.evaluation.experts
    ranked = sorted(experts, key=lambda name: -experts[name].quality)
    return {name: float(made[:, columns_of(run, name)].any(1).mean()) for name in ranked}
