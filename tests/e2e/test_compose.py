"""The compose files without Docker: their own commands and health checks, as local processes."""

import json
import os
import re
import shlex
import shutil
import subprocess
from contextlib import ExitStack, contextmanager
from graphlib import TopologicalSorter

import httpx
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from foe_service.rest.server import DRAIN_S
from tests.support.deployed import DEPLOY, free_ports, small_demo
from tests.support.servers import FOE, PATIENCE_S, eventually

SERVICES = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]
KEYS = {"FOE_API_KEY": "for-callers", "FOE_WORKER_KEY": "for-workers"}


class Compose:
    """Each service gets a port on loopback in place of a host of its own."""

    def __init__(self, project, data, shell):
        self.project, self.data, self.shell = project, data, shell
        self.ports = dict(zip(SERVICES, free_ports(len(SERVICES)), strict=True))
        self.processes = {}

    def url(self, name):
        return f"http://127.0.0.1:{self.ports[name]}"

    @contextmanager
    def up(self):
        needs = {name: service.get("depends_on", {}) for name, service in SERVICES.items()}
        with ExitStack() as stack:
            for name in TopologicalSorter(needs).static_order():
                for other, need in needs[name].items():
                    getattr(self, need["condition"])(other)
                process = stack.enter_context(self.start(name, SERVICES[name]["command"]))
                self.processes[name] = process
                stack.callback(process.kill)
            self.service_healthy("gateway")
            yield self

    def service_healthy(self, name):
        form, *command = SERVICES[name]["healthcheck"]["test"]
        assert form == "CMD"

        def passes():
            assert self.processes[name].poll() is None, f"{name} has stopped"
            with self.start(name, command, stderr=subprocess.DEVNULL) as check:
                return check.wait(PATIENCE_S) == 0

        eventually(passes)

    def service_completed_successfully(self, name):
        assert self.processes[name].wait(PATIENCE_S) == 0

    def start(self, name, command, **options):
        path = f"{FOE.parent}{os.pathsep}{os.defpath}"
        env = {"PATH": path, "OMP_NUM_THREADS": "1"} | self.environment(name)
        return subprocess.Popen(self.words(name, command), cwd=self.project, env=env, **options)

    def words(self, name, command):
        local = {"0.0.0.0": "127.0.0.1", "8000": str(self.ports[name]), "/data": str(self.data)}
        words = shlex.split(command) if isinstance(command, str) else command
        return [re.sub("|".join(local), lambda match: local[match[0]], word) for word in words]

    def environment(self, name):
        given = {k: v or self.shell.get(k) for k, v in SERVICES[name]["environment"].items()}
        urls = {f"http://{service}:8000": self.url(service) for service in SERVICES}
        return {key: urls.get(value, value) for key, value in given.items() if value}


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    project = tmp_path_factory.mktemp("project")
    return project, tmp_path_factory.mktemp("data"), small_demo(project)


def bearer(variable):
    return {"Authorization": f"Bearer {KEYS[variable]}"}


def metrics(url, headers=None):
    page = httpx.get(f"{url}/metrics", headers=headers).raise_for_status().text
    return [s for family in text_string_to_metric_families(page) for s in family.samples]


@pytest.mark.slow
def test_up_answers_through_the_workers_and_a_second_up_with_keys_is_closed(demo):
    project, data, image = demo
    body = {"input": image, "all": True}

    with Compose(project, data, {}).up() as compose:
        answer = httpx.post(f"{compose.url('gateway')}/v1/predict", json=body).json()
        assert (len(answer["queried"]), answer["failed"]) == (5, [])
    records = (data / "records.jsonl").read_bytes()

    with Compose(project, data, KEYS).up() as compose:
        gateway, workers = compose.url("gateway"), [compose.url("small"), compose.url("large")]
        for url in (gateway, *workers):
            assert httpx.get(f"{url}/metrics").status_code == 401
        assert httpx.post(f"{gateway}/v1/predict", json=body).status_code == 401
        again = httpx.post(f"{gateway}/v1/predict", json=body, headers=bearer("FOE_API_KEY"))
        assert again.json()["probs"] == answer["probs"]

        # Each expert was asked in a worker, for this request alone: nothing was collected again.
        samples = [s for url in workers for s in metrics(url, bearer("FOE_WORKER_KEY"))]
        asked = {s.labels["expert"]: s.value for s in samples if s.name.endswith("inputs_total")}
        assert asked == dict.fromkeys(answer["queried"], 1)
        assert (data / "records.jsonl").read_bytes() == records

        (data / "bundle" / "manifest.json").write_text("broken")
        watched = set(re.findall(r"foe_\w+", (DEPLOY / "prometheus/alerts.yml").read_text()))
        watched -= {sample.name for sample in samples}
        eventually(lambda: watched <= {s.name for s in metrics(gateway, bearer("FOE_API_KEY"))})

        for name in ("gateway", "small", "large"):
            compose.processes[name].terminate()
            assert compose.processes[name].wait(PATIENCE_S) == 0


def test_servers_get_time_to_drain():
    for name in ("gateway", "small", "large"):
        assert int(SERVICES[name]["stop_grace_period"].removesuffix("s")) > DRAIN_S


@pytest.mark.skipif(not shutil.which("docker-compose"), reason="needs docker-compose")
@pytest.mark.parametrize("overrides", [[], ["gpu"], ["prometheus"], ["gpu", "prometheus"]], ids=str)
def test_the_files_are_valid_and_publish_no_worker_and_only_on_loopback(overrides):
    names = ["compose.yaml", *(f"compose.{name}.yaml" for name in overrides)]
    files = [f"--file={DEPLOY / name}" for name in names]
    command = ["docker-compose", *files, f"--env-file={os.devnull}", "config", "--format=json"]
    env = {"PATH": os.environ["PATH"]}
    services = json.loads(subprocess.check_output(command, env=env, timeout=PATIENCE_S))["services"]
    published = {
        name: port["host_ip"] for name in services for port in services[name].get("ports", [])
    }
    assert published == dict.fromkeys({"gateway", *overrides} - {"gpu"}, "127.0.0.1")


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool")
def test_prometheus_accepts_its_files():
    # The key files exist only in its container.
    for check in (["config", "--syntax-only", "prometheus.yml"], ["rules", "alerts.yml"]):
        ran = subprocess.run(["promtool", "check", *check], cwd=DEPLOY / "prometheus", timeout=60)
        assert ran.returncode == 0
