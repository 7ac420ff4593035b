"""Making sure that every expert has a price: its own, or else the catalogue's."""

from dataclasses import replace
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

from experts.core.price import TOKEN_PRICES, Price
from experts.specs.base import Spec
from experts.specs.kinds import ChatSpec
from foe_service.config.settings import Settings
from foe_service.config.yaml_reader import Place, YamlReader

if TYPE_CHECKING:
    from genai_prices.types import ModelPrice

CATALOGUE_CURRENCY = "USD"
# The catalogue's names for TOKEN_PRICES.
_UNITS = ("input_mtok", "output_mtok", "cache_read_mtok", "cache_write_mtok", "cache_write_1h_mtok")
_EXAMPLE = "cost: {per_million_input_tokens: 3, per_million_output_tokens: 15}"


def with_prices(
    document: YamlReader, settings: Settings, specs: dict[Place, Spec]
) -> tuple[Settings, dict[Place, Spec]]:
    """Fill in the catalogue's prices, and refuse any that is missing where money is counted."""
    priced = {place: _from_catalogue(document, place, spec) for place, spec in specs.items()}
    if listed := [place for place, spec in priced.items() if spec.price_entry]:
        if settings.currency not in (None, CATALOGUE_CURRENCY):
            message = f"the catalogue's prices are in {CATALOGUE_CURRENCY}, so give it a `cost`"
            raise document.error(listed[0], f"{listed[0][-1]}: {message} in {settings.currency}")
        settings = settings.model_copy(update={"currency": CATALOGUE_CURRENCY})
    counts_money = settings.currency or any(spec.cost.by_token for spec in priced.values())
    for place, spec in priced.items():
        if problem := _problem(spec, settings, bool(counts_money)):
            raise document.error((*place, "cost"), f"{place[-1]} {problem}")
    return settings, priced


def _problem(spec: Spec, settings: Settings, counts_money: bool) -> str | None:
    price = spec.cost
    if counts_money and "cost" not in spec.model_fields_set:
        return f"has no price; write `{_EXAMPLE}`, or `cost: {{per_call: 0}}` if it is free"
    writes = isinstance(spec, ChatSpec) or settings.kind.answer == "text"
    if writes and price.per_million_input_tokens and price.per_million_output_tokens is None:
        return "has a price for input only; add `per_million_output_tokens`, or 0 if output is free"
    if price.above_input_tokens is not None:
        return "has `above_input_tokens` outside of `tiers`"
    return None


def _from_catalogue(document: YamlReader, place: Place, spec: Spec) -> Spec:
    if "cost" in spec.model_fields_set or not isinstance(spec, ChatSpec):
        return spec
    if not spec.url[0].startswith("https:"):  # no provider's is, and the catalogue is slow to load
        return spec
    from genai_prices.data_snapshot import get_snapshot

    catalogue = get_snapshot()
    try:
        provider = catalogue.find_provider(None, None, spec.url[0])
    except LookupError:
        return spec
    model = provider.find_model(spec.model.lower(), all_providers=catalogue.providers)
    # Some prices vary by the hour. The day's highest is taken, so that no limit is passed.
    hours = (datetime.now(UTC).replace(hour=hour) for hour in range(24))
    prices = [model.get_prices(hour) for hour in hours] if model else []
    prices = [each for each in prices if None not in (each.input_mtok, each.output_mtok)]
    if not (model and prices):
        message = f"the catalogue has no price of {spec.model!r} at {provider.name}"
        raise document.error(place, f"{place[-1]}: {message}; write `{_EXAMPLE}`")
    price = max(map(_price_of, prices), key=lambda price: price.at_most(1, 1))
    return spec.priced(price, f"{provider.id}/{model.id}")


def _price_of(listed: "ModelPrice") -> Price:
    pairs = zip(TOKEN_PRICES, _UNITS, strict=True)
    rates = {key: rate for key, unit in pairs if (rate := getattr(listed, unit)) is not None}
    starts = sorted({tier.start for rate in rates.values() for tier in getattr(rate, "tiers", ())})
    tiers = (Price(above_input_tokens=start, **_at(rates, start)) for start in starts)
    per_call = float(_rate_at(listed.requests_kcount or 0, 0)) / 1000
    return replace(Price(**_at(rates, 0)), per_call=per_call, tiers=tuple(tiers))


def _at(rates: dict[str, Any], start: int) -> dict[str, Any]:
    """Return a tier's prices. A cache is never dearer to read, or cheaper to write, than input."""
    prices = {key: float(_rate_at(rate, start)) for key, rate in rates.items()}
    full, _, cached, *writes = TOKEN_PRICES
    if cached in prices:
        prices[cached] = min(prices[cached], prices[full])
    return prices | {key: max(prices[key], prices[full]) for key in prices.keys() & writes}


def _rate_at(rate: Any, start: int) -> Any:
    begun = [tier.price for tier in getattr(rate, "tiers", ()) if tier.start <= start]
    return begun[-1] if begun else getattr(rate, "base", rate)
