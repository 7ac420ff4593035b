"""Outputs as arrays: the only form in which fusers and planners see a row.

Invariant: all that concerns an unseen expert is zero, but that our cap cut it off. `take` is the
one way to hide experts, and there is no place here for a target or a domain, so no decision can
read any of the three.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from fuser.arrays import Bools, Floats, Ints
from fuser.roster import PLAIN, Roster
from fuser.tally import NO_CAPS, Tally, any_in_row, count_votes


@dataclass
class Evidence:
    """The outputs seen so far, for a batch of rows."""

    seen: Bools  # [rows, experts]: who gave a usable output
    answers: Ints  # [rows, experts, top]: the answers that each backs; repeats fill the row
    weights: Floats  # [rows, experts, top]: how much it backs each
    signals: Floats  # [rows, experts, signals]: standardised; the first is the confidence's rank
    input_features: Floats  # [rows, dimensions]: from the `InputEncoder`
    width: int  # the number of possible answers
    answers_are_outputs: bool = False  # answer j is expert j's output, and is hidden with it
    roster: Roster = PLAIN
    cut: Bools | None = None  # [rows, experts]: who was cut off by a lowered cap; None for nobody

    def __post_init__(self) -> None:
        self._tally: Tally | None = None

    def __len__(self) -> int:
        return len(self.seen)

    @property
    def experts(self) -> int:
        return self.seen.shape[1]

    @property
    def answerable(self) -> Bools:
        """[rows]: there is an output to answer from."""
        return any_in_row(self.seen)

    @property
    def count(self) -> Floats:
        """[rows, 1]: how many experts were seen, but at least 1."""
        return np.maximum(np.add.reduce(self.seen, 1, self.weights.dtype, keepdims=True), 1)

    @property
    def numbers_per_row(self) -> int:
        return self.experts * (2 * self.width + 5 + self.signals.shape[2])

    def take(
        self, rows: Ints | slice, asked: Bools | None = None, cut: Bools | None = None
    ) -> Self:
        """These rows, had only the `asked` experts been asked, and some of those been `cut` off."""
        seen = self.seen[rows] if asked is None else self.seen[rows] & asked
        if cut is not None:
            seen = seen & ~cut
        elif self.cut is not None:
            cut = self.cut[rows]
        shown = seen[:, :, None]
        backed = shown & seen[:, None, :] if self.answers_are_outputs else shown
        return replace(
            self,
            seen=seen,
            answers=self.answers[rows] * shown,
            weights=self.weights[rows] * backed,
            signals=self.signals[rows] * shown,
            input_features=self.input_features[rows],
            cut=cut,
        )

    def compact(self) -> Self:
        """In single precision, for training and storing. Requests are decided in double, so that
        rounding, which varies with the size of a batch, doesn't tip a decision."""
        return replace(
            self,
            answers=self.answers.astype(np.int32),
            weights=self.weights.astype(np.float32),
            signals=self.signals.astype(np.float32),
            input_features=self.input_features.astype(np.float32),
        )

    def without_input_features(self) -> Self:
        return replace(self, input_features=self.input_features[:, :0])

    @property
    def tally(self) -> Tally:
        """Counted once. `cached_property` would take a lock that all threads share."""
        if self._tally is None:
            roster, cut = self.roster, NO_CAPS
            if roster.token_caps:
                cut = np.zeros_like(self.seen) if self.cut is None else self.cut
            said = self.seen, self.answers, self.weights, self.signals, cut
            self._tally = count_votes(*said, roster.owners, self.input_features, self.width)
        return self._tally

    @property
    def support(self) -> Floats:
        """[rows, experts, width]: how much each expert backs each answer."""
        return self.tally[0]

    @property
    def votes(self) -> Floats:
        """[rows, width]: the support for each answer, a confident expert counting for more."""
        return self.tally[1]

    @property
    def shares(self) -> Floats:
        """[rows, width]: each answer's share of the votes."""
        return self.tally[2]

    @property
    def features(self) -> Floats:
        """Who spoke, how surely and in agreement with whom. It names no particular answer."""
        return self.tally[3]


def random_subsets(seen: Bools, rng: np.random.Generator, whole: float = 0.0) -> Bools:
    """A non-empty subset of each row's experts, or all of them with probability `whole`.

    Sizes are log-uniform, since a planner spends most of its time among few experts.
    """
    counts = seen.sum(1)
    sizes = np.where(rng.random(len(seen)) < whole, counts, (counts + 1) ** rng.random(len(seen)))
    return random_places(seen, rng) < sizes.astype(int)[:, None]


def random_places(members: Bools, rng: np.random.Generator) -> Ints:
    """Each expert's place in a shuffle that puts a row's `members` first."""
    return (rng.random(members.shape) + ~members).argsort(1).argsort(1)
