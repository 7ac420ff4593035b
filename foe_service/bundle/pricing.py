"""Who can be asked, under which token caps, and at what price."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from experts.core.calls import Call
from experts.core.drafts import INSTRUCTION
from experts.core.meter import Meter, Size
from experts.core.price import Price
from experts.core.types import Options, Output
from experts.specs.base import Spec
from foe_service.bundle.dataset import Dataset
from foe_service.bundle.expected import ExpectedCharge
from frugal.caching import CacheModel, Caches, Seen
from frugal.replay import Priced
from fuser.arrays import Bools, Floats

ESCAPING = 1.1  # what quoting a draft multiplies its length by
_GONE = Meter(Price(per_call=0), 0)


@dataclass(frozen=True, slots=True)
class CostEstimate:
    """The prices for one input. Arrays are [experts, levels] of the token caps, or [experts]."""

    meters: Sequence[Meter]
    size: Size
    caps: Floats  # inf for none
    prices: Floats  # what the planner weighs; inf for a cap that is not on offer
    reserves: Floats  # what is set aside under `max_cost`
    expected: Floats  # the charge, with no cap of ours
    # Where any cached input has a price of its own:
    cached_share: Floats | None = None  # of the input, as expected
    token_discount: Floats | None = None  # for each cached token

    @property
    def reserve(self) -> Floats:
        return self.reserves[:, 0]

    def allowing_for(self, overrun: Sequence[float]) -> Self:
        """A provider that has passed its bounds once will again: reserve that much more."""
        if not any(overrun):
            return self
        worst = _worst(self.meters, np.array([self.size.most_tokens]), self.caps)[0]
        return replace(self, reserves=np.maximum(self.reserves, worst + np.c_[overrun]))

    def beyond(self, column: int, output: Output | None) -> float:
        """Return how much more a call would have cost, had the expected share of it been cached."""
        if output is None or self.cached_share is None or self.token_discount is None:
            return 0.0
        read, _, cached, _ = output.usage.counts
        return self.token_discount.item(column) * (cached - self.cached_share.item(column) * read)


@dataclass(frozen=True)
class CostModel:
    """One entry for each of the bundle's experts and samples."""

    available: Bools
    meters: tuple[Meter, ...]
    caps: Floats  # [experts, levels]: those of the bundle that the config allows
    means: Floats  # [experts, levels]: the mean charge in training
    expected_charge: ExpectedCharge
    cache: CacheModel
    overrun: Floats  # the most that a call has been seen to cost beyond its meter's worst case
    usual: Size  # assumed where the input is not given: the largest bound, and the mean length

    @classmethod
    def of(
        cls, specs: Mapping[str, Spec], calls: Collection[Call], past: Dataset, costliest: Dataset
    ) -> Self:
        def spec_of(call: Call) -> Spec | None:
            spec = specs.get(call.expert)
            return spec if spec and call.sample <= spec.samples else None

        own = list(map(spec_of, calls))
        draft_tokens = _draft_tokens(past)
        meters = _with_room([spec.meter if spec else _GONE for spec in own], draft_tokens)
        roster, asked = past.examples.evidence.roster, past.examples.asked
        caps = roster.caps if roster.token_caps else np.full((len(own), 1), np.inf)
        highest = [spec.meter.longest if spec and spec.may_be_cut_off else 0 for spec in own]
        caps = np.where(caps < np.c_[highest], caps, np.inf)

        usual = Size(int(past.size.max(initial=0)), past.usual_bytes, 0)
        # Samples share their prices, so those that the config leaves out are charged here too.
        billed = _with_room(
            [specs[c.expert].meter if c.expert in specs else _GONE for c in calls], draft_tokens
        )
        usage, charges = _charges(billed, past, usual, caps)
        # Written so that a flat price comes out exactly.
        per_call = np.c_[[meter.price.per_call for meter in billed]]
        beyond = roster.shared(((charges - per_call) * asked[:, :, None]).sum(0))
        means = per_call + beyond / np.c_[roster.shared(asked.sum(0)).clip(min=1)]
        expected = ExpectedCharge.fit(billed, past, usage, charges)
        length = past.lengths_or(usual.input_bytes).sum(1).clip(min=1)
        is_counted = np.isfinite(past.reported[:, :, 1])
        cache = CacheModel.fit(past.turns, length, _cached_share(usage), is_counted, _ttls(billed))
        overrun = np.maximum(_overrun(billed, past, usual), _overrun(billed, costliest, usual))
        available = np.array([spec is not None for spec in own])
        overrun = roster.highest(overrun)
        return cls(available, meters, caps, _on_offer(means, caps), expected, cache, overrun, usual)

    @classmethod
    def of_one(cls, meter: Meter) -> Self:
        """Price an expert that no record shows. Its writing is left out of what is expected."""
        expected, cache = ExpectedCharge.of_reading(meter), CacheModel.assumed(_ttls([meter]))
        caps, means, overrun = np.c_[np.inf], np.c_[meter.price.per_call], np.zeros(1)
        return cls(np.ones(1, bool), (meter,), caps, means, expected, cache, overrun, Size(0, 0, 0))

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, CostModel)
            and np.array_equal(self.available, other.available)
            and np.array_equal(self.caps, other.caps)
            and self.meters == other.meters
        )

    @property
    def expected(self) -> Floats:
        return self.means[:, 0]

    @cached_property
    def lowers_caps(self) -> bool:
        return bool(np.isfinite(self.caps).any())

    @cached_property
    def has_caches(self) -> bool:
        return any(m.price.per_million_cached_input_tokens is not None for m in self.meters)

    def estimate(
        self,
        size: Size | None = None,
        options: Options | None = None,
        seen: Seen | None = None,
        spared: Sequence[int] = (),
    ) -> CostEstimate:
        """Price one input, given what each expert has `seen` of its conversation.

        `spared` are the tokens by which each has counted that part of it below its bound.
        """
        if self.flat:
            return self.flat
        size = size or self.usual
        meters = [meter.under(options) for meter in self.meters]
        if any(spared):
            pairs = zip(meters, spared, strict=True)
            meters = [replace(m, hidden_tokens=m.hidden_tokens - tokens) for m, tokens in pairs]
        # A caller's own cap is the caller's affair: what it cuts off is an answer.
        caps = np.where(
            self.caps < np.c_[[m.longest * (m.choices == 1) for m in meters]], self.caps, np.inf
        )
        reserves = _worst(meters, np.array([size.most_tokens]), caps)[0] + self.overrun[:, None]
        (prices,), (tokens,), (token_discount,) = self.expected_charge(np.array([size[1:]]))
        expected, share = prices[:, 0], None
        if self.has_caches:
            seen = seen or self.cache.unseen(size.length, True)
            share, discount = self.cache.share(seen, size.length), tokens * token_discount
            expected = expected - discount * share
            prices = prices - (discount * self.cache.planned_share(seen, size.length))[:, None]
        prices = _on_offer(prices.clip(0, reserves), caps)
        expected = expected.clip(0, reserves[:, 0])
        return CostEstimate(meters, size, caps, prices, reserves, expected, share, token_discount)

    @cached_property
    def flat(self) -> CostEstimate | None:
        """The quote for every input, where no price depends on tokens."""
        if self.lowers_caps or any(meter.price.by_token for meter in self.meters):
            return None
        reserves = _worst(self.meters, np.zeros(1), self.caps)[0] + self.overrun[:, None]
        size = Size(0, 0, 0)
        return CostEstimate(self.meters, size, self.caps, self.means, reserves, self.expected)

    def apply(self, dataset: Dataset) -> Priced:
        """The rows without the experts that are gone, and what each of their calls costs."""
        examples = dataset.examples
        evidence = examples.evidence.take(slice(None), self.available)
        examples = replace(examples, evidence=evidence, asked=examples.asked & self.available)
        usage, charges = _charges(self.meters, dataset, self.usual, self.caps)
        caches = None
        if self.flat:
            prices, reserves = (
                np.broadcast_to(t, charges.shape) for t in (self.means, self.flat.reserves)
            )
            surprises = charges[:, :, 0] - self.expected
        else:
            lengths = dataset.lengths_or(self.usual.input_bytes)
            reserves = _worst(self.meters, _bounds(dataset, self.usual), self.caps)
            reserves += self.overrun[:, None]
            prices, tokens, token_discount = self.expected_charge(lengths)
            reading = self.expected_charge.rates.reading
            expected_rest = prices[:, :, 0] - reading(tokens, np.zeros_like(tokens))
            surprises = charges[:, :, 0] - reading(usage[1], usage[3]) - expected_rest
            if self.has_caches:
                read = np.nan_to_num(dataset.reported[:, :, 1])
                discounts = tokens * token_discount, read * token_discount
                rows = lengths.sum(1), dataset.turns.is_opening
                caches = Caches(self.cache, *rows, *discounts, _cached_share(usage))
                prices = prices - caches.off_price(caches.unseen)[:, :, None]
            prices = _on_offer(prices.clip(0, reserves), self.caps)
        levels = np.s_[:, :, : None if self.lowers_caps else 1]
        tables = prices[levels], charges[levels], reserves[levels], dataset.missing & self.available
        return Priced(examples, *tables, dataset.turns, caches, surprises)


