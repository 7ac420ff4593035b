"""Quality against cost as training measured them: the table that `foe train` ends with.

Each row's quality comes from models that did not train on it. Who is asked, and what that costs,
comes from the planner that serves, which pools those models and is surer than any of them.
"""

from collections.abc import Sequence
from dataclasses import fields, replace

import numpy as np

from foe_service.bundle.bundle import Bundle
from foe_service.core.policy import Policy
from foe_service.engine.policy_resolver import PolicyResolver
from foe_service.evaluation.notes import training_notes
from foe_service.evaluation.runs import (
    Answers,
    Asked,
    EvaluationRun,
    Usage,
    baselines,
    class_scores,
    qualities_by_column,
    replayed_score,
)
from foe_service.evaluation.scores import (
    Estimate,
    Evaluation,
    Score,
    errors_for_choice,
)
from frugal.calibration import Folds
from frugal.curve import Mix, aims
from frugal.planner import EVERYONE
from frugal.replay import Outcomes, Priced
from fuser.arrays import Floats, Ints
from fuser.fuser import CrossFit

# The fusers that lost, and the curve's other points, count as so many independent rivals.
RIVAL_FUSERS = 2


def cross_validate(
    bundle: Bundle, domains: Sequence[str | None] = (), policy: Policy | None = None
) -> EvaluationRun:
    """Measure a policy's aim, or else the default. Its limits are left out."""
    policy, config = (policy or Policy.of()).aim, bundle.own_config()
    resolver = PolicyResolver(bundle, config)
    curve, mix, task = resolver.curve, resolver.mix(policy), bundle.task
    rows = resolver.cost_model.apply(bundle.measured)
    both = bundle.folds.replay(rows, aims([*mix.points, curve.everyone]))
    outcomes = _shared_out(both, mix, by=both.quality)
    answers = _answers(bundle, rows, outcomes)
    usage = _usage(bundle.folds, resolver.cost_model.apply(bundle.trained), mix)

    alone = qualities_by_column(task, rows).T
    errors = errors_for_choice(np.vstack([alone, both.quality]), RIVAL_FUSERS)
    factor = _widening(answers.quality, errors)
    experts, best, vote = baselines(bundle, rows)
    if best != bundle.training["reference"]:
        own_rows = alone[bundle.columns.index(best)]
        widening = _widening(own_rows[~np.isnan(own_rows)], errors_for_choice(alone))
        experts[best] = experts[best].widened(widening)
    everyone = replace(replayed_score(task, rows, both, -1), cost=curve.everyone.cost)
    own = replace(replayed_score(task, rows, outcomes, 0), cost=mix.mean.cost)
    evaluation = Evaluation(
        len(rows),
        bundle.truth.name,
        experts,
        best,
        vote,
        all=everyone.widened(_widening(both.quality[-1], errors)),
        policy=replace(own, calls=float(usage.made.sum(1).mean())).widened(factor),
        policy_name=policy.name,
        curve=[Score.of_point(point).widened(factor) for point in curve.frontier],
        reference=bundle.training["reference"],
        notes=training_notes(bundle, rows),
        currency=config.settings.currency,
        classes=class_scores(task, rows, answers),
    )
    terms = bundle.folds, config, curve
    return EvaluationRun(evaluation, policy, bundle, rows, domains, answers, usage, *terms)


def _widening(quality: Floats, errors: float) -> float:
    """Return how much wider the interval of a chosen way of answering is than a plain one."""
    plain = Estimate.of_quality(quality).margin
    return max(Estimate.of_promise(quality, errors).margin / plain, 1) if plain else 1


def _shared_out(outcomes: Outcomes, mix: Mix, by: Floats) -> Outcomes:
    """Give each row one of a mix's points, so that the mean of this measure is that of the mix."""
    rows = np.arange(by.shape[1])
    point = np.zeros(len(rows), int)
    point[np.argsort(by[len(mix.points) - 1] - by[0], kind="stable")] = np.diff(
        np.floor(np.arange(len(rows) + 1) * mix.share + 0.5)
    )
    return Outcomes(
        *(getattr(outcomes, table.name)[None, point, rows] for table in fields(outcomes))
    )


def _answers(bundle: Bundle, rows: Priced, outcomes: Outcomes) -> Answers:
    every, made = np.arange(len(rows)), outcomes.turns[0] > 0
    crossfit = CrossFit(rows.examples, tuple(planner.fuser for planner in bundle.folds.planners))
    cut = rows.examples.cut(every, outcomes.levels[0])
    return Answers(
        answered=(rows.examples.evidence.seen & made & ~cut).any(1),
        belief=crossfit.belief(every, made, cut),
        quality=outcomes.quality[0],
        cost=outcomes.cost[0],
        made=made,
        abstained=np.zeros(len(rows), bool),
    )


def _usage(folds: Folds, rows: Priced, mix: Mix) -> Usage:
    """Replay the planner that serves.

    It has seen these rows, while a fold's has learnt from fewer. Fresh rows may cost what either
    says, so the interval of the cost spans both.
    """
    planners = folds.serving
    both = planners.replay(rows, aims(mix.points))
    outcomes = _shared_out(both, mix, by=both.cost)
    turns, cost = outcomes.turns[0], outcomes.cost[0]
    is_everyone = mix.cheaper.cost_weight == EVERYONE
    paths = [None if is_everyone else _in_order(row) for row in turns]
    by_folds = both if planners is folds else folds.replay(rows, aims(mix.points))
    gap = abs(_shared_out(by_folds, mix, by=by_folds.cost).cost.mean() - cost.mean())
    noise = Estimate.of_promise(cost).within(rows.turns, cost).margin if np.ptp(cost) else 0
    mean_cost = Estimate(mix.mean.cost, noise + float(gap))
    return Usage(planners, rows, paths, turns > 0, outcomes.levels[0], cost, mean_cost)


def _in_order(turns: Ints) -> Asked:
    return tuple(sorted(np.flatnonzero(turns).tolist(), key=turns.item))
