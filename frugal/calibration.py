"""Measuring the curve for a given pool and prices. Nothing is trained here.

The curve's quality comes from training rows, each replayed by the planner of the fold that left it
out. The planner that serves pools those folds, and the curve's costs are its own. It is certified
on held-out rows. Those trained no model and have no say in the cost weights, which is what gives
`tolerance` its guarantee.
"""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import pairwise
from operator import attrgetter
from typing import Self

import numpy as np

from frugal.conversations import Turns
from frugal.curve import DEFAULT_SLACK, Aims, Curve, Point, aims
from frugal.forecasters.knn import Knn
from frugal.planner import EVERYONE, PLANNED, Planner
from frugal.replay import Outcomes, Priced, cost_without_gaps, replay
from fuser.arrays import Bools, Floats, Ints
from fuser.scorers.neighbours import Neighbours
from fuser.scorers.simple import qualities_alone, solo_qualities
from fuser.tasks.base import Examples, Task

POINTS = 24
MAX_GAP = 3  # the factor between neighbouring cost weights, but for the two ends
PILOT_ROWS = 200
MAX_POOLED = 4000  # rows on which the planner that serves is priced
# Standard errors of the paired difference from the best single expert. Two would let noise
# through too often, since many points are tested.
CLEAR_LEAD = 2.5
LIKELY_LEAD = 1.3  # for one test, and for money that the user has offered
SHOWN_GAIN = 1.5  # of one point over another, without which the default is the cheaper
SAME_COST = 0.05  # the share by which a default's cost may move, and it still be the same
MIN_SAVING, MAX_TRIED = (
    0.01,
    8,
)  # of the default's cost, and of the experts that it might go without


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
        if len(self.planners) == 1:
            return first
        scorer = type(first.fuser.scorer).pooled([p.fuser.scorer for p in self.planners])
        forecaster = type(first.forecaster).pooled([p.forecaster for p in self.planners])
        return Planner(replace(first.fuser, scorer=scorer), forecaster)

    @property
    def serving(self) -> "Folds":
        """What shows best whom the planner that serves would ask about rows like the trained ones.

        That is the pooled one, unless it would find a row among its neighbours, and be too sure.
        """
        pooled = self.pooled
        remembers = isinstance(pooled.fuser.scorer, Neighbours) or isinstance(
            pooled.forecaster, Knn
        )
        return self if remembers else Folds((pooled,))

    def replay(self, rows: Priced, aims: Aims, max_cost: float | None = None) -> Outcomes:
        folds = len(self.planners)
        own = [np.arange(fold, len(rows), folds) for fold in range(folds)]
        parts = [
            replay(p, rows.take(i), aims, max_cost) for p, i in zip(self.planners, own, strict=True)
        ]
        return Outcomes.joined(parts, order=np.concatenate(own).argsort())

    def replay_as_live(self, rows: Priced, aims: Aims) -> Outcomes:
        """With costs that allow for the calls that the records lack."""
        run = partial(self.replay, aims=aims)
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
    def measure(
        cls,
        folds: Folds,
        trained: Priced,
        held_out: Priced,
        labels: LabelledRows,
        before: Point | None = None,
    ) -> Self:
        """Cost is measured on all the trained rows, with or without a label.

        `before` is the default under other prices or experts.
        """
        cost_weights = _choose_cost_weights(folds, trained)
        planned = Aims.planned(cost_weights)
        outcomes = _as_served(folds, trained, planned)
        quality_gaps: Floats = np.zeros((len(cost_weights), 0))
        if len(held_out):
            served = replay(folds.pooled, held_out, planned)
            ideal = served.quality[-1] if labels.ideal is None else labels.ideal
            quality_gaps = (ideal - served.quality)[:, held_out.turns.independent()]
        curve = _beside_singles(folds, trained, labels, cost_weights, outcomes)
        chooser = _DefaultChooser(folds, trained, labels)
        default = (before and chooser.if_unchanged(before)) or chooser.thriftiest(curve, outcomes)
        return cls(
            curve if default is curve.default else replace(curve, chosen=default), quality_gaps
        )


