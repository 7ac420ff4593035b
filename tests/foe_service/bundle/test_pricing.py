import asyncio
import json
import random
from collections import Counter
from threading import Event, Lock

import pytest

from experts.core.meter import Size
from experts.core.price import Price
from foe_service.bundle.folder import load_bundle
from foe_service.collection.collector import collect
from foe_service.config.loader import load_config
from foe_service.core.errors import InputError
from foe_service.core.policy import Policy
from foe_service.data.records import read_records
from foe_service.data.sources import Source
from foe_service.engine.engine import Engine
from foe_service.engine.trained import TrainedRoute
from tests.support import crowd, llms
from tests.support.provider import completion, refused

AT_ONCE = {"retry-after-ms": "0"}


@pytest.fixture
def engine(llm_project):
    return Engine(TrainedRoute(load_bundle(llm_project.bundle), load_config(llm_project.config)))


def predict(engine, item="hi", **policy):
    return asyncio.run(engine.predict(item, Policy(**policy))).prediction().to_json()


def worst(engine, name, item="hi"):
    return engine.config.experts[name].meter.worst(Size.of(item).most_tokens)


def test_token_prices_replace_the_price_of_a_call():
    assert (Price().per_call, Price(per_million_output_tokens=1).per_call) == (1, 0)
    assert Price(per_call=2, per_million_input_tokens=1e6).of(3, 4) == 5


def test_the_expected_cost_follows_the_input(engine):
    for length in (20, 400):
        expected = engine.route.resolver.cost_model.estimate(Size.of("x" * length)).expected
        typical = [llms.bill(name, 10 + length / 4, 24.5) for name in llms.PRICES]
        assert expected == pytest.approx(typical, rel=0.15)


def test_a_call_is_settled_on_its_usage_or_else_on_what_it_wrote(engine, provider):
    text = "word " * 20
    provider.does(lambda body: completion(text, None if body["model"] == "large" else (10, 2)))
    read = len("Answer: {input}hi12345678") / 4  # with a message's markers
    paid = llms.bill("small", 10, 2) + llms.bill("medium", 10, 2) + llms.bill("large", read, 25)
    answer = predict(engine, all=True)
    assert (answer["cost"], answer["cost_estimated"]) == (pytest.approx(paid), True)
    assert "cost_estimated" not in predict(engine, max_cost=worst(engine, "small"))


def test_a_cap_that_the_worst_case_passes_is_refused(engine, provider):
    provider.says(completion("right"))
    least = worst(engine, "small")
    assert predict(engine, max_cost=least)["queried"] == ["small"]
    with pytest.raises(InputError, match="the least that would do"):
        predict(engine, "a longer input", max_cost=least)


def test_a_provider_that_ignores_the_cap_gets_a_larger_reservation(engine, provider):
    provider.says(completion("right", (10, 100)))
    least = worst(engine, "small")
    assert predict(engine, max_cost=least)["cost"] == pytest.approx(llms.bill("small", 10, 100))
    with pytest.raises(InputError, match="affords no expert"):
        predict(engine, max_cost=least)


def test_a_retry_waits_as_asked_and_a_refusal_is_free(engine, provider, monkeypatch):
    waits, sleep = [], asyncio.sleep
    monkeypatch.setattr(asyncio, "sleep", lambda wait_s: waits.append(wait_s) or sleep(0))
    provider.says(refused(429, {"Retry-After": "7"}), refused(429), completion("right"))
    answer = predict(engine, max_cost=worst(engine, "small"))
    assert (answer["queried"], answer["failed"]) == (["small"], [])
    assert answer["cost"] == pytest.approx(llms.bill("small", 10, 2))
    first, second = filter(None, waits)
    assert (first, 1 <= second <= 1.25) == (7, True)


def test_no_retry_passes_the_cap_or_the_deadline(engine, provider):
    least = worst(engine, "small")
    provider.says(refused(500, AT_ONCE))
    assert predict(engine, max_cost=2.5 * least)["queried"] == ["small"] * 2
    provider.says(refused(429, {"Retry-After": "59"}))
    assert predict(engine, max_cost=least, deadline_ms=50_000)["failed"] == ["small"]
    assert len(provider.bodies) == 1


