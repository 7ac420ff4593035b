"""Cached input has its own price, in charges and in what the planner expects."""

import pytest

from experts.core.meter import Meter, Size
from experts.core.price import Price
from experts.core.types import Output
from foe_service.bundle.folder import load_bundle
from foe_service.config.loader import load_config
from foe_service.engine.trained import TrainedRoute
from tests.support import crowd

FULL = {"per_million_input_tokens": 4e6, "per_million_output_tokens": 1e7}
CACHED = FULL | {"per_million_cached_input_tokens": 1e6}
USAGE = {"text": "yes", "input_tokens": 10, "output_tokens": 2}


@pytest.mark.parametrize(
    ("price", "cached", "charge"),
    [(CACHED, 8, 36), (CACHED, None, 60), (CACHED, 99, 30), (FULL, 8, 60)],
)
def test_a_charge_counts_on_the_cache_and_a_reservation_does_not(price, cached, charge):
    meter = Meter(Price(**price), 5)
    assert meter.charge(Output(**USAGE, cached_input_tokens=cached), Size.of("Hi")).cost == charge
    assert meter.worst(10) == Meter(Price(**FULL), 5).worst(10)


def test_a_cache_that_costs_more_is_refused():
    with pytest.raises(ValueError, match="should be at most"):
        Price(per_million_input_tokens=1, per_million_cached_input_tokens=2)


def test_a_price_for_the_cache_needs_no_retraining(foe, tmp_path):
    def config(price):
        path = tmp_path / "foe.yaml"
        experts = {"a": {"cost": price}, "b": {"cost": FULL}}
        path.write_text(
            f"task: generate\nmetric: exact_match\nread_input: false\nexperts: {experts}"
        )
        return path

    outputs = [USAGE | {"cached_input_tokens": 8}, USAGE | {"text": "no"}] * 20
    rows = [
        {"input": f"question {i:02}", "target": "yes", "outputs": {"a": output, "b": output}}
        for i, output in enumerate(outputs)
    ]
    records, bundle = crowd.write_lines(tmp_path / "records.jsonl", rows), tmp_path / "bundle"
    quick = "--fuser", "vote", "--planner", "knn"
    assert foe("train", records, "-c", config(FULL), "-o", bundle, *quick).status == 0
    model = TrainedRoute(load_bundle(bundle), load_config(config(CACHED))).resolver.cost_model
    assert 40 < model.expected[0] < 56  # about half of its calls cost 36, and the others 60
    assert model.expected[1] == pytest.approx(60)
    assert model.estimate(Size.of("question 99")).expected == pytest.approx(model.expected)
