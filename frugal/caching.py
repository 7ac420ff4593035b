"""Providers' prefix caches: how much of a turn each expert gets cheaply, given what it has seen.

One model serves the planner, the replay that measures the curve, and the baseline. It deals in
shares of a request's length. Arrays are [..., experts].

Asking an expert also keeps it up to date, which makes its next call cheaper. So the planner weighs
a call's charge less that gain. Skipping an expert then saves little on the new tokens, since those
are only paid for later, and a small model is worth warming up.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from frugal.conversations import NONE, Turns
from fuser.arrays import Bools, Floats

ASKED_SHARE = 0.5  # of a conversation's later turns, for valuing what an expert has cached
PRIOR_BYTES = 100  # the weight of what is assumed of a cache, against what the records show


class Seen(NamedTuple):
    """What each expert has of a conversation, as a turn begins."""

    common: Floats  # the bytes that other conversations keep cached, such as a system prompt
    length: Floats  # of the last turn that it got; 0 for none
    age_s: Floats  # of that turn


@dataclass(frozen=True)
class CacheModel:
    """How well each expert's cache works, and how conversations go on."""

    ttl_s: Floats
    hit: Floats  # the share of what it has seen that is found again within that time
    late_hit: Floats  # and after it
    common_share: Floats  # [2, experts]: cached where no turn is known; [1] is for openings
    continues: float = 0.0  # the chance that a turn has another after it
    gap_s: float = 0.0  # the usual time between them

    @classmethod
    def assumed(cls, ttl_s: Floats) -> Self:
        """Return the model of experts that no record shows."""
        return cls(ttl_s, np.ones_like(ttl_s), np.zeros_like(ttl_s), np.zeros((2, len(ttl_s))))

    @classmethod
    def fit(cls, turns: Turns, length: Floats, share: Floats, known: Bools, ttl_s: Floats) -> Self:
        """Learn from the share of each row that each expert is `known` to have had cached."""
        previous, length = turns.previous, length[:, None]
        is_linked = previous != NONE

        def ratio(found: Floats, sought: Floats, where: Bools, prior: Any, weight: float) -> Floats:
            return ((found * where).sum(0) + prior * weight) / ((sought * where).sum(0) + weight)

        firsts = (
            known & np.c_[~is_linked & (turns.is_opening == is_so)] for is_so in (False, True)
        )
        common_share = np.array([ratio(share * length, length, rows, 0, 1e-9) for rows in firsts])
        model = replace(cls.assumed(ttl_s), common_share=common_share)

        common = model.common_of(turns, length[:, 0])
        found, sought = share * length - common, (length[previous] - common).clip(min=0)
        pairs, is_late = known & known[previous] & is_linked[:, None], turns.gap_s[:, None] > ttl_s
        # A cache that never served a longer chat is off, as Anthropic's is without marks.
        is_on = (share * known).any(0) | ~known[~turns.is_opening].any(0)
        return replace(
            model,
            hit=ratio(found, sought, pairs & ~is_late, is_on, PRIOR_BYTES).clip(min=0),
            late_hit=ratio(found, sought, pairs & is_late, 0, PRIOR_BYTES).clip(min=0),
            continues=len(np.unique(previous[is_linked])) / max(len(previous), 1),
            gap_s=float(np.median(turns.gap_s[is_linked])) if is_linked.any() else 0.0,
        )

    def common_of(self, turns: Turns, length: Floats) -> Floats:
        """[rows, experts]: the common bytes, which a turn takes over from the one before it."""
        common = self.unseen(length[:, None], turns.is_opening).common
        for wave in turns.waves[1:]:
            common[wave] = common[turns.previous[wave]]
        return common

    def unseen(self, length: Any, is_opening: Any) -> Seen:
        """Return what the experts have of a turn of which no earlier one is known."""
        common = self.common_share[np.asarray(is_opening, int)] * length
        return Seen(common, np.zeros_like(common), np.full_like(common, np.inf))

    def share(self, seen: Seen, length: Any) -> Floats:
        """Return the share of a turn that is expected to come from each expert's cache."""
        hit = np.where(seen.age_s > self.ttl_s, self.late_hit, self.hit)
        cached = seen.common + hit * np.maximum(seen.length - seen.common, 0)
        return np.minimum(cached / np.maximum(length, 1), 1)

    def planned_share(self, seen: Seen, length: Any) -> Floats:
        """Return the share to plan by, with what asking now will save on later turns."""
        if not self.continues:
            return self.share(seen, length)
        if_asked = self._worth(self.ttl_s) * np.maximum(length - seen.common, 0)
        if_not = self._worth(self.ttl_s - seen.age_s) * np.maximum(seen.length - seen.common, 0)
        gain = np.maximum(if_asked - if_not, 0) / np.maximum(length, 1)
        return np.minimum(self.share(seen, length) + gain, 1)

    def _worth(self, lasts_s: Floats) -> Floats:
        """Return the chance that what is cached for this much longer is read by a later turn."""
        passed_over = self.continues * (1 - ASKED_SHARE)
        ever = self.continues * ASKED_SHARE / (1 - passed_over)
        chances = np.floor(lasts_s.clip(min=0) / max(self.gap_s, 1e-9))
        in_time = ever * (1 - passed_over**chances)
        return self.hit * in_time + self.late_hit * (ever - in_time)


@dataclass(frozen=True)
class Caches:
    """What the caches are worth on each of some rows. Arrays are [rows, experts]."""

    model: CacheModel
    length: Floats  # [rows]
    is_opening: Bools  # [rows]
    discount: Floats  # off the expected price, if all of the input were cached
    charged_discount: Floats  # likewise, off what the recorded call was charged
    recorded_share: Floats

    def take(self, rows: Any) -> Self:
        tables = self.discount[rows], self.charged_discount[rows], self.recorded_share[rows]
        return type(self)(self.model, self.length[rows], self.is_opening[rows], *tables)

    @property
    def unseen(self) -> Seen:
        return self.model.unseen(self.length[:, None], self.is_opening)

    def off_price(self, seen: Seen) -> Floats:
        """Return how far each call's planned price is below that with nothing cached."""
        return self.discount * self.model.planned_share(seen, self.length[:, None])

    def beyond_record(self, seen: Seen) -> Floats:
        """Return how much more each call is charged than the recorded one was."""
        share = self.model.share(seen, self.length[:, None])
        return self.charged_discount * (self.recorded_share - share)
