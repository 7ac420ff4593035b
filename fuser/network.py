"""A network with one hidden layer: trained by torch, kept and run as NumPy arrays."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from fuser.arrays import Floats
from fuser.compiled import unchecked

if TYPE_CHECKING:
    from torch import Tensor

BATCH = 256

# A batch: the network's inputs, and the loss as a function of its outputs.
Batch = tuple[Floats, Callable[["Tensor"], "Tensor"]]


@contextmanager
def one_thread_each() -> Iterator[None]:
    """Limit torch to one thread, since small networks train faster side by side."""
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
        """Run the network: by NumPy on training's float32, and by a loop on requests' float64."""
        w1, b1 = self.hidden_weights, self.hidden_bias
        if inputs.itemsize == 4:
            return np.maximum(inputs @ w1 + b1, 0) @ self.output_weights + self.output_bias
        inputs = np.ascontiguousarray(inputs)
        return _sparse_forward(inputs, w1, b1, self.output_weights, self.output_bias)

    @classmethod
    def averaged(cls, networks: Sequence[Self]) -> Self:
        """Return one wider network whose output is the mean of theirs."""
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


@unchecked
def _sparse_forward(inputs: Floats, w1: Floats, b1: Floats, w2: Floats, b2: Floats) -> Floats:
    """Run the network, skipping zeros: most inputs, and about half of the hidden units."""
    if w1.shape != (inputs.shape[1], len(b1)) or w2.shape != (len(b1), len(b2)):
        raise ValueError("the network's weights do not fit its inputs")
    hidden, outputs = np.empty(len(b1)), np.empty((len(inputs), len(b2)))
    for row in range(len(inputs)):
        _affine(inputs[row], w1, b1, hidden)
        for unit in range(len(hidden)):
            hidden[unit] = max(hidden[unit], 0.0)
        _affine(hidden, w2, b2, outputs[row])
    return outputs


@unchecked
def _affine(values: Floats, weights: Floats, bias: Floats, sums: Floats) -> None:
    used, count = np.empty(len(values), np.uint32), 0
    for place, value in enumerate(values):  # with no branch, which a processor could not foresee
        used[count] = place
        count += value != 0
    for unit in range(len(sums)):
        sums[unit] = bias[unit]
    for start in range(0, count - 3, 4):  # four at a time, so that `sums` is read less often
        i, j, k, m = used[start], used[start + 1], used[start + 2], used[start + 3]
        a, b, c, d = values[i], values[j], values[k], values[m]
        for unit in range(len(sums)):
            first = a * weights[i, unit] + b * weights[j, unit]
            sums[unit] += first + c * weights[k, unit] + d * weights[m, unit]
    for i in used[count - count % 4 : count]:
        a = values[i]
        for unit in range(len(sums)):
            sums[unit] += a * weights[i, unit]
