"""The calls that can be made: an expert, with a sample number and a token cap.

In arrays, each sample counts as an expert, and has a column of its own. The samples of one expert
are interchangeable, so networks read their sum and give them all one output. A cap is a *level* of
its column: level 0 leaves the expert's own cap alone, and each further one is tighter.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from fuser.arrays import Array, Bools, Floats, Ints


@dataclass(frozen=True)
class Roster:
    """Each field has an entry for every expert, or is empty if none has anything to list."""

    samples: tuple[int, ...] = ()
    token_caps: tuple[tuple[int, ...], ...] = ()  # from the loosest to the tightest
    reads: tuple[tuple[int, ...], ...] = ()  # the experts whose first samples are its drafts

    @cached_property
    def owners(self) -> Ints:
        """[columns]: the expert whose sample each is. Empty where there are no samples."""
        return np.arange(len(self.samples)).repeat(self.samples or 0)

    @cached_property
    def _starts(self) -> Ints:
        return np.cumsum([0, *self.samples[:-1]])

    @cached_property
    def levels(self) -> int:
        return 1 + max(map(len, self.token_caps), default=0)

    @cached_property
    def caps(self) -> Floats:
        """[columns, levels]: in tokens, and inf where there is none."""
        each = self.token_caps or [()] * max(len(self.samples), 1)
        rows = [[np.inf, *own] + [np.inf] * (self.levels - 1 - len(own)) for own in each]
        return self.spread(np.array(rows).T).T

    @cached_property
    def drafts(self) -> Bools:
        """[columns, columns]: whose outputs each is given. Empty where nobody reads another."""
        each = np.zeros((len(self.reads), sum(self.samples) or len(self.reads)), bool)
        for expert, own in enumerate(self.reads):
            each[expert, [self._starts[k] if self.samples else k for k in own]] = True
        return each[self.owners] if self.samples and self.reads else each

    @cached_property
    def needs(self) -> Bools:
        """[columns, columns]: who must answer before each, however indirectly."""
        needs = self.drafts
        for _ in self.reads:
            needs = needs | needs @ needs
        return needs

    def with_drafts(self, chosen: Bools) -> Bools:
        """[rows, columns]: the chosen, and all that they need."""
        return chosen | chosen @ self.needs if self.reads else chosen

    def with_stranded(self, asked: Bools, answered: Bools) -> Bools:
        """Add to those who were asked the readers who were not, because a draft had failed.

        A live request cannot know that until it has paid for the draft, so nor may a replay.
        """
        return asked | (asked & ~answered) @ self.needs.T if self.reads else asked

    @property
    def is_plain(self) -> bool:
        return not (self.samples or self.token_caps or self.reads)

    def distinct(self, columns: int) -> int:
        """How many experts that many columns stand for."""
        return len(self.samples) or columns

    def summed(self, values: Array) -> Array:
        """From [rows, columns, …] to [rows, experts, …]."""
        return np.add.reduceat(values, self._starts, axis=1) if self.samples else values

    def spread(self, values: Any) -> Any:
        """From [rows, experts, …] to [rows, columns, …], for an array or a tensor."""
        return values[:, self.owners] if self.samples else values

    def shared(self, values: Floats) -> Floats:
        """[columns, …]: for each, the sum over all the samples of its expert."""
        return self.spread(self.summed(values[None]))[0]

    def highest(self, values: Floats) -> Floats:
        """[columns]: for each, the most among the samples of its expert."""
        return np.maximum.reduceat(values, self._starts)[self.owners] if self.samples else values

    def rotations(self, columns: int) -> list[Ints]:
        """Orders of the columns in which, by turns, each sample stands in for each other one."""
        if not self.samples:
            return [np.arange(columns)]
        starts, counts = self._starts[self.owners], np.array(self.samples)[self.owners]
        places = np.arange(columns) - starts
        return [starts + (places + turn) % counts for turn in range(max(self.samples))]

    def places(self, members: Bools) -> Ints:
        """[rows, columns]: how many of the same expert's `members` come before each."""
        if not self.samples:
            return np.zeros(members.shape, int)
        before = members.cumsum(1) - members
        return before - self.spread(before[:, self._starts])

    def earliest(self, chosen: Bools, candidates: Bools) -> Ints:
        """For each of the `chosen` in turn, the column to ask, so that samples go in order."""
        starts, columns = self._starts[self.owners], np.zeros(chosen.shape, int)
        row, column = candidates.nonzero()
        columns[row, (starts + self.places(candidates))[candidates]] = column
        return columns[chosen.nonzero()[0], (starts + self.places(chosen))[chosen]]

    def random_levels(self, shape: tuple[int, ...], rng: np.random.Generator) -> Ints:
        """[…, columns]: a level that each column has."""
        if not self.token_caps:
            return np.zeros(shape, np.int8)
        return (rng.random(shape) * (1 + np.isfinite(self.caps).sum(1))).astype(np.int8)


PLAIN = Roster()
