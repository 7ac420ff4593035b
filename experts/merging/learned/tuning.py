"""Tuning a merge without labels, by making its predictions confident.

A model that always gives one answer is the most confident of all. So the tuning is scored on
held-out rows as it goes, and ends at its best point, which may be where it began.
"""

import random
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from experts.merging.learned.batches import Row, batches, log_probs, score

_BATCH = 16  # from each set of examples
_CHECKS = 10


class Tuning(NamedTuple):
    """The rows and settings that a merge is tuned with."""

    fitting: Sequence[Sequence[Row]]
    held_out: Sequence[Sequence[Row]]
    steps: int
    learning_rate: float
    seed: int


class Kept(NamedTuple):
    """The step of tuning whose result was kept, and its score."""

    step: int
    score: float
    score_at_start: float


def tune(
    model: Any,
    parameters: list[Tensor],
    tuning: Tuning,
    apply: Callable[[], None] = lambda: None,
    pull_back: Callable[[], None] = lambda: None,
) -> Kept:
    """Where `parameters` are outside the model, `apply` brings them into its weights, and
    `pull_back` turns its gradients into theirs."""
    optimiser = torch.optim.Adam(parameters, tuning.learning_rate)
    draws = random.Random(tuning.seed)
    apply()
    first = score(model, tuning.held_out)
    kept, best = Kept(0, first, first), [each.detach().clone() for each in parameters]
    between_checks = max(tuning.steps // _CHECKS, 10)
    for step in tqdm(range(1, tuning.steps + 1), "Tuning", unit="step", mininterval=5, leave=False):
        model.zero_grad()
        for rows in tuning.fitting:
            backward_entropy(model, draws.sample(rows, min(_BATCH, len(rows))))
        pull_back()
        optimiser.step()
        apply()
        is_checked = step % between_checks == 0 or step == tuning.steps
        if is_checked and (now := score(model, tuning.held_out)) >= kept.score:
            kept, best = Kept(step, now, first), [each.detach().clone() for each in parameters]
    for parameter, value in zip(parameters, best, strict=True):
        parameter.detach().copy_(value)
    apply()
    return kept


def backward_entropy(model: Any, rows: Sequence[Row]) -> None:
    """Adds the gradient of the mean entropy of the predictions."""
    count = sum(len(row.targets) for row in rows)
    for batch in batches(model, rows):
        predicted = log_probs(model, batch)
        (-(predicted.exp() * predicted).sum() / count).backward()


def adamerge(
    model: Any, vectors: dict[str, Tensor], start: float, layer_wise: bool, tuning: Tuning
) -> tuple[Tensor, Kept]:
    """AdaMerging (Yang et al., 2024). `model` has every coefficient at `start`, and is tuned.

    `vectors` holds stacked task vectors by parameter. The coefficients have a row for each of
    those, or one for them all, and a column for each model.
    """
    weights = [model.get_parameter(name).requires_grad_() for name in vectors]
    origins = [weight.detach().flatten().clone() for weight in weights]
    stacks = [stack.flatten(1).to(model.device) for stack in vectors.values()]
    shape = len(stacks) if layer_wise else 1, len(stacks[0])
    coefficients = stacks[0].new_full(shape, start)

    def apply() -> None:
        rows = coefficients.expand(len(stacks), -1)
        for weight, origin, stack, row in zip(weights, origins, stacks, rows, strict=True):
            weight.detach().copy_(torch.addmv(origin, stack.T, row - start).view_as(weight))

    def pull_back() -> None:
        slopes = [
            stack.new_zeros(len(stack)) if weight.grad is None else stack @ weight.grad.flatten()
            for weight, stack in zip(weights, stacks, strict=True)
        ]
        coefficients.grad = torch.stack(slopes).sum_to_size(shape)

    return coefficients, tune(model, [coefficients], tuning, apply, pull_back)
