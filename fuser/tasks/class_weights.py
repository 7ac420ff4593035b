"""How much a mistake about each label counts.

Weights are scaled so that they come to 1 on the mean row. So quality stays 1 where nothing is wrong
and 0 where everything is, and a cost weight or a tolerance means as much as it does without them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np

from fuser.arrays import Floats

Setting = Literal["balanced"] | Mapping[str, float]


@dataclass(frozen=True)
class ClassWeights:
    """The weights that decide an answer, and those that judge it. Arrays are [labels]."""

    deciding: Floats  # as the config has them; if balanced, 1 for the commonest label
    judging: Floats  # likewise, but balanced on the rows at hand
    scale: float  # one over the mean of those, on those rows
    is_balanced: bool
    log_prior: Floats  # of each label in training

    @classmethod
    def fit(cls, setting: Setting, labels: Sequence[str], counts: Floats) -> Self:
        """`counts` are of the training rows that have each label."""
        if setting == "balanced":
            weights = _balancing(counts)
        else:
            weights = np.array([setting.get(label, 1.0) for label in labels])
        log_prior = np.log((counts + 1) / (counts + 1).sum()).astype(np.float32)
        return cls(weights, weights, 1.0, setting == "balanced", log_prior).on(counts)

    def on(self, counts: Floats) -> Self:
        """Return the weights that decide alike, and judge rows with these counts exactly."""
        judging = _balancing(counts) if self.is_balanced else self.deciding
        scale = counts.sum() / (counts @ judging) if counts.any() else 1.0
        return replace(self, judging=judging, scale=float(scale))


def _balancing(counts: Floats) -> Floats:
    return np.where(counts > 0, counts.max() / counts.clip(min=1), 1.0)
