"""Running the planner over recorded outputs, at many cost weights at once.

A conversation is replayed turn by turn. An expert that the plan skipped has missed that turn, and
pays for it when it is next asked. Where the turn before is not among the rows, a call is charged
what its record was.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from itertools import pairwise
from typing import Any, Self

import numpy as np

from frugal.caching import Caches, Seen
from frugal.conversations import Turns
from frugal.curve import Aims
from frugal.limits import Limits, mask_of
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
    turns: Turns
    caches: Caches | None = None  # if any cached input has a price of its own
    surprises: Floats | None = None  # [rows, experts]: for writing, beyond what was expected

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
    def gaps(self) -> Bools:
        """[rows, experts]: missing, with nothing standing in."""
        return self.missing & ~self.examples.asked

    @property
    def stand_ins(self) -> Bools:
        """[rows, experts]: missing, and filled with another row's output."""
        return self.missing & self.examples.asked

    def take(self, rows: Any) -> Self:
        tables = self.prices[rows], self.charges[rows], self.reserves[rows], self.missing[rows]
        caches = self.caches and self.caches.take(rows)
        surprises = None if self.surprises is None else self.surprises[rows]
        return type(self)(
            self.examples.take(rows), *tables, self.turns.take(rows), caches, surprises
        )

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


def replay(planner: Planner, rows: Priced, aims: Aims, max_cost: float | None = None) -> Outcomes:
    """An expert that a row's record lacks is unavailable for that row, and free."""

    def run(rows: Priced, *surcharges: Floats) -> Outcomes:
        def run_part(part: slice) -> Outcomes:
            own = (each[:, part] for each in surcharges)
            return _replay(planner, rows.take(part), aims, max_cost, *own)

        size = max(rows.examples.evidence.numbers_per_row, 100 * len(aims.cost_weights))
        return Outcomes.joined(in_parallel(run_part, chunks(len(rows), size)))

    if rows.caches is None or len(rows.turns.waves) == 1:
        return run(rows)
    return _turn_by_turn(run, rows, rows.caches)


def _turn_by_turn(run: Callable[..., Outcomes], rows: Priced, caches: Caches) -> Outcomes:
    """Replay all first turns together, then all second ones, and so on."""
    turns, waves = rows.turns, rows.turns.waves
    parts = [run(rows.take(waves[0]))]
    seen = caches.take(waves[0]).unseen
    for before, wave in pairwise(waves):
        was_asked, places = parts[-1].turns > 0, np.searchsorted(before, turns.previous[wave])
        length = np.where(was_asked, caches.length[before, None], seen.length)
        age_s = np.where(was_asked, 0, seen.age_s)[:, places] + turns.gap_s[wave, None]
        seen, own = Seen(seen.common[places], length[:, places], age_s), caches.take(wave)
        on_prices = own.off_price(own.unseen) - own.off_price(seen)
        on_charges = np.where(was_asked[:, places], 0, own.beyond_record(seen))
        parts.append(run(rows.take(wave), on_prices, on_charges))
    return Outcomes.joined(parts, np.concatenate(waves).argsort())


def _replay(
    planner: Planner,
    rows: Priced,
    aims: Aims,
    max_cost: float | None,
    on_prices: Floats | None = None,
    on_charges: Floats | None = None,
) -> Outcomes:
    """The surcharges are [points, rows, experts]."""
    examples, cost_weights = rows.examples, aims.cost_weights
    left_out = mask_of(aims.left_out, examples.evidence.experts)
    available = examples.evidence.roster.with_stranded(examples.asked, examples.evidence.seen)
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
        prices, place = rows.prices[row[going]], (going // len(examples), row[going])
        if on_prices is not None:
            prices = np.maximum(prices + on_prices[place][:, :, None], 0)
        limits = Limits(
            cost_weight[going],
            available[row[going]] & ~asked[going],
            prices,
            rows.reserves[row[going]],
            money_left=None if max_cost is None else max_cost - cost[going],
            first_expert=aims.first_experts[place[0]],
            left_out=None if left_out is None else left_out[place[0]],
            cut=cut[going],
        )
        steps = decide(own, limits)
        confidence[going] = np.minimum(confidence[going], prospects(planner.fuser.task, own, steps))
        ask, is_cut = steps.ask, steps.ask & examples.cut(row[going], steps.levels)
        quality[going] = np.where(estimate.answerable, reached, planner.fuser.task.worst)[shared]
        value[going] = estimate.belief[shared, 0]
        asked[going] |= ask
        cut[going] = cut[going] & ~ask | is_cut
        charges = rows.charged(row[going], steps.levels)
        if on_charges is not None:
            charges = np.maximum(charges + on_charges[place], 0)
        cost[going] += np.vecdot(ask, charges)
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
