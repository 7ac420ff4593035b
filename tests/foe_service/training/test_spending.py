"""What the default and a budget pay for, where the curve is noisy."""

import random

import pytest

import foe_service
from foe_service.bundle.folder import load_bundle
from foe_service.engine.policy_resolver import PolicyResolver
from tests.support import crowd

pytestmark = pytest.mark.slow


def sums(count, seed):
    """A model whose samples are right on about 70% of questions, and whose vote on 85%."""
    rng, rows = random.Random(seed), []
    for _ in range(count):
        answer, ease = rng.randrange(1000, 9000), rng.betavariate(2.5, 1)
        said = [answer + (rng.random() > ease) * rng.randint(1, 3) for _ in range(5)]
        names = ["big", *(f"big#{n}" for n in range(2, 6))]
        outputs = {name: {"text": str(own)} for name, own in zip(names, said, strict=True)}
        rows.append({"target": str(answer), "outputs": outputs})
    return rows


@pytest.mark.parametrize("seed", range(3))
def test_with_few_rows_a_budget_is_spent_on_samples_that_help(tmp_path, seed):
    config = {"task": "generate", "metric": "exact_match", "experts": {"big": {"samples": 5}}}
    model = foe_service.train(sums(80, seed), tmp_path, config, fuser="agreement")
    evaluation = model.evaluate(sums(600, 99), budget=2)
    assert 1.7 < evaluation.policy.cost < 2.1
    assert evaluation.policy.quality > evaluation.experts["big"].quality + 0.03


@pytest.fixture(scope="module")
def with_useless(tmp_path_factory):
    """The crowd, with two experts that only guess: a cheap one, and one too dear to ask."""
    folder, rng, rows = tmp_path_factory.mktemp("useless"), random.Random(0), crowd.records(600)
    prices = crowd.PRICES | {"guess": 0.3, "dear guess": 500}
    for row in rows:
        row["outputs"] |= {name: {"label": rng.choice(crowd.LABELS)} for name in list(prices)[-2:]}
    experts = {name: {"cost": {"per_call": price}} for name, price in prices.items()}
    config = {"task": "classify", "labels": crowd.LABELS, "experts": experts}
    return foe_service.train(rows, folder, config, fuser="agreement"), load_bundle(folder), rows


def test_the_default_hardly_pays_for_an_expert_that_only_guesses(with_useless):
    model, _, rows = with_useless
    predictions = list(model.predict_records(rows))
    wasted = sum(
        0.3 * ("guess" in p.queried) + 500 * ("dear guess" in p.queried) for p in predictions
    )
    assert wasted < 0.02 * sum(p.cost for p in predictions)


def test_the_default_stays_when_an_expert_that_it_never_asks_goes(with_useless):
    _, bundle, _ = with_useless
    before = bundle.operating_points.curve.default
    after = PolicyResolver(bundle, bundle.own_config(), ["dear guess"]).curve.default
    assert (after.cost_weight, after.cost) == (
        before.cost_weight,
        pytest.approx(before.cost, rel=0.02),
    )
