"""The planner of FrugalFoE (Wang et al., 2024).

It starts with the best single expert. The loss of a set is the fuser's mean loss with that set on
the training rows nearest in the outputs seen, and it looks one edge ahead. The paper's fuser is
`neighbours`; here it is whichever fuser the bundle has.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Self

import numpy as np

from frugal.graph import Graph, subsets
from fuser.arrays import Bools, Floats, Ints
from fuser.evidence import Evidence
from fuser.fuser import CrossFit, Fuser
from fuser.scorers.neighbours import Index
from fuser.scorers.simple import solo_qualities

NEAREST = 15


@dataclass(frozen=True)
class OneEdge:
    """A forecast that looks one expert ahead."""

    loss: Floats  # [rows, 1 + experts]: as things stand, then with each expert added
    opening: Bools  # [rows]: nothing has been seen yet

    def take(self, rows: Ints) -> Self:
        return type(self)(self.loss[rows], self.opening[rows])

    def under_best_caps(self, weighted_costs: Floats) -> tuple[Self, Ints]:
        """The paper's planner lowers no cap."""
        return self, np.zeros(weighted_costs.shape[:2], int)

    def graph(self, candidates: Bools, weighted_costs: Floats, ready: Bools | None) -> Graph:
        candidates = candidates if ready is None else candidates & ready
        rows, experts = candidates.shape
        loss = self.loss.copy()
        best = np.where(candidates, loss[:, 1:], np.inf).argmin(1)
        loss[:, 1:][self.opening[:, None] & (np.arange(experts) != best[:, None])] = np.inf
        return Graph(np.arange(experts)[None].repeat(rows, 0), subsets(experts, 1), loss)


@dataclass(frozen=True)
class Knn:
    """Forecasts losses from the nearest training rows."""

    name: ClassVar[str] = "knn"
    starts_with_anyone: ClassVar[bool] = False
    crossfit: CrossFit
    rows: Ints  # the reference rows
    solo_quality: Floats  # [experts]

    @classmethod
    def fit_folds(cls, crossfit: CrossFit, prices: Floats, seed: int) -> list[Self]:
        examples, folds = crossfit.examples, len(crossfit.fusers)
        rows = np.arange(min(len(examples), Index.capacity(examples.evidence)))
        solo_quality = solo_qualities(crossfit.task, examples)
        kept = replace(crossfit, examples=examples.take(rows))
        return [cls(kept, rows[rows % folds != fold], solo_quality) for fold in range(folds)]

    @classmethod
    def pooled(cls, members: Sequence[Self]) -> Self:
        return replace(members[0], rows=np.arange(len(members[0].crossfit.examples)))

    @cached_property
    def _index(self) -> Index:
        return Index(self.crossfit.task.stated(self.crossfit.examples.evidence.take(self.rows)))

    def work(self, fuser: Fuser) -> int:
        evidence = self.crossfit.examples.evidence
        each = fuser.scorer.work + 30 * evidence.numbers_per_row
        return NEAREST * (1 + evidence.experts) * each

    def forecast(self, fuser: Fuser, evidence: Evidence, belief: Floats) -> OneEdge:
        opening = ~np.logical_or.reduce(evidence.seen, axis=1)
        loss = np.tile(np.append(0, -self.solo_quality), (len(evidence), 1))
        if not opening.all():
            loss[~opening] = self._losses(evidence.take(np.flatnonzero(~opening)))
        return OneEdge(loss, opening)

    def _losses(self, evidence: Evidence) -> Floats:
        task, experts = self.crossfit.task, evidence.experts
        nearest = self.rows[self._index.nearest(task, evidence, NEAREST)]
        sets = evidence.seen[:, None] | (subsets(experts, 1) > 0)  # [rows, 1 + experts, experts]
        rows = nearest[:, None].repeat(1 + experts, 1).ravel()
        asked = sets.repeat(nearest.shape[1], 1).reshape(-1, experts)
        belief = self.crossfit.belief(rows, asked)
        quality = task.quality(belief, self.crossfit.examples.truth[rows])
        return -quality.reshape(len(evidence), 1 + experts, -1).mean(2)
