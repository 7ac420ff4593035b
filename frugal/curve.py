"""The cost-quality curve, and the rate that each policy picks from it."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from frugal.planner import PLANNED
from fuser.arrays import Floats, Ints

DEFAULT_SLACK = 0.005  # the default policy may fall this share short of the best quality


@dataclass(frozen=True)
class Point:
    """An operating point: what running the planner at one rate costs and achieves, on average."""

    rate: float
    cost: float
    quality: float
    calls: float
    error: float  # the standard error of `quality`
    opener: int = PLANNED


@dataclass(frozen=True)
class Curve:
    points: tuple[Point, ...]  # by falling rate; the last asks everyone
    # One expert, and another only if it fails. A forecast can err, and no rate may come to these.
    singles: tuple[Point, ...] = ()

    @property
    def everyone(self) -> Point:
        return self.points[-1]

    @cached_property
    def frontier(self) -> list[Point]:
        """The upper concave hull: no mix of two points beats a mix of neighbours on it."""
        cheaper = [
            point for point in (*self.points, *self.singles) if point.cost < self.everyone.cost
        ]
        hull: list[Point] = []
        for point in [*sorted(cheaper, key=lambda p: (p.cost, -p.quality)), self.everyone]:
            if hull and point.cost == hull[-1].cost:
                continue
            while len(hull) > 1 and _slope(hull[-2], hull[-1]) < _slope(hull[-1], point):
                hull.pop()
            hull.append(point)
        return hull

    @cached_property
    def default(self) -> Point:
        points = (*self.points, *self.singles)
        best = max(point.quality for point in points)
        good = [p for p in points if p.quality >= best - DEFAULT_SLACK * abs(best)]
        return min(good, key=lambda point: point.cost)

    def around(self, budget: float) -> tuple[Point, Point, float]:
        """The neighbours on the frontier, and the dearer one's share in the mix that costs this."""
        frontier = self.frontier
        place = bisect_left(frontier, budget, key=lambda point: point.cost)
        if place in (0, len(frontier)):
            end = frontier[min(place, len(frontier) - 1)]
            return end, end, 0.0
        cheaper, dearer = frontier[place - 1], frontier[place]
        return cheaper, dearer, (budget - cheaper.cost) / (dearer.cost - cheaper.cost)

    def for_budget(self, budget: float, draw: float) -> Point:
        """The point for one request, given a number drawn uniformly from [0, 1)."""
        cheaper, dearer, share = self.around(budget)
        return dearer if draw < share else cheaper


def aims(points: Sequence[Point]) -> tuple[Floats, Ints]:
    """The rates and openers to replay these points with."""
    return np.array([p.rate for p in points]), np.array([p.opener for p in points])


def _slope(left: Point, right: Point) -> float:
    return (right.quality - left.quality) / (right.cost - left.cost)
