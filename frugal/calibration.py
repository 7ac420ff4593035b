"""Measuring the curve for a given pool and prices. Nothing is trained here.

The curve's quality comes from training rows, each replayed by the planner of the fold that left it
out. The planner that serves pools those folds, and the curve's costs are its own. It is certified
on held-out rows. Those trained no model and have no say in the cost weights, which is what gives
`tolerance` its guarantee.
"""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import pairwise
from typing import Self

import numpy as np

from frugal.conversations import Turns
from frugal.curve import Curve, Point
from frugal.forecasters.knn import Knn
from frugal.planner import EVERYONE, PLANNED, Planner
from frugal.replay import Outcomes, Priced, cost_without_gaps, replay
from fuser.arrays import Bools, Floats, Ints
from fuser.scorers.neighbours import Neighbours
from fuser.scorers.simple import solo_qualities
from fuser.tasks.base import Task

POINTS = 24
MAX_GAP = 3  # the factor between neighbouring cost weights, but for the two ends
PILOT_ROWS = 200
MAX_POOLED = 4000  # rows on which the planner that serves is priced
# Standard errors of the paired difference from the best single expert. Two would let noise
# through too often, since many points are tested.
CLEAR_LEAD = 2.5


@dataclass(frozen=True)
class Folds:
    """The planner of each fold. Training row i is in fold i % len(planners)."""

    planners: tuple[Planner, ...]

    @property
    def task(self) -> Task:
        return self.pooled.fuser.task

    @cached_property
    def pooled(self) -> Planner:
        first = self.planners[0]
        scorer = type(first.fuser.scorer).pooled([p.fuser.scorer for p in self.planners])
        forecaster = type(first.forecaster).pooled([p.forecaster for p in self.planners])
        return Planner(replace(first.fuser, scorer=scorer), forecaster)

    def replay(
        self,
        rows: Priced,
        cost_weights: Floats,
        first_experts: Ints | None = None,
        max_cost: float | None = None,
    ) -> Outcomes:
        folds = len(self.planners)
        own = [np.arange(fold, len(rows), folds) for fold in range(folds)]
        parts = [
            replay(p, rows.take(i), cost_weights, first_experts, max_cost)
            for p, i in zip(self.planners, own, strict=True)
        ]
        return Outcomes.joined(parts, order=np.concatenate(own).argsort())

    def replay_as_live(
        self, rows: Priced, cost_weights: Floats, first_experts: Ints | None = None
    ) -> Outcomes:
        """With costs that allow for the calls that the records lack."""
        run = partial(self.replay, cost_weights=cost_weights, first_experts=first_experts)
        outcomes = run(rows)
        return replace(outcomes, cost=cost_without_gaps(run, rows, outcomes.cost))


@dataclass(frozen=True)
class LabelledRows:
    """How many of the trained rows, from the first on, have a label to be judged by."""

    fair: int  # picked at random, and so fit to measure quality on
    all: int  # with those picked for being hard, on which a gain is still a gain
    ideal: float | None  # the quality that can be had on every row, as by asking the reference


@dataclass(frozen=True)
class OperatingPoints:
    """The curve, and what `tolerance` needs to certify its points."""

    curve: Curve
    # [points, held-out rows]: each point's quality short of asking everyone, or of the ideal.
    quality_gaps: Floats

    @classmethod
    def measure(cls, folds: Folds, trained: Priced, held_out: Priced, labels: LabelledRows) -> Self:
        """Cost is measured on all the trained rows, with or without a label."""
        cost_weights = _choose_cost_weights(folds, trained)
        outcomes = folds.replay_as_live(trained, cost_weights)
        if not _remembers_rows(folds.pooled):
            outcomes = _as_served(folds, trained, cost_weights, outcomes)
        quality_gaps: Floats = np.zeros((len(cost_weights), 0))
        if len(held_out):
            served = replay(folds.pooled, held_out, cost_weights)
            ideal = served.quality[-1] if labels.ideal is None else labels.ideal
            quality_gaps = (ideal - served.quality)[:, held_out.turns.independent()]
        return cls(_beside_singles(folds, trained, labels, cost_weights, outcomes), quality_gaps)


