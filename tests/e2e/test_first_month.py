"""The manual's main guide, run as it stands."""

import json
import re
import shlex
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Event

import httpx
import pytest

from tests.support.manual import ROOT, blocks, shell
from tests.support.servers import Server, eventually

pytestmark = pytest.mark.slow


@contextmanager
def asking_meanwhile(url):
    """Yields the replies so far, all of which must be answers."""
    replies, over = [], Event()

    def ask():
        with httpx.Client(base_url=url) as client:
            while not over.wait(0.05):
                reply = client.post("/v1/predict", json={"input": f"ticket {len(replies):012}"})
                replies.append(reply.raise_for_status().json())

    with ThreadPoolExecutor() as threads:
        asking = threads.submit(ask)
        try:
            yield replies
        finally:
            over.set()
        asking.result()


def test_a_month_in_miniature(tmp_path, monkeypatch):
    copy, pass_through, traffic, train, serve, save, spoil, after, refresh, roll_back = blocks(
        "docs/guides/first-month.md", "sh"
    )
    shutil.copytree(ROOT / "examples/first-month", tmp_path / "examples/first-month")
    folder = shell(f"{copy}pwd", cwd=tmp_path).strip()
    monkeypatch.chdir(folder)

    def run(block):
        monkeypatch.setenv("FOE_URL", server.url)
        return shell(block.replace("http://127.0.0.1:8000", server.url))

    def how_it_did(printed):
        return tuple(map(float, re.match(r"([\d.]+)% right, at ([\d.]+)", printed).groups()))

    def read(route):
        return httpx.get(f"{server.url}/{route}")

    def statuses():
        return {e["name"]: e["status"] for e in read("v1/experts").json()["experts"]}

    with Server(*shlex.split(pass_through)[1:]) as server:
        right, cost = how_it_did(run(traffic))
        assert (right > 96, cost) == (True, 10)
        eventually(lambda: sum(day["audited"] for day in read("v1/days").json()["days"]) == 1000)
        table = run(train)
        assert ("agreement" in table, "accuracy" in table) == (True, False)

    with Server(*shlex.split(serve)[1:]) as server:
        first = read("v1/bundle").json()["checksum"]
        right, cost = how_it_did(run(save))
        assert (right > 94, cost < 5) == (True, True)
        assert json.loads(run("foe spend --json"))["saved"] > 0
        assert statuses() == dict.fromkeys(["small", "medium", "large"], "ok")

        run(spoil)
        eventually(lambda: statuses()["small"] == "degraded")
        assert statuses() == {"small": "degraded", "medium": "ok", "large": "ok"}
        assert 'foe_alarm{kind="expert",subject="small"} 1.0' in read("metrics").text
        assert any("Alarm: the expert small is degraded" in line for line in server.log)
        assert how_it_did(run(after))[0] > 93
        assert not any("the expert medium is degraded" in line for line in server.log)

        with asking_meanwhile(server.url) as replies:
            assert "Replaced the bundle" in run(refresh)
            eventually(lambda: replies[-1]["bundle"] != first)
            assert not any("small" in reply["queried"] for reply in replies)
            run(roll_back)
            assert replies[-1]["bundle"] == first
        eventually(lambda: statuses()["small"] == "ok")
        events = [(e["kind"], e["subject"]) for e in reversed(read("v1/days").json()["events"])]
        story = [kind for kind, subject in events if kind == "bundle" or subject == "small"]
        assert story[:4] == ["bundle", "bundle", "alarm", "bundle"]
        assert sorted(story[4:]) == ["bundle", "cleared"]
