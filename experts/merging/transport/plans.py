"""Transport plans between two layers' neurons.

A plan is [source neurons, anchor neurons]. Its rows share a mass of 1 equally, as do its columns.
"""

import math

import numpy as np
import torch
from scipy import optimize, sparse
from torch import Tensor

_MAX_COPIES = 4  # of the wider layer's neurons; past that, a linear program is the smaller problem
_MAX_ROUNDS = 1000
_TOLERANCE = 1e-6  # of misplaced mass


def plan_for(squares: Tensor, epsilon: float | None) -> Tensor:
    """From squared distances. It is soft with an `epsilon`, and hard without."""
    cost = squares.clamp(min=0).sqrt()
    cost = cost / cost.max().clamp(min=1e-12)
    return hard_plan(cost) if epsilon is None else soft_plan(cost, epsilon)


def hard_plan(cost: Tensor) -> Tensor:
    """The earth mover's plan: an assignment, once copies of neurons have made the widths equal."""
    rows, columns = cost.shape
    count = math.lcm(rows, columns)
    if count > _MAX_COPIES * max(rows, columns):
        return _by_linear_program(cost)
    sources, anchors = torch.arange(count) % rows, torch.arange(count) % columns
    _, chosen = optimize.linear_sum_assignment(cost[sources][:, anchors].numpy())
    mass = cost.new_tensor(1 / count)
    return torch.zeros_like(cost).index_put((sources, anchors[chosen]), mass, accumulate=True)


def _by_linear_program(cost: Tensor) -> Tensor:
    rows, columns = cost.shape
    row_sums = sparse.kron(sparse.eye(rows), np.ones((1, columns)))
    column_sums = sparse.kron(np.ones((1, rows)), sparse.eye(columns))
    # In whole units of mass, which stay well above the solver's tolerance.
    masses = [columns] * rows + [rows] * columns
    solved = optimize.linprog(
        cost.flatten().numpy(), A_eq=sparse.vstack([row_sums, column_sums]), b_eq=masses
    )
    return torch.from_numpy(solved.x).view(rows, columns) / (rows * columns)


def soft_plan(cost: Tensor, epsilon: float) -> Tensor:
    """Sinkhorn's iteration (Cuturi, 2013), in logarithms, so that no `epsilon` underflows."""
    rows, columns = cost.shape
    logs = -cost / epsilon
    for _ in range(_MAX_ROUNDS):
        logs = logs.log_softmax(1).log_softmax(0)
        plan = logs.exp() / columns
        if (plan.sum(1) - 1 / rows).abs().sum() < _TOLERANCE:
            break
    return plan


def plan_by_heads(
    keys: Tensor, values: Tensor, heads: int, epsilon: float | None
) -> tuple[Tensor, Tensor]:
    """Plans for queries and keys, and for values, that move each head whole.

    Both arguments are squared distances. Two heads are as far apart as their best-matched neurons.
    """
    # Each is [source head, anchor head, source neuron, anchor neuron].
    blocks = [
        squares.unflatten(1, (heads, -1)).unflatten(0, (heads, -1)).transpose(1, 2)
        for squares in (keys, values)
    ]
    apart = [
        [sum(_least_cost(each[i, j]) for each in blocks) for j in range(heads)]
        for i in range(heads)
    ]
    pairs = list(zip(*optimize.linear_sum_assignment(apart), strict=True))

    def within(block: Tensor) -> Tensor:
        plan = torch.zeros_like(block)
        for pair in pairs:
            plan[pair] = plan_for(block[pair], epsilon) / heads
        return plan.transpose(1, 2).reshape(keys.shape)

    return within(blocks[0]), within(blocks[1])


def _least_cost(squares: Tensor) -> float:
    cost = squares.clamp(min=0).sqrt()
    return float((hard_plan(cost) * cost).sum())
