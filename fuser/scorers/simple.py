"""The scorers that any other must beat: the best single expert, a vote, and a linear blend."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from fuser.arrays import Floats, minimise, pick
from fuser.evidence import Evidence
from fuser.tasks.base import Examples, Task

ROUNDS = 20


def solo_qualities(task: Task, examples: Examples) -> Floats:
    """Return each expert's mean quality, over all its samples.

    One that was asked only about easy rows would look best. So where there are gaps, a quality is
    taken as an expert's part plus a row's part, and each expert is credited with the mean row's.
    """
    shared = examples.evidence.roster.shared
    asked = examples.asked
    calls = shared(asked.sum(0))
    quality = np.where(asked, _each_alone(task, examples), 0)
    means = shared(quality.sum(0)) / np.maximum(calls, 1)
    for _ in range(0 if asked.all() else ROUNDS):
        ease = ((quality - means) * asked).sum(1) / np.maximum(asked.sum(1), 1)
        adjusted = quality - (ease - ease.mean())[:, None]
        means = shared((adjusted * asked).sum(0)) / np.maximum(calls, 1)
    if asked.any():
        means = means.clip(quality[asked].min(), quality[asked].max())
    return np.where(calls, means, task.worst)


def qualities_alone(task: Task, examples: Examples) -> Floats:
    """[rows, experts]: each one's quality on each row, or its mean where it was not asked."""
    return np.where(examples.asked, _each_alone(task, examples), solo_qualities(task, examples))


def _each_alone(task: Task, examples: Examples) -> Floats:
    evidence = examples.evidence
    beliefs = (task.alone(evidence, expert) for expert in range(evidence.experts))
    return np.stack([task.quality(belief, examples.truth) for belief in beliefs], axis=1)


@dataclass(frozen=True)
class Single:
    """Takes the word of the best expert that was asked, trusting it more where it is surer."""

    name: ClassVar[str] = "single"
    solo_quality: Floats  # [experts]
    trust: Floats  # [experts, 2]: the log of its weight, as intercept and slope in confidence

    @classmethod
    def fit(cls, task: Task, examples: Examples, rng: np.random.Generator) -> Self:
        def fit_trust(expert: int) -> Floats:
            own = examples.take(np.flatnonzero(examples.evidence.seen[:, expert])[:2000])
            if not len(own):
                return np.zeros(2)
            rank = own.evidence.signals[:, expert, :1]
            basis = task.basis(own.evidence)[:, expert]

            def loss(trust: Floats) -> float:
                scores = np.exp(trust[0] + trust[1] * rank) * basis
                belief = task.believe(scores, own.evidence, np.zeros(0))
                return float(task.loss(belief, own.truth).mean() + trust @ trust / len(own) / 10)

            return minimise(loss, 2)

        trust = np.stack([fit_trust(expert) for expert in range(examples.evidence.experts)])
        return cls(solo_qualities(task, examples), trust)

    @classmethod
    def pooled(cls, members: Sequence[Self]) -> Self:
        solo_quality = np.mean([member.solo_quality for member in members], axis=0)
        return cls(solo_quality, np.mean([member.trust for member in members], axis=0))

    @property
    def work(self) -> int:
        return len(self.solo_quality)

    def scores(self, task: Task, evidence: Evidence) -> Floats:
        best = np.where(evidence.seen, self.solo_quality, -np.inf).argmax(1)
        intercept, slope = self.trust[best].T
        weight = np.exp(intercept + slope * pick(evidence.signals, best)[:, 0])
        return weight[:, None].astype(evidence.weights.dtype) * pick(task.basis(evidence), best)


@dataclass(frozen=True)
class Vote:
    """Gives each expert an equal say."""

    name: ClassVar[str] = "vote"

    @classmethod
    def fit(cls, task: Task, examples: Examples, rng: np.random.Generator) -> Self:
        return cls()

    @classmethod
    def pooled(cls, members: Sequence[Self]) -> Self:
        return cls()

    @property
    def work(self) -> int:
        return 1

    def scores(self, task: Task, evidence: Evidence) -> Floats:
        return task.vote(evidence)


@dataclass(frozen=True)
class Linear:
    """For `regress`: the least-squares blend of whichever experts were seen.

    One covariance matrix gives the regression for every subset.
    """

    name: ClassVar[str] = "linear"
    between: Floats  # [experts, experts]
    with_target: Floats  # [experts]

    @classmethod
    def fit(cls, task: Task, examples: Examples, rng: np.random.Generator) -> Self:
        seen = examples.evidence.seen
        values = task.stated(examples.evidence)[:, :, 0]
        table = np.hstack([values, task.consensus(examples.truth[:, None])])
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
