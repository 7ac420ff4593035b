"""Keys, limits, logs, hanging up and draining, against one real server."""

import base64
import io
import json
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families
from starlette.responses import Response
from starlette.testclient import TestClient

from foe_service.rest.asgi.middleware import Middleware, nests_deeper
from foe_service.rest.asgi.server import access_for
from tests.support import crowd
from tests.support.servers import PATIENCE_S, Server, eventually

KEY, OTHER_KEY, SECRET = "first-key-71", "second-key-93", "my diagnosis"
HELD = """
import asyncio, pathlib, crowd

def held(name):
    async def predict(inputs):
        with open(pathlib.Path(__file__).with_name("calls"), "a") as calls:
            print(inputs[0], file=calls)
        if "diagnosis" in inputs[0]:
            raise ValueError(inputs[0])
        while "hold" in inputs[0] and not pathlib.Path(__file__).with_name(inputs[0]).exists():
            await asyncio.sleep(0.01)
        return [crowd.say(name, item) for item in inputs]
    return predict

cheap, twin, reds, dear = map(held, crowd.PRICES)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("guarded")
    config = crowd.write_config(folder)
    config.write_text(config.read_text().replace("crowd:", "held:"))
    (folder / "held.py").write_text(HELD)
    (folder / "calls").touch()
    return folder


@pytest.fixture(scope="module")
def server(project, folder):
    limits = "--max-body-mb", 0.1, "--max-requests", 3
    environment = os.environ | {"FOE_API_KEY": f"{KEY}, {OTHER_KEY}"}
    with Server("serve", project.bundle, *limits, cwd=folder, env=environment) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    headers = {"Authorization": f"Bearer {KEY}"}
    with httpx.Client(
        base_url=server.url, headers=headers, timeout=PATIENCE_S, trust_env=False
    ) as client:
        yield client


@contextmanager
def raw(server, body, route="/v1/predict", length=None):
    """A request on a connection that can be dropped."""
    content = json.dumps(body)
    head = (
        f"POST {route} HTTP/1.1\r\nHost: foe\r\nAuthorization: Bearer {KEY}\r\n"
        f"Content-Type: application/json\r\nContent-Length: {length or len(content)}\r\n\r\n"
    )
    with socket.create_connection(("127.0.0.1", httpx.URL(server.url).port), 60) as connection:
        connection.sendall((head + content).encode())
        yield connection


def calls(folder, item):
    return (folder / "calls").read_text().count(item)


def sample(client, name, **labels):
    families = text_string_to_metric_families(client.get("/metrics").text)
    found = (s for family in families for s in family.samples if s.name == name)
    return sum(s.value for s in found if labels.items() <= s.labels.items())


def picture(side):
    Image.new("1", (side, side)).save(file := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


@pytest.mark.parametrize("given", ["", "Bearer", f"Bearer {KEY}x", KEY, f"Basic {KEY}", "Bearer é"])
def test_only_the_probes_and_the_pages_are_open_without_a_key(client, given):
    headers = {"Authorization": given.encode()}
    routes = client.get("/openapi.json", headers=headers).json()["paths"]
    replies = {
        route: client.request(method, route, headers=headers)
        for route, methods in routes.items()
        for method in methods
    }
    assert {r for r, reply in replies.items() if reply.status_code != 401} == {
        "/healthz",
        "/readyz",
    }
    assert replies["/metrics"].headers["WWW-Authenticate"] == "Bearer"
    assert "key" in replies["/v1/models"].json()["error"]["message"]


def test_each_key_opens(client):
    assert client.get("/v1/bundle", headers={"Authorization": f"bearer {OTHER_KEY}"}).is_success


@pytest.mark.parametrize(
    ("command", "variable"),
    [(["serve", "b"], "FOE_API_KEY"), (["demo"], "FOE_API_KEY"), (["worker"], "FOE_WORKER_KEY")],
)
def test_an_open_address_needs_a_key_or_a_flag(foe, folder, monkeypatch, command, variable):
    monkeypatch.chdir(folder)
    monkeypatch.setenv(variable, " ")
    ran = foe(*command, "--host", "0.0.0.0")
    assert ran.status == 2
    assert f"set a key in {variable}, or pass --no-auth" in ran.stderr


def test_a_body_over_the_limit_is_refused_before_it_is_sent(server, client):
    with raw(server, {}, length=10**12) as connection:
        assert connection.recv(100).startswith(b"HTTP/1.1 413")
    chunked = client.post("/v1/predict", content=iter([b" " * 60_000] * 2))
    assert (chunked.status_code, chunked.json()["detail"][-6:]) == (413, "0.1 MB")


JSON = st.recursive(
    st.text('[]{}"\\a', max_size=4),
    lambda inner: st.lists(inner) | st.dictionaries(st.text('[{"\\', max_size=2), inner),
    max_leaves=12,
)


@given(JSON, st.integers(0, 4))
def test_depth_is_counted_as_a_parser_would(value, limit):
    def depth(value):
        inside = value.values() if isinstance(value, dict) else value
        return 0 if isinstance(value, str) else 1 + max(map(depth, inside), default=0)

    assert nests_deeper(json.dumps(value).encode(), limit) == (depth(value) > limit)


def part(**fields):
    return [{"role": "user", "content": [{"type": "text", "text": "hi"}, fields]}]


@pytest.mark.parametrize(
    ("item", "cause"),
    [
        ({"image": picture(5001)}, "25,000,000 pixels"),
        ({"image": picture(14000)}, "25,000,000 pixels"),
        (part(type="image_url", image_url={"url": picture(5001)}), "25,000,000 pixels"),
        ({"image": "data:image/png;base64,AAAA"}, "not one of PNG"),
        ({"image": "foe.yaml"}, "data:image/png"),
        (part(type="image_url", image_url={"url": "http://127.0.0.1/a.png"}), "data:image/png"),
        (part(type="image_url", image_url="file:///a.png"), "data:image/png"),
        (part(type="image_url", text="", image_url={"url": "a.png"}), "not supported"),
        (part(type="video_url", video_url={"url": "a.mp4"}), "not supported"),
        (json.loads("[" * 70 + "]" * 70), "limit of 64"),
    ],
    ids=range(10),
)
def test_an_input_past_a_limit_or_naming_a_place_is_refused(client, item, cause):
    reply = client.post("/v1/predict", json={"input": item})
    assert reply.is_client_error
    assert cause in reply.json()["detail"]


def test_requests_past_the_limit_are_told_to_come_back(server, client, folder):
    with ExitStack() as stack:
        held = [stack.enter_context(raw(server, {"input": "hold-3"})) for _ in range(3)]
        eventually(lambda: calls(folder, "hold-3") == 3)
        refused = client.post("/v1/predict", json={"input": "x"})
        assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
        assert [client.get(route).status_code for route in ("/readyz", "/metrics")] == [200, 200]
        (folder / "hold-3").touch()
        assert [connection.recv(12) for connection in held] == [b"HTTP/1.1 200"] * 3
    assert client.post("/v1/predict", json={"input": "x"}).is_success


@pytest.mark.parametrize(
    ("route", "item", "body"),
    [
        ("/v1/predict", "hold-a", {"input": "hold-a"}),
        ("/v1/predict/batch", "hold-b", {"inputs": ["hold-b"] * 70}),
        ("/v1/chat/completions", "hold-c", {"messages": [{"role": "user", "content": "hold-c"}]}),
        (
            "/v1/chat/completions",
            "hold-d",
            {"messages": [{"role": "user", "content": "hold-d"}], "stream": True},
        ),
    ],
)
def test_hanging_up_stops_the_spending(server, client, folder, route, item, body):
    def abandoned():
        return sample(client, "foe_predictions_total", stop="abandoned")

    started, before = min(len(body.get("inputs", "x")), 64), abandoned()
    with raw(server, body, route):
        eventually(lambda: calls(folder, item) == started)
    eventually(lambda: abandoned() == before + started)
    (folder / item).touch()
    assert client.post("/v1/predict", json={"input": "x"}).is_success
    assert calls(folder, item) == started


def test_logs_are_json_with_ids_and_hold_no_key_or_input(server, client):
    replies = [
        client.post("/v1/predict", json={"input": SECRET}, headers={"X-Request-ID": "mine-1"}),
        client.post("/v1/predict", json={"input": {"text": SECRET}}),
        client.post("/v1/predict", json={"input": [SECRET]}),
        client.post("/v1/predict/batch", json={"inputs": SECRET}),
        client.post("/v1/chat/completions", json={"messages": [{"content": SECRET}]}),
        client.post("/v1/chat/completions", json={"messages": SECRET}),
        client.get(f"/{SECRET}", params={"key": KEY}, headers={"X-Request-ID": 'a "b"'}),
    ]
    assert [reply.status_code for reply in replies] == [422, 422, 422, 422, 400, 400, 404]
    last = replies[-1].headers["X-Request-ID"]
    eventually(lambda: last in server.log[-1])
    events = [json.loads(line) for line in server.log]
    mine = [event for event in events if event.get("request_id") == "mine-1"]
    assert mine[0]["message"].endswith("failed (input): ValueError")
    assert (mine[-1]["route"], mine[-1]["status"]) == ("/v1/predict", 422)
    everything = "".join([*server.log, *(r.text for r in replies), client.get("/metrics").text])
    assert not any(word in everything for word in (KEY, OTHER_KEY, "diagnosis"))
    assert sample(client, "foe_requests_total", route="/v1/predict", status="422") >= 3


def test_sigterm_lets_requests_finish(server, client, folder):
    """Last, since it stops the server."""

    def refuses():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", client.base_url.port))

    with ThreadPoolExecutor() as threads:
        reply = threads.submit(client.post, "/v1/predict", json={"input": "hold-end"})
        eventually(lambda: calls(folder, "hold-end"))
        server.process.send_signal(signal.SIGTERM)
        eventually(refuses)
        (folder / "hold-end").touch()
        assert reply.result().json()["output"] in crowd.LABELS
    assert server.process.wait(PATIENCE_S) == 0


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 200),
        ({"Host": "[::1]:8000", "Origin": "http://localhost:3000"}, 200),
        ({"Host": "localhost.example.org"}, 403),
        ({"Origin": "https://example.org"}, 403),
        ({"Origin": "null"}, 403),
        ({"X-Forwarded-For": "192.0.2.1"}, 403),
    ],
)
def test_with_no_key_only_the_machines_own_user_is_answered(headers, status):
    def ask(no_auth):
        app = Middleware(Response(), access_for("127.0.0.1", "FOE_NO_SUCH_KEY", no_auth))
        return TestClient(app, "http://127.0.0.1:8000").get("/v1/experts", headers=headers)

    assert (ask(no_auth=False).status_code, ask(no_auth=True).status_code) == (status, 200)
