"""A scorer for many labels and few rows, which counts each expert's confusions.

Dawid and Skene (1979) score a label by how likely it makes what each expert said. That takes the
experts to be independent. Here a network weighs those likelihoods for each row, beside the experts'
own votes, as `agreement` does.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from fuser.arrays import Floats, Ints
from fuser.evidence import Evidence
from fuser.network import BATCH, Batch, Network
from fuser.scorers.neural import draw_batch, schedule_for
from fuser.tasks.base import Examples, Task

PRIOR_ROWS = 4  # of each label, on which an expert is taken to be as right as it is on the whole
SCALE = 0.4  # of a log-likelihood, before the network has weighed it


@dataclass(frozen=True)
class Confusion:
    """Learns that one expert's "refund" often means "chargeback", from a handful of such rows."""

    name: ClassVar[str] = "confusion"
    network: Network  # gives two weights for each expert
    likelihoods: Floats  # [experts, the label said, the true label]: logarithms

    @classmethod
    def fit(cls, task: Task, examples: Examples, rng: np.random.Generator) -> Self:
        import torch

        counts = _smoothed_counts(examples)
        totals = counts.sum(1, keepdims=True)
        likelihoods = np.log(counts / totals).astype(np.float32)
        without_own = np.log((counts - 1).clip(min=1e-6) / (totals - 1)).astype(np.float32)

        def next_batch() -> Batch:
            evidence, truth = draw_batch(examples, BATCH, rng)
            said = _by_answer(likelihoods, evidence)
            own = np.arange(len(truth)), slice(None), truth
            said[own] = _by_answer(without_own, evidence)[own]  # a row may not vouch for itself
            basis = torch.from_numpy(_basis(task, evidence, said)).float()
            return evidence.features, lambda weights: task.training_loss(
                (weights[:, None] @ basis)[:, 0], evidence, truth
            )

        start = np.ones(2 * examples.evidence.experts)
        return cls(Network.fit(next_batch, start, schedule_for(len(examples)), rng), likelihoods)

    @classmethod
    def pooled(cls, members: Sequence[Self]) -> Self:
        chances = np.mean([np.exp(member.likelihoods) for member in members], axis=0)
        return cls(Network.averaged([member.network for member in members]), np.log(chances))

    @property
    def work(self) -> int:
        return self.network.hidden_weights.size + 4 * self.likelihoods[:, 0].size

    def scores(self, task: Task, evidence: Evidence) -> Floats:
        basis = _basis(task, evidence, _by_answer(self.likelihoods, evidence))
        return (self.network(evidence.features)[:, None] @ basis)[:, 0]


def _smoothed_counts(examples: Examples) -> Floats:
    """Count how often each expert said each label of each true one."""
    evidence = examples.evidence
    counts = np.zeros((evidence.experts, evidence.width, evidence.width))
    rows, experts = evidence.seen.nonzero()
    np.add.at(counts, (experts, _favourites(evidence)[rows, experts], examples.truth[rows]), 1)
    right = ((np.trace(counts, axis1=1, axis2=2) + 1) / (counts.sum((1, 2)) + 2))[:, None, None]
    return counts + PRIOR_ROWS * (right * np.eye(evidence.width) + (1 - right) / evidence.width)


def _favourites(evidence: Evidence) -> Ints:
    return evidence.answers[:, :, 0]


def _by_answer(table: Floats, evidence: Evidence) -> Floats:
    """[rows, experts, labels]: each expert's line of the table, for what it said."""
    return table[np.arange(evidence.experts), _favourites(evidence)]


def _basis(task: Task, evidence: Evidence, likelihoods: Floats) -> Floats:
    """[rows, 2 × experts, labels]: the experts' own scores, and then those by their confusions."""
    return np.hstack([task.basis(evidence), SCALE * likelihoods * evidence.seen[:, :, None]])
