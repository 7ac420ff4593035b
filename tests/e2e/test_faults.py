"""A gateway and its workers as real processes, while everything that can go wrong does."""

import asyncio
import os
import random
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import replace

import aiohttp
import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from foe_service.bundle.folder import save_bundle
from tests.support import crowd
from tests.support.servers import FOE, PATIENCE_S, Server, eventually, serving

pytestmark = pytest.mark.slow

REQUESTS, AT_ONCE = 2000, 16
PADDING = " " * 40_000  # requests that were kept would come to 80 MB
GARBAGE = r"""
import itertools, socket, sys

def ok(body):
    head = b"HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: %d" % len(body)
    return head + b"\r\n\r\n" + body

replies = [ok(b"<html>"), b"\x00\xff", ok(b'{"results": []}'), ok(b"{}")[:-1], ok(b"[" * 9999)]
with socket.create_server(("127.0.0.1", int(sys.argv[1]))) as listener:
    print(flush=True)
    for reply in itertools.cycle(replies):
        with listener.accept()[0] as connection:
            connection.recv(1 << 20)
            connection.sendall(reply)
"""


def get(url):
    return httpx.get(url, timeout=PATIENCE_S, trust_env=False)


class Cluster:
    """`cheap` and `twin` have two replicas; `reds` and `dear` have a worker each."""

    HOSTED = (("cheap", "twin"), ("cheap", "twin"), ("reds",), ("dear",))

    def __init__(self, stack, folder, bundle):
        self.stack, self.folder = stack, folder
        config = crowd.write_config(folder)
        self.workers = [self.start(names) for names in self.HOSTED]
        text = config.read_text()
        for name in crowd.PRICES:
            pairs = zip(self.workers, self.HOSTED, strict=True)
            urls = ",".join(worker.url for worker, names in pairs if name in names)
            settings = f"    worker: {urls}\n    timeout_s: 1\n    breaker_wait_s: 0.1\n"
            text = text.replace(f"  {name}:\n", f"  {name}:\n{settings}")
        config.write_text(text)
        shutil.copytree(bundle, folder / "bundle")
        self.gateway = stack.enter_context(Server("serve", "bundle", cwd=folder))
        for server in (*self.workers, self.gateway):
            eventually(lambda url=server.url: get(f"{url}/readyz").is_success)

    def start(self, names, port=0):
        flags = [word for name in names for word in ("--expert", name)]
        return self.stack.enter_context(Server("worker", *flags, port=port, cwd=self.folder))

    def kill(self, index):
        self.workers[index].process.kill()
        self.workers[index].process.wait()

    def restart(self, index):
        self.workers[index] = self.start(self.HOSTED[index], self.port(index))
        eventually(lambda: get(f"{self.workers[index].url}/readyz").is_success)

    def port(self, index):
        return httpx.URL(self.workers[index].url).port

    def metric(self, name, **labels):
        families = text_string_to_metric_families(get(f"{self.gateway.url}/metrics").text)
        samples = (s for family in families for s in family.samples if s.name == name)
        return sum(s.value for s in samples if labels.items() <= s.labels.items())


