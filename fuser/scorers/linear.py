"""For `regress`: the least-squares blend of whichever experts were seen."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from fuser.arrays import Floats
from fuser.evidence import Evidence
from fuser.tasks.base import Examples, Task


@dataclass(frozen=True)
class Linear:
    """One covariance matrix gives the regression for every subset."""

    name: ClassVar[str] = "linear"
    between: Floats  # [experts, experts]
    with_target: Floats  # [experts]

    @classmethod
    def fit(cls, task: Task, examples: Examples, rng: np.random.Generator) -> Self:
        seen = examples.evidence.seen
        table = np.hstack(
            [task.stated(examples.evidence)[:, :, 0], task.consensus(examples.truth[:, None])]
        )
        known = np.hstack([seen, np.ones((len(seen), 1))])
        moments = table.T @ table / np.maximum(known.T @ known, 1)
        # Moments from different rows, as gaps leave them, need not make a covariance matrix.
        strengths, directions = np.linalg.eigh(moments)
        moments = (directions * (np.maximum(strengths, 0) + 0.1 / len(seen))) @ directions.T
        return cls(moments[:-1, :-1], moments[:-1, -1])

    @classmethod
    def pooled(cls, members: Sequence[Self]) -> Self:
        between = np.mean([member.between for member in members], axis=0)
        return cls(between, np.mean([member.with_target for member in members], axis=0))

    @property
    def work(self) -> int:
        return len(self.between) ** 3 + 300 * self.between.size

    def scores(self, task: Task, evidence: Evidence) -> Floats:
        seen = evidence.seen[:, :, None]
        system = np.where(seen & seen.swapaxes(1, 2), self.between, np.eye(evidence.experts))
        weights = np.linalg.solve(system, seen * self.with_target[:, None])
        return (weights * task.stated(evidence)).sum(1)
