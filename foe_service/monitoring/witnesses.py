"""Checking an expert against the others, with no labels.

An expert's *witnesses* are the best of those that it agreed with beyond chance in training. They
are fused, so each counts as far as the fuser trusts it, and the one who is closest to their fused
answer speaks for them. They are also split in two halves. One that goes bad parts the halves as
well, which tells its fault from the expert's own.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from foe_service.bundle.bundle import Bundle
from frugal.alarms import Reading
from fuser.arrays import Bools, Floats, Ints
from fuser.evidence import Evidence
from fuser.fuser import CrossFit
from fuser.tasks.base import Task
from fuser.tasks.classification import ClassificationTask
from fuser.tasks.generation import GenerationTask
from fuser.tasks.parts import PartsTask
from fuser.tasks.regression import RegressionTask

MAX_ROWS, MIN_ROWS = 4000, 15
MAX_WITNESSES = 6
MIN_KAPPA = 0.1  # Cohen's, for two experts to be each other's witnesses
PRIOR_ROWS = 20  # the weight of a wider group's mean in that of a narrower one

Columns = tuple[int, ...]


@dataclass(frozen=True)
class Said:
    """What the experts said about some rows, and a way to fuse any of them."""

    task: Task
    evidence: Evidence
    fuse: Callable[[Bools], Floats]  # the belief from these columns, [rows, columns]
    likeness: Floats  # [rows, columns, columns]: from 0 to 1, and 0 where either has no answer

    def speaker(self, among: Bools) -> Ints:
        """[rows]: the one of these columns whose answer is closest to their fused one."""
        truth, closeness = self.task.as_truth(self.fuse(among)), np.full(among.shape, -np.inf)
        for k in np.flatnonzero(among.any(0)).tolist():
            closeness[:, k] = self.task.quality(self.task.alone(self.evidence, k), truth)
        closeness = np.where(self.evidence.seen, closeness, -1e300)
        return np.where(among, closeness, -np.inf).argmax(1)

    def speaker_of(self, columns: Columns) -> Ints:
        if len(columns) == 1:
            return np.full(len(self.evidence), columns[0])
        among = np.zeros(self.evidence.seen.shape, bool)
        among[:, columns] = True
        return self.speaker(among)

    def agreement(self, one: Ints | int, other: Ints) -> Floats:
        return self.likeness[np.arange(len(other)), one, other]


class Testimony(NamedTuple):
    """What an expert's witnesses make of each row."""

    agrees: Floats  # the expert, with them
    halves_agree: Floats  # with each other; 1 where there is only one witness
    answer: Ints  # theirs, where answers are classes

    @classmethod
    def of(cls, said: Said, column: int, witnesses: Columns) -> "Testimony":
        speaker = said.speaker_of(witnesses)
        halves_agree: Floats = np.ones(len(speaker))
        if len(witnesses) > 1:
            # The best alone, and the next two together, are about even.
            second = tuple(k for place, k in enumerate(witnesses) if place % 4 in (1, 2))
            first = tuple(k for k in witnesses if k not in second)
            halves_agree = said.agreement(said.speaker_of(first), said.speaker_of(second))
        answer = np.zeros(len(speaker), int)
        if isinstance(said.task, ClassificationTask):
            answer = said.evidence.answers[np.arange(len(speaker)), speaker, 0]
        return cls(said.agreement(column, speaker), halves_agree, answer)

    def take(self, rows: Any) -> "Testimony":
        return Testimony(self.agrees[rows], self.halves_agree[rows], self.answer[rows])


