"""The default forecaster: a network that prices every set of experts at once.

The fuser's doubt is split into *causes*, one from each fold's network. For the state at hand, a
cause has a size and a resistance, and each expert a push against it. A set of experts removes

    size × (σ(resistance) − σ(resistance − the sum of their pushes))

of the loss. With little resistance, experts stand in for each other; with much, they only help
together. The network learns from the out-of-fold answers of the fuser that will serve, judged by
what that fuser says once it has heard everyone, which is far less noisy than the label.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar, Self

import numpy as np
from scipy.special import expit

from frugal.graph import Graph, subsets
from frugal.lessons import Lessons, random_states, visited_states
from fuser.arrays import Bools, Floats, Ints, in_parallel
from fuser.evidence import Evidence
from fuser.fuser import CrossFit, Fuser
from fuser.network import BATCH, Batch, Network, Schedule
from fuser.task import Task

if TYPE_CHECKING:
    from torch import Tensor

SHORTLIST = 5  # experts whose every subset is searched at each step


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
        nodes = subsets(members.shape[1], members.shape[1])
        push = self.push[np.arange(len(members))[:, None], members]
        left = np.vecdot(expit(self.resistance[:, None] - nodes @ push), self.size[:, None])
        return Graph(members, nodes, left + (self.doubt[:, None] - left[:, :1]))

    def _shortlist(self, candidates: Bools, tolls: Floats) -> Ints:
        rows, experts = candidates.shape
        if experts <= SHORTLIST:
            return np.arange(experts)[None].repeat(rows, 0)
        # What an expert would gain were there no resistance, so that pairs are found too.
        at_stake = self.size * expit(self.resistance)
        promise = np.vecdot(np.tanh(self.push / 2), at_stake[:, None]) + 1e-12
        # Ranks by promise where tolls are slight, and by promise per toll where they are not.
        worth = promise / (tolls + 0.1 * np.maximum.reduce(promise, 1, keepdims=True))
        # No gain repays a toll above 1. If somebody must be asked all the same, the cheapest is.
        cost = np.where(candidates, np.where(tolls > 1, tolls - promise, -worth), np.inf)
        return cost.argpartition(SHORTLIST - 1, axis=1)[:, :SHORTLIST]


@dataclass(frozen=True)
class Lookahead:
    name: ClassVar[str] = "lookahead"
    opens_with_anyone: ClassVar[bool] = True
    network: Network  # its outputs are [2 + experts, causes]: sizes, resistances, pushes

    @classmethod
    def fit_folds(cls, crossfit: CrossFit, prices: Floats, seed: int) -> list[Self]:
        rng, folds = np.random.default_rng([seed, 3]), len(crossfit.fusers)
        schedule = schedule_for(crossfit.examples.evidence)
        lessons = Lessons.at(random_states(crossfit, rng), crossfit, rng)
        brief = replace(schedule, steps=schedule.steps // 3)
        draft = cls(_fit(crossfit, lessons, np.arange(len(lessons.rows)), brief, rng))
        visited = visited_states(crossfit, draft, prices, rng)
        lessons = lessons.joined(Lessons.at(visited, crossfit, rng))

        def fit(fold: int) -> Network:
            usable = np.flatnonzero(lessons.rows % folds != fold)
            return _fit(crossfit, lessons, usable, schedule, np.random.default_rng([seed, 4, fold]))

        return [cls(network) for network in in_parallel(fit, range(folds))]

    @classmethod
    def pooled(cls, members: Sequence[Self]) -> Self:
        """The mean of their forecasts, which is their causes side by side."""
        networks = []
        # Averaging divides by the number of members, and each has outputs of its own.
        for member, own in zip(
            members, np.eye(len(members), dtype="f4") * len(members), strict=True
        ):
            net = member.network
            weights, bias = np.kron(net.output_weights, own), np.kron(net.output_bias, own)
            networks.append(replace(net, output_weights=weights, output_bias=bias))
        return cls(Network.averaged(networks))

    def work(self, fuser: Fuser) -> int:
        return fuser.scorer.work + self.network.hidden_weights.size

    def forecast(self, fuser: Fuser, evidence: Evidence, belief: Floats) -> Causes:
        outputs = self.network(_read(fuser.task, evidence, belief))
        outputs = outputs.reshape(len(evidence), 2 + evidence.experts, -1)
        doubt = fuser.task.doubt(belief)
        size = expit(outputs[:, 0]) * ((doubt[:, None] + 1e-4) * (2 / outputs.shape[2]))
        return Causes(doubt, size, outputs[:, 1], np.logaddexp(0, outputs[:, 2:]))


def _fit(
    crossfit: CrossFit, lessons: Lessons, usable: Ints, schedule: Schedule, rng: np.random.Generator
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
            size, resistance = outputs[:, :1].sigmoid() * 2 * doubt, outputs[:, 1:2]
            pushes = (extra * torch.nn.functional.softplus(outputs[:, None, 2:])).sum(2)
            removed = size * (resistance.sigmoid() - (resistance - pushes).sigmoid())
            # Gains vary about as much as there is doubt.
            return ((removed - gains) ** 2 / (doubt + 0.05)).mean()

        return _read(task, evidence, belief), loss

    return Network.fit(next_batch, np.zeros(2 + known.experts), schedule, rng)


def schedule_for(evidence: Evidence) -> Schedule:
    rows = len(evidence)
    return Schedule(
        hidden=int(np.clip(6 * evidence.experts, 48, 128)),
        steps=min(max(rows // 3, min(3 * rows, 700)), 2000, 250 * evidence.experts),
        learning_rate=0.003,
        weight_decay=float(np.clip(800 / rows, 0.1, 0.4)),
    )
