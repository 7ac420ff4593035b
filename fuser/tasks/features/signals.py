"""Numbers that experts report, on a common scale.

A confidence is a feature, not a probability: one service says 0.08 when it is right. So each
number is replaced by its rank among what the same expert reported in training.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from fuser.arrays import Bools, Floats
from fuser.compiled import compiled

QUANTILES = 255
SIGNALS = 3


@dataclass(frozen=True)
class Scales:
    """The distribution of each expert's reported numbers."""

    quantiles: Floats  # [experts, QUANTILES]

    def __post_init__(self) -> None:
        self.signals(0, None)  # compiled now, so that no request waits for that

    @classmethod
    def fit(cls, reported: Sequence[Sequence[float]]) -> Self:
        levels = (np.arange(QUANTILES) + 0.5) / QUANTILES
        return cls(np.stack([np.quantile(v or [0.0], levels, method="nearest") for v in reported]))

    @cached_property
    def _moments(self) -> Floats:
        return np.stack([self.quantiles.mean(1), self.quantiles.std(1)], axis=1)

    def signals(self, expert: int, value: float | None) -> tuple[float, float, float]:
        """The number's rank, its extremeness and its standard score; zeros if there is none."""
        number = math.nan if value is None else float(value)
        return _signals(self.quantiles, self._moments, expert, number)

    def fill(self, signals: Floats, values: Floats, seen: Bools) -> None:
        """Write the first `signals` of all the `seen`, from [rows, experts] with NaN for none."""
        _fill(self.quantiles, self._moments, signals, values, seen)

    def restore(self, signals: Floats) -> Floats:
        """[rows, experts]: the reported numbers again, from their standard scores."""
        restored = self.quantiles.mean(1) + signals[:, :, 2] * self.quantiles.std(1)
        return restored.astype(signals.dtype)


@compiled
def _signals(
    quantiles: Floats, moments: Floats, expert: int, value: float
) -> tuple[float, float, float]:
    own = quantiles[expert]
    if math.isnan(value) or own[0] == own[-1]:
        return 0.0, 0.0, 0.0
    below = (np.searchsorted(own, value) + np.searchsorted(own, value, side="right")) / 2
    rank = (below / QUANTILES - 0.5) * 3.4  # unit variance
    score = (value - moments[expert, 0]) / moments[expert, 1]
    return rank, rank * rank - 1, max(-4.0, min(4.0, score))


@compiled
def _fill(quantiles: Floats, moments: Floats, signals: Floats, values: Floats, seen: Bools) -> None:
    for row, expert in np.ndindex(seen.shape):
        if seen[row, expert]:
            own = _signals(quantiles, moments, expert, float(values[row, expert]))
            for place, signal in enumerate(own):
                signals[row, expert, place] = signal