class Traffic:
    def __init__(self, url):
        self.url, self.exchanges, self.rng = url, [], random.Random(0)
        self.sent = 0

    def during(self, fault, until=lambda: True):
        """A ninth of the requests at least, with the fault striking once they are under way."""
        first = len(self.exchanges)

        async def run():
            async with aiohttp.ClientSession(self.url) as session:
                goal = self.sent + -(-REQUESTS // 9)
                striking = asyncio.create_task(strike())
                await asyncio.gather(*(caller(session, goal, striking) for _ in range(AT_ONCE)))
                await striking

        async def strike():
            while len(self.exchanges) < first + AT_ONCE:
                await asyncio.sleep(0.001)
            await asyncio.to_thread(fault)
            await asyncio.to_thread(eventually, until)

        async def caller(session, goal, striking):
            while self.sent < goal or not striking.done():
                await self.send(session)
                await asyncio.sleep(0 if self.sent < goal else 0.2)

        asyncio.run(asyncio.wait_for(run(), PATIENCE_S))
        return [reply for _, _, reply in self.exchanges[first:]]

    async def send(self, session):
        self.sent += 1
        body = {"id": str(self.sent), "input": f"ticket {self.sent}{PADDING}"}
        body |= self.rng.choice([{}, {"all": True}, {"budget": 2}])
        body["max_cost"] = self.rng.choice([0.1, 0.35, 1.3, 5.2, 6.3, 20])
        async with session.post("/v1/predict", json=body) as reply:
            self.exchanges.append((body | {"input": ""}, reply.status, await reply.json()))


def failures(replies):
    return {name for reply in replies for name in reply["failed"]}


def test_no_request_is_lost_or_overspends_whatever_fails(project, bundle, tmp_path):
    with ExitStack() as stack:
        cluster = Cluster(stack, tmp_path, project.bundle)
        traffic, metric = Traffic(cluster.gateway.url), cluster.metric
        reds = cluster.workers[2].process
        stack.callback(reds.send_signal, signal.SIGCONT)

        def down(name):
            return lambda: metric("foe_breakers_open", expert=name)

        def all_up():
            return not metric("foe_breakers_open")

        def reloaded(outcome):
            return lambda: metric("foe_bundle_reloads_total", outcome=outcome)

        def replace_dear_with_garbage():
            cluster.kill(3)
            command = [sys.executable, "-c", GARBAGE, str(cluster.port(3))]
            garbage.append(stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE)))
            stack.callback(garbage[0].kill)
            garbage[0].stdout.readline()

        def mend_dear():
            garbage[0].kill()
            garbage[0].wait()
            cluster.restart(3)

        garbage, newer = [], replace(bundle, training=bundle.training | {"seed": 7})
        traffic.during(lambda: None)
        memory_before = metric("process_resident_memory_bytes")

        traffic.during(lambda: cluster.kill(0), down("cheap"))
        traffic.during(lambda: cluster.restart(0), all_up)
        stalled = traffic.during(lambda: reds.send_signal(signal.SIGSTOP), down("reds"))
        traffic.during(lambda: reds.send_signal(signal.SIGCONT), all_up)
        garbled = traffic.during(
            replace_dear_with_garbage, lambda: "not a worker's" in "".join(cluster.gateway.log)
        )
        traffic.during(mend_dear, all_up)
        manifest = tmp_path / "bundle" / "manifest.json"
        traffic.during(lambda: manifest.write_text("{"), reloaded("refused"))
        swapped = traffic.during(lambda: save_bundle(newer, manifest.parent), reloaded("loaded"))

        assert "reds" in failures(stalled)
        assert "dear" in failures(garbled)
        assert "dear" in {name for reply in swapped for name in reply["queried"]}
        assert get(f"{traffic.url}/v1/bundle").json()["training"]["seed"] == 7
        assert len(traffic.exchanges) == traffic.sent >= REQUESTS
        for body, status, reply in traffic.exchanges:
            assert reply["id"] == body["id"]
            assert reply["cost"] == pytest.approx(sum(map(crowd.PRICES.get, reply["queried"])))
            assert reply["cost"] <= body["max_cost"]
            # Only a cap that a failed call used up may leave a request without an answer.
            spent_on_failures = status == 503 and reply["failed"] and body["max_cost"] < 20
            assert reply["output"] in crowd.LABELS if status == 200 else spent_on_failures
        spend = sum(reply["cost"] for _, _, reply in traffic.exchanges)
        assert metric("foe_spend_total") == pytest.approx(spend)
        growth = metric("process_resident_memory_bytes") - memory_before
        unanswered = sum(status != 200 for _, status, _ in traffic.exchanges)
        print(f"{traffic.sent} requests, {unanswered} unanswered, {growth / 1e6:.0f} MB more")
        assert growth < REQUESTS * len(PADDING) / 4


def test_schemathesis_finds_no_server_error(project, tmp_path):
    """Deadlines that a busy machine might miss are lengthened: 503 is the right answer to those."""
    (tmp_path / "hooks.py").write_text(
        "import schemathesis\n"
        "@schemathesis.hook\n"
        "def before_call(context, case, kwargs):\n"
        "    for policy in (case.body, isinstance(case.body, dict) and case.body.get('foe')):\n"
        "        if isinstance(policy, dict) and type(policy.get('deadline_ms')) in (int, float):\n"
        "            policy['deadline_ms'] += 1000 * (policy['deadline_ms'] > 3)\n"
    )
    with serving("serve", project.bundle, "-c", project.config) as url:
        checks = "not_a_server_error,response_schema_conformance"
        options = "--checks", checks, "--seed", "0", "--max-examples", "60"
        ran = subprocess.run(
            [FOE.with_name("schemathesis"), "run", f"{url}/openapi.json", *options],
            cwd=tmp_path,
            env=os.environ | {"SCHEMATHESIS_HOOKS": "hooks", "PYTHONPATH": ".", "no_proxy": "*"},
            capture_output=True,
            text=True,
        )
    print(ran.stdout)
    assert ran.returncode == 0, ran.stderr
