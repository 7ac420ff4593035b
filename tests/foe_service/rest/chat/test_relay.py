"""With no bundle, a caller and a provider each get what they would get with no gateway between."""

import json
from contextlib import ExitStack
from threading import Event
from time import sleep

import httpx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import strict_providers as strict
from tests.support.chats import chat_gateway, chat_server
from tests.support.provider import Said, chunk, completion, refused, used

APIS = list(strict.PATHS)
HELLO = [{"role": "user", "content": "Hi"}]
TEXTS = st.text(st.characters() | st.sampled_from("\ud83d\u2028\r\n{}"), max_size=12)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e9, 1e9) | TEXTS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(TEXTS, inner, max_size=2),
    max_leaves=4,
)
NEW_FIELDS = st.dictionaries(st.sampled_from(["x_new", "x_newer"]), VALUES)
MARK = {"cache_control": st.just({"type": "ephemeral"})}
SHARED = {"temperature": st.floats(0, 1), "top_p": st.floats(0.1, 1), "metadata": st.just({})}
SETTINGS = {
    "chat": SHARED
    | {
        "max_completion_tokens": st.integers(16, 10**6),
        "n": st.integers(1, 3),
        "logprobs": st.booleans(),
        "seed": st.integers(0, 99),
        "stop": st.none() | TEXTS,
        "prompt_cache_key": TEXTS,
        "reasoning_effort": st.sampled_from(["none", "high"]),
        "tools": st.just([{"type": "function", "function": {"name": "add"}}]),
    },
    "responses": SHARED
    | {
        "max_output_tokens": st.integers(16, 10**6),
        "previous_response_id": st.just("resp_0"),
        "store": st.booleans(),
        "instructions": TEXTS,
        "tools": st.just([{"type": "web_search"}, {"type": "function", "name": "add"}]),
    },
    "messages": SHARED
    | {
        "system": TEXTS,
        "thinking": st.just({"type": "enabled", "budget_tokens": 5000}),
        "tools": st.just([{"name": "add", "input_schema": {"type": "object"}}]),
    },
}


def request_in(api, turns=HELLO, **fields):
    own = {"input": turns} if api == "responses" else {"messages": turns}
    return {"model": "foe"} | own | ({"max_tokens": 9000} if api == "messages" else {}) | fields


@st.composite
def requests(draw, api):
    kind = st.just("input_text" if api == "responses" else "text")
    text = st.fixed_dictionaries({"type": kind, "text": TEXTS}, optional=MARK)
    parts = st.lists(text | st.just({"type": "x_part", "x_part": {}}), min_size=1, max_size=2)
    roles = ["user", "assistant"] + ([] if api == "messages" else ["system", "developer"])
    turn = st.fixed_dictionaries({"role": st.sampled_from(roles), "content": TEXTS | parts})
    fields = draw(st.fixed_dictionaries({}, optional=SETTINGS[api])) | draw(NEW_FIELDS)
    if draw(st.booleans()):
        fields["stream"] = True
        if api == "chat" and draw(st.booleans()):
            fields["stream_options"] = {"include_usage": True}
    return request_in(api, draw(st.lists(turn, min_size=1, max_size=3)), **fields)


def replying(api, calls, text, new_fields):
    """Return a provider that says this text, and puts fields of its own in all that it sends."""

    def changed(data):
        spelt = json.dumps(data).replace(strict.ANSWER[0], json.dumps(text)[1:-1])
        return json.loads(spelt) | new_fields

    def respond(body):
        if not body.get("stream"):
            return changed(strict.MODELS[api].whole(calls))
        lines = []
        for said in strict.MODELS[api].stream(calls):
            if isinstance(said, dict):
                if said["choices"] or body.get("stream_options"):
                    lines.append(f"data: {json.dumps(changed(said))}")
            elif "[DONE]" in said:
                lines.append(said)
            else:
                name, data = said.split("\ndata: ")
                lines.append(f"{name}\ndata: {json.dumps(changed(json.loads(data)))}")
        return lines

    return respond


