"""The default forecaster: a network that prices every set of experts at once.

The network learns from the out-of-fold answers of the fuser that will serve, judged by what that
fuser says once it has heard everyone, which is far less noisy than the label.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar, Self

import numpy as np

from frugal.forecasters.gains import KEPT_AT_FIRST, GainModel
from frugal.forecasters.training_set import PlannerTrainingSet, random_states, visited_states
from fuser.arrays import Floats, Ints, in_parallel
from fuser.evidence import Evidence
from fuser.fuser import CrossFit, Fuser
from fuser.network import BATCH, Batch, Network, Schedule
from fuser.tasks.base import Task

if TYPE_CHECKING:
    from torch import Tensor


def _read(task: Task, evidence: Evidence, belief: Floats) -> Floats:
    return np.concatenate([evidence.features, task.summary(belief, evidence)], axis=1)


@dataclass(frozen=True)
class Lookahead:
    """Forecasts gains with a network."""

    name: ClassVar[str] = "lookahead"
    starts_with_anyone: ClassVar[bool] = True
    network: Network  # its outputs are those that `GainModel.of` reads

    @classmethod
    def fit_folds(cls, crossfit: CrossFit, prices: Floats, seed: int) -> list[Self]:
        rng, folds = np.random.default_rng([seed, 3]), len(crossfit.fusers)
        schedule = schedule_for(crossfit.examples.evidence)
        training_set = PlannerTrainingSet.at(random_states(crossfit, rng), crossfit, rng)
        brief = replace(schedule, steps=schedule.steps // 3)
        draft = cls(_fit(crossfit, training_set, np.arange(len(training_set.rows)), brief, rng))
        visited = visited_states(crossfit, draft, prices, rng)
        training_set = training_set.joined(PlannerTrainingSet.at(visited, crossfit, rng))

        def fit(fold: int) -> Network:
            usable = np.flatnonzero(training_set.rows % folds != fold)
            return _fit(
                crossfit, training_set, usable, schedule, np.random.default_rng([seed, 4, fold])
            )

        return [cls(network) for network in in_parallel(fit, range(folds))]

    @classmethod
    def pooled(cls, members: Sequence[Self]) -> Self:
        """The mean of their forecasts, which is their terms side by side."""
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

    def forecast(self, fuser: Fuser, evidence: Evidence, belief: Floats) -> GainModel:
        outputs = self.network(_read(fuser.task, evidence, belief))
        outputs = outputs.reshape(len(outputs), _outputs(evidence), -1)
        return GainModel.of(outputs, fuser.task.expected_loss(belief), evidence.roster)


def _outputs(evidence: Evidence) -> int:
    return 2 + evidence.roster.distinct(evidence.experts) * evidence.roster.levels


def _fit(
    crossfit: CrossFit,
    training_set: PlannerTrainingSet,
    usable: Ints,
    schedule: Schedule,
    rng: np.random.Generator,
) -> Network:
    import torch

    task, known, roster = (
        crossfit.task,
        crossfit.examples.evidence,
        crossfit.examples.evidence.roster,
    )

    def next_batch() -> Batch:
        chosen = rng.choice(usable, BATCH)
        belief = training_set.belief[chosen]
        rows, asked, cut = training_set.rows, training_set.asked, training_set.cut
        evidence = known.take(rows[chosen], asked[chosen], cut[chosen])
        expected_loss = torch.from_numpy(task.expected_loss(belief)[:, None] + 1e-4)
        extra = training_set.extra[chosen][..., None] == 1 + np.arange(roster.levels)
        calls = torch.from_numpy(extra.reshape(*extra.shape[:2], -1)).float()
        gains = torch.from_numpy(training_set.gains[chosen])

        def loss(outputs: "Tensor") -> "Tensor":
            scale, threshold = outputs[:, :1].sigmoid() * 2 * expected_loss, outputs[:, 1:2]
            own = roster.spread(outputs[:, 2:].unflatten(1, (-1, roster.levels)))
            effect = torch.nn.functional.softplus(own[:, :, :1])
            if roster.token_caps:
                shares = (own[:, :, 1:] + KEPT_AT_FIRST).sigmoid()
                effect = torch.cat([effect, shares], 2).cumprod(2)
            effects = (calls * effect.flatten(1)[:, None]).sum(2)
            removed = scale * (threshold.sigmoid() - (threshold - effects).sigmoid())
            # Gains vary about as much as the expected loss.
            return ((removed - gains) ** 2 / (expected_loss + 0.05)).mean()

        return _read(task, evidence, belief), loss

    return Network.fit(next_batch, np.zeros(_outputs(known)), schedule, rng)


def schedule_for(evidence: Evidence) -> Schedule:
    rows = len(evidence)
    return Schedule(
        hidden=int(np.clip(6 * evidence.experts, 48, 128)),
        steps=min(max(rows // 3, min(3 * rows, 700)), 2000, 250 * evidence.experts),
        learning_rate=0.003,
        weight_decay=float(np.clip(800 / rows, 0.1, 0.4)),
    )
