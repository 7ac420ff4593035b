"""Numbers that experts report, on a common scale.

A confidence is a feature, not a probability: one service says 0.08 when it is right. So each
number is replaced by its rank among what the same expert reported in training.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from fuser.arrays import Floats

QUANTILES = 255
SIGNALS = 3


@dataclass(frozen=True)
class Scales:
    """The distribution of each expert's reported numbers."""

    quantiles: Floats  # [experts, QUANTILES]

    @classmethod
    def fit(cls, reported: Sequence[Sequence[float]]) -> Self:
        levels = (np.arange(QUANTILES) + 0.5) / QUANTILES
        return cls(np.stack([np.quantile(v or [0.0], levels, method="nearest") for v in reported]))

    @cached_property
    def _tables(self) -> list[tuple[list[float], float, float]]:
        return [(q.tolist(), float(q.mean()), float(q.std())) for q in self.quantiles]

    def signals(self, expert: int, value: float | None) -> tuple[float, float, float]:
        """The number's rank, its extremeness and its standard score; zeros if there is none."""
        quantiles, mean, spread = self._tables[expert]
        if value is None or quantiles[0] == quantiles[-1]:
            return 0.0, 0.0, 0.0
        below = (bisect_left(quantiles, value) + bisect_right(quantiles, value)) / 2
        rank = (below / QUANTILES - 0.5) * 3.4  # unit variance
        return rank, rank * rank - 1, max(-4.0, min(4.0, (value - mean) / spread))

    def restore(self, signals: Floats) -> Floats:
        """[rows, experts]: the reported numbers again, from their standard scores."""
        restored = self.quantiles.mean(1) + signals[:, :, 2] * self.quantiles.std(1)
        return restored.astype(signals.dtype)