@dataclass(frozen=True)
class _DefaultChooser:
    """Settles the default, which the noise in a curve would otherwise move far."""

    folds: Folds
    trained: Priced
    labels: LabelledRows

    def if_unchanged(self, before: Point) -> Point | None:
        """Return an earlier default as it now measures, unless the change has touched it."""
        now, _ = self._measured(before)
        is_alike = abs(now.cost - before.cost) <= SAME_COST * before.cost
        return now if is_alike and now.quality >= before.quality - before.error else None

    def thriftiest(self, curve: Curve, outcomes: Outcomes) -> Point:
        """Return the cheapest good point, less whatever it pays for that shows no gain.

        A lucky row or two may be all that a costlier point has over a cheaper one.
        """
        good = curve.default
        if good not in curve.points:  # it asks one expert alone
            return good
        standard = outcomes.quality[curve.points.index(good)]

        def is_as_good(quality: Floats) -> bool:
            gaps = standard - quality
            is_slight = gaps.mean() <= DEFAULT_SLACK * abs(good.height)
            return bool(is_slight and self.trained.turns.standard_errors(gaps) < SHOWN_GAIN)

        pairs = zip(curve.points, outcomes.quality, strict=True)
        alike = [point for point, quality in pairs if point.justified and is_as_good(quality)]
        point = min([good, *alike], key=attrgetter("cost"))
        for columns in self._paid_experts(point, outcomes.turns[curve.points.index(point)]):
            fewer, own = self._measured(replace(point, left_out=(*point.left_out, *columns)))
            if is_as_good(own.quality[0]) and fewer.cost < (1 - MIN_SAVING) * point.cost:
                point = fewer
        return point

    def _paid_experts(self, point: Point, turns: Ints) -> list[list[int]]:
        """Return the columns of each expert that a point might go without, the costliest first."""
        roster = self.trained.examples.evidence.roster
        spend = roster.summed((self.trained.charge * (turns > 0)).mean(0)[None])[0]
        owners = roster.owners if roster.samples else np.arange(len(spend))
        paid = [k for k in np.argsort(-spend, kind="stable") if spend[k] > MIN_SAVING * point.cost]
        if point.cost_weight == EVERYONE or len(spend) == 1:
            return []
        return [np.flatnonzero(owners == expert).tolist() for expert in paid[:MAX_TRIED]]

    def _measured(self, point: Point) -> tuple[Point, Outcomes]:
        own = aims([point])
        outcomes = _as_served(self.folds, self.trained, own)
        (now,) = curve_of(own.cost_weights, outcomes, self.trained.turns, self.labels.fair).points
        (if_skipped,) = _if_skipped(self.trained, outcomes)
        now = replace(now, first_expert=point.first_expert, left_out=point.left_out)
        return replace(now, if_skipped=if_skipped), outcomes


def _beside_singles(
    folds: Folds, trained: Priced, labels: LabelledRows, cost_weights: Floats, outcomes: Outcomes
) -> Curve:
    """The curve, with each expert alone, and with every point tested against the best of those."""
    examples = trained.examples.take(slice(labels.all))
    known = examples.asked.sum(0)[None] > 0
    first_experts = np.flatnonzero(known & (examples.evidence.roster.places(known) == 0))
    qualities, is_free = solo_qualities(folds.task, examples), ~trained.price.any(0)
    best, best_paid = (
        qualities[first_experts].argmax(),
        np.where(is_free, -np.inf, qualities).argmax(),
    )
    # No cost weight keeps a free expert out, so each single point names them.
    others = [
        tuple(j for j in np.flatnonzero(is_free & known[0]).tolist() if j != k)
        for k in first_experts
    ]
    if not folds.planners[0].forecaster.starts_with_anyone:  # then it starts with the best
        first_experts, others, best = np.array([PLANNED]), [others[best]], np.intp(0)
    highest = np.full(len(first_experts), cost_weights[0])
    alone = folds.replay_as_live(trained, Aims(highest, first_experts, others))

    def leads(own: Outcomes) -> Bools:
        turns = trained.turns.take(slice(labels.all))
        gains = (own.quality - alone.quality[best])[:, : labels.all]
        return turns.standard_errors(gains) > CLEAR_LEAD

    def tested(weights: Floats, own: Outcomes, gains: Bools) -> list[Point]:
        justified = gains | (own.cost.mean(1) <= alone.cost[best].mean() * (1 + 1e-9))
        curve = curve_of(weights, own, trained.turns, labels.fair)
        each = zip(curve.points, justified.tolist(), _if_skipped(trained, own), strict=True)
        return [replace(point, justified=is_so, if_skipped=more) for point, is_so, more in each]

    singles = zip(tested(highest, alone, leads(alone)), first_experts.tolist(), others, strict=True)
    points = tuple(tested(cost_weights, outcomes, in_company(leads(outcomes))))
    if _asking_again_helps(
        folds.task, examples, int(best_paid), trained.turns.take(slice(labels.all))
    ):
        points = tuple(replace(point, likely=not point.justified) for point in points)
    return Curve(
        points, tuple(replace(point, first_expert=k, left_out=o) for point, k, o in singles)
    )


