"""An expert's price list."""

from itertools import pairwise
from typing import Annotated, Any, Self

from pydantic import ConfigDict, Field, model_validator
from pydantic.dataclasses import dataclass

from experts.core.types import STRICT, Amount, Count

CACHE_TTL_S = 300.0  # the shortest that the large providers promise
TOKEN_PRICES = (
    "per_million_input_tokens",
    "per_million_output_tokens",
    "per_million_cached_input_tokens",
    "per_million_cache_write_tokens",
    "per_million_hour_cache_write_tokens",
)
_RISING = TOKEN_PRICES[2], TOKEN_PRICES[0], *TOKEN_PRICES[3:]  # the prices of input, lowest first


@dataclass(frozen=True, config=STRICT | ConfigDict(use_attribute_docstrings=True))
class Price:
    """What a call costs, in any one unit."""

    per_call: Amount = 1.0
    """For each call. Beside a token price, the default is 0."""
    per_million_input_tokens: Amount | None = None
    """For what it reads."""
    per_million_output_tokens: Amount | None = None
    """For what it writes."""
    per_million_cached_input_tokens: Amount | None = None
    """For input from the provider's cache. Unset, it costs as other input."""
    per_million_cache_write_tokens: Amount | None = None
    """For input that is written to the cache. Unset, likewise."""
    per_million_hour_cache_write_tokens: Amount | None = None
    """For input that is cached for an hour. Unset, it costs as other writes."""
    cache_ttl_s: Annotated[float, Field(gt=0)] = CACHE_TTL_S
    """How long the cache keeps an unused prefix."""
    tiers: tuple["Price", ...] = ()
    """A list of higher token prices, each for the whole of a call with a long input."""
    above_input_tokens: Count | None = None
    """In a tier, the length at which it begins."""

    @model_validator(mode="before")
    @classmethod
    def _tokens_replace_the_call(cls, data: Any) -> Any:
        """With a token price, `per_call` is 0 unless it is given."""
        given = None if getattr(data, "args", ()) else getattr(data, "kwargs", data)
        if isinstance(given, dict) and any(given.get(key) is not None for key in TOKEN_PRICES):
            given = {"per_call": 0} | given
            return given if isinstance(data, dict) else type(data)((), given)
        return data

    @model_validator(mode="after")
    def _bounds_hold(self) -> Self:
        """A reservation counts on these orders."""
        given = {"per_million_input_tokens": 0.0} | self.token_prices
        for lower, higher in pairwise(key for key in _RISING if key in given):
            if given[lower] > given[higher]:
                raise ValueError(f"`{lower}` should be at most `{higher}`")
        steps: list[Price] = [self, *self.tiers]
        for below, tier in pairwise(steps):
            if (tier.above_input_tokens or 0) <= (below.above_input_tokens or 0):
                raise ValueError("each of the `tiers` needs a higher `above_input_tokens`")
            if tier.token_prices.keys() != self.token_prices.keys() or tier.per_call or tier.tiers:
                raise ValueError(f"each of the `tiers` needs just {', '.join(self.token_prices)}")
            if any(tier.token_prices[key] < price for key, price in below.token_prices.items()):
                raise ValueError("none of the `tiers` may be cheaper than the one before")
        return self

    @property
    def token_prices(self) -> dict[str, float]:
        return {key: price for key in TOKEN_PRICES if (price := getattr(self, key)) is not None}

    @property
    def by_token(self) -> bool:
        return bool(self.per_million_input_tokens or self.per_million_output_tokens)

    def of(self, read: Any, written: Any, cached: Any = 0, stored: Any = 0, long: Any = 0) -> Any:
        """Return the price of these numbers of tokens, or of arrays of them.

        Of those that were read, some came from the cache, and some were `stored` in it. Of those,
        some were stored for `long`.
        """
        tokens = read, written, cached, stored, long
        cost = self._of_tokens(*tokens)
        for tier in self.tiers:
            cost = cost + (read > tier.above_input_tokens) * (tier._of_tokens(*tokens) - cost)
        return self.per_call + cost

    def at_most(self, read: Any, written: Any) -> Any:
        """Return the price if every token is read in the dearest way."""
        return self.of(read, written, 0, read, read)

    def to_json(self) -> dict[str, Any]:
        fields: dict[str, Any] = {"per_call": self.per_call} | self.token_prices
        if self.above_input_tokens:
            return {"above_input_tokens": self.above_input_tokens} | self.token_prices
        if self.cache_ttl_s != CACHE_TTL_S:
            fields["cache_ttl_s"] = self.cache_ttl_s
        return fields | ({"tiers": [tier.to_json() for tier in self.tiers]} if self.tiers else {})

    def _of_tokens(self, read: Any, written: Any, cached: Any, stored: Any, long: Any) -> Any:
        full = self.per_million_input_tokens or 0
        storing = self.per_million_cache_write_tokens or full
        cost = read * full + stored * (storing - full)
        if self.per_million_hour_cache_write_tokens:
            cost = cost + long * (self.per_million_hour_cache_write_tokens - storing)
        if self.per_million_cached_input_tokens is not None:
            cost = cost - cached * (full - self.per_million_cached_input_tokens)
        return (cost + written * (self.per_million_output_tokens or 0)) / 1e6