def received(reply):
    """Return the reply's lines, with JSON read and `foe` taken out, and how often `foe` came."""
    found = []

    def without_foe(fields):
        found.extend([fields.pop("foe")] if "foe" in fields else [])
        return fields

    lines = [line.removeprefix("data: ") for line in reply.text.split("\n") if line]
    read = [json.loads(line, object_hook=without_foe) if line[0] == "{" else line for line in lines]
    return (reply.status_code, read), len(found)


@pytest.fixture(scope="module")
def clients(provider, tmp_path_factory):
    """A gateway's client for each API that its one expert speaks."""
    with ExitStack() as stack:
        clients = {}
        for api in APIS:
            clients[api] = stack.enter_context(
                chat_gateway(tmp_path_factory.mktemp(api), provider, api)
            )
        yield clients


@pytest.fixture(scope="module")
def direct(provider):
    with httpx.Client(base_url=provider.url.removesuffix("/v1")) as client:
        yield client


def post(client, api, body, **headers):
    headers = {"Content-Type": "application/json"} | headers
    return client.post(strict.PATHS[api], content=json.dumps(body), headers=headers)


@pytest.mark.parametrize("api", APIS)
@settings(max_examples=60)
@given(data=st.data(), calls=st.booleans(), text=TEXTS, new_fields=NEW_FIELDS)
def test_nothing_changes_on_the_way_but_the_model_and_foe(
    clients, direct, provider, api, data, calls, text, new_fields
):
    body = data.draw(requests(api))
    provider.does(replying(api, calls, text, new_fields))
    expected, _ = received(post(direct, api, body | {"model": api}))
    relayed, foes = received(post(clients[api], api, body))
    assert relayed == expected
    assert foes >= 1
    directly, through_us = provider.bodies
    if api == "chat" and body.get("stream"):
        directly["stream_options"] = {"include_usage": True}
    assert through_us == directly


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("status", [400, 404, 429, 500, 529])
@pytest.mark.parametrize("api", APIS)
def test_the_only_experts_error_and_rate_limits_reach_the_caller(
    tmp_path, provider, direct, api, status, stream
):
    limits = {"retry-after": "7", "x-ratelimit-remaining-tokens": "0"}
    provider.says(refused(status, limits | {"set-cookie": "ours"}, code="theirs"))
    with chat_gateway(tmp_path, provider, api) as client:
        reply = post(client, api, request_in(api, stream=stream))
    assert len(provider.bodies) == 1
    assert received(reply) == (received(post(direct, api, {}))[0], 1)
    assert limits.items() <= dict(reply.headers).items()
    assert "set-cookie" not in reply.headers


@pytest.mark.parametrize("caller", APIS)
@pytest.mark.parametrize("status", [200, 400, 401])
def test_headers_reach_the_provider_and_no_secret_reaches_the_caller(
    tmp_path, provider, monkeypatch, caller, status
):
    monkeypatch.setenv("AZURE_KEY", "a-secret-header")
    provider.says(refused(status, message="a-secret-header is no good"))
    with chat_gateway(tmp_path, provider, headers={"api-key": "${AZURE_KEY}"}) as client:
        reply = post(client, caller, request_in(caller), Authorization="Bearer the-callers")
    headers = provider.last[1]
    assert (headers["api-key"], headers["Authorization"]) == ("a-secret-header", None)
    assert "error" in reply.json()
    assert "a-secret-header" not in reply.text


