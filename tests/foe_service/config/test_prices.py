"""No price is invented or left out, and a charge is what the provider bills."""

import pytest
import yaml

from experts.core.price import Price
from foe_service.config.loader import load_config
from foe_service.core.errors import InputError
from tests.support.chats import chat_gateway
from tests.support.gateways import spend_in
from tests.support.provider import completion

TOKENS = {"per_million_input_tokens": 3, "per_million_output_tokens": 15}
CACHES = TOKENS | {
    "per_million_cached_input_tokens": 0.3,
    "per_million_cache_write_tokens": 3.75,
    "per_million_hour_cache_write_tokens": 6,
}
OWN = {"kind": "openai", "url": "http://127.0.0.1:1/v1", "model": "mine"}
KNOWN = {"kind": "openai", "url": "https://api.openai.com/v1", "model": "gpt-4o-mini-2024-07-18"}
HELLO = {"model": "foe", "messages": [{"role": "user", "content": "Hello"}]}


@pytest.fixture
def loaded(tmp_path):
    def load(experts, **top):
        config = {"task": "generate", "experts": experts} | top
        (tmp_path / "foe.yaml").write_text(yaml.safe_dump(config))
        return load_config(tmp_path / "foe.yaml")

    return load


def test_each_sort_of_input_token_has_its_price():
    price = Price(**CACHES)
    assert price.of(1e6, 0, 5e5, 3e5, 1e5) == pytest.approx(0.15 + 0.2 * 3.75 + 0.6 + 0.2 * 3)
    assert price.at_most(1e6, 1e6) == 21


def test_a_tier_prices_the_whole_of_a_long_call():
    long = {"above_input_tokens": 200_000} | {key: 2 * price for key, price in TOKENS.items()}
    price = Price(**TOKENS, tiers=(Price(**long),))
    assert price.of(200_000, 1000) == pytest.approx(0.615)
    assert price.of(300_000, 1000) == pytest.approx(1.83)


def test_a_known_model_takes_the_catalogues_price_unless_it_has_its_own(loaded):
    config = loaded({"listed": KNOWN, "own": KNOWN | {"cost": TOKENS}})
    listed, own = config.experts.values()
    assert (listed.price_entry, config.settings.currency) == ("openai/gpt-4o-mini", "USD")
    assert listed.cost.of(1e6, 1e6, cached=5e5) == pytest.approx(0.075 + 0.0375 + 0.6)
    assert (own.price_entry, own.cost) == (None, Price(**TOKENS))


@pytest.mark.parametrize(
    ("experts", "top", "words"),
    [
        ({"a": OWN | {"cost": TOKENS}, "b": OWN}, {}, "b has no price"),
        ({"a": KNOWN, "b": OWN}, {}, "b has no price"),
        ({"a": OWN}, {"currency": "EUR"}, "a has no price"),
        ({"a": KNOWN}, {"currency": "EUR"}, "prices are in USD"),
        ({"a": KNOWN | {"model": "unheard-of"}}, {}, "no price of 'unheard-of'"),
        ({"a": OWN | {"cost": {"per_million_input_tokens": 1}}}, {}, "for input only"),
    ],
)
def test_a_missing_price_is_an_error(loaded, experts, top, words):
    with pytest.raises(InputError, match=words):
        loaded(experts, **top)


@pytest.mark.parametrize(
    ("usage", "charge"),
    [
        ({"cost": 0.5}, 0.5),
        (
            {"prompt_tokens_details": {"cached_tokens": 500_000, "cache_write_tokens": 400_000}},
            1.965,
        ),
    ],
)
def test_the_charge_is_what_the_provider_reports(provider, tmp_path, usage, charge):
    reply = completion("Hi", (1_000_000, 1000))
    provider.says(reply | {"usage": reply["usage"] | usage})
    with chat_gateway(tmp_path, provider, cost=CACHES, top={"currency": "EUR"}) as client:
        told = client.post("/v1/chat/completions", json=HELLO).json()["foe"]
    spend = spend_in(tmp_path / "foe.db")
    assert told["cost"] == spend.total == pytest.approx(charge)
    assert ("cost_estimated" in told, spend.estimated, spend.currency) == (False, 0, "EUR")


def test_a_reply_with_no_usage_is_charged_about_what_it_wrote(provider, tmp_path):
    provider.says(completion("word " * 80, usage=None))
    with chat_gateway(tmp_path, provider, max_output_tokens=16_000) as client:
        told = client.post("/v1/chat/completions", json=HELLO).json()["foe"]
    assert (told["cost"], told["cost_estimated"]) == (pytest.approx(1, rel=0.01), True)
    assert spend_in(tmp_path / "foe.db").estimated == told["cost"]
