"""Learned token caps, through a gateway whose provider notes every call that it takes."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import foe_service
from tests.support import thinkers
from tests.support.provider import completion
from tests.support.thinkers import CUT, OWN_CAP, at_random, in_turn, serve

pytestmark = pytest.mark.slow

LONG, SHORT, FAILS = ("At length", 350), ("In brief", 20), None
# Whatever training came to, these lower the cap: by choice, and since a whole reply may cost 4.
THRIFTY, TIGHT = {"budget": 0.1}, {"max_cost": 2, "explain": True}
streamed_or_not = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


def caps_of(calls, model="large"):
    return [call.body["max_tokens"] for call in calls if call.model == model]


def check_bill(prediction, calls, max_cost):
    """A call that fails is charged its worst case, so only then may we count more."""
    assert [name.partition("#")[0] for name in sorted(prediction["queried"])] == sorted(
        call.model for call in calls
    )
    billed = sum(call.cost for call in calls)
    assert billed - 1e-9 <= prediction["cost"] <= max_cost
    if all(call.text for call in calls):
        assert prediction["cost"] == pytest.approx(billed)


@settings(max_examples=40)
@given(
    max_cost=st.floats(0.08, 10),
    aim=st.sampled_from([{}, {"all": True}, {"budget": 0.4}, {"budget": 3}]),
    small=st.sampled_from([SHORT, FAILS, ("", 30)]),
    large=st.lists(
        st.none() | st.tuples(st.sampled_from(["A", "B", ""]), st.sampled_from([20, 60, 61, 400])),
        min_size=1,
        max_size=5,
    ),
)
def test_max_cost_is_hard_whatever_the_experts_do(gateway, provider, max_cost, aim, small, large):
    calls = serve(provider, in_turn(small=[small], large=list(large)))
    reply = gateway.post("/v1/predict", json={"input": "Why?", "max_cost": max_cost, **aim})
    check_bill(reply.json(), [call for call in calls if call.question == "Why?"], max_cost)
    assert CUT not in reply.text


def test_max_cost_is_hard_under_concurrent_load(gateway, provider):
    calls = serve(provider, at_random(failing=0.1))

    def ask(max_cost):
        ids = [f"{max_cost} {number}" for number in range(20)]
        body = {"inputs": ids, "ids": ids, "max_cost": max_cost}
        return gateway.post("/v1/predict/batch", json=body).json()["predictions"]

    limits, cut = [0.5, 0.9, 1.6, 3, 4.3, 6], 0
    with ThreadPoolExecutor(len(limits)) as threads:
        batches = list(threads.map(ask, limits))
    for max_cost, predictions in zip(limits, batches, strict=True):
        for prediction in predictions:
            own = [call for call in calls if call.question == prediction["id"]]
            check_bill(prediction, own, max_cost)
            cut += any(CUT in (call.text or "") for call in own)
    assert cut >= 10


def test_a_steered_server_keeps_its_ceiling_and_blames_no_expert_for_our_cap(
    gateway_with, provider
):
    calls = serve(provider, in_turn(small=[SHORT], large=[LONG]))
    with gateway_with(steer=True, ceiling=1) as gateway:
        for batch in range(3):
            ids = [f"{batch} {number}" for number in range(40)]
            body = {"inputs": ids, "ids": ids, "budget": 0.6}
            for p in gateway.post("/v1/predict/batch", json=body).json()["predictions"]:
                check_bill(p, [call for call in calls if call.question == p["id"]], max_cost=1)
                assert "asked less" not in p.get("note", "")
    assert len(caps_of(calls)) > 60


@streamed_or_not
def test_no_caller_gets_a_text_that_our_cap_cut(chat, provider, stream):
    calls = serve(provider, in_turn(small=[SHORT], large=[LONG]))
    text, finish, foe, everything = chat(TIGHT, stream=stream)
    assert (text, finish, foe["chosen"]) == ("In brief", "stop", "small")
    assert CUT not in everything
    assert foe["failed"] == list(foe["token_caps"]) != []
    assert caps_of(calls) == list(foe["token_caps"].values())
    assert foe["cost"] == pytest.approx(sum(call.cost for call in calls))


def test_a_tool_call_that_fills_our_cap_is_cut_though_the_server_says_it_finished(chat, provider):
    def respond(body):
        if body["model"] == "small":
            return completion("In brief")
        call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": CUT}}
        return completion(None, (20, body["max_tokens"]), "tool_calls", tool_calls=[call])

    provider.does(respond)
    tools = [{"type": "function", "function": {"name": "f"}}]
    text, _, foe, everything = chat(TIGHT, tools=tools)
    assert (text, "large" in foe["failed"]) == ("In brief", True)
    assert CUT not in everything


@streamed_or_not
def test_whoever_was_cut_off_is_asked_again_once_every_fallback_fails(chat, provider, stream):
    calls = serve(provider, in_turn(small=[FAILS], large=[LONG, FAILS, FAILS, LONG]))
    text, finish, foe, _ = chat(THRIFTY, stream=stream)
    assert (text, finish) == ("At length", "stop")
    assert foe["queried"].count("large") == 2
    assert foe["queried"][-1] == foe["chosen"] == "large"
    assert caps_of(calls)[0] < caps_of(calls)[-1] == OWN_CAP["large"]


def test_nobody_is_asked_a_third_time(gateway, provider):
    serve(provider, in_turn(small=[FAILS], large=[LONG, FAILS]))
    reply = gateway.post("/v1/predict", json={"input": "Why?", **THRIFTY})
    assert (reply.status_code, reply.json()["stop"]) == (503, "no_answer")
    assert sorted(reply.json()["queried"]) == sorted([*thinkers.CALLS, "large"])


@pytest.mark.parametrize("policy", [{"all": True}, {"all": True, "max_cost": 100}])
def test_asking_everyone_lowers_no_cap(chat, provider, policy):
    calls = serve(provider, in_turn(small=[SHORT], large=[LONG]))
    assert "token_caps" not in chat(policy)[2]
    assert caps_of(calls) == [OWN_CAP["large"]] * 3


def test_cut_off_false_lowers_no_cap(gateway_with, provider):
    calls = serve(provider, at_random())
    with gateway_with(cut_off=False) as gateway:
        for policy in {}, {"budget": 0.5}, {"max_cost": 5}:
            body = {"inputs": list("abcdefgh"), **policy}
            assert "token_caps" not in gateway.post("/v1/predict/batch", json=body).text
    assert set(caps_of(calls)) == {OWN_CAP["large"]}


@streamed_or_not
def test_what_the_callers_own_cap_cuts_is_an_answer(chat, provider, stream):
    calls = serve(provider, in_turn(small=[FAILS], large=[LONG]))
    text, finish, foe, _ = chat({}, max_tokens=25, stream=stream)
    assert (text, finish) == (f"{CUT} at 25", "length")
    assert "token_caps" not in foe
    assert set(foe["failed"]) <= {"small"}
    assert set(caps_of(calls)) == {25}


def test_a_callers_looser_cap_leaves_ours_in_place_and_bounds_the_fallback(chat, provider):
    calls = serve(provider, in_turn(small=[FAILS], large=[LONG]))
    text, finish, _, _ = chat(THRIFTY, max_tokens=300)
    assert (text, finish) == (f"{CUT} at 300", "length")
    assert caps_of(calls)[0] < caps_of(calls)[-1] == 300


def share_of_long_replies_cut(model, long_is_right):
    records = thinkers.records(300, seed=99, long_is_right=long_is_right)
    cut = [
        call in prediction.failed
        for record, prediction in zip(records, model.predict_records(records), strict=True)
        for call in prediction.queried
        if record["outputs"][call]["output_tokens"] >= 300
    ]
    assert len(cut) > 50
    return sum(cut) / len(cut)


def test_long_replies_that_are_wrong_are_cut_off(folder):
    assert share_of_long_replies_cut(foe_service.load(folder), long_is_right=False) > 0.8


@pytest.mark.parametrize("long_is_right", [False, True])
def test_the_default_learns_whether_long_replies_are_worth_their_price(tmp_path, long_is_right):
    """With one sample, since a second short try can stand in for a long one."""
    shares = []
    for seed in range(3):
        records = thinkers.records(400, seed, long_is_right)
        config = thinkers.config(samples=1)
        model = foe_service.train(
            records, tmp_path / str(seed), config, fuser="agreement", seed=seed
        )
        assert model._recorded.bundle.roster.token_caps  # so the choice is the planner's
        shares.append(share_of_long_replies_cut(model, long_is_right))
    assert sum(shares) / 3 == pytest.approx(0 if long_is_right else 1, abs=0.25)
