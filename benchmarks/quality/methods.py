"""Methods on a common footing: operating points tuned on `train`, and how each fares on `test`."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from benchmarks.sets import priced
from foe_service.bundle.bundle import Bundle
from foe_service.data.records import Record
from frugal.curve import Curve, Point, aims
from frugal.replay import replay
from fuser.arrays import Floats

RESAMPLES = 2000


@dataclass(frozen=True)
class Result:
    """[test rows]. Where two points are mixed, these are expectations over the draw."""

    quality: Floats
    cost: Floats

    def mixed(self, other: Self, share: float) -> Self:
        return type(self)(
            self.quality + share * (other.quality - self.quality),
            self.cost + share * (other.cost - self.cost),
        )


@dataclass(frozen=True)
class Method:
    """A method's results at each of its operating points."""

    curve: Curve  # on train
    results: dict[Point, Result]  # on test

    @classmethod
    def of_bundle(cls, bundle: Bundle, test: list[Record]) -> Self:
        curve = bundle.operating_points.curve
        rows = priced(bundle, test)
        outcomes = replay(bundle.folds.pooled, rows, *aims(curve.frontier))
        qualities = outcomes.quality
        if bundle.settings["task"] == "regress":
            qualities = [correlation(values, rows.examples.truth) for values in outcomes.value]
        results = map(Result, qualities, outcomes.cost)
        return cls(curve, dict(zip(curve.frontier, results, strict=True)))

    @classmethod
    def of_pairs(cls, pairs: list[tuple[Result, Result]]) -> Self:
        """From (train, test) results. Points costlier than the best on train are dropped."""
        results = {
            Point(i, train.cost.mean(), train.quality.mean(), 0, 0): test
            for i, (train, test) in enumerate(pairs)
        }
        best = max(results, key=lambda point: (point.quality, -point.cost))
        return cls(Curve((*(point for point in results if point.cost < best.cost), best)), results)

    @property
    def frontier(self) -> list[Result]:
        return [self.results[point] for point in self.curve.frontier]

    def at_budget(self, budget: float) -> Result | None:
        cheaper, costlier, share = self.curve.around(budget)
        if cheaper.cost > budget * 1.001:
            return None
        return self.results[cheaper].mixed(self.results[costlier], share)

    def at_cost(self, cost: float) -> Result:
        """The mix that spends exactly this on test, for comparing at equal cost."""
        frontier = sorted(self.frontier, key=lambda result: result.cost.mean())
        place = np.interp(cost, [result.cost.mean() for result in frontier], range(len(frontier)))
        return frontier[int(place)].mixed(frontier[int(np.ceil(place))], place % 1)


def correlation(values: Floats, truth: Floats) -> Floats:
    """Each row's part in Pearson's r: their mean is r, and they vary as r does (its influence)."""
    x, y = ((v - v.mean()) / (v.std() + 1e-12) for v in (values, truth))
    r = np.mean(x * y)
    return r + x * y - r * (x * x + y * y) / 2


def quality(bundle: Bundle, belief: Floats, truth: Floats) -> Floats:
    if bundle.settings["task"] == "regress":
        return correlation(belief[:, 0], truth)
    return bundle.task.quality(belief, truth)


def interval(values: Floats) -> tuple[float, float]:
    """A 95% bootstrap interval of the mean. Given per-row differences, it is the paired one."""
    rng = np.random.default_rng(0)
    means = [rng.choice(values, len(values)).mean() for _ in range(RESAMPLES)]
    return tuple(np.quantile(means, [0.025, 0.975]))
