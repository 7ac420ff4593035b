"""The rows of `train` or `test`, as plain tables with a column for each sample of each expert."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from benchmarks.quality.contest.intervals import Bootstrap, Result
from benchmarks.sets import priced
from experts.core.calls import Call
from experts.core.inputs import text_of
from experts.core.parsing.answers import canonical
from experts.core.types import Output
from foe_service.bundle.bundle import Bundle
from foe_service.data.records import Record
from frugal.replay import Priced
from fuser.arrays import Bools, Floats, Ints, pick
from fuser.tasks.generation import GenerationTask
from fuser.tasks.parts import PartsTask
from fuser.tasks.regression import RegressionTask

# What a reply may give away of its own worth.
SIGNALS: dict[str, Callable[[Output], float | None]] = {
    "stated confidence": lambda o: max(o.probs.values()) if o.probs else o.confidence,
    "token count": lambda o: o.output_tokens,
    "text length": lambda o: None if o.text is None else len(o.text),
    "the value itself": lambda o: o.value,
}


@dataclass(frozen=True)
class Split:
    """What the baselines read. The tables are [rows, columns]."""

    samples: Sequence[Call]
    quality: Floats  # of taking that output; for numbers, minus the squared error
    cost: Floats  # as recorded, with no cap
    usable: Bools
    signals: dict[str, Floats]  # those that the set has; NaN where an output lacks one
    inputs: list[str]
    bootstrap: Bootstrap
    answers: Ints | None = None  # equal where two answers are; None for numbers and free text
    numbers: tuple[Floats, Floats] | None = None  # the outputs on the target's scale; the targets
    rows: Priced | None = None  # for the baselines that fuse

    @classmethod
    def read(cls, bundle: Bundle, records: list[Record], bootstrap: Bootstrap) -> Self:
        rows, task = priced(bundle, records), bundle.task
        evidence, truth = rows.examples.evidence, rows.examples.truth
        if not rows.examples.asked.all():
            raise records[0].error("the baselines need every expert's output on every row")
        beliefs = [task.alone(evidence, column) for column in range(len(bundle.columns))]
        outputs = [[record.outputs[name] for name in bundle.columns] for record in records]
        signals = {
            name: np.array([[read(o) if o else math.nan for o in row] for row in outputs], float)
            for name, read in SIGNALS.items()
        }
        answers = numbers = None
        if isinstance(task, RegressionTask):
            numbers = np.stack([belief[:, 0] for belief in beliefs], axis=1), truth
        elif isinstance(task, PartsTask):  # an answer's code is the first column that has it
            answers = (task.likeness(evidence) == 1).argmax(2)
        elif not isinstance(task, GenerationTask):
            answers = np.stack([belief.argmax(1) for belief in beliefs], axis=1)
        elif task.short:
            said = [canonical(o.label or "") if o else "" for row in outputs for o in row]
            codes = {answer: code for code, answer in enumerate(dict.fromkeys(said))}
            answers = np.array([codes[answer] for answer in said]).reshape(len(records), -1)
        return cls(
            list(bundle.calls),
            np.stack([task.quality(belief, truth) for belief in beliefs], axis=1),
            rows.charge,
            evidence.seen,
            {name: table for name, table in signals.items() if np.isfinite(table).any()},
            [text_of(record.input) or "" for record in records],
            bootstrap,
            answers,
            numbers,
            rows,
        )

    def __len__(self) -> int:
        return len(self.quality)

    @cached_property
    def experts(self) -> dict[str, list[int]]:
        """Each expert's columns, in the order in which they are asked."""
        names = [sample.expert for sample in self.samples]
        return {name: [k for k, own in enumerate(names) if own == name] for name in names}

    @property
    def firsts(self) -> list[int]:
        return [columns[0] for columns in self.experts.values()]

    def cost_weights(self) -> Floats:
        """What a unit of money may be worth in quality, from everything to nothing."""
        return np.array([1e9, *np.geomspace(10, 3e-4, 36), 0]) / self.cost.mean()

    def folds(self, count: int) -> list[Bools]:
        """The rows that each fold leaves out. A cluster stays together."""
        return [self.bootstrap.clusters % count == fold for fold in range(count)]

    def agree(self, one: int, other: int) -> Bools:
        same = self.answers[:, one] == self.answers[:, other]
        return same & self.usable[:, one] & self.usable[:, other]

    def result(self, quality: Floats, values: Floats, cost: Floats) -> Result:
        """From a value for each row. Numbers are judged by Pearson's r, and not by `quality`."""
        mean = self.bootstrap.mean
        if self.numbers:
            return Result(self.bootstrap.correlation(values, self.numbers[1]), mean(cost))
        return Result(mean(quality), mean(cost))

    def taking(self, columns: Ints | int, cost: Floats | None = None) -> Result:
        """Of answering with these outputs. Without a `cost`, nothing else was asked."""
        values = pick(self.numbers[0], columns) if self.numbers else np.zeros(0)
        cost = pick(self.cost, columns) if cost is None else cost
        return self.result(pick(self.quality, columns), values, cost)


def in_every_order(records: list[Record], samples: Sequence[Call]) -> list[Record]:
    """Copies of the records in which each of an expert's samples comes first in turn.

    Samples are interchangeable, so this lets a baseline that asks once learn from them all.
    """
    counts = {sample.expert: sample.sample for sample in samples}

    def turned(record: Record, by: int) -> Record:
        sources = (Call(expert, (n - 1 + by) % counts[expert] + 1) for expert, n, _ in samples)
        pairs = zip(samples, sources, strict=True)
        return replace(record, outputs={to.name: record.outputs[of.name] for to, of in pairs})

    return [turned(record, by) for by in range(max(counts.values())) for record in records]


def clusters_of(records: list[Record], mark: str | None) -> list[str]:
    ids = [record.id or f"line {record.line}" for record in records]
    return [each.rpartition(mark)[0] for each in ids] if mark else ids
