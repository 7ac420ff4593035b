"""The forecaster of a single expert, where there is nothing to choose and nothing to learn."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from frugal.graph import Graph, subsets
from fuser.arrays import Bools, Floats
from fuser.evidence import Evidence
from fuser.fuser import Fuser


@dataclass(frozen=True)
class Unplanned:
    """It is its own forecast: asking removes all loss."""

    name: ClassVar[str] = "none"

    @classmethod
    def pooled(cls, members: Sequence[Self]) -> Self:
        return cls()

    def forecast(self, fuser: Fuser, evidence: Evidence, belief: Floats) -> Self:
        return self

    def graph(self, candidates: Bools, weighted_costs: Floats) -> Graph:
        loss = np.where(candidates, [1.0, 0.0], 0.0)
        return Graph(np.zeros(candidates.shape, int), subsets(1, 1), loss)
