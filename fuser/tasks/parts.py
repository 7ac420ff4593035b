"""The shared code of `multilabel` and `extract`, whose answers are fused part by part.

A row's quality is a share, from 0 to 1, and its loss is summed over the parts. The first column of
a belief is the quality that it expects.
"""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import numpy as np

from fuser.arrays import Array, Floats
from fuser.evidence import Evidence


class PartsTask(ABC):
    """What a task with several parts has beyond a `Task`."""

    worst: ClassVar[float] = 0.0

    @property
    def loss_range(self) -> float:
        return 1.0

    def confidence(self, belief: Floats) -> Floats:
        """[rows]: the quality that the belief expects."""
        return belief[:, 0]

    @abstractmethod
    def part_features(self, evidence: Any) -> Floats:
        """[rows, width, features]: what bears on each score, in one form for all of them."""

    @abstractmethod
    def likeness(self, evidence: Any) -> Floats:
        """[rows, experts, experts]: each one's quality, were the other right."""


def by_part(evidence: Evidence, by_expert: list[Array], shared: list[Floats]) -> Floats:
    """Join tables of [rows, experts, width] and [rows, width, numbers] into features by part.

    Any axis of length 1 is repeated. The samples of an expert are summed.
    """
    rows, width, roster = len(evidence), evidence.width, evidence.roster
    tables = []
    for table in by_expert:
        table = table.astype(evidence.weights.dtype, copy=False)
        if roster.samples:
            count = roster.summed(evidence.seen.astype(table.dtype)).clip(min=1)
            table = roster.summed(table) / np.sqrt(count)[:, :, None]
        tables.append(table.swapaxes(1, 2))
    tables += [*shared, evidence.input_features[:, None]]
    spread = [np.broadcast_to(table, (rows, width, table.shape[2])) for table in tables]
    return np.concatenate(spread, axis=2, dtype=evidence.weights.dtype)
