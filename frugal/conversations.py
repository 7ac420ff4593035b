"""Rows as turns of conversations. A conversation's turns are alike, so they count as one draw."""

from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, Self

import numpy as np

from fuser.arrays import Bools, Floats, Ints, standard_errors

NONE = -1


@dataclass(frozen=True)
class Turns:
    """Each row's place in its conversation. Arrays are [rows]."""

    conversation: Ints
    number: Ints  # which stays with the row when rows are taken
    follows: Ints  # the number of the turn just before it, or NONE
    gap_s: Floats  # since that turn; 0 if that is not known
    is_opening: Bools  # it holds no reply of an assistant's

    @classmethod
    def apart(cls, count: int) -> Self:
        """Return rows that have nothing to do with each other."""
        rows = np.arange(count)
        return cls(rows, rows.copy(), np.full(count, NONE), np.zeros(count), np.ones(count, bool))

    def take(self, rows: Any) -> Self:
        return type(self)(*(getattr(self, field.name)[rows] for field in fields(self)))

    @cached_property
    def previous(self) -> Ints:
        """The row of the turn just before each, or NONE if that is not among these."""
        row_of = np.full(max(self.number.max(initial=0), self.follows.max(initial=0)) + 2, NONE)
        row_of[self.number] = np.arange(len(self.number))
        return row_of[self.follows]

    @cached_property
    def waves(self) -> list[Ints]:
        """The rows with no previous one, then those that follow them, and so on."""
        waves: list[Ints] = [np.flatnonzero(self.previous == NONE)]
        while len(following := np.flatnonzero(np.isin(self.previous, waves[-1]))):
            waves.append(following)
        return waves

    @cached_property
    def are_apart(self) -> bool:
        return len(np.unique(self.conversation)) == len(self.conversation)

    def widening(self, values: Floats) -> Floats:
        """Return the factor by which conversations widen the error of a mean on the last axis."""
        _, member, sizes = np.unique(self.conversation, return_inverse=True, return_counts=True)
        if len(sizes) in (1, len(member)):
            return np.ones(values.shape[:-1])
        deviations = np.atleast_2d(values - values.mean(-1, keepdims=True))
        together = np.array([(np.bincount(member, row) ** 2).sum() for row in deviations])
        together *= len(sizes) / (len(sizes) - 1)
        apart = (deviations**2).sum(-1)
        # Rows that are all equal may differ in the next conversation, and then in all its turns.
        effect = np.where(apart > 0, together / (apart + 1e-300), sizes.mean())
        return np.sqrt(effect.clip(min=1)).reshape(values.shape[:-1])

    def standard_errors(self, gaps: Floats) -> Floats:
        """Return the mean of paired differences in its standard errors."""
        return standard_errors(gaps) / self.widening(gaps)

    def independent(self) -> Ints:
        """Draw rows for a certificate: at most one of each conversation, and each row as likely.

        The longest tenth of conversations count as no longer than the rest, or few would be drawn.
        """
        if self.are_apart:
            return np.arange(len(self.number))
        rng = np.random.default_rng(0)
        order = rng.permutation(len(self.number))
        _, firsts, sizes = np.unique(self.conversation[order], True, return_counts=True)
        is_drawn = rng.random(len(sizes)) < sizes / np.quantile(sizes, 0.9)
        return np.sort(order[firsts[is_drawn]])
