"""Intervals, by a bootstrap that draws whole clusters of rows.

A *figure* is an array, [1 + resamples]: its value on the rows as they are, and then on each
resample. All the figures of a set share their resamples. So whatever is computed from them, a
difference or the place where two curves cross, has a paired interval.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from fuser.arrays import Floats, Ints

RESAMPLES = 2000


@dataclass(frozen=True)
class Result:
    """The mean quality and the mean cost of one way of answering, as figures."""

    quality: Floats
    cost: Floats

    def mixed(self, other: Self, share: float) -> Self:
        """What to expect if `other` answers a random share of the requests."""
        return type(self)(
            self.quality + share * (other.quality - self.quality),
            self.cost + share * (other.cost - self.cost),
        )


class Bootstrap:
    """Turns a value for each row into a figure."""

    def __init__(self, clusters: Sequence[str], resamples: int = RESAMPLES) -> None:
        self.clusters: Ints = np.unique(clusters, return_inverse=True)[1]
        sizes, rng = np.bincount(self.clusters), np.random.default_rng(0)
        self.count = len(sizes)
        self._weights = np.ones((1 + resamples, self.count))
        for weights in self._weights[1:]:
            weights[:] = np.bincount(rng.integers(self.count, size=self.count), None, self.count)
        self._weights /= (self._weights @ sizes)[:, None]

    def mean(self, values: Floats) -> Floats:
        return self._weights @ np.bincount(self.clusters, values)

    def correlation(self, values: Floats, truth: Floats) -> Floats:
        x, y = values - values.mean(), truth - truth.mean()
        mx, my, xx, yy, xy = map(self.mean, (x, y, x * x, y * y, x * y))
        return (xy - mx * my) / np.sqrt(np.maximum((xx - mx * mx) * (yy - my * my), 1e-24))


def interval(figure: Floats) -> tuple[float, float]:
    """The middle 95% of the resamples. Nothing is interpolated, so an end may be infinite."""
    low, high = np.quantile(figure[1:], [0.025, 0.975], method="nearest")
    return float(low), float(high)
