"""Asking one model again."""

from itertools import count

import pytest

from tests.support import thinkers
from tests.support.thinkers import at_random, in_turn, serve

pytestmark = pytest.mark.slow

SAMPLES = thinkers.CALLS[1:]
QUESTIONS = [f"Why {number}?" for number in range(20)]


def samples_asked(gateway, **policy):
    reply = gateway.post("/v1/predict/batch", json={"inputs": QUESTIONS, **policy}).json()
    return [[name for name in p["queried"] if name != "small"] for p in reply["predictions"]]


def never_agreeing():
    numbers = count()
    return lambda body: (f"w{next(numbers):08x}", 20)


@pytest.mark.parametrize("policy", [{}, {"max_cost": 2}, {"all": True}])
def test_samples_are_asked_in_order(gateway, provider, policy):
    serve(provider, at_random())
    asked = samples_asked(gateway, **policy)
    assert all(own == SAMPLES[: len(own)] for own in asked)
    assert max(map(len, asked)) > 1


def test_a_model_is_asked_again_only_while_answers_disagree(chat, provider):
    def asked(reply):
        serve(provider, reply)
        return set(chat({})[2]["queried"])

    assert "large#3" not in asked(in_turn(small=[("w0", 15)], large=[("w1", 20)]))
    assert len(asked(in_turn(small=[("w1", 15)], large=[("w1", 20)]))) <= 2
    assert asked(never_agreeing()) >= {"large", "large#2"}


def test_each_sample_gets_its_own_seed_and_the_first_gets_the_callers(chat, provider):
    calls = serve(provider, at_random())
    chat({"all": True}, seed=7)
    seeds = sorted((call.model, call.body["seed"]) for call in calls)
    assert seeds == [("large", 7), ("large", 8), ("large", 9), ("small", 7)]


def test_no_seed_is_made_up(chat, provider):
    calls = serve(provider, at_random())
    chat({"all": True})
    assert ["seed" in call.body for call in calls] == [False] * 4


@pytest.mark.parametrize("policy", [{}, {"all": True}, {"max_cost": 100}])
def test_at_temperature_0_no_second_sample_is_paid_for(chat, provider, policy):
    calls = serve(provider, never_agreeing())
    foe = chat(policy, temperature=0)[2]
    assert [call.model for call in calls].count("large") == 1
    assert foe["cost"] == pytest.approx(sum(call.cost for call in calls))


def test_a_config_may_allow_fewer_samples_than_the_bundle_knows(gateway_with, provider):
    serve(provider, never_agreeing())
    with gateway_with(samples=2) as gateway:
        assert samples_asked(gateway, all=True) == [SAMPLES[:2]] * len(QUESTIONS)
        assert all(own == SAMPLES[: min(len(own), 2)] != [] for own in samples_asked(gateway))
        refused = gateway.post("/v1/plan", json={"outputs": {"large#3": None}})
    assert "no expert is called 'large#3'" in refused.json()["detail"]