def test_anthropics_headers_go_with_the_request_and_its_tokens_are_counted(clients, provider):
    provider.says({"input_tokens": 17})
    request = {"json": request_in("messages"), "headers": {"anthropic-beta": "a-trial"}}
    assert clients["messages"].post("/v1/messages/count_tokens", **request).json() == {
        "input_tokens": 17
    }
    path, headers = provider.last
    assert (path, headers["anthropic-beta"]) == ("/v1/messages/count_tokens", "a-trial")
    guess = clients["chat"].post("/v1/messages/count_tokens", **request).json()
    assert (guess["foe"], len(provider.bodies)) == ({"estimated": True}, 1)


@pytest.mark.parametrize(
    ("caller", "field"),
    [
        ("chat", {"n": 2}),
        ("chat", {"x_new": 1}),
        ("responses", {"previous_response_id": "resp_0"}),
        ("responses", {"tools": [{"type": "web_search"}]}),
        ("messages", {"mcp_servers": [{"name": "x"}]}),
    ],
)
def test_what_cannot_be_translated_is_refused_by_name(clients, provider, caller, field):
    provider.says()
    for expert in set(APIS) - {caller}:
        reply = post(clients[expert], caller, request_in(caller, **field))
        assert (reply.status_code, provider.bodies) == (400, [])
        assert f"`{next(iter(field))}`" in reply.json()["error"]["message"]


@pytest.mark.parametrize("body", [[], {}, {"messages": [1], "input": [1]}, "x" * 9])
@pytest.mark.parametrize("api", APIS)
def test_a_body_that_is_no_chat_gets_its_apis_own_error(clients, api, body):
    reply = post(clients[api], api, body)
    assert (reply.status_code, reply.json()["error"]["type"]) == (400, "invalid_request_error")
    assert reply.json().get("type") == ("error" if api == "messages" else None)


@pytest.mark.parametrize("caller", APIS)
def test_a_tool_call_streams_as_it_is_written(tmp_path, provider, caller):
    seen, in_time = Event(), []

    def write(body):
        for said in strict.MODELS["chat"].stream(calls=True):
            if strict.ARGUMENTS[1].replace('"', '\\"') in json.dumps(said):
                in_time.append(seen.wait(20))
            yield said

    provider.does(write)
    with chat_server(tmp_path, provider) as url:
        body = request_in(caller, stream=True)
        with httpx.stream("POST", url + strict.PATHS[caller], json=body, timeout=60) as reply:
            for line in reply.iter_lines():
                if '{\\"a\\": 2,' in line:
                    seen.set()
    assert in_time == [True]


@pytest.mark.parametrize(("gap_s", "count", "is_whole"), [(0.05, 30, True), (4, 2, False)])
def test_the_timeout_bounds_a_silence_and_not_a_reply(tmp_path, provider, gap_s, count, is_whole):
    def write(body):
        for _ in range(count):
            yield chunk("la ")
            sleep(gap_s)
        yield chunk("end", "stop", usage=used(10, 2))

    provider.does(write)
    with chat_gateway(tmp_path, provider, timeout_s=1) as client:
        text = post(client, "chat", request_in("chat", stream=True)).text
    assert ('"end"' in text, "broke off" in text) == (is_whole, not is_whole)


@pytest.mark.parametrize("finish", ["abort", "network_error", "sensitive", "x_new"])
@pytest.mark.parametrize("caller", ["responses", "messages"])
def test_a_reply_that_was_broken_off_is_not_translated_as_whole(tmp_path, provider, caller, finish):
    provider.says(Said(completion("It is", finish=finish)))
    with chat_gateway(tmp_path, provider) as client:
        reply = post(client, caller, request_in(caller))
    assert reply.status_code == 503
    assert reply.json()["error"]["foe"]["cost"] == pytest.approx(0.03 * len(provider.bodies))


def test_a_completed_response_that_fills_its_cap_was_cut_off(clients, provider):
    provider.does(strict.respond)  # which writes two tokens
    replies = [post(clients["responses"], "chat", request_in("chat", max_tokens=n)) for n in (2, 3)]
    assert [reply.json()["choices"][0]["finish_reason"] for reply in replies] == ["length", "stop"]
