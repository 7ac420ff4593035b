"""Who can be asked, under which token caps, and at what price."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from experts.core.calls import Call
from experts.core.meter import Meter, Price, Size
from experts.core.types import Input, Options
from experts.specs.base import Spec
from foe_service.bundle.dataset import Dataset
from foe_service.bundle.expected import ExpectedCharge
from frugal.replay import Priced
from fuser.arrays import Bools, Floats

_GONE = Meter(Price(per_call=0), 0)


@dataclass(frozen=True, slots=True)
class CostEstimate:
    """The prices for one input, at each level of the token caps."""

    meters: Sequence[Meter]
    size: int
    caps: Floats  # [experts, levels]: inf for none
    prices: Floats  # [experts, levels]: what the planner weighs; inf for a cap that is not on offer
    reserves: Floats  # [experts, levels]: what is set aside under `max_cost`

    @classmethod
    def of_one(cls, meter: Meter, item: Input, options: Options | None) -> Self:
        """Estimate for an expert that no record shows, so its writing is expected to be free."""
        meter, size = meter.under(options), Size.of(item, options)
        price, reserve = meter.price.of(size.likely_tokens, 0), meter.least(size.most_tokens)
        return cls([meter], size.most_tokens, *np.reshape([np.inf, price, reserve], (3, 1, 1)))

    @property
    def expected(self) -> Floats:
        return self.prices[:, 0]

    @property
    def reserve(self) -> Floats:
        return self.reserves[:, 0]

    def allowing_for(self, overrun: Sequence[float]) -> Self:
        """A provider that has passed its bounds once will again: reserve that much more."""
        if not any(overrun):
            return self
        worst = _worst(self.meters, np.array([self.size]), self.caps)[0]
        return replace(self, reserves=np.maximum(self.reserves, worst + np.c_[overrun]))


@dataclass(frozen=True)
class CostModel:
    """One entry for each of the bundle's experts and samples."""

    available: Bools
    meters: tuple[Meter, ...]
    caps: Floats  # [experts, levels]: those of the bundle that the config allows
    means: Floats  # [experts, levels]: the mean charge in training
    expected_charge: ExpectedCharge
    overrun: Floats  # the most that a call has been seen to cost beyond its meter's worst case
    largest: int  # the size assumed where the input is not given

    @classmethod
    def of(
        cls, specs: Mapping[str, Spec], calls: Collection[Call], past: Dataset, costliest: Dataset
    ) -> Self:
        def spec_of(call: Call) -> Spec | None:
            spec = specs.get(call.expert)
            return spec if spec and call.sample <= spec.samples else None

        own = list(map(spec_of, calls))
        meters = tuple(spec.meter if spec else _GONE for spec in own)
        roster, asked = past.examples.evidence.roster, past.examples.asked
        caps = roster.caps if roster.token_caps else np.full((len(own), 1), np.inf)
        highest = [spec.meter.longest if spec and spec.may_be_cut_off else 0 for spec in own]
        caps = np.where(caps < np.c_[highest], caps, np.inf)

        largest = int(past.size.max(initial=0))
        size = _sizes(past, largest)
        # Samples share their prices, so those that the config leaves out are charged here too.
        billed = [specs[c.expert].meter if c.expert in specs else _GONE for c in calls]
        charges = _charges(billed, past, size, caps)
        # Written so that a flat price comes out exactly.
        per_call = np.c_[[meter.price.per_call for meter in billed]]
        beyond = roster.shared(((charges - per_call) * asked[:, :, None]).sum(0))
        means = per_call + beyond / np.c_[roster.shared(asked.sum(0)).clip(min=1)]
        expected = ExpectedCharge.fit(billed, past, charges, _bounds(billed, size))
        overrun = np.maximum(_overrun(billed, past, largest), _overrun(billed, costliest, largest))
        available = np.array([spec is not None for spec in own])
        overrun = roster.highest(overrun)
        return cls(available, meters, caps, _on_offer(means, caps), expected, overrun, largest)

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

    def estimate(self, item: Input | None = None, options: Options | None = None) -> CostEstimate:
        if self.flat:
            return self.flat
        size, *lengths = (self.largest, np.nan, 0) if item is None else Size.of(item, options)
        meters = [meter.under(options) for meter in self.meters]
        # A caller's own cap is the caller's affair: what it cuts off is an answer.
        caps = np.where(
            self.caps < np.c_[[m.longest * (m.choices == 1) for m in meters]], self.caps, np.inf
        )
        (prices,), (reserves,) = self._quotes(meters, np.array([size]), np.array([lengths]), caps)
        return CostEstimate(meters, size, caps, prices, reserves)

    @cached_property
    def flat(self) -> CostEstimate | None:
        """The quote for every input, where no price depends on tokens."""
        if self.lowers_caps or any(meter.price.by_token for meter in self.meters):
            return None
        reserves = _worst(self.meters, np.zeros(1), self.caps)[0] + self.overrun[:, None]
        return CostEstimate(self.meters, 0, self.caps, self.means, reserves)

    def apply(self, dataset: Dataset) -> Priced:
        """The rows without the experts that are gone, and what each of their calls costs."""
        examples, size = dataset.examples, _sizes(dataset, self.largest)
        evidence = examples.evidence.take(slice(None), self.available)
        examples = replace(examples, evidence=evidence, asked=examples.asked & self.available)
        charges = _charges(self.meters, dataset, size, self.caps)
        if self.flat:
            prices, reserves = (
                np.broadcast_to(t, charges.shape) for t in (self.means, self.flat.reserves)
            )
        else:
            lengths = np.where(dataset.size[:, None] > 0, dataset.lengths, [np.nan, 0])
            prices, reserves = self._quotes(self.meters, size, lengths, self.caps)
        levels = np.s_[:, :, : None if self.lowers_caps else 1]
        missing = dataset.missing & self.available
        return Priced(examples, prices[levels], charges[levels], reserves[levels], missing)

    def _quotes(
        self, meters: Sequence[Meter], size: Floats, lengths: Floats, caps: Floats
    ) -> tuple[Floats, Floats]:
        """The prices and the reserves, [rows, experts, levels]."""
        reserves = _worst(meters, size, caps) + self.overrun[:, None]
        expected = self.expected_charge(lengths[:, :1], lengths[:, 1:], _bounds(meters, size))
        return _on_offer(np.minimum(expected, reserves), caps), reserves


