"""Outputs as arrays: the only form in which fusers and planners see a row.

Invariant: everything about an unseen expert is zero, except whether our cap cut it off. `take` is
the one way to hide experts. There is no place here for a target or a domain, so no decision can
read either.
"""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from fuser.arrays import Bools, Floats, Ints
from fuser.compiled import compiled
from fuser.roster import PLAIN, Roster

NO_CAPS = np.zeros((0, 0), bool)  # in place of who was cut off, where nobody can be
NO_VOTES = 1e-6  # added to a total, so that it is never zero

Tally = tuple[Floats, Floats, Floats, Floats]  # the support, votes, shares and features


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
        """[rows]: whether there is an output to answer from."""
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
        """Return these rows as if only `asked` had been asked, and `cut` had been cut off."""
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

    def random_subsets(self, rows: Any, rng: np.random.Generator, whole: float = 0.0) -> Bools:
        """Draw some of each row's experts, and no reader without its drafts."""
        return self.roster.with_drafts(random_subsets(self.seen[rows], rng, whole))

    def compact(self) -> Self:
        """Return a copy in single precision, for training and storing.

        Requests are decided in double, since rounding varies with the size of a batch.
        """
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
        """Count the votes, once. `cached_property` would take a lock that all threads share."""
        if self._tally is None:
            cut = NO_CAPS
            if self.roster.token_caps:
                cut = np.zeros_like(self.seen) if self.cut is None else self.cut
            said = self.seen, self.answers, self.weights, self.signals, cut
            self._tally = count_votes(*said, self.roster.owners, self.input_features, self.width)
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
        """[rows, features]: who answered, how surely, and who agrees; never which answer."""
        return self.tally[3]


def random_subsets(seen: Bools, rng: np.random.Generator, whole: float = 0.0) -> Bools:
    """Draw a non-empty subset of each row's experts, or all of them with probability `whole`.

    Sizes are log-uniform, since a planner spends most of its time among few experts.
    """
    counts = seen.sum(1)
    sizes = np.where(rng.random(len(seen)) < whole, counts, (counts + 1) ** rng.random(len(seen)))
    return random_places(seen, rng) < sizes.astype(int)[:, None]


def random_places(members: Bools, rng: np.random.Generator) -> Ints:
    """Return each expert's place in a shuffle that puts a row's `members` first."""
    return (rng.random(members.shape) + ~members).argsort(1).argsort(1)


@compiled
def any_in_row(seen: Bools) -> Bools:
    found = np.empty(len(seen), np.bool_)
    for row in range(len(seen)):
        found[row] = seen[row].any()
    return found


@compiled
def count_votes(
    seen: Bools,
    answers: Ints,
    weights: Floats,
    signals: Floats,
    cut: Bools,
    owners: Ints,
    input_features: Floats,
    width: int,
) -> Tally:
    """Return the support, votes, shares and features, as `Evidence` describes them."""
    rows, columns, top = answers.shape
    support = np.zeros((rows, columns, width), weights.dtype)
    votes = np.zeros((rows, width), weights.dtype)
    shares = np.zeros_like(votes)
    for row in range(rows):
        for column in range(columns):
            for place in range(top if seen[row, column] else 0):
                answer, weight = answers[row, column, place], weights[row, column, place]
                added = weight - support[row, column, answer]  # nothing, for a repeat
                votes[row, answer] += added * (1 + 0.3 * signals[row, column, 0])
                support[row, column, answer] = weight
        total = votes[row].sum() + NO_VOTES
        for answer in range(width):
            shares[row, answer] = votes[row, answer] / total
    owners = owners if len(owners) else np.arange(columns)
    features = _features(seen, signals, cut, owners, support, votes, shares, input_features)
    return support, votes, shares, features


@compiled
def _features(
    seen: Bools,
    signals: Floats,
    cut: Bools,
    owners: Ints,
    support: Floats,
    votes: Floats,
    shares: Floats,
    input_features: Floats,
) -> Floats:
    """Lay out a block for each fact about the experts, then the lead, then the input features.

    An expert's entry is the sum over its samples, divided by the root of their number.
    """
    rows, columns, kinds = signals.shape
    experts = owners[-1] + 1
    agrees = experts * (1 + kinds)  # where each block starts
    backs, backs_surely, was_cut = agrees + experts, agrees + 2 * experts, agrees + 3 * experts
    end = was_cut + (experts if cut.shape[1] else 0)
    features = np.zeros((rows, end + 3 + input_features.shape[1]), support.dtype)
    for row in range(rows):
        own = features[row]
        leader = votes[row].argmax()
        samples = np.zeros(experts)
        for column in range(columns):
            samples[owners[column]] += seen[row, column]
        for column, expert in enumerate(owners):
            part = 1 / np.sqrt(samples[expert]) if samples[expert] > 1 else 1.0
            if cut.shape[1]:
                own[was_cut + expert] += part * cut[row, column]
            if not seen[row, column]:
                continue
            own[expert] += part
            for kind in range(kinds):
                own[experts + expert * kinds + kind] += part * signals[row, column, kind]
            for answer in range(shares.shape[1]):
                own[agrees + expert] += part * support[row, column, answer] * shares[row, answer]
            backing = part * support[row, column, leader]
            own[backs + expert] += backing
            own[backs_surely + expert] += backing * signals[row, column, 0]
        lead, total = votes[row, leader], votes[row].sum() + NO_VOTES
        own[end] = np.log1p(lead)
        own[end + 1] = np.log1p(total - lead)
        own[end + 2] = lead / total
        for place, value in enumerate(input_features[row]):
            own[end + 3 + place] = value
    return features
