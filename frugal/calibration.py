"""Measuring the curve for a given pool and prices. Nothing is trained here.

The curve comes from training rows, each replayed by the planner of the fold that left it out. The
planner that serves pools those folds, and is measured on held-out rows. Those trained no model and
have no say in the cost weights, which is what gives `tolerance` its guarantee.
"""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import pairwise
from typing import Self

import numpy as np

from frugal.curve import Curve, Point
from frugal.planner import EVERYONE, PLANNED, Planner
from frugal.replay import Outcomes, Priced, cost_without_gaps, replay
from fuser.arrays import Bools, Floats, Ints, standard_errors
from fuser.scorers.simple import solo_qualities
from fuser.tasks.base import Task

POINTS = 24
MAX_GAP = 3  # the factor between neighbouring cost weights, but for the two ends
PILOT_ROWS = 200
MAX_SCALE = 3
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
        quality_gaps: Floats = np.zeros((len(cost_weights), 0))
        if len(held_out):
            served = replay(folds.pooled, held_out, cost_weights)
            ideal = served.quality[-1] if labels.ideal is None else labels.ideal
            quality_gaps = ideal - served.quality
            # Only what is spent beyond the cheapest call can change, so that is what is scaled.
            unpooled, least = folds.replay(held_out, cost_weights).cost, trained.least_cost
            beyond = (unpooled - held_out.least_cost).mean(1)
            scale = 1 + _cost_of_pooling(served.cost - unpooled) / np.maximum(beyond, 1e-300)
            extra = (outcomes.cost - least) * scale.clip(0, MAX_SCALE)[:, None]
            outcomes = replace(outcomes, cost=least + extra)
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
        return standard_errors((own.quality - alone.quality[best])[:, : labels.all]) > CLEAR_LEAD

    def tested(weights: Floats, own: Outcomes, gains: Bools) -> list[Point]:
        justified = gains | (own.cost.mean(1) <= alone.cost[best].mean() * (1 + 1e-9))
        pairs = zip(curve_of(weights, own, labels.fair).points, justified.tolist(), strict=True)
        return [replace(point, justified=is_so) for point, is_so in pairs]

    singles = zip(tested(highest, alone, leads(alone)), first_experts.tolist(), strict=True)
    points = tuple(tested(cost_weights, outcomes, in_company(leads(outcomes))))
    return Curve(points, tuple(replace(point, first_expert=k) for point, k in singles))


def in_company(passes: Bools) -> Bools:
    """Neighbours on the curve are much alike, so a point that passes alone has been lucky.

    The last one asks everyone, and may be the only plan that fuses.
    """
    around = np.concatenate([[False], passes, [True]])
    return passes & (around[:-2] | around[2:])


def _cost_of_pooling(differences: Floats) -> Floats:
    """The pooled planner is surer than its folds, so at one cost weight it may spend less. This
    is the mean of [points, rows] paired differences, shrunk to zero where it could be noise."""
    mean = differences.mean(1)
    noise = differences.var(1) / differences.shape[1]
    return mean * np.maximum(0, 1 - noise / (mean * mean + 1e-300))


def curve_of(cost_weights: Floats, outcomes: Outcomes, measured: int | None = None) -> Curve:
    quality = outcomes.quality[:, :measured]
    # Two right answers and two wrong ones are added, so that a flawless few still have an error.
    extremes = np.tile([0, 0, 1, 1] if np.isin(quality, (0, 1)).all() else [], (len(quality), 1))
    padded = np.hstack([quality, extremes])
    errors = padded.std(1) / np.sqrt(padded.shape[1])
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
