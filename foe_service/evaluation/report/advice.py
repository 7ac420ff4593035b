"""The setting to send, how it compares with the baseline, and what other budgets would give."""

from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np

from foe_service.core.policy import Policy
from foe_service.evaluation.cross_validation import cross_validate
from foe_service.evaluation.report.calls import commonest_paths
from foe_service.evaluation.report.units import budget
from foe_service.evaluation.runs import EvaluationRun, qualities_by_column
from foe_service.evaluation.scores import MIN_TO_COMPARE, Estimate, Z
from frugal.curve import DEFAULT_SLACK

NEARLY = 0.95  # a share of the cost that is no saving, or of the requests that is all of them
BUDGETS = 4  # in the table, besides the setting's own and the one that matches the baseline


@dataclass(frozen=True)
class Verdict:
    """The policy against the reference or best single expert, on the rows with its output."""

    kind: Literal["better", "cheaper", "trade", "no help", "too few"]
    rows: int
    gain: Estimate
    cost_share: Estimate | None  # None where that expert is free
    sole_expert: str | None  # the one expert that the policy comes down to, if it does

    @classmethod
    def of(cls, run: EvaluationRun) -> Self:
        best = qualities_by_column(run.bundle.task, run.rows)[:, run.baseline_column]
        rows = np.flatnonzero(~np.isnan(best))
        quality, turns = run.answers.quality[rows], run.rows.turns.take(rows)
        gain = Estimate.of_gain(quality, best[rows]).within(turns, quality - best[rows])
        share, commonest = _cost_share(run), commonest_paths(run)[0]
        saves = share is not None and share.mean < NEARLY and share.high < 1
        sole_expert = commonest.sole_expert if commonest.share >= NEARLY else None
        verdict = cls("no help", len(rows), gain, share, sole_expert)
        if len(rows) < MIN_TO_COMPARE:
            return replace(verdict, kind="too few")
        if saves and gain.high < 0:
            return replace(verdict, kind="trade")
        if sole_expert or run.rows.examples.asked.any(0).sum() == 1:
            return verdict
        if gain.low > 0:
            return replace(verdict, kind="better")
        return replace(verdict, kind="cheaper") if saves else verdict


@dataclass(frozen=True)
class Budget:
    """A line of the table of budgets."""

    budget: str  # as it is to be typed
    quality: Estimate
    cost: float
    is_own: bool  # the report describes it
    matches: bool  # it is the least that nears the baseline's quality in training


def advised(run: EvaluationRun) -> EvaluationRun:
    """Return training's run under the setting to send.

    That is the default, unless it gains nothing and a budget matches the baseline for less.
    """
    if run.policy != Policy.of() or Verdict.of(run).kind == "better":
        return run
    ceiling, price = _matching_cost(run), _baseline_price(run)
    if ceiling is None and run.curve.default.cost >= NEARLY * price:
        ceiling = max(price, run.curve.frontier[0].cost)
    if ceiling is None:
        return run
    return cross_validate(run.bundle, run.domains, Policy.of(budget=float(budget(ceiling))))


def budgets(run: EvaluationRun) -> list[Budget]:
    """List budgets from the cheapest plan to the best. Each mixes two points of the curve."""
    planned, matching = [point.cost for point in run.curve.frontier], _matching_cost(run)
    costs = [*np.linspace(planned[0] ** 0.5, planned[-1] ** 0.5, BUDGETS) ** 2, matching]
    typed = {float(budget(cost)) for cost in costs if cost is not None}
    own = run.policy.budget if run.policy == run.policy.aim else None
    measured = np.array([(s.quality, Z * s.error, s.cost) for s in run.evaluation.curve]).T

    def line(amount: float) -> Budget:
        quality, margin, cost = (float(np.interp(amount, planned, each)) for each in measured)
        if amount == own:
            score = run.evaluation.policy
            quality, margin, cost = score.quality, Z * score.error, score.cost
        matches = matching is not None and amount == float(budget(matching))
        return Budget(
            np.format_float_positional(amount, trim="-"),
            Estimate(quality, margin),
            cost,
            amount == own,
            matches,
        )

    return list(map(line, sorted(typed if own is None else typed | {own})))


def _matching_cost(run: EvaluationRun) -> float | None:
    """Find the cost at which training's curve nears the baseline's quality, if it is a saving."""
    profile = next(e for e in run.bundle.experts if e.name == run.evaluation.baseline)
    enough = profile.solo_quality - DEFAULT_SLACK * abs(profile.solo_quality)
    frontier = run.curve.frontier
    place = next((k for k, point in enumerate(frontier) if point.quality >= enough), None)
    if place is None:
        return None
    ends = frontier[max(place - 1, 0) : place + 1]
    cost = float(np.interp(enough, [p.quality for p in ends], [p.cost for p in ends]))
    return cost if cost < NEARLY * min(_baseline_price(run), run.curve.default.cost) else None


def _cost_share(run: EvaluationRun) -> Estimate | None:
    """Estimate the policy's cost as a share of the baseline's."""
    usage, price = run.usage, run.evaluation.baseline_score.cost
    asked = usage.rows.examples.asked[:, run.baseline_column]
    if not price:
        return None
    paired = Estimate.of_ratio(usage.cost[asked], usage.rows.charge[asked, run.baseline_column])
    # Rows that are dear for one are dear for the other, so the ratio is surer than either cost.
    doubt = usage.mean_cost.margin / (Estimate.of(usage.cost).margin or 1)
    return Estimate(usage.mean_cost.mean / price, paired.margin * max(doubt, 1))


def _baseline_price(run: EvaluationRun) -> float:
    """Return the baseline's cost in training, since budgets are met from training's costs."""
    alone = (point.cost for point in run.curve.singles if point.first_expert == run.baseline_column)
    return next(alone, run.evaluation.baseline_score.cost)