def _beside_singles(
    folds: Folds, trained: Priced, labels: LabelledRows, cost_weights: Floats, outcomes: Outcomes
) -> Curve:
    """The curve, with each expert alone, and with every point tested against the best of those."""
    examples = trained.examples.take(slice(labels.all))
    known = examples.asked.sum(0)[None] > 0
    first_experts = np.flatnonzero(known & (examples.evidence.roster.places(known) == 0))
    best = solo_qualities(folds.task, examples)[first_experts].argmax()
    if not folds.planners[0].forecaster.starts_with_anyone:  # then it starts with the best
        first_experts, best = np.array([PLANNED]), np.intp(0)
    highest = np.full(len(first_experts), cost_weights[0])
    alone = folds.replay_as_live(trained, highest, first_experts)

    def leads(own: Outcomes) -> Bools:
        turns = trained.turns.take(slice(labels.all))
        gains = (own.quality - alone.quality[best])[:, : labels.all]
        return turns.standard_errors(gains) > CLEAR_LEAD

    def tested(weights: Floats, own: Outcomes, gains: Bools) -> list[Point]:
        justified = gains | (own.cost.mean(1) <= alone.cost[best].mean() * (1 + 1e-9))
        curve = curve_of(weights, own, trained.turns, labels.fair)
        each = zip(curve.points, justified.tolist(), _if_skipped(trained, own), strict=True)
        return [replace(point, justified=is_so, if_skipped=more) for point, is_so, more in each]

    singles = zip(tested(highest, alone, leads(alone)), first_experts.tolist(), strict=True)
    points = tuple(tested(cost_weights, outcomes, in_company(leads(outcomes))))
    return Curve(points, tuple(replace(point, first_expert=k) for point, k in singles))


def _if_skipped(rows: Priced, outcomes: Outcomes) -> list[tuple[float, ...]]:
    """For each point: each expert's mean surprise on the rows where it is not asked in full."""
    if rows.surprises is None:
        return [()] * len(outcomes.cost)
    skipped = rows.examples.asked & ((outcomes.turns == 0) | (outcomes.levels > 0))
    means = (rows.surprises * skipped).sum(1) / skipped.sum(1).clip(min=1)
    return list(map(tuple, means.tolist()))


def in_company(passes: Bools) -> Bools:
    """Neighbours on the curve are much alike, so a point that passes alone has been lucky.

    The last one asks everyone, and may be the only plan that fuses.
    """
    around = np.concatenate([[False], passes, [True]])
    return passes & (around[:-2] | around[2:])


def _as_served(folds: Folds, trained: Priced, cost_weights: Floats, outcomes: Outcomes) -> Outcomes:
    """Move the folds' costs to those of the pooled planner, which is surer than they are."""
    rows = trained.take(slice(MAX_POOLED))
    run = partial(replay, folds.pooled, cost_weights=cost_weights)
    served = cost_without_gaps(run, rows, run(rows).cost)
    difference = (served - outcomes.cost[:, :MAX_POOLED]).mean(1, keepdims=True)
    return replace(outcomes, cost=outcomes.cost + difference)


def _remembers_rows(planner: Planner) -> bool:
    """Return whether it would find a training row among its neighbours, and be too sure of it."""
    return isinstance(planner.fuser.scorer, Neighbours) or isinstance(planner.forecaster, Knn)


def curve_of(
    cost_weights: Floats, outcomes: Outcomes, turns: Turns, measured: int | None = None
) -> Curve:
    quality = outcomes.quality[:, :measured]
    # Two right answers and two wrong ones are added, so that a flawless few still have an error.
    extremes = np.tile([0, 0, 1, 1] if np.isin(quality, (0, 1)).all() else [], (len(quality), 1))
    padded = np.hstack([quality, extremes])
    errors = padded.std(1) / np.sqrt(padded.shape[1])
    errors *= turns.take(slice(measured)).widening(quality)
    columns = (cost_weights, outcomes.cost.mean(1), quality.mean(1), outcomes.calls.mean(1), errors)
    points = [Point(*values) for values in np.stack(columns, axis=1).tolist()]
    if quality.shape != outcomes.quality.shape:
        pairs = zip(points, outcomes.quality.mean(1).tolist(), strict=True)
        points = [replace(point, taught_quality=taught) for point, taught in pairs]
    return Curve(tuple(points))


def _choose_cost_weights(folds: Folds, trained: Priced) -> Floats:
    """Weights whose costs spread over the whole range, found on a few rows. EVERYONE is last."""
    prices = trained.price.mean(0)[trained.examples.asked.any(0)]
    paid = prices[prices > 0] if prices.any() else np.ones(1)
    # From a weight at which no gain repays the step between two prices, to one where any does.
    steps = np.diff(np.unique([0, *paid]))
    wide = np.geomspace(10 / max(steps.min(), paid.min() / 1000), 1e-5 / paid.max(), 64)
    pilot = slice(min(PILOT_ROWS, max(40, len(trained) // 4)))
    cost = folds.replay(trained.take(pilot), wide).cost.mean(1)
    # Even steps in the root of the cost: quality changes fastest where little is spent.
    progress = np.sqrt(np.maximum.accumulate(cost - cost[0])) + np.linspace(0, 1e-6, len(wide))
    chosen = np.interp(np.linspace(0, progress[-1], POINTS), progress, np.log(wide))
    # Where the cost stays flat over a wide range of weights, the best point may lie inside it.
    inside = [
        np.linspace(high, low, int((high - low) / np.log(MAX_GAP)) + 2)[1:-1]
        for high, low in pairwise(chosen[1:-1])
    ]
    return np.append(np.exp(np.sort(np.concatenate([chosen, *inside]))[::-1]), EVERYONE)