def _asking_again_helps(task: Task, examples: Examples, expert: int, turns: Turns) -> bool:
    """Return whether a vote among the best expert's samples very likely beats one of them.

    That is one test, with no luck in which sample came first. So it needs far fewer rows than
    testing each point, and it starts from what is known: a vote seldom does worse.
    """
    evidence = examples.evidence
    if not evidence.roster.samples:
        return False
    own = examples.asked & (evidence.roster.owners == evidence.roster.owners[expert])
    among = evidence.take(slice(None), own)
    voted = task.quality(task.believe(task.vote(among), among, np.zeros(0)), examples.truth)
    alone = (qualities_alone(task, examples) * own).sum(1) / own.sum(1).clip(min=1)
    gains = np.where(among.answerable & (own.sum(1) > 1), voted - alone, 0)
    return bool(turns.standard_errors(gains) > LIKELY_LEAD)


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


def _as_served(folds: Folds, trained: Priced, aims: Aims) -> Outcomes:
    """Replay the folds, with their costs moved to those of the pooled planner, which is surer."""
    outcomes = folds.replay_as_live(trained, aims)
    if folds.serving is folds:
        return outcomes
    rows = trained.take(slice(MAX_POOLED))
    run = partial(replay, folds.pooled, aims=aims)
    served = cost_without_gaps(run, rows, run(rows).cost)
    difference = (served - outcomes.cost[:, :MAX_POOLED]).mean(1, keepdims=True)
    return replace(outcomes, cost=outcomes.cost + difference)


def curve_of(
    cost_weights: Floats, outcomes: Outcomes, turns: Turns, measured: int | None = None
) -> Curve:
    quality = outcomes.quality[:, :measured]
    # Two right answers and two wrong ones are added, so that a flawless few still have an error.
    extremes = np.tile([0, 0, 1, 1] if np.isin(quality, (0, 1)).all() else [], (len(quality), 1))
    padded = np.hstack([quality, extremes])
    errors = padded.std(1) / np.sqrt(padded.shape[1])
    errors *= turns.take(slice(measured)).widening(quality)
    costs = outcomes.cost.mean(1).clip(min=0)  # a free plan's may be rounded to just below 0
    columns = (cost_weights, costs, quality.mean(1), outcomes.calls.mean(1), errors)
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
    cost = folds.replay(trained.take(pilot), Aims.planned(wide)).cost.mean(1)
    # Even steps in the root of the cost: quality changes fastest where little is spent.
    progress = np.sqrt(np.maximum.accumulate(cost - cost[0])) + np.linspace(0, 1e-6, len(wide))
    chosen = np.interp(np.linspace(0, progress[-1], POINTS), progress, np.log(wide))
    # Where the cost stays flat over a wide range of weights, the best point may lie inside it.
    inside = [
        np.linspace(high, low, int((high - low) / np.log(MAX_GAP)) + 2)[1:-1]
        for high, low in pairwise(chosen[1:-1])
    ]
    return np.append(np.exp(np.sort(np.concatenate([chosen, *inside]))[::-1]), EVERYONE)
