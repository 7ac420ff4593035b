"""Running the planner over recorded outputs, at many cost weights at once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np

from frugal.limits import Limits
from frugal.min_accuracy import prospects
from frugal.planner import Planner, decide
from fuser.arrays import Bools, Floats, Ints, chunks, in_parallel
from fuser.tasks.base import Examples

MIN_WHOLE = 20


@dataclass(frozen=True)
class Priced:
    """Examples, with what each of their calls costs at each level of the token caps."""

    examples: Examples
    prices: Floats  # [rows, experts, levels]: as expected before the call
    charges: Floats  # likewise, as charged after it
    reserves: Floats  # likewise, the worst cases
    missing: Bools  # [rows, experts]: never asked, though a live request could

    def __len__(self) -> int:
        return len(self.examples)

    @property
    def price(self) -> Floats:
        """[rows, experts]: with no cap of ours."""
        return self.prices[:, :, 0]

    @property
    def charge(self) -> Floats:
        return self.charges[:, :, 0]

    @property
    def least_cost(self) -> Floats:
        """[rows]: the charge of the cheapest call, which no plan can go below."""
        asked = self.examples.asked
        return np.where(asked.any(1), np.where(asked, self.charges.min(2), np.inf).min(1), 0)

    @property
    def gaps(self) -> Bools:
        """[rows, experts]: missing, with nothing standing in."""
        return self.missing & ~self.examples.asked

    @property
    def stand_ins(self) -> Bools:
        """[rows, experts]: missing, and filled with another row's output."""
        return self.missing & self.examples.asked

    def take(self, rows: Any) -> Self:
        tables = self.prices[rows], self.charges[rows], self.reserves[rows], self.missing[rows]
        return type(self)(self.examples.take(rows), *tables)

    def charged(self, rows: Ints, levels: Ints) -> Floats:
        """[rows, experts]: at these levels of the caps."""
        return self.charges[rows[:, None], np.arange(levels.shape[1]), levels]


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
        own = estimate.take(shared)
        limits = Limits(
            cost_weight[going],
            examples.asked[row[going]] & ~asked[going],
            rows.prices[row[going]],
            rows.reserves[row[going]],
            money_left=None if max_cost is None else max_cost - cost[going],
            first_expert=None if first_experts is None else first_experts[going // len(examples)],
            cut=cut[going],
        )
        steps = decide(own, limits)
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


def cost_without_gaps(run: Callable[[Priced], Outcomes], rows: Priced, cost: Floats) -> Floats:
    """Return what rows with gaps would have cost, had every expert been there to ask.

    `cost`, [points, rows], is that of replaying them as they are. A live request may ask an expert
    whom a record never did. Up to and with that call its cost is known, since the planner has seen
    the same. What would have followed is estimated on the complete rows, given the others' gaps.
    """
    if not (gaps := rows.gaps).any():
        return cost
    whole = gaps.sum(1) == 0
    known = _until_a_gap(run, rows, gaps)
    if whole.sum() < MIN_WHOLE:
        return np.maximum(known, cost)
    lent = gaps[~whole][np.arange(len(rows)) % np.count_nonzero(~whole)]
    lent = np.where(whole[:, None], lent & rows.examples.asked, gaps)
    beyond = (cost - _until_a_gap(run, rows, lent))[:, whole].mean(1, keepdims=True)
    return known + beyond * ~whole


def _until_a_gap(run: Callable[[Priced], Outcomes], rows: Priced, gaps: Bools) -> Floats:
    examples = rows.examples
    evidence = examples.evidence.take(slice(None), ~gaps)
    silent = replace(examples, evidence=evidence, asked=examples.asked | gaps)
    outcomes = run(replace(rows, examples=silent))
    turns, every = outcomes.turns.astype(float), np.arange(len(rows))
    last = np.where(gaps & (turns > 0), turns, np.inf).min(2, keepdims=True)
    charges = np.stack([rows.charged(every, levels) for levels in outcomes.levels])
    charges = np.where(gaps, rows.price, charges)
    return np.where(
        np.isfinite(last[:, :, 0]), (charges * (turns > 0) * (turns <= last)).sum(2), outcomes.cost
    )
