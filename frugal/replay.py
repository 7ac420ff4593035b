"""Running the planner over recorded outputs, at many cost weights at once."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np

from frugal.abstention import prospects
from frugal.limits import CapPrices, Limits
from frugal.planner import Planner, decide
from fuser.arrays import Bools, Floats, Ints, chunks, in_parallel
from fuser.tasks.base import Examples


@dataclass(frozen=True)
class Priced:
    """Examples, with what each of their calls costs."""

    examples: Examples
    price: Floats  # [rows, experts]: as expected before the call
    charge: Floats  # [rows, experts]: as charged after it
    # Both again at each level of the token caps, [rows, experts, levels], if any may be lowered.
    capped: tuple[Floats, Floats] | None = None
    reserves: Floats | None = None  # [rows, experts, levels]: the worst cases, for a `max_cost`
    missing: Bools | None = None  # [rows, experts]: never asked, though a live request could

    def __len__(self) -> int:
        return len(self.examples)

    @property
    def least_cost(self) -> Floats:
        """[rows]: the charge of the cheapest call, which no plan can go below."""
        asked, charge = self.examples.asked, self.capped[1].min(2) if self.capped else self.charge
        return np.where(asked.any(1), np.where(asked, charge, np.inf).min(1), 0)

    @property
    def gaps(self) -> Bools:
        """[rows, experts]: missing, with nothing standing in."""
        return ~self.examples.asked & (False if self.missing is None else self.missing)

    @property
    def stand_ins(self) -> Bools:
        """[rows, experts]: missing, and filled with another row's output."""
        return self.examples.asked & (False if self.missing is None else self.missing)

    def take(self, rows: Any) -> Self:
        capped = self.capped and (self.capped[0][rows], self.capped[1][rows])
        rest = (None if table is None else table[rows] for table in (self.reserves, self.missing))
        return type(self)(
            self.examples.take(rows), self.price[rows], self.charge[rows], capped, *rest
        )

    def charged(self, rows: Ints, levels: Ints) -> Floats:
        """[rows, experts]: at these levels of the caps."""
        if self.capped is None:
            return self.charge[rows]
        return self.capped[1][rows[:, None], np.arange(levels.shape[1]), levels]


@dataclass(frozen=True)
class Outcomes:
    """How each row fared at each cost weight, [points, rows]."""

    quality: Floats
    cost: Floats
    calls: Floats
    value: Floats  # the belief's first column, which is the answer where that is a number
    confidence: Floats  # the highest threshold under which the row would be answered
    turns: Ints  # [points, rows, experts]: the step at which each was asked, from 1; 0 for never
    levels: Ints  # [points, rows, experts]: of the cap under which each was asked

    @classmethod
    def joined(cls, parts: Sequence[Self], order: Ints | slice = slice(None)) -> Self:
        tables = ([getattr(part, field.name) for part in parts] for field in fields(cls))
        return cls(*(np.concatenate(table, axis=1)[:, order] for table in tables))


def replay(
    planner: Planner,
    rows: Priced,
    cost_weights: Floats,
    first_experts: Ints | None = None,
    max_cost: float | None = None,
) -> Outcomes:
    """An expert that a row's record lacks is unavailable for that row, and free."""

    def run(part: slice) -> Outcomes:
        return _replay(planner, rows.take(part), cost_weights, first_experts, max_cost)

    size = max(rows.examples.evidence.numbers_per_row, 100 * len(cost_weights))
    return Outcomes.joined(in_parallel(run, chunks(len(rows), size)))


def _replay(
    planner: Planner,
    rows: Priced,
    cost_weights: Floats,
    first_experts: Ints | None,
    max_cost: float | None,
) -> Outcomes:
    examples = rows.examples
    row = np.tile(np.arange(len(examples)), len(cost_weights))
    cost_weight = cost_weights.repeat(len(examples))
    asked, cut = np.zeros((2, len(row), examples.evidence.experts), bool)
    turns, levels = np.zeros((2, *asked.shape), np.min_scalar_type(2 * asked.shape[1]))
    quality, cost, calls, value = np.zeros((4, len(row)))
    going, confidence = np.arange(len(row)), np.full(len(row), np.inf)
    state = row.copy()  # runs of one row at different weights often reach the same state
    while len(going):
        _, firsts, shared = np.unique(state[going], return_index=True, return_inverse=True)
        looked = going[firsts]
        estimate = planner.look(examples.evidence.take(row[looked], asked[looked], cut[looked]))
        reached = planner.fuser.task.quality(estimate.belief, examples.truth[row[looked]])
        price = rows.price[row[going]]
        unasked = examples.asked[row[going]] & ~asked[going]
        first_expert = None if first_experts is None else first_experts[going // len(examples)]
        limits = Limits(cost_weight[going], unasked, price, price, first_expert=first_expert)
        prices = reserves = rows.capped[0][row[going]] if rows.capped else price[:, :, None]
        if max_cost is not None and rows.reserves is not None:
            reserves = rows.reserves[row[going]]
            limits = replace(limits, reserve=reserves[:, :, 0], money_left=max_cost - cost[going])
        if rows.capped:
            limits = replace(limits, caps=CapPrices(prices, reserves), cut=cut[going])
        steps = decide(own := estimate.take(shared), limits)
        confidence[going] = np.minimum(confidence[going], prospects(own, steps))
        ask, is_cut = steps.ask, steps.ask & examples.cut(row[going], steps.levels)
        quality[going] = np.where(estimate.answerable, reached, planner.fuser.task.worst)[shared]
        value[going] = estimate.belief[shared, 0]
        asked[going] |= ask
        cut[going] = cut[going] & ~ask | is_cut
        cost[going] += np.vecdot(ask, rows.charged(row[going], steps.levels))
        calls[going] += ask.sum(1)
        turns[going] = np.where(ask, turns[going].max(1, keepdims=True) + 1, turns[going])
        levels[going] = np.where(ask, steps.levels, levels[going])
        state[going] = 2 * _successors(shared, ask) + is_cut.any(1)
        going = going[ask.any(1)]
    tables: Any = quality, cost, calls, value, confidence, turns, levels
    return Outcomes(*(t.reshape(len(cost_weights), len(examples), *t.shape[1:]) for t in tables))


def _successors(state: Ints, ask: Bools) -> Ints:
    """A number for each distinct pair of a state and its step: one expert, or else everyone."""
    experts = ask.shape[1]
    return state * (experts + 1) + np.where(ask.sum(1) == 1, ask.argmax(1), experts)
