"""A key's limit against the calls really made, with many clients, two processes and a kill."""

import asyncio
import os
import re
import signal
from collections import Counter

import aiohttp
import httpx
import pytest

from tests.support import crowd
from tests.support.gateways import spend_in
from tests.support.servers import PATIENCE_S, Server, eventually

pytestmark = pytest.mark.slow

LIMIT, CLIENTS = 1500, 64
COUNTED = """
import asyncio, os
import crowd

def counted(name):
    async def predict(inputs):
        with open(f"{os.getpid()}.calls", "a") as calls:
            calls.write(f"{name}\\n" * len(inputs))
        await asyncio.sleep(0.02)
        return [crowd.say(name, item) for item in inputs]
    return predict

cheap, twin, reds, dear = map(counted, crowd.PRICES)
"""


def calls_in(folder):
    """The process and the expert of each call. A line that is still being written is left out."""
    return [
        (path.stem, name)
        for path in folder.glob("*.calls")
        for name in path.read_text().split("\n")[:-1]
    ]


def paid_in(folder):
    return sum(crowd.PRICES[name] for _, name in calls_in(folder))


async def crowd_asks(url, folder):
    """Each client asks until it is refused. A third of the way, the busier process is killed."""
    statuses, killed = Counter(), []

    async def client(session, number):
        for turn in range(1000):
            body = {"input": f"ticket {number} {turn}", "all": turn % 2 == 0}
            try:
                async with session.post("/v1/predict", json=body) as reply:
                    statuses[reply.status] += 1
                    if reply.status == 429:
                        return
            except aiohttp.ClientError:
                statuses["broken"] += 1
            if not killed and paid_in(folder) > LIMIT / 3:
                killed.append(Counter(pid for pid, _ in calls_in(folder)).most_common(1)[0][0])
                os.kill(int(killed[0]), signal.SIGKILL)

    terms = {"headers": {"Authorization": "Bearer secret"}}
    terms |= {"connector": aiohttp.TCPConnector(force_close=True)}
    terms |= {"timeout": aiohttp.ClientTimeout(PATIENCE_S)}
    async with aiohttp.ClientSession(url, **terms) as session:
        await asyncio.gather(*(client(session, number) for number in range(CLIENTS)))
    return statuses


def test_a_limit_holds_across_processes_a_kill_and_a_restart(project, store, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SEARCH_KEY", "secret")
    monkeypatch.setenv("FOE_API_KEY", "boss")
    (tmp_path / "counted.py").write_text(COUNTED)
    config = crowd.write_config(tmp_path)
    keys = f"keys:\n  search: {{key_env: SEARCH_KEY, limit: {LIMIT}, period: total}}\n"
    config.write_text(config.read_text().replace("crowd:", "counted:") + keys)

    def started():
        return sum("Serving on" in line for line in server.log)

    with Server("serve", project.bundle, "--store", store, "--processes", 2) as server:
        eventually(lambda: server.url and started() == 2)
        statuses = asyncio.run(crowd_asks(server.url, tmp_path))
        eventually(lambda: started() == 3)
        headers, boss = ({"Authorization": f"Bearer {key}"} for key in ("secret", "boss"))
        assert re.search(r'process="\d+"', httpx.get(f"{server.url}/metrics", headers=boss).text)
    assert server.process.returncode == 0
    assert (set(statuses), statuses[429]) == ({200, 429, "broken"}, CLIENTS)
    assert len({pid for pid, _ in calls_in(tmp_path)}) > 1

    with Server("serve", project.bundle, "--store", store) as server:
        for _ in range(5):
            body = {"input": "one more", "all": True}
            last = httpx.post(f"{server.url}/v1/predict", json=body, headers=headers)
    assert last.status_code == 429 or last.json()["stop"] == "limit"
    spend, paid = spend_in(store), paid_in(tmp_path)
    assert 0.8 * LIMIT < paid <= LIMIT + 1e-6
    assert spend.total - 1e-6 <= paid <= spend.total + spend.reserved["search"] + 1e-6