def test_a_late_call_is_charged_as_a_usual_reply(engine, provider):
    over, cap = Event(), worst(engine, "small")
    provider.says(completion("right", (10, 7)))
    predict(engine, max_cost=cap)
    provider.does(lambda body: over.wait(60) and completion("right"))
    answer = predict(engine, max_cost=cap, deadline_ms=500)
    over.set()
    usual = llms.bill("small", len("Answer: {input}hi12345678") / 4, 7)
    assert answer["cost"] == pytest.approx(usual * len(answer["queried"]))


class Erratic:
    """Counts any tokens that the bounds allow, fails in every way, and keeps its own books."""

    def __init__(self):
        self.calls, self.ran, self.owed, self._lock = Counter(), Counter(), Counter(), Lock()

    def __call__(self, body):
        name, prompt = body["model"], body["messages"][0]["content"]
        item = prompt.removeprefix("Answer: ")
        with self._lock:
            self.calls[item, name] += 1
            rng = random.Random(f"{item} {name} {self.calls[item, name]}")
            most = len(prompt.encode()) + 64, body["max_tokens"]
            usage = [rng.choice([limit, rng.randint(1, limit)]) for limit in most]
            fate = rng.choice([429, 400, 500, 500, "empty", "uncounted", "right", "wrong"])
            self.ran[item, name] += fate not in (429, 400)
            self.owed[item] += 0 if fate in (429, 400) else llms.bill(name, *usage)
        if isinstance(fate, int):
            return refused(fate, AT_ONCE)
        return completion("" if fate == "empty" else fate, None if fate == "uncounted" else usage)


def test_no_request_passes_max_cost(engine, provider):
    provider.does(books := Erratic())
    rng, cases = random.Random(0), {}
    for number in range(150):
        item = f"{number} " + rng.choice("aé語🙂") * rng.randrange(80)
        aim = rng.choice([{}, {"all": True}, {"budget": 5.0}, {"deadline_ms": 1e5}])
        cases[item] = Policy(max_cost=worst(engine, "small", item) * rng.uniform(1, 22), **aim)

    async def all_at_once():
        return await asyncio.gather(*(engine.predict(*case) for case in cases.items()))

    answers = [result.prediction().to_json() for result in asyncio.run(all_at_once())]
    for (item, policy), answer in zip(cases.items(), answers, strict=True):
        assert max(books.owed[item] - 1e-9, answer["cost"]) <= policy.max_cost
        assert "cost_estimated" in answer or answer["cost"] == pytest.approx(books.owed[item])
        assert Counter(answer["queried"]) == +Counter({n: books.ran[item, n] for n in llms.PRICES})
    assert max(books.calls.values()) == 3


def test_collect_keeps_within_max_spend_and_records_usage(engine, provider, tmp_path):
    provider.does(books := Erratic())
    examples = crowd.write_lines(tmp_path / "examples.jsonl", crowd.examples(40))
    tally = collect(
        engine.config, Source(examples), records := tmp_path / "records.jsonl", max_spend=300
    )
    assert tally.capped
    assert max(books.owed.total(), tally.spent) <= 300
    assert books.owed.total() > 150
    rows = [json.loads(line) for line in records.read_text().splitlines()]
    assert any("input_tokens" in (o or ()) for row in rows for o in row["outputs"].values())


def test_new_prices_need_no_retraining_and_replay_charges_as_the_curve_does(llm_project, tmp_path):
    bundle = load_bundle(llm_project.bundle)
    engine = Engine(
        TrainedRoute(bundle, load_config(llms.write_config(tmp_path, "http://127.0.0.1", factor=3)))
    )
    before = bundle.operating_points.curve.everyone.cost
    assert engine.route.resolver.curve.everyone.cost == pytest.approx(3 * before)
    record = next(read_records(Source(llm_project.records), engine.config))
    cost = asyncio.run(engine.predict_record(record, Policy(all=True))).cost
    bills = [llms.bill(n, o.input_tokens, o.output_tokens) for n, o in record.outputs.items()]
    record.target = [1.0] * len(bills)
    priced = engine.route.resolver.cost_model.apply(bundle.encode([record]))
    assert cost == pytest.approx(3 * sum(bills)) == priced.charge.sum()
    assert "Answer:" not in (llm_project.bundle / "manifest.json").read_text()