def _charges(meters: Sequence[Meter], dataset: Dataset, size: Floats, caps: Floats) -> Floats:
    """[rows, experts, levels]: what each recorded call cost, at [experts, levels] token caps."""
    usages = dataset.reported.transpose(1, 2, 0)[..., None]
    each = zip(meters, usages, caps, strict=True)
    return np.stack([meter.costs(usage, size[:, None], cap) for meter, usage, cap in each], axis=1)


def _on_offer(prices: Floats, caps: Floats) -> Floats:
    return np.where(np.isfinite(caps) | (np.arange(caps.shape[1]) == 0), prices, np.inf)


def _sizes(dataset: Dataset, largest: int) -> Floats:
    return np.where(dataset.size > 0, dataset.size, largest)


def _bounds(meters: Sequence[Meter], size: Floats) -> Floats:
    return np.array([meter.max_input_tokens(size) for meter in meters]).T


def _worst(meters: Sequence[Meter], size: Floats, caps: Floats) -> Floats:
    """[rows, experts, levels]: `Meter.worst` under each cap."""
    worst = [
        meter.worst(size[:, None], np.where(own < meter.longest, own, meter.max_output_tokens))
        for meter, own in zip(meters, caps, strict=True)
    ]
    return np.array(worst).swapaxes(0, 1)


def _overrun(meters: Sequence[Meter], dataset: Dataset, largest: int) -> Floats:
    size, none = _sizes(dataset, largest), np.full((len(meters), 1), np.inf)
    beyond = _charges(meters, dataset, size, none) - _worst(meters, size, none)
    return (beyond[:, :, 0] * dataset.examples.asked).max(0, initial=0)
