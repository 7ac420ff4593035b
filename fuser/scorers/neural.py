"""Scorers that are small networks, trained with experts hidden at random."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self, cast

import numpy as np

from fuser.arrays import Array, Bools, Floats, Ints, chunks
from fuser.compiled import compiled
from fuser.evidence import Evidence
from fuser.network import BATCH, Batch, Network, Schedule
from fuser.roster import Roster
from fuser.tasks.base import Examples, Task
from fuser.tasks.parts import PartsTask

PARTS_PER_BATCH, MIN_BATCH = 2560, 16


def schedule_for(rows: int) -> Schedule:
    """Size the training to the rows: fewer get more decay, and fewer steps, up to 5,000 rows."""
    return Schedule(
        hidden=96,
        steps=int(np.clip(rows / 5, 100, 1000)),
        learning_rate=0.01,
        weight_decay=float(np.clip(1500 / rows, 0.1, 5)),
    )


def draw_batch(examples: Examples, size: int, rng: np.random.Generator) -> tuple[Evidence, Array]:
    """Draw rows and their truth, with experts hidden and cut off at random."""
    rows = rng.integers(len(examples), size=size)
    asked = examples.evidence.random_subsets(rows, rng, whole=0.25)
    cut = examples.random_cuts(rows, asked, rng)
    return examples.evidence.take(rows, asked, cut), examples.truth[rows]


@dataclass(frozen=True)
class NeuralScorer:
    """Trains and runs a network. A subclass says what it reads and what its outputs mean."""

    name: ClassVar[str]
    network: Network

    @classmethod
    def read(cls, task: Task, evidence: Evidence) -> Floats:
        """Return the network's inputs."""
        raise NotImplementedError

    @classmethod
    def start(cls, evidence: Evidence) -> Floats:
        """Return the network's outputs before training."""
        raise NotImplementedError

    @classmethod
    def combine(cls, outputs: Any, basis: Any, roster: Roster) -> Any:
        """Turn the network's outputs into scores: tensors in training, and otherwise arrays."""
        raise NotImplementedError

    @classmethod
    def fit(cls, task: Task, examples: Examples, rng: np.random.Generator) -> Self:
        import torch

        def next_batch() -> Batch:
            evidence, truth = draw_batch(examples, BATCH, rng)
            basis = torch.from_numpy(task.basis(evidence)).float()
            return cls.read(task, evidence), lambda outputs: task.training_loss(
                cls.combine(outputs, basis, evidence.roster), evidence, truth
            )

        start = cls.start(examples.evidence)
        return cls(Network.fit(next_batch, start, schedule_for(len(examples)), rng))

    @classmethod
    def pooled(cls, members: Sequence[Self]) -> Self:
        return cls(Network.averaged([member.network for member in members]))

    @property
    def work(self) -> int:
        return self.network.hidden_weights.size + self.network.output_weights.size

    def scores(self, task: Task, evidence: Evidence) -> Floats:
        outputs = self.network(self.read(task, evidence))
        return self.combine(outputs, task.basis(evidence), evidence.roster)


@dataclass(frozen=True)
class Agreement(NeuralScorer):
    """A vote whose weights are set for each row, from who agrees with whom and how surely.

    It never reads which answer an expert gave, so it needs few rows however many answers there are.
    """

    name = "agreement"

    @classmethod
    def read(cls, task: Task, evidence: Evidence) -> Floats:
        return evidence.features

    @classmethod
    def start(cls, evidence: Evidence) -> Floats:
        return np.ones(evidence.roster.distinct(evidence.experts))

    @classmethod
    def combine(cls, outputs: Any, basis: Any, roster: Roster) -> Any:
        if isinstance(basis, np.ndarray):
            return _blend(outputs, roster.owners, np.ascontiguousarray(basis), 0)
        return (roster.spread(outputs)[:, None] @ basis)[:, 0]


@dataclass(frozen=True)
class Gate(NeuralScorer):
    """`agreement` that also reads the answers, and may add to the score of any of them.

    So it learns each expert's specialities and confusions, and can give an answer that none gave.
    """

    name = "gate"

    @classmethod
    def read(cls, task: Task, evidence: Evidence) -> Floats:
        support, _, shares, features = evidence.tally
        return _gate_inputs(features, evidence.seen, support, evidence.signals, shares)

    @classmethod
    def start(cls, evidence: Evidence) -> Floats:
        return np.concatenate([Agreement.start(evidence), np.zeros(evidence.width)])

    @classmethod
    def combine(cls, outputs: Any, basis: Any, roster: Roster) -> Any:
        if isinstance(basis, np.ndarray):
            return _blend(outputs, roster.owners, np.ascontiguousarray(basis), basis.shape[2])
        experts = roster.distinct(basis.shape[1])
        return Agreement.combine(outputs[:, :experts], basis, roster) + outputs[:, experts:]