class Witnesses:
    """Compares an audit's outputs with the training rows, each fused by a fold that left it out."""

    def __init__(self, bundle: Bundle) -> None:
        self._bundle, self.rows = bundle, bundle.trained.take(slice(MAX_ROWS))
        examples, fusers = self.rows.examples, tuple(p.fuser for p in bundle.folds.planners)
        fuse = partial(CrossFit(examples, fusers).belief, np.arange(len(examples)))
        task, evidence = bundle.task, examples.evidence
        self.trained = Said(task, evidence, fuse, _likeness(task, evidence))
        self._asked = examples.asked & ~self.rows.missing
        together = self._asked.T.astype(float) @ self._asked
        both = self._asked[:, :, None] & self._asked[:, None]
        alike = (self.trained.likeness * both).sum(0) / together.clip(min=1)
        chance = (_by_chance(task, evidence) * both).sum(0) / together.clip(min=1)
        self._are_related = (together >= MIN_ROWS) & (alike - chance > MIN_KAPPA * (1 - chance))
        self._quality = [
            bundle.experts[bundle.names.index(c.expert)].solo_quality for c in bundle.calls
        ]
        self._usual = lru_cache(256)(self._testimony_in_training)

    def said(self, evidence: Evidence) -> Said:
        """Return one audit's outputs, to be fused by the fuser that serves."""
        task, fuser = self._bundle.task, self._bundle.folds.pooled.fuser

        def fuse(among: Bools) -> Floats:
            return fuser(evidence.take(slice(None), among))

        return Said(task, evidence, fuse, _likeness(task, evidence))

    def of(self, column: int, sound: Iterable[int]) -> Columns:
        """Return an expert's witnesses among these columns, the best first."""
        related = [k for k in sound if k != column and self._are_related[column, k]]
        return tuple(sorted(related, key=lambda k: -self._quality[k])[:MAX_WITNESSES])

    def reading(self, said: Said, column: int, witnesses: Columns, by_kind: bool) -> Reading | None:
        """Read an expert's agreement with its witnesses, against that in training.

        `by_kind` counts only the rows on which they gave the same class, and were as united. A
        lapse then shows most where they are sure, and another mix of classes changes little.
        """
        usual, now = self._usual(column, witnesses), Testimony.of(said, column, witnesses)
        if len(usual.agrees) < MIN_ROWS:
            return None
        expected = float(usual.agrees.mean())
        error, same_class = error_of(expected, len(usual.agrees)), usual.answer == now.answer
        if by_kind:
            as_united = (usual.halves_agree > 0.5) == (now.halves_agree > 0.5)
            expected = _narrowed(usual.agrees, as_united, as_united & same_class)
        if len(witnesses) == 1:
            return Reading(now.agrees.item(), expected, error)
        halves = Reading(now.halves_agree.item(), _narrowed(usual.halves_agree, same_class))
        return Reading(now.agrees.item(), expected, error, halves)

    def _testimony_in_training(self, column: int, witnesses: Columns) -> Testimony:
        whole = self._asked[:, [column, *witnesses]].all(1)
        return Testimony.of(self.trained, column, witnesses).take(whole)


def _narrowed(values: Floats, *groups: Bools) -> float:
    """Return the mean of the last group, drawn toward that of each wider one before it."""
    mean = values.mean()
    for group in groups:
        mean = (values[group].sum() + PRIOR_ROWS * mean) / (group.sum() + PRIOR_ROWS)
    return float(mean)


def error_of(mean: float, rows: float) -> float:
    """Return two standard errors, at most, of a mean of values from 0 to 1."""
    rows = max(rows, 1)
    return 2 * float(np.sqrt((mean * (1 - mean) + 1 / rows) / rows))


def _likeness(task: Task, evidence: Evidence) -> Floats:
    if isinstance(task, GenerationTask):
        return evidence.weights.clip(0, 1)
    seen = evidence.seen[:, :, None] & evidence.seen[:, None]
    if isinstance(task, PartsTask):
        return task.likeness(evidence) * seen
    return _compared(task, evidence, evidence) * seen


def _by_chance(task: Task, evidence: Evidence) -> Floats | float:
    """Return how like each answer is to those of another row. Texts and parts hardly ever are."""
    if isinstance(task, GenerationTask | PartsTask):
        return 0.0
    return _compared(
        task, evidence, evidence.take(np.roll(np.arange(len(evidence)), len(evidence) // 2))
    )


def _compared(task: Task, one: Evidence, other: Evidence) -> Floats:
    if isinstance(task, RegressionTask):
        return np.exp(-2 * abs(task.stated(one)[:, :, :1] - task.stated(other)[:, None, :, 0]))
    return (one.answers[:, :, :1] == other.answers[:, None, :, 0]).astype(np.float32)
