"""The setting to send, and what other budgets would give."""

from dataclasses import dataclass, replace

import numpy as np

from foe_service.evaluation.evaluate import EvaluationRun
from foe_service.evaluation.report.units import budget
from foe_service.evaluation.scores import Estimate, Z
from frugal.curve import DEFAULT_SLACK, aims
from fuser.arrays import Floats

NEARLY = 0.95  # a share of the cost that is no saving, or of the requests that is all of them
BUDGETS = 4  # in the table, besides the one that matches the baseline


@dataclass(frozen=True)
class Setting:
    """What a request gets with a budget, or with no setting at all."""

    budget: str | None  # as it is to be typed
    quality: Estimate
    cost: Estimate
    share: Estimate | None  # of the baseline's cost; None where that is free


@dataclass(frozen=True)
class Budget:
    """A line of the table of budgets."""

    budget: str
    quality: Estimate
    cost: float


def advised(run: EvaluationRun, default_gains: bool) -> Setting:
    """Advise the default, unless it gains nothing and a budget matches the baseline for less."""
    default = run.curve.default
    price = _baseline_price(run)
    ceiling = None if default_gains else matching_cost(run)
    if ceiling is None and not default_gains and default.cost >= NEARLY * price:
        ceiling = max(price, run.curve.frontier[0].cost)
    return _measured(run, None if ceiling is None else budget(ceiling))


def matching_cost(run: EvaluationRun) -> float | None:
    """Find the cost at which training's curve nears the baseline's quality, if it is a saving."""
    profile = next(e for e in run.bundle.experts if e.name == run.evaluation.baseline)
    enough = profile.solo_quality - DEFAULT_SLACK * abs(profile.solo_quality)
    most = NEARLY * min(_baseline_price(run), run.curve.default.cost)
    return next((p.cost for p in run.curve.frontier if p.quality >= enough and p.cost < most), None)


def budgets(run: EvaluationRun, advice: Setting | None) -> list[Budget]:
    """List budgets from the cheapest plan to the best. Each mixes two points of the curve."""
    planned = [point.cost for point in run.curve.frontier]
    costs = [*np.linspace(planned[0] ** 0.5, planned[-1] ** 0.5, BUDGETS) ** 2, matching_cost(run)]
    typed = {budget(cost) for cost in costs if cost is not None}
    measured = np.array([(s.quality, Z * s.error, s.cost) for s in run.evaluation.curve]).T

    def line(text: str) -> Budget:
        if advice and text == advice.budget:
            return Budget(text, advice.quality, advice.cost.mean)
        quality, margin, cost = (float(np.interp(float(text), planned, own)) for own in measured)
        return Budget(text, Estimate(quality, margin), cost)

    typed |= {advice.budget} if advice and advice.budget else set()
    return list(map(line, sorted(typed, key=float)))


def cost_share(run: EvaluationRun, cost: Floats, mean: float) -> Estimate | None:
    """Estimate the cost as a share of the baseline's. `mean` may be training's, over more rows."""
    column = run.bundle.columns.index(run.evaluation.baseline)
    asked, price = run.rows.examples.asked[:, column], run.evaluation.baseline_score.cost
    if not price:
        return None
    return replace(
        Estimate.of_ratio(cost[asked], run.rows.charge[asked, column]), mean=mean / price
    )


def _baseline_price(run: EvaluationRun) -> float:
    """Return the baseline's cost in training, since budgets are met from training's costs."""
    column = run.bundle.columns.index(run.evaluation.baseline)
    alone = (point.cost for point in run.curve.singles if point.first_expert == column)
    return next(alone, run.evaluation.baseline_score.cost)


def _measured(run: EvaluationRun, typed: str | None) -> Setting:
    quality, cost, mean_cost = run.answers.quality, run.answers.cost, run.evaluation.policy.cost
    if typed is not None:
        cheaper, costlier, share = run.curve.around(float(typed))
        outcomes = run.folds.replay(run.rows, aims([cheaper, costlier]))
        draws = np.random.default_rng(0).random(len(cost)) if run.draws is None else run.draws
        served = (draws < share).astype(int), np.arange(len(cost))
        quality, cost = outcomes.quality[served], outcomes.cost[served]
        planned = cheaper.cost + share * (costlier.cost - cheaper.cost)
        mean_cost = planned if run.draws is None else float(cost.mean())
    spent = replace(Estimate.of(cost), mean=mean_cost).within(run.rows.turns, cost)
    reached = Estimate.of_quality(quality).within(run.rows.turns, quality)
    return Setting(typed, reached, spent, cost_share(run, cost, mean_cost))
