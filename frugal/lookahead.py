"""The default forecaster: a network that prices every set of experts at once.

The fuser's doubt is split into a few *causes*. For the state at hand, the network gives each cause
a size and a resistance, and each expert a push against it. A set of experts removes

    size × (σ(resistance) − σ(resistance − the sum of their pushes))

of the loss. With little resistance, experts stand in for each other; with much, they only help
together. The network learns from the out-of-fold answers of the fuser that will serve, judged by
what that fuser says once it has heard everyone, which is far less noisy than the label.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Self

import numpy as np

from frugal.graph import Graph, subsets
from frugal.lessons import Lessons
from fuser.arrays import Bools, Floats, Ints, in_parallel
from fuser.evidence import Evidence
from fuser.fuser import CrossFit, Fuser
from fuser.network import BATCH, Batch, Network, Schedule
from fuser.task import Task

if TYPE_CHECKING:
    from torch import Tensor

CAUSES = 2  # for each fold; the pooled forecaster has those of all folds
SHORTLIST = 5  # experts whose every subset is searched at each step


def _sigmoid(x: Floats) -> Floats:
    return 0.5 + 0.5 * np.tanh(0.5 * x)


def _read(task: Task, evidence: Evidence, belief: Floats) -> Floats:
    return np.concatenate([evidence.features, task.summary(belief, evidence)], axis=1)


@dataclass(frozen=True)
class Causes:
    doubt: Floats  # [rows]
    size: Floats  # [rows, causes]
    resistance: Floats  # [rows, causes]
    push: Floats  # [rows, experts, causes]

    def take(self, rows: Ints) -> Self:
        return type(self)(self.doubt[rows], self.size[rows], self.resistance[rows], self.push[rows])

    def graph(self, candidates: Bools, tolls: Floats) -> Graph:
        members = self._shortlist(candidates, tolls)
        nodes = subsets(members.shape[1], members.shape[1]).astype(self.push.dtype, copy=False)
        push = self.push[np.arange(len(members))[:, None], members]
        left = (_sigmoid(self.resistance[:, None] - nodes @ push) @ self.size[:, :, None])[:, :, 0]
        return Graph(members, nodes, left + (self.doubt[:, None] - left[:, :1]))

    def _shortlist(self, candidates: Bools, tolls: Floats) -> Ints:
        rows, experts = candidates.shape
        if experts <= SHORTLIST:
            return np.arange(experts)[None].repeat(rows, 0)
        # What an expert would gain were there no resistance, so that pairs are found too.
        at_stake = self.size * _sigmoid(self.resistance)
        promise = (-np.expm1(-self.push) @ at_stake[:, :, None])[:, :, 0] + 1e-12
        # Ranks by promise where tolls are slight, and by promise per toll where they are not.
        worth = promise / (tolls + 0.1 * promise.max(1, keepdims=True))
        return np.where(candidates, -worth, 1).argpartition(SHORTLIST - 1, axis=1)[:, :SHORTLIST]


@dataclass(frozen=True)
class Lookahead:
    name: ClassVar[str] = "lookahead"
    network: Network  # its outputs are [2 + experts, causes]: sizes, resistances, pushes

    @classmethod
    def fit_folds(cls, crossfit: CrossFit, seed: int) -> list[Self]:
        lessons = Lessons.draw(crossfit, seed)
        folds = len(crossfit.fusers)

        def fit(fold: int) -> Network:
            usable = np.flatnonzero(lessons.rows % folds != fold)
            return cls._fit(crossfit, lessons, usable, np.random.default_rng([seed, 4, fold]))

        return [cls(network) for network in in_parallel(fit, range(folds))]

    @classmethod
    def _fit(
        cls, crossfit: CrossFit, lessons: Lessons, usable: Ints, rng: np.random.Generator
    ) -> Network:
        import torch

        task, known = crossfit.task, crossfit.examples.evidence

        def next_batch() -> Batch:
            chosen = rng.choice(usable, BATCH)
            belief = lessons.belief[chosen]
            evidence = known.take(lessons.rows[chosen], lessons.asked[chosen])
            doubt = torch.from_numpy(task.doubt(belief)[:, None] + 1e-4)
            extra = torch.from_numpy(lessons.extra[chosen]).float()
            gains = torch.from_numpy(lessons.gains[chosen])

            def loss(outputs: "Tensor") -> "Tensor":
                outputs = outputs.view(BATCH, -1, CAUSES)
                size = outputs[:, :1].sigmoid() * doubt[:, None] * (2 / CAUSES)
                resistance, push = outputs[:, 1:2], torch.nn.functional.softplus(outputs[:, 2:])
                removed = resistance.sigmoid() - (resistance - extra @ push).sigmoid()
                # Gains vary about as much as there is doubt.
                return (((size * removed).sum(2) - gains) ** 2 / (doubt + 0.05)).mean()

            return _read(task, evidence, belief), loss

        start = np.zeros((2 + known.experts, CAUSES))
        start[1] = np.linspace(-1, 1, CAUSES)
        return Network.fit(next_batch, start.ravel(), schedule_for(len(known)), rng)

    @classmethod
    def pooled(cls, members: Sequence[Self]) -> Self:
        """The mean of their forecasts, which is their causes side by side."""
        networks = []
        for place, member in enumerate(members):
            # Averaging divides by the number of members, and each has outputs of its own.
            own = np.eye(len(members), dtype=np.float32)[place][:, None] * len(members)
            net = member.network
            hidden = len(net.hidden_bias)
            weights = (net.output_weights.reshape(hidden, -1, 1, CAUSES) * own).reshape(hidden, -1)
            bias = (net.output_bias.reshape(-1, 1, CAUSES) * own).ravel()
            networks.append(Network(net.hidden_weights, net.hidden_bias, weights, bias))
        return cls(Network.averaged(networks))

    def work(self, fuser: Fuser) -> int:
        return fuser.scorer.work + self.network.hidden_weights.size

    def forecast(self, fuser: Fuser, evidence: Evidence, belief: Floats) -> Causes:
        outputs = self.network(_read(fuser.task, evidence, belief))
        outputs = outputs.reshape(len(evidence), 2 + evidence.experts, -1)
        doubt = fuser.task.doubt(belief)
        size = _sigmoid(outputs[:, 0]) * ((doubt[:, None] + 1e-4) * (2 / outputs.shape[2]))
        return Causes(doubt, size, outputs[:, 1], np.logaddexp(0, outputs[:, 2:]))


def schedule_for(rows: int) -> Schedule:
    return Schedule(
        hidden=64,
        steps=int(np.clip(rows / 3, 150, 1500)),
        learning_rate=0.006,
        weight_decay=float(np.clip(3000 / rows, 0.1, 5)),
    )
