"""What is booked when a caller stops a reply, or the server is stopped or killed during one."""

from contextlib import contextmanager
from threading import Event

import httpx
import pytest

from tests.support.chats import write_chat_config
from tests.support.gateways import spend_in
from tests.support.provider import Said, chunk
from tests.support.servers import PATIENCE_S, Server, eventually

pytestmark = pytest.mark.slow

WORST = 160  # for the 16,000 tokens that a reply may have
BODY = {"model": "foe", "messages": [{"role": "user", "content": "Hello"}], "stream": True}


@pytest.fixture
def server(provider, tmp_path, monkeypatch):
    """Its expert writes four tokens, and then nothing until the test is over."""

    def events():
        yield from [chunk("word")] * 4
        over.wait(PATIENCE_S)

    over, keys = Event(), {"keys": {"app": {"key_env": "APP", "limit": 1000}}}
    provider.does(lambda body: Said(events()))
    monkeypatch.setenv("APP", "secret")
    config = write_chat_config(tmp_path, provider, top=keys, max_output_tokens=16_000)
    with Server("serve", "-c", config, cwd=tmp_path) as server:
        yield server
        over.set()


@contextmanager
def mid_reply(server):
    terms = {"json": BODY, "headers": {"Authorization": "Bearer secret"}, "timeout": PATIENCE_S}
    with httpx.stream("POST", f"{server.url}/v1/chat/completions", **terms) as reply:
        words = (line for line in reply.iter_lines() if "word" in line)
        assert len([next(words) for _ in range(4)]) == 4
        yield


def assert_booked_what_was_written(store):
    spend = spend_in(store)
    assert (spend.requests, spend.reserved) == (1, {})
    assert spend.total == spend.estimated == pytest.approx(0.04, abs=0.01)


def test_a_stopped_stream_is_charged_what_was_written(server, tmp_path):
    with mid_reply(server):
        assert spend_in(tmp_path / "foe.db").reserved["app"] >= WORST
    eventually(lambda: spend_in(tmp_path / "foe.db").requests)
    assert_booked_what_was_written(tmp_path / "foe.db")


def test_a_clean_stop_loses_no_spend_and_leaves_nothing_reserved(server, tmp_path):
    with mid_reply(server):
        server.process.terminate()
        server.process.wait(PATIENCE_S)
    assert_booked_what_was_written(tmp_path / "foe.db")


def test_only_what_a_killed_process_held_is_released(server, foe, tmp_path):
    store = tmp_path / "foe.db"
    with mid_reply(server):
        assert foe("spend", "--store", store, "--release").status == 0
        server.process.kill()
    assert spend_in(store).reserved["app"] >= WORST
    assert "Released" in foe("spend", "--store", store, "--release").stderr
    assert spend_in(store).reserved == {}
