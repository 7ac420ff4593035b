"""What a call is expected to cost, from the length of its input. No padding is in it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from experts.core.meter import BYTES_PER_TOKEN, Meter
from experts.core.price import Price
from foe_service.bundle.dataset import Dataset
from fuser.arrays import Bools, Floats

# BYTES_PER_TOKEN is assumed as far as the records' inputs are too alike in length to tell.
ASSUMED_SPREAD = 1000  # the weight of that assumption, as a sum of squared bytes


class Quote(NamedTuple):
    """What calls are expected to cost if nothing is cached, and what a cache takes off."""

    cold: Floats  # [rows, experts, levels]
    tokens: Floats  # [rows, experts]: that are read
    token_discount: Floats  # [rows, experts]: for each of those that is cached


@dataclass(frozen=True)
class InputRates:
    """The price of one token of input, in each tier. Arrays are [experts, tiers]."""

    starts: Floats  # inf for a tier that an expert lacks
    cold: Floats  # with the usual share written to the cache
    cached: Floats

    @classmethod
    def of(cls, prices: Sequence[Price], stored: Floats, long: Floats) -> Self:
        """Of the tokens that are not cached, these shares are stored, and stored for long."""
        table = np.full((3, len(prices), 1 + max(len(price.tiers) for price in prices)), np.inf)
        for k, price in enumerate(prices):
            for t, tier in enumerate([replace(price, per_call=0, tiers=()), *price.tiers]):
                cold = tier.of(1, 0, 0, stored[k], long[k])
                cached = cold if tier.per_million_cached_input_tokens is None else tier.of(1, 0, 1)
                table[:, k, t] = tier.above_input_tokens or -1, cold, cached
        return cls(*table)

    def at(self, tokens: Floats) -> tuple[Floats, Floats]:
        """Return the cold and the cached price for inputs of [rows, experts] tokens."""
        places = np.arange(len(self.starts)), (tokens[:, :, None] > self.starts).sum(2) - 1
        return self.cold[places], self.cached[places]

    def reading(self, read: Floats, cached: Floats) -> Floats:
        cold_rate, cached_rate = self.at(read)
        return cold_rate * (read - cached) + cached_rate * cached


@dataclass(frozen=True)
class ExpectedCharge:
    """A charge is a part for reading, which follows the input, and the rest. Arrays are [experts].

    The rest may follow the input too, as a translation does, but only over the lengths in training.
    """

    rates: InputRates
    tokens: tuple[Floats, Floats]  # read: intercept and slope in the bytes of the whole request
    rest: Floats  # [experts, levels]
    growth: tuple[Floats, Floats]  # of the rest, as a factor: likewise, in the input's bytes
    lengths: tuple[float, float]  # of the inputs: the least and the most

    @classmethod
    def fit(cls, meters: Sequence[Meter], past: Dataset, usage: Floats, charges: Floats) -> Self:
        """`usage` is [Usage, rows, experts], and `charges` is [rows, experts, levels]."""
        asked, shared = past.examples.asked, past.examples.evidence.roster.shared
        lengths = past.lengths_or(past.usual_bytes)
        text, whole = lengths[:, :1], lengths.sum(1, keepdims=True)

        def mean(values: Floats, where: Bools = asked) -> Floats:
            return shared(np.where(where, values, 0).sum(0)) / shared(where.sum(0)).clip(min=1)

        def moments(x: Floats, y: Floats) -> tuple[Floats, Floats]:
            x, y = x - mean(x), y - mean(y)
            return mean(x * y) * asked.sum(0), mean(x * x) * asked.sum(0)

        _, read, _, cached, stored, long = usage
        together, spread = moments(whole, read)
        assumed = np.array([meter.copies for meter in meters]) / BYTES_PER_TOKEN
        slope = ((together + ASSUMED_SPREAD * assumed) / (spread + ASSUMED_SPREAD)).clip(min=0)
        tokens = mean(read) - slope * mean(whole), slope

        uncached = mean(read - cached).clip(min=1e-9)
        prices = [meter.price for meter in meters]
        rates = InputRates.of(prices, mean(stored) / uncached, mean(long) / uncached)
        rests = charges - rates.reading(read, cached)[:, :, None]
        rest = np.stack([mean(level) for level in rests.transpose(2, 0, 1)], axis=1)
        # A few very long replies can tilt a line, so it is flattened as far as it may be noise.
        relative = rests[:, :, 0] / np.where(rest[:, 0] > 0, rest[:, 0], np.inf)
        together, spread = moments(text, relative)
        noise = mean((relative - mean(relative)) ** 2) * spread
        slope = together / spread.clip(min=1) * (1 - 4 * noise / (together**2 + 1e-300)).clip(min=0)
        slope *= [meter.price.by_token for meter in meters]
        growth = 1 - slope * mean(text), slope
        return cls(rates, tokens, rest, growth, (float(text.min()), float(text.max())))

    @classmethod
    def of_reading(cls, meter: Meter) -> Self:
        """Expect a charge of an expert that no record shows. Its writing is left out."""
        none = np.zeros(1)
        tokens = none + meter.likely_input_tokens(0), none + meter.copies / BYTES_PER_TOKEN
        rates, rest = InputRates.of([meter.price], none + 1, none), np.c_[meter.price.per_call]
        return cls(rates, tokens, rest, (none + 1, none), (0, 0))

    def __call__(self, lengths: Floats) -> Quote:
        """Quote for [rows, 2] bytes: of the input, and of its tools and format."""
        text = lengths[:, :1]
        tokens = np.maximum(self.tokens[0] + self.tokens[1] * (text + lengths[:, 1:]), 1)
        cold, cached = self.rates.at(tokens)
        growth = np.maximum(self.growth[0] + self.growth[1] * text.clip(*self.lengths), 0.01)
        whole = (cold * tokens)[:, :, None] + growth[:, :, None] * self.rest
        return Quote(whole, tokens, cold - cached)
