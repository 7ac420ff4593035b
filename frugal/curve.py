"""The cost-quality curve, and the point that each policy picks from it."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from frugal.planner import PLANNED
from fuser.arrays import Floats, Ints

DEFAULT_SLACK = 0.005  # the default policy may fall this share short of the best quality
_MEANS = "cost", "quality", "calls", "error"


@dataclass(frozen=True)
class Point:
    """An operating point: what the planner at one cost weight costs and achieves, on average."""

    cost_weight: float
    cost: float
    quality: float
    calls: float
    error: float  # the standard error of `quality`
    first_expert: int = PLANNED
    justified: bool = True  # it costs no more than the best single expert, or clearly beats it
    # With unlabelled rows, its quality by the fuser's own labels too. That is too high, so it is
    # never reported, but it is far less noisy.
    taught_quality: float | None = None
    # For each expert: what it would have charged beyond the expected, where this point skips it.
    # Those rows are the easy ones, on which a model writes less.
    if_skipped: tuple[float, ...] = field(default=(), compare=False)
    left_out: tuple[int, ...] = ()  # the columns that it asks only if nobody else answers
    likely: bool = False  # not justified, but very likely to gain, so a budget may pay for it

    @property
    def height(self) -> float:
        """On the hull."""
        return self.quality if self.taught_quality is None else self.taught_quality


class Mix(NamedTuple):
    """Two points, between which a policy shares its requests."""

    cheaper: Point
    costlier: Point
    share: float  # that goes to the costlier

    @classmethod
    def of(cls, point: Point) -> "Mix":
        return cls(point, point, 0.0)

    @property
    def mean(self) -> Point:
        """What the requests cost and achieve together. It is not to plan by."""
        ends = {key: (getattr(self.cheaper, key), getattr(self.costlier, key)) for key in _MEANS}
        return replace(self.cheaper, **{k: a + self.share * (b - a) for k, (a, b) in ends.items()})

    @property
    def points(self) -> list[Point]:
        return [self.cheaper, self.costlier] if self.share else [self.cheaper]


@dataclass(frozen=True)
class Curve:
    """The operating points, from the cheapest to asking everyone."""

    points: tuple[Point, ...]  # by falling cost weight; the last asks everyone
    # One expert, and another only if it fails. A forecast can err, and no weight may come to these.
    singles: tuple[Point, ...] = ()
    chosen: Point | None = None  # the default, where it is not just the cheapest good point

    @property
    def everyone(self) -> Point:
        return self.points[-1]

    @cached_property
    def frontier(self) -> list[Point]:
        """The upper concave hull: no mix of two points beats a mix of neighbours on it.

        It ends where more money is not known to buy more quality.
        """
        hull: list[Point] = []
        likely = [point for point in self.points if point.likely]
        for point in sorted([*self._justified, *likely], key=lambda p: (p.cost, -p.height)):
            if hull and point.height <= hull[-1].height:
                continue
            while len(hull) > 1 and _slope(hull[-2], hull[-1]) < _slope(hull[-1], point):
                hull.pop()
            hull.append(point)
        return hull

    @cached_property
    def default(self) -> Point:
        return self.chosen or _cheapest_good(self._justified)

    @cached_property
    def holds_back(self) -> bool:
        """A costlier point would be the default, were its lead more than noise."""
        return not _cheapest_good([*self.points, *self.singles]).justified

    @property
    def _justified(self) -> list[Point]:
        points = *self.points, *self.singles, self.chosen
        return [point for point in points if point and point.justified]

    def around(self, budget: float) -> Mix:
        """Return the mix of neighbours on the frontier that has this cost."""
        frontier = self.frontier
        place = bisect_left(frontier, budget, key=attrgetter("cost"))
        if place in (0, len(frontier)):
            return Mix.of(frontier[min(place, len(frontier) - 1)])
        cheaper, costlier = frontier[place - 1], frontier[place]
        return Mix(cheaper, costlier, (budget - cheaper.cost) / (costlier.cost - cheaper.cost))

    def for_budget(self, budget: float, draw: float) -> Point:
        """The point for one request, given a number drawn uniformly from [0, 1)."""
        cheaper, costlier, share = self.around(budget)
        return costlier if draw < share else cheaper


class Aims(NamedTuple):
    """What to replay some points with. Each field has an entry for every point."""

    cost_weights: Floats
    first_experts: Ints
    left_out: Sequence[tuple[int, ...]]

    @classmethod
    def planned(cls, cost_weights: Floats) -> "Aims":
        """Leave everything to the planner."""
        return cls(cost_weights, np.full(len(cost_weights), PLANNED), [()] * len(cost_weights))


def aims(points: Sequence[Point]) -> Aims:
    cost_weights = np.array([point.cost_weight for point in points])
    first_experts = np.array([point.first_expert for point in points])
    return Aims(cost_weights, first_experts, [point.left_out for point in points])


def lifts(curve: Curve, other: Curve, blind_quality: float) -> bool:
    """Return whether a curve gives more than another, on the whole, for what that one spends.

    Budgets go down to half of the other's least. To meet those, it would have to answer some
    requests blind, with the `blind_quality`.
    """
    least, most = other.frontier[0].cost, other.frontier[-1].cost
    budgets = np.linspace((least / 2) ** 0.5, most**0.5, 32) ** 2

    def area(frontier: list[Point]) -> float:
        corners = {0.0: blind_quality} | {point.cost: point.height for point in frontier}
        return float(np.interp(budgets, list(corners), list(corners.values())).mean())

    return area(curve.frontier) > area(other.frontier)


def _cheapest_good(points: Sequence[Point]) -> Point:
    best = max(point.height for point in points)
    good = [p for p in points if p.height >= best - DEFAULT_SLACK * abs(best)]
    return min(good, key=lambda point: point.cost)


def _slope(left: Point, right: Point) -> float:
    return (right.height - left.height) / (right.cost - left.cost)
