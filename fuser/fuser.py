"""A fuser is a scorer, calibrated for a task. It answers from any subset of the experts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Protocol, Self

import numpy as np

from fuser.arrays import Bools, Floats, Ints, chunks
from fuser.evidence import Evidence
from fuser.tasks.base import Examples, Task


class Scorer(Protocol):
    """A trained model that scores each possible answer."""

    name: ClassVar[str]

    @classmethod
    def fit(cls, task: Task, examples: Examples, rng: np.random.Generator) -> Self: ...

    @classmethod
    def pooled(cls, members: Sequence[Self]) -> Self:
        """Combine the folds' scorers into the one that serves."""
        ...

    @property
    def work(self) -> int:
        """Roughly the multiplications for one row. Training samples a slow scorer less."""
        ...

    def scores(self, task: Task, evidence: Evidence) -> Floats: ...


@dataclass(frozen=True)
class Fuser:
    """Turns evidence into a calibrated belief."""

    task: Task
    scorer: Scorer
    calibration: Floats

    def __call__(self, evidence: Evidence) -> Floats:
        """Return the belief about each row."""
        scores = self.scorer.scores(self.task, evidence)
        return self.task.believe(scores, evidence, self.calibration)


@dataclass(frozen=True)
class CrossFit:
    """Examples, and for each a fuser that did not train on it. Row i is in fold i % folds."""

    examples: Examples
    fusers: tuple[Fuser, ...]

    @property
    def task(self) -> Task:
        return self.fusers[0].task

    def belief(self, rows: Ints, asked: Bools, cut: Bools | None = None) -> Floats:
        """Return the out-of-fold beliefs, as if only `asked` had been asked, and `cut` cut off."""
        evidence = self.examples.evidence
        parts, beliefs = [], []
        for fold, fuser in enumerate(self.fusers):
            own = np.flatnonzero(rows % len(self.fusers) == fold)
            for chunk in chunks(len(own), evidence.numbers_per_row):
                part = own[chunk]
                parts.append(part)
                own_cut = None if cut is None else cut[part]
                beliefs.append(fuser(evidence.take(rows[part], asked[part], own_cut)))
        return np.concatenate(beliefs)[np.concatenate(parts).argsort()]