@compiled
def _blend(outputs: Floats, owners: Ints, basis: Floats, offsets: int) -> Floats:
    """Weigh each expert's basis by its output, and add the last `offsets` outputs to the scores."""
    rows, columns, width = basis.shape
    scores = np.zeros((rows, width), outputs.dtype)
    for row in range(rows):
        for column in range(columns):
            weight = outputs[row, owners[column] if len(owners) else column]
            for answer in range(width):
                scores[row, answer] += weight * basis[row, column, answer]
        for answer in range(offsets):
            scores[row, answer] += outputs[row, answer - offsets]
    return scores


@compiled
def _gate_inputs(
    features: Floats, seen: Bools, support: Floats, signals: Floats, shares: Floats
) -> Floats:
    """Concatenate the features, the support, the support times confidence, and the shares."""
    rows, experts, width = support.shape
    start = features.shape[1]
    inputs = np.zeros((rows, start + (2 * experts + 1) * width), support.dtype)
    for row, own in enumerate(inputs):
        for place in range(start):
            own[place] = features[row, place]
        for expert in range(experts):
            plain, surely = start + expert * width, start + (experts + expert) * width
            for answer in range(width if seen[row, expert] else 0):
                own[plain + answer] = backing = support[row, expert, answer]
                own[surely + answer] = backing * signals[row, expert, 0]
        for answer in range(width):
            own[start + 2 * experts * width + answer] = shares[row, answer]
    return inputs


@dataclass(frozen=True)
class Mlp(NeuralScorer):
    """The fuser of Wang et al. (2024): concatenated probabilities in, the label out.

    We add who was asked, so that one network serves every subset.
    """

    name = "mlp"

    @classmethod
    def read(cls, task: Task, evidence: Evidence) -> Floats:
        stated = task.stated(evidence).reshape(len(evidence), -1)
        return np.concatenate([3 * stated, evidence.seen], axis=1)

    @classmethod
    def start(cls, evidence: Evidence) -> Floats:
        return np.zeros(evidence.width)

    @classmethod
    def combine(cls, outputs: Any, basis: Any, roster: Roster) -> Any:
        return outputs


@dataclass(frozen=True)
class ByPart:
    """Scores each label or value of an answer with several parts, with one small network.

    Every part of a row is an example for the same weights, so few rows go far.
    """

    name: ClassVar[str] = "parts"
    network: Network
    width: int

    @classmethod
    def fit(cls, task: Task, examples: Examples, rng: np.random.Generator) -> Self:
        import torch

        width = examples.evidence.width
        size = int(np.clip(PARTS_PER_BATCH // width, MIN_BATCH, BATCH))

        def next_batch() -> Batch:
            evidence, truth = draw_batch(examples, size, rng)
            start = torch.from_numpy(task.basis(evidence).sum(1)).float()
            return _read_parts(task, evidence), lambda outputs: task.training_loss(
                start + outputs.reshape(size, width), evidence, truth
            )

        # A row holds many examples, so it takes far less decay than the other networks.
        schedule = Schedule(
            hidden=32,
            steps=int(np.clip(len(examples) / 5, 200, 1000)),
            learning_rate=0.02,
            weight_decay=float(np.clip(150 / len(examples), 0.05, 1)),
        )
        return cls(Network.fit(next_batch, np.zeros(1), schedule, rng), width)

    @classmethod
    def pooled(cls, members: Sequence[Self]) -> Self:
        return cls(Network.averaged([member.network for member in members]), members[0].width)

    @property
    def work(self) -> int:
        return self.width * self.network.hidden_weights.size

    def scores(self, task: Task, evidence: Evidence) -> Floats:
        numbers = self.width * sum(self.network.hidden_weights.shape)
        parts = map(evidence.take, chunks(len(evidence), numbers))
        outputs = np.concatenate([self.network(_read_parts(task, part)) for part in parts])
        return task.basis(evidence).sum(1) + outputs.reshape(len(evidence), self.width)


def _read_parts(task: Task, evidence: Evidence) -> Floats:
    features = cast(PartsTask, task).part_features(evidence)
    return features.reshape(-1, features.shape[2])