def _draft_tokens(past: Dataset) -> list[int]:
    """Return what a plan sets aside for each reader's drafts, before it has them.

    That is a token for each byte of the longest in training. The call itself reserves for the
    drafts that it really gets.
    """
    longest = past.draft_bytes.max(0, initial=0)
    return np.where(longest, ESCAPING * longest + len(INSTRUCTION), 0).astype(int).tolist()


def _with_room(meters: Sequence[Meter], draft_tokens: Sequence[int]) -> tuple[Meter, ...]:
    pairs = zip(meters, draft_tokens, strict=True)
    return tuple(replace(meter, draft_tokens=tokens) for meter, tokens in pairs)


def _charges(
    meters: Sequence[Meter], dataset: Dataset, usual: Size, caps: Floats
) -> tuple[Floats, Floats]:
    """Return the recorded calls' [Usage, rows, experts], and what each cost under each cap."""
    usages = [dataset.usage(k, meter, usual.input_bytes) for k, meter in enumerate(meters)]
    charges = [m.costs(usage, cap) for m, usage, cap in zip(meters, usages, caps, strict=True)]
    return np.concatenate(usages, axis=2), np.stack(charges, axis=1)


def _cached_share(usage: Floats) -> Floats:
    return usage[3] / usage[1].clip(min=1)


def _ttls(meters: Sequence[Meter]) -> Floats:
    return np.array([meter.price.cache_ttl_s for meter in meters], float)


def _on_offer(prices: Floats, caps: Floats) -> Floats:
    return np.where(np.isfinite(caps) | (np.arange(caps.shape[1]) == 0), prices, np.inf)


def _bounds(dataset: Dataset, usual: Size) -> Floats:
    return np.where(dataset.size > 0, dataset.size, usual.most_tokens)


def _worst(meters: Sequence[Meter], bound: Floats, caps: Floats) -> Floats:
    """[rows, experts, levels]: `Meter.worst` under each cap."""
    worst = [
        meter.worst(bound[:, None], np.where(own < meter.longest, own, meter.max_output_tokens))
        for meter, own in zip(meters, caps, strict=True)
    ]
    return np.array(worst).swapaxes(0, 1)


def _overrun(meters: Sequence[Meter], dataset: Dataset, usual: Size) -> Floats:
    none = np.full((len(meters), 1), np.inf)
    _, charges = _charges(meters, dataset, usual, none)
    beyond = charges - _worst(meters, _bounds(dataset, usual), none)
    return (beyond[:, :, 0] * dataset.examples.asked).max(0, initial=0)
