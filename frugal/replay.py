"""Running the planner over recorded outputs, at many cost weights at once."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np

from frugal.planner import Limits, Planner, decide
from fuser.arrays import Bools, Floats, Ints, chunks, in_parallel
from fuser.tasks.base import Examples


@dataclass(frozen=True)
class Priced:
    """Examples, with what each of their calls costs."""

    examples: Examples
    price: Floats  # [rows, experts]: as expected before the call
    charge: Floats  # [rows, experts]: as charged after it

    def __len__(self) -> int:
        return len(self.examples)

    @property
    def least_cost(self) -> Floats:
        """[rows]: the charge of the cheapest call, which no plan can go below."""
        asked = self.examples.asked
        return np.where(asked.any(1), np.where(asked, self.charge, np.inf).min(1), 0)

    def take(self, rows: Any) -> Self:
        return type(self)(self.examples.take(rows), self.price[rows], self.charge[rows])


@dataclass(frozen=True)
class Outcomes:
    """How each row fared at each cost weight, [points, rows]."""

    quality: Floats
    cost: Floats
    calls: Floats
    value: Floats  # the belief's first column, which is the answer where that is a number
    turns: Ints  # [points, rows, experts]: the step at which each was asked, from 1; 0 for never

    @classmethod
    def joined(cls, parts: Sequence[Self], order: Ints | slice = slice(None)) -> Self:
        tables = ([getattr(part, field.name) for part in parts] for field in fields(cls))
        return cls(*(np.concatenate(table, axis=1)[:, order] for table in tables))


def replay(
    planner: Planner, rows: Priced, cost_weights: Floats, first_experts: Ints | None = None
) -> Outcomes:
    """An expert that a row's record lacks is unavailable for that row, and free."""

    def run(part: slice) -> Outcomes:
        return _replay(planner, rows.take(part), cost_weights, first_experts)

    size = max(rows.examples.evidence.numbers_per_row, 100 * len(cost_weights))
    return Outcomes.joined(in_parallel(run, chunks(len(rows), size)))


def _replay(
    planner: Planner, rows: Priced, cost_weights: Floats, first_experts: Ints | None
) -> Outcomes:
    examples = rows.examples
    row = np.tile(np.arange(len(examples)), len(cost_weights))
    cost_weight = cost_weights.repeat(len(examples))
    asked: Bools = np.zeros((len(row), examples.evidence.experts), bool)
    turns = np.zeros(asked.shape, np.min_scalar_type(asked.shape[1]))
    quality, value = np.zeros((2, len(row)))
    going = np.arange(len(row))
    state = row.copy()  # runs of one row at different weights often reach the same state
    while len(going):
        _, firsts, shared = np.unique(state[going], return_index=True, return_inverse=True)
        looked = going[firsts]
        estimate = planner.look(examples.evidence.take(row[looked], asked[looked]))
        reached = planner.fuser.task.quality(estimate.belief, examples.truth[row[looked]])
        price = rows.price[row[going]]
        unasked = examples.asked[row[going]] & ~asked[going]
        first_expert = None if first_experts is None else first_experts[going // len(examples)]
        limits = Limits(cost_weight[going], unasked, price, price, first_expert=first_expert)
        ask = decide(estimate.take(shared), limits).ask
        quality[going] = np.where(estimate.answerable, reached, planner.fuser.task.worst)[shared]
        value[going] = estimate.belief[shared, 0]
        asked[going] |= ask
        turns[going] += ask * (turns[going].max(1, keepdims=True) + 1)
        state[going] = _successors(shared, ask)
        going = going[ask.any(1)]
    columns = quality, (asked * rows.charge[row]).sum(1), asked.sum(1), value
    quality, cost, calls, value = (column.reshape(len(cost_weights), -1) for column in columns)
    return Outcomes(quality, cost, calls, value, turns.reshape(*quality.shape, -1))


def _successors(state: Ints, ask: Bools) -> Ints:
    """A number for each distinct pair of a state and its step: one expert, or else everyone."""
    experts = ask.shape[1]
    return state * (experts + 1) + np.where(ask.sum(1) == 1, ask.argmax(1), experts)
