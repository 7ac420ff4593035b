"""The fuser of FrugalFoE (Wang et al., 2024): a vote of the rows nearest in the outputs seen."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Self

import numpy as np

from fuser.arrays import Array, Floats, Ints, chunks
from fuser.evidence import Evidence
from fuser.tasks.base import Examples, Task

NEIGHBOURS = 9
# The reference set is bounded, so that a request's time doesn't grow with the training set.
MAX_ROWS = 6000
MAX_NUMBERS = 4_000_000


@dataclass(frozen=True)
class Index:
    """Finds the rows nearest in the outputs of whichever experts a query has seen."""

    points: Floats  # [rows, experts, numbers]

    @staticmethod
    def capacity(evidence: Evidence) -> int:
        return min(MAX_ROWS, max(100, MAX_NUMBERS // (evidence.experts * evidence.width)))

    @cached_property
    def _lengths(self) -> Floats:
        return (self.points * self.points).sum(2).T

    def nearest(self, task: Task, evidence: Evidence, count: int) -> Ints:
        rows = len(self.points)
        queries = task.stated(evidence).reshape(len(evidence), -1)
        points = self.points.reshape(rows, -1)
        # Ties are common, and rounding must not decide them: the earlier row wins.
        order = np.arange(rows) * 1e-10
        found = []
        for chunk in chunks(len(queries), rows):
            distances = evidence.seen[chunk] @ self._lengths + order.astype(queries.dtype)
            distances -= 2 * queries[chunk] @ points.T
            found.append(distances.argpartition(min(count, rows) - 1, axis=1)[:, :count])
        return np.concatenate(found)


@dataclass(frozen=True)
class Neighbours:
    """Answers as the nearest training rows' targets do."""

    name: ClassVar[str] = "neighbours"
    index: Index
    truth: Array

    @classmethod
    def fit(cls, task: Task, examples: Examples, rng: np.random.Generator) -> Self:
        kept = examples.take(slice(Index.capacity(examples.evidence)))
        return cls(Index(task.stated(kept.evidence)), kept.truth)

    @classmethod
    def pooled(cls, members: Sequence[Self]) -> Self:
        """Join the folds' rows, without the repeats that come of their overlap."""
        points, truth = members[0].index.points, members[0].truth
        for member in members[1:]:
            known = {row.tobytes() for row in points}
            new = np.array([row.tobytes() not in known for row in member.index.points])
            points = np.concatenate([points, member.index.points[new]])
            truth = np.concatenate([truth, member.truth[new]])
        return cls(Index(points), truth)

    @property
    def work(self) -> int:
        # Selecting the nearest costs as much as about 300 multiplications a row.
        return self.index.points.size + 300 * len(self.truth)

    def scores(self, task: Task, evidence: Evidence) -> Floats:
        nearest = self.index.nearest(task, evidence, NEIGHBOURS)
        return task.consensus(self.truth[nearest]).astype(evidence.weights.dtype)
