"""Which calls a request may make: within its money and its time, and never without a fallback."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from fuser.arrays import Bools, Floats, Ints, pick


@dataclass(slots=True)
class Limits:
    """Everything about each row's request but the outputs."""

    cost_weight: Floats  # [rows]: the loss that one unit of money is worth, or EVERYONE
    unasked: Bools  # [rows, experts]: available, and not asked yet
    prices: Floats  # [rows, experts, levels]: what a call is expected to cost; inf if not on offer
    reserves: Floats  # [rows, experts, levels]: the most that it can cost
    money_left: Floats | None = None  # [rows], under `max_cost`
    latency_ms: Floats | None = None  # [rows, experts], under a deadline
    time_left_ms: Floats | None = None  # [rows], likewise
    first_expert: Ints | None = None  # [rows]: who is asked first whatever the path, or PLANNED
    cut: Bools | None = None  # [rows, experts]: asked, and cut off by a lowered cap
    left_out: Bools | None = None  # [rows, experts]: asked only if nobody else answers
    ready: Bools | None = None  # [rows, experts]: waits for no draft

    @property
    def price(self) -> Floats:
        """[rows, experts]: with no cap of ours."""
        return self.prices[:, :, 0]

    @property
    def reserve(self) -> Floats:
        return self.reserves[:, :, 0]

    @property
    def affordable(self) -> Bools:
        if self.money_left is None:
            return self.unasked
        return self.unasked & (self.reserve <= self.money_left[:, None])

    def in_time(self, affordable: Bools, answerable: Bools) -> Bools:
        if self.latency_ms is None or self.time_left_ms is None:
            return affordable
        latency_ms = np.where(affordable, self.latency_ms, np.inf)
        # With nothing to answer from, the fastest expert is worth a try even if it is usually late.
        patience_ms = np.where(answerable, 0, latency_ms.min(1)).clip(min=self.time_left_ms)
        return affordable & (latency_ms <= patience_ms[:, None]) & (self.time_left_ms > 0)[:, None]

    def with_second_tries(self, answerable: Bools) -> Self:
        """Let those who were cut off be asked again, once every fallback has failed."""
        if self.cut is None:
            return self
        stranded = ~answerable & ~self.affordable.any(1)
        return replace(self, unasked=self.unasked | self.cut & stranded[:, None])

    def offers(self, answerable: Bools) -> tuple[Bools, Floats]:
        """[rows, experts, levels]: the calls that may be made, and the money that each ties up.

        Until there is an answer, the cheapest expert stands by to give one. It gets no cap of ours,
        and another gets one only if that leaves the money and the time to ask the fallback.
        """
        able = self.in_time(self.affordable, answerable)
        able = able if self.ready is None else able & self.ready
        experts = np.arange(able.shape[1])
        # Of samples, the last stands by.
        fallback = experts[::-1][np.where(able, self.price, np.inf)[:, ::-1].argmin(1)]
        must_finish = (experts == fallback[:, None]) | ~able.any(1, keepdims=True)
        if self.latency_ms is not None and self.time_left_ms is not None:
            must_finish |= cannot_wait(self.latency_ms, fallback, self.time_left_ms)
        if self.first_expert is not None:
            must_finish |= experts == self.first_expert[:, None]
        if self.cut is not None:
            must_finish |= self.cut
        must_finish &= ~answerable[:, None]

        lowered = np.arange(self.prices.shape[2]) > 0
        kept_back = np.where(answerable, 0, pick(self.reserve, fallback))
        reserve = self.reserves + lowered * kept_back[:, None, None]
        offered = np.isfinite(self.prices) & ~(must_finish[:, :, None] & lowered)
        if self.money_left is not None:
            offered &= reserve <= self.money_left[:, None, None]
        return offered, reserve


def mask_of(columns: Sequence[tuple[int, ...]], width: int) -> Bools | None:
    """Return a row of flags for each set of columns, or None if all are empty."""
    if not any(columns):
        return None
    mask = np.zeros((len(columns), width), bool)
    for row, own in enumerate(columns):
        mask[row, list(own)] = True
    return mask


def cannot_wait(
    latency_ms: Floats, first: Ints, time_left_ms: Floats, after_ms: Floats | float = 0
) -> Bools:
    """Return who would be late if asked after the first, and so must be asked beside it.

    `after_ms` is what its readers take in turn.
    """
    return latency_ms + after_ms + pick(latency_ms, first)[:, None] > time_left_ms[:, None]
