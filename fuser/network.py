"""A network with one hidden layer: trained by torch, kept and run as NumPy arrays."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from fuser.arrays import Floats

if TYPE_CHECKING:
    from torch import Tensor

BATCH = 256

# A batch: the network's inputs, and the loss as a function of its outputs.
Batch = tuple[Floats, Callable[["Tensor"], "Tensor"]]


@contextmanager
def one_thread_each() -> Iterator[None]:
    """Small networks train faster side by side than each spread over the cores."""
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        # torch finishes importing on an optimiser's first use, which two threads must not share.
        torch.optim.AdamW([torch.zeros(1)])
        yield
    finally:
        torch.set_num_threads(before)


@dataclass(frozen=True)
class Schedule:
    """A network's size and training settings."""

    hidden: int
    steps: int
    learning_rate: float
    weight_decay: float


@dataclass(frozen=True)
class Network:
    """The weights, and the forward pass."""

    hidden_weights: Floats
    hidden_bias: Floats
    output_weights: Floats
    output_bias: Floats

    def __call__(self, inputs: Floats) -> Floats:
        net = self._in_double if inputs.dtype == np.float64 else self
        weights = net.hidden_weights
        if len(inputs) == 1:  # with few experts seen, most of one request's inputs are zero
            used = inputs[0].nonzero()[0]
            inputs, weights = inputs.take(used, 1), weights.take(used, 0)
        return (
            np.maximum(inputs @ weights + net.hidden_bias, 0) @ net.output_weights + net.output_bias
        )

    @cached_property
    def _in_double(self) -> Self:
        layers = (self.hidden_weights, self.hidden_bias, self.output_weights, self.output_bias)
        return type(self)(*(layer.astype(np.float64) for layer in layers))

    @classmethod
    def averaged(cls, networks: Sequence[Self]) -> Self:
        """One wider network whose output is the mean of theirs."""
        return cls(
            np.concatenate([net.hidden_weights for net in networks], axis=1),
            np.concatenate([net.hidden_bias for net in networks]),
            np.concatenate([net.output_weights for net in networks]) / len(networks),
            np.mean([net.output_bias for net in networks], axis=0),
        )

    @classmethod
    def fit(
        cls,
        next_batch: Callable[[], Batch],
        output_bias: Floats,
        schedule: Schedule,
        rng: np.random.Generator,
    ) -> Self:
        """Train by AdamW, starting from a network that answers `output_bias` to everything."""
        import torch

        inputs = next_batch()[0].shape[1]
        start = (
            rng.normal(0, 0.5 / np.sqrt(inputs), (inputs, schedule.hidden)),
            np.zeros(schedule.hidden),
            rng.normal(0, 0.1 / np.sqrt(schedule.hidden), (schedule.hidden, len(output_bias))),
            output_bias,
        )
        w1, b1, w2, b2 = (torch.tensor(a, dtype=torch.float32, requires_grad=True) for a in start)
        groups: list[dict[str, Any]] = [
            {"params": [w1, w2]},
            {"params": [b1, b2], "weight_decay": 0.0},
        ]
        optimiser = torch.optim.AdamW(groups, weight_decay=schedule.weight_decay, fused=True)
        ramp = np.interp(np.linspace(0, 1, schedule.steps + 2)[1:-1], [0, 0.1, 1], [0, 1, 0])
        for rate in ramp * schedule.learning_rate:
            features, loss = next_batch()
            hidden = torch.addmm(b1, torch.from_numpy(features).float(), w1).relu()
            loss(torch.addmm(b2, hidden, w2)).backward()
            for group in optimiser.param_groups:
                group["lr"] = float(rate)
            optimiser.step()
            optimiser.zero_grad()
        return cls(*(layer.detach().numpy() for layer in (w1, b1, w2, b2)))
