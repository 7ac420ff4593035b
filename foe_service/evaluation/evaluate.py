"""`foe eval`: quality against cost on fresh rows, through the request loop."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

import numpy as np

from foe_service.bundle.bundle import Bundle, Truth
from foe_service.config.loader import Config
from foe_service.core.policy import Policy
from foe_service.data.abilities import able_for
from foe_service.data.conversations import in_conversations, turns_of
from foe_service.data.records import Record
from foe_service.engine.engine import Engine
from foe_service.engine.files import FileRun
from foe_service.engine.request import Result
from foe_service.engine.trained import TrainedRoute
from foe_service.evaluation.notes import gap_notes
from foe_service.evaluation.runs import (
    Answers,
    Asked,
    EvaluationRun,
    Usage,
    baselines,
    class_scores,
    replayed_score,
    with_measures,
)
from foe_service.evaluation.scores import (
    Estimate,
    Evaluation,
    Score,
)
from foe_service.training.targets import labelled
from foe_service.training.truth import choose_truth, with_truth
from frugal.calibration import Folds, curve_of
from frugal.curve import aims
from frugal.replay import Priced, replay
from fuser.tasks.base import Task
from fuser.tasks.parts import PartsTask
from fuser.tasks.regression import RegressionTask

log = logging.getLogger(__name__)


async def evaluate(
    route: TrainedRoute, records: Sequence[Record], policy: Policy, truth: Truth | None = None
) -> EvaluationRun:
    """Replay the records under a policy, and beside that each expert alone and the whole curve."""
    bundle, resolver, config = route.bundle, route.resolver, route.config
    truth = truth or _truth_for(bundle, config, records)
    records = with_truth(truth, config, records)
    route.check_records(records, policy)
    records = _fully_scored(records, config, bundle, truth)
    records = [records[row] for rows in in_conversations(turns_of(records)) for row in rows]
    rows = resolver.cost_model.apply(bundle.encode(records, route.encoder))
    bundle = bundle.judging(rows.examples.truth)
    able = dict(zip(config.calls, able_for(config, records).T, strict=True))
    unable = np.zeros(len(records), bool)
    rows = replace(
        rows, missing=rows.missing & np.array([able.get(n, unable) for n in bundle.columns]).T
    )
    if not rows.examples.asked[:, : -1 if bundle.student else None].any():
        names = ", ".join(expert.name for expert in bundle.users_experts)
        raise records[0].error(f"no row has an output of {names}")
    wanted = aims([*resolver.curve.frontier, resolver.curve.everyone])
    outcomes = replay(bundle.folds.pooled, rows, wanted)
    served = await FileRun(Engine(route), records, policy).answer_all()
    usage = _usage(Folds((bundle.folds.pooled,)), rows, served)
    answers = _answers(bundle.task, usage, served)
    evaluation = Evaluation(
        len(rows),
        truth.name,
        *baselines(bundle, rows),
        all=replayed_score(bundle.task, rows, outcomes, -1),
        policy=_served(bundle.task, rows, answers, served),
        policy_name=policy.name,
        curve=[
            Score.of_point(point)
            for point in curve_of(wanted.cost_weights, outcomes, rows.turns).points[:-1]
        ],
        reference=config.reference,
        classes=class_scores(bundle.task, rows, answers),
        notes=[*gap_notes(bundle, rows), *_abstention_notes(bundle.task, served)],
        currency=config.settings.currency,
    )
    domains, terms = [record.domain for record in records], (usage.planners, config, resolver.curve)
    return EvaluationRun(evaluation, policy, bundle, rows, domains, answers, usage, *terms)


def _truth_for(bundle: Bundle, config: Config, records: Sequence[Record]) -> Truth:
    """Choose by what the records hold, but measure labelled texts as training did."""
    if not (bundle.truth.by_reference or config.settings.metric):
        as_trained = choose_truth(bundle.truth.applied_to(config), records)
        if not as_trained.by_reference:
            return as_trained
    return choose_truth(config, records)


def _fully_scored(
    records: Sequence[Record], config: Config, bundle: Bundle, truth: Truth
) -> list[Record]:
    """Return the labelled rows, but for those that might be answered with an unscored text."""
    pairs = zip(labelled(records, config, bundle.columns, truth), records, strict=True)
    known = config.calls.keys()
    whole = [row for row, raw in pairs if known & set(raw.outputs or ()) <= set(row.outputs or ())]
    if not whole:
        raise records[0].error("every row has an output without a `score`, so none can be judged")
    if len(whole) < len(records):
        log.warning("%d rows are left out for it", len(records) - len(whole))
    return whole


def _usage(planners: Folds, rows: Priced, served: Sequence[Result]) -> Usage:
    calls = served[0].state.terms.calls
    made, levels = np.zeros(rows.price.shape, bool), np.zeros(rows.price.shape, int)
    paths: list[Asked] = []
    for row, result in enumerate(served):
        path = tuple(calls.column(attempt.call) for attempt in result.state.attempts)
        paths.append(None if result.decision.stop == "all" else path)
        made[row, list(path)] = True
        for attempt in result.state.attempts:
            if attempt.call.token_cap:
                levels[row, calls.column(attempt.call)] = calls.level(attempt.call)
    cost = np.array([result.cost for result in served])
    return Usage(
        planners, rows, paths, made, levels, cost, Estimate.of(cost).within(rows.turns, cost)
    )


def _answers(task: Task, usage: Usage, served: Sequence[Result]) -> Answers:
    answered = np.array([bool(result.state.outputs) for result in served])
    belief = np.stack([result.decision.belief for result in served])
    quality = np.where(answered, task.quality(belief, usage.rows.examples.truth), task.worst)
    abstained = np.array([result.abstained for result in served])
    return Answers(answered, belief, quality, usage.cost, usage.made, abstained)


def _served(task: Task, rows: Priced, answers: Answers, served: Sequence[Result]) -> Score:
    belief, truth = answers.belief, rows.examples.truth
    calls = [len(c.state.attempts) for c in served]
    score = Score.of_rows(answers.quality, answers.cost, calls, rows.turns)
    if served[0].state.request.policy.min_accuracy is not None:
        given = answers.answered & ~answers.abstained
        quality = 1.0 * (answers.quality[given] == 1) if given.any() else np.zeros(1)
        own = Score.of_rows(quality, answers.cost, 0, rows.turns.take(given))
        return replace(score, quality=own.quality, error=own.error, answered=float(given.mean()))
    if isinstance(task, RegressionTask):
        score.measures["coverage"] = float(np.mean(abs(belief[:, 0] - truth) <= belief[:, 1]))
    return with_measures(score, task, belief[:, 0], truth)


def _abstention_notes(task: Task, served: Sequence[Result]) -> list[str]:
    unanswerable = ("; ".join(c.notes) for c in served if c.state.terms.threshold == np.inf)
    notes = [f"{note[0].upper()}{note[1:]}." for note in islice(filter(None, unanswerable), 1)]
    if isinstance(task, PartsTask) and served[0].state.request.policy.min_accuracy is not None:
        notes.append("The policy's figure is the share of its answers that are wholly right.")
    return notes
