"""An expert with no token cap gets one only from a limit, and then the largest that it affords."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import crowd
from tests.support.chats import chat_gateway, write_chat_config
from tests.support.gateways import headers, spend_in
from tests.support.provider import completion, refused

HELLO = {"model": "foe", "messages": [{"role": "user", "content": "Hi"}]}
PER_TOKEN = 0.01


def as_long_as_allowed(body):
    return completion("la " * 9, usage=(10, body["max_tokens"]), finish="length")


def keyed(tmp_path, provider, monkeypatch, limit):
    monkeypatch.setenv("TEAM_KEY", "the-key-of-the-team")
    keys = {"keys": {"team": {"key_env": "TEAM_KEY", "limit": limit}}}
    return chat_gateway(tmp_path, provider, top=keys)


def chat(client, **fields):
    body = json.dumps(HELLO | fields)
    return client.post("/v1/chat/completions", content=body, headers=headers("the-key-of-the-team"))


@pytest.mark.parametrize("max_cost", [0.5, 5, 50, 500])
def test_max_cost_is_spent_on_as_long_a_reply_as_it_affords(tmp_path, provider, max_cost):
    provider.does(as_long_as_allowed)
    with chat_gateway(tmp_path, provider) as client:
        foe = chat(client, foe={"max_cost": max_cost}).json()["foe"]
    assert max_cost - 0.1 < foe["cost"] <= max_cost
    assert "cut the reply of only short" in foe["note"]


def test_a_limit_that_no_reply_can_reach_adds_no_cap(tmp_path, provider, monkeypatch):
    provider.says(completion("right"))
    with keyed(tmp_path, provider, monkeypatch, limit=10_000) as client:
        assert chat(client).status_code == chat(client, foe={"max_cost": 5000}).status_code == 200
    assert provider.bodies == [HELLO | {"model": "chat"}] * 2


def test_a_keys_limit_holds_when_many_write_all_that_they_may(tmp_path, provider, monkeypatch):
    provider.does(as_long_as_allowed)
    with keyed(tmp_path, provider, monkeypatch, 100) as client, ThreadPoolExecutor(12) as threads:
        statuses = {reply.status_code for reply in threads.map(lambda _: chat(client), range(24))}
    billed = sum(0.01 + body["max_tokens"] * PER_TOKEN for body in provider.bodies)
    assert statuses == {200, 429}
    assert 99 < billed <= 100
    assert spend_in(str(tmp_path / "foe.db")).total == pytest.approx(billed)


def test_short_replies_are_not_refused_for_what_others_have_borrowed(
    tmp_path, provider, monkeypatch
):
    provider.says(completion("right"))
    with keyed(tmp_path, provider, monkeypatch, 100) as client, ThreadPoolExecutor(12) as threads:
        statuses = {reply.status_code for reply in threads.map(lambda _: chat(client), range(48))}
    assert statuses == {200}
    assert min(body["max_tokens"] for body in provider.bodies) > 9000


def test_a_cap_past_what_the_model_can_write_is_lowered_to_that(tmp_path, provider):
    too_large = "max_tokens is too large: 9990. This model supports at most 4096 completion tokens"
    provider.does(
        lambda body: (
            refused(400, message=too_large, param="max_tokens")
            if body["max_tokens"] > 4096
            else completion("right")
        )
    )
    with chat_gateway(tmp_path, provider) as client:
        assert [chat(client, foe={"max_cost": 100}).status_code for _ in "12"] == [200, 200]
    assert [body["max_tokens"] for body in provider.bodies[1:]] == [4096, 4096]


def test_collect_sends_only_the_input_and_keeps_to_its_max_spend(tmp_path, provider, foe):
    config = write_chat_config(tmp_path, provider, top={"metric": "exact_match"})
    rows = [{"input": f"question {number}", "target": "right"} for number in range(20)]
    examples = crowd.write_lines(tmp_path / "examples.jsonl", rows)
    provider.says(completion("right"))
    foe("collect", examples, "-c", config, "-o", tmp_path / "free.jsonl")
    assert {key for body in provider.bodies for key in body} == {"model", "messages"}

    provider.does(as_long_as_allowed)
    foe("collect", examples, "-c", config, "-o", tmp_path / "capped.jsonl", "--max-spend", 200)
    assert 0 < sum(0.01 + body["max_tokens"] * PER_TOKEN for body in provider.bodies) <= 200
