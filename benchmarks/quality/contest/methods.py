"""Methods on a common footing: operating points chosen on `train`, and how each fares on `test`."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Self, TypeVar

import numpy as np

from benchmarks.quality.contest.intervals import Result
from benchmarks.quality.contest.split import Split
from foe_service.bundle.bundle import Bundle
from frugal.curve import aims
from frugal.replay import replay
from fuser.arrays import Floats, pick

T = TypeVar("T")

ROUNDING = 1e-9


@dataclass(frozen=True)
class Method:
    """A method's operating points, from the cheapest. Two neighbours may be mixed at random."""

    budgets: list[float]  # what each costs on train
    results: list[Result]  # on test

    @classmethod
    def tuned(
        cls, settings: Iterable[T], on_train: Callable[[T], Result], on_test: Callable[[T], Result]
    ) -> Self:
        """The settings that are best for their cost on train. Only those see the test rows."""
        settings = list(settings)
        known = list(map(on_train, settings))
        kept = frontier(known)
        return cls([known[i].cost[0] for i in kept], [on_test(settings[i]) for i in kept])

    def at_budget(self, budget: float) -> Result | None:
        if self.budgets[0] > budget * 1.001:
            return None
        place = np.interp(budget, self.budgets, range(len(self.budgets)))
        return self.results[int(place)].mixed(self.results[int(np.ceil(place))], place % 1)

    def lead_over(self, rival: Result) -> Floats:
        """In quality, at the rival's cost on test, or as near to it as this method comes."""
        qualities, costs = self._tables()
        order = costs.argsort(1, kind="stable")
        costs, qualities = (np.take_along_axis(table, order, 1) for table in (costs, qualities))
        return np.array(list(map(np.interp, rival.cost, costs, qualities))) - rival.quality

    def cost_to_match(self, rival: Result) -> Floats:
        """What it spends at the least budget that reaches the rival's quality; infinite if none."""
        qualities, costs = self._tables()
        leads = qualities - rival.quality[:, None]
        reaches = leads >= -ROUNDING
        after = reaches.argmax(1)
        before = np.maximum(after - 1, 0)
        rise = np.maximum(pick(leads, after) - pick(leads, before), ROUNDING)
        share = (-pick(leads, before) / rise).clip(0, 1)
        cost = pick(costs, before) + share * (pick(costs, after) - pick(costs, before))
        return np.where(reaches.any(1), cost, np.inf)

    def _tables(self) -> tuple[Floats, Floats]:
        """Qualities and costs, [1 + resamples, points]."""
        qualities, costs = zip(*((r.quality, r.cost) for r in self.results), strict=True)
        return np.stack(qualities, axis=1), np.stack(costs, axis=1)


def frontier(results: list[Result]) -> list[int]:
    """The rising part of the upper concave hull: no mix of two results beats these."""
    points = [(result.cost[0], result.quality[0]) for result in results]

    def slope(left: int, right: int) -> float:
        return (points[right][1] - points[left][1]) / (points[right][0] - points[left][0])

    hull: list[int] = []
    for i in sorted(range(len(points)), key=lambda i: (points[i][0], -points[i][1])):
        if hull and points[i][1] <= points[hull[-1]][1] + ROUNDING:
            continue
        while len(hull) > 1 and slope(hull[-2], hull[-1]) < slope(hull[-1], i):
            hull.pop()
        hull.append(i)
    return hull


def replayed(bundle: Bundle, test: Split) -> tuple[Method, Result]:
    """A bundle at every budget, and asking everyone. `test` must have been read for this bundle."""
    curve = bundle.operating_points.curve
    outcomes = replay(bundle.folds.pooled, test.rows, aims([*curve.frontier, curve.everyone]))
    *results, everyone = map(test.result, outcomes.quality, outcomes.value, outcomes.cost)
    return Method([point.cost for point in curve.frontier], results), everyone
