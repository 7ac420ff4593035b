"""The compose files without Docker: their own commands and health checks, as local processes."""

import json
import os
import re
import shlex
import shutil
import subprocess
from contextlib import ExitStack, contextmanager
from graphlib import TopologicalSorter
from pathlib import Path
from urllib.parse import quote

import httpx
import psycopg
import pytest
import yaml
from psycopg import sql

from foe_service.cli.arguments import make_parser
from foe_service.monitoring.auditor import FINISH_WITHIN_S
from foe_service.rest.asgi.server import DRAIN_S
from foe_service.store.writer import CLOSE_WITHIN_S
from tests.support.deployed import DEPLOY, free_ports, raise_alarm, samples_in, small_demo
from tests.support.gateways import rows_in
from tests.support.postgres import programs, running_postgres
from tests.support.servers import FOE, PATIENCE_S, eventually

SERVICES = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]
SECRETS = {
    "FOE_API_KEY": "for-callers",
    "FOE_WORKER_KEY": "for-workers",
    "FOE_STORE_PASSWORD": "no/URL@would:hold#this",
}
needs_compose = pytest.mark.skipif(
    not shutil.which("docker-compose"), reason="needs docker-compose"
)
needs_promtool = pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool")


class Compose:
    """Each service gets a port on loopback in place of a host of its own."""

    def __init__(self, project, data, postgres):
        self.project, self.data = project, data
        self.ports = dict(zip(SERVICES, free_ports(len(SERVICES)), strict=True))
        self.ports["postgres"] = postgres.port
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
                if name == "postgres":  # it runs already, and keeps its data as a volume would
                    continue
                process = stack.enter_context(self.start(name, SERVICES[name]["command"]))
                self.processes[name] = process
                stack.callback(process.kill)
            self.service_healthy("gateway")
            yield self

    def service_healthy(self, name):
        form, *command = SERVICES[name]["healthcheck"]["test"]
        assert form == "CMD"

        def passes():
            assert name == "postgres" or self.processes[name].poll() is None, f"{name} has stopped"
            with self.start(name, command, stderr=subprocess.DEVNULL) as check:
                return check.wait(PATIENCE_S) == 0

        eventually(passes)

    def service_completed_successfully(self, name):
        assert self.processes[name].wait(PATIENCE_S) == 0

    def start(self, name, command, **options):
        path = os.pathsep.join(map(str, [FOE.parent, programs(), os.defpath]))
        env = {"PATH": path, "PYTHONPATH": str(DEPLOY.parent), "OMP_NUM_THREADS": "1"}
        urls = {f"http://{service}:8000": self.url(service) for service in SERVICES}
        env |= {key: urls.get(value, value) for key, value in environment(name).items()}
        return subprocess.Popen(self.words(name, command), cwd=self.project, env=env, **options)

    def words(self, name, command):
        local = {"0.0.0.0": "127.0.0.1", "8000": str(self.ports[name]), "/data": str(self.data)}
        local |= {"@postgres:": "@127.0.0.1:", "5432": str(self.ports["postgres"])}
        words = shlex.split(command) if isinstance(command, str) else command
        return [re.sub("|".join(local), lambda match: local[match[0]], word) for word in words]


def environment(name):
    given = {key: value for key, value in SERVICES[name]["environment"].items() if value}
    required = re.compile(r"\$\{(\w+):\?.*\}")
    return {key: required.sub(lambda m: SECRETS[m[1]], value) for key, value in given.items()}


@pytest.fixture
def database():
    """A server set up as its image would do it, so that it demands the password, and its URL."""
    given = environment("postgres")
    user, name, password = (given[f"POSTGRES_{key}"] for key in ("USER", "DB", "PASSWORD"))
    with running_postgres() as server:
        with psycopg.connect(server.new_database(), autocommit=True) as admin:
            admin.execute(f"CREATE DATABASE {name}")
            admin.execute(f"ALTER ROLE {user} PASSWORD {sql.quote(password)}")
            rules = Path(admin.execute("SHOW hba_file").fetchone()[0])
            rules.write_text(f"host {name} all 127.0.0.1/32 scram-sha-256\n")
            admin.execute("SELECT pg_reload_conf()")
        yield server, f"postgresql://{user}:{quote(password, '')}@127.0.0.1:{server.port}/{name}"


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    project = tmp_path_factory.mktemp("project")
    return project, tmp_path_factory.mktemp("data"), small_demo(project)


def bearer(variable):
    return {"Authorization": f"Bearer {SECRETS[variable]}"}


def metrics(url, headers=None):
    return samples_in(httpx.get(f"{url}/metrics", headers=headers))


@pytest.mark.slow
def test_up_answers_through_the_workers_and_a_second_up_keeps_the_data(demo, database):
    project, data, image = demo
    postgres, store = database
    body, key = {"input": image, "all": True}, bearer("FOE_API_KEY")

    with Compose(project, data, postgres).up() as compose:
        answer = httpx.post(f"{compose.url('gateway')}/v1/predict", json=body, headers=key).json()
        assert (len(answer["queried"]), answer["failed"]) == (5, [])
        eventually(lambda: rows_in(store))
    records = (data / "records.jsonl").read_bytes()

    with Compose(project, data, postgres).up() as compose:
        gateway, workers = compose.url("gateway"), [compose.url("small"), compose.url("large")]
        for url in (gateway, *workers):
            assert httpx.get(f"{url}/metrics").status_code == 401
        assert httpx.post(f"{gateway}/v1/predict", json=body).status_code == 401
        again = httpx.post(f"{gateway}/v1/predict", json=body, headers=key).json()
        assert again["probs"] == answer["probs"]

        # Each expert was asked in a worker, for this request alone: nothing was collected again.
        samples = [s for url in workers for s in metrics(url, bearer("FOE_WORKER_KEY"))]
        asked = {s.labels["expert"]: s.value for s in samples if s.name.endswith("inputs_total")}
        assert asked == dict.fromkeys(answer["queried"], 1)
        assert (data / "records.jsonl").read_bytes() == records

        (data / "bundle" / "manifest.json").write_text("broken")
        (project / "foe.yaml").write_text("broken")
        raise_alarm(store, "top")
        watched = set(re.findall(r"foe_\w+", (DEPLOY / "prometheus/alerts.yml").read_text()))
        watched -= {sample.name for sample in samples}
        eventually(lambda: watched <= {s.name for s in metrics(gateway, key)})

        for name in ("gateway", "small", "large"):
            compose.processes[name].terminate()
            assert compose.processes[name].wait(PATIENCE_S) == 0
    assert [row["id"] for row in rows_in(store)] == [answer["request_id"], again["request_id"]]


def test_servers_get_time_to_drain_and_to_write_what_they_hold():
    for name in ("gateway", "small", "large"):
        grace_s = int(SERVICES[name]["stop_grace_period"].removesuffix("s"))
        assert grace_s > DRAIN_S + FINISH_WITHIN_S + CLOSE_WITHIN_S


def test_no_file_waives_the_keys():
    for path in DEPLOY.glob("*.yaml"):
        assert not re.search("no.auth", path.read_text()), path


def validated(secrets, *overrides):
    names = ["compose.yaml", *(f"compose.{name}.yaml" for name in overrides)]
    files = [f"--file={DEPLOY / name}" for name in names]
    command = ["docker-compose", *files, f"--env-file={os.devnull}", "config", "--format=json"]
    env = {"PATH": os.environ["PATH"]} | secrets
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=PATIENCE_S)


@needs_compose
@pytest.mark.parametrize("overrides", [[], ["gpu"], ["prometheus"], ["gpu", "prometheus"]], ids=str)
def test_the_files_are_valid_and_publish_no_worker_or_store_and_only_on_loopback(overrides):
    ran = validated(SECRETS, *overrides)
    assert ran.returncode == 0, ran.stderr
    services = json.loads(ran.stdout)["services"]
    published = {
        name: port["host_ip"] for name in services for port in services[name].get("ports", [])
    }
    assert published == dict.fromkeys({"gateway", *overrides} - {"gpu"}, "127.0.0.1")
    for secret in SECRETS.values():
        assert secret not in str([service.get("command") for service in services.values()])


@needs_compose
def test_a_gateway_file_is_served_with_its_store_and_without_the_demo(tmp_path):
    ran = validated(SECRETS | {"FOE_PROJECTS": str(tmp_path)}, "routes")
    services = json.loads(ran.stdout)["services"]
    assert services.keys() == {"gateway", "postgres"}
    args = make_parser().parse_args(services["gateway"]["command"][1:])
    assert (args.bundle, args.config) == (None, Path("gateway.yaml"))
    assert {v["target"]: v["source"] for v in services["gateway"]["volumes"]}["/project"] == str(
        tmp_path
    )


@needs_compose
@pytest.mark.parametrize("variable", SECRETS)
@pytest.mark.parametrize("is_empty", [False, True], ids=["unset", "empty"])
def test_a_missing_secret_is_named_before_anything_starts(variable, is_empty):
    others = {key: value for key, value in SECRETS.items() if key != variable}
    ran = validated(others | ({variable: ""} if is_empty else {}))
    assert ran.returncode != 0
    assert re.search(f"{variable} is missing.*set it in deploy/.env", ran.stderr)


@needs_promtool
def test_prometheus_accepts_its_files():
    # The key files exist only in its container.
    for check in (["config", "--syntax-only", "prometheus.yml"], ["rules", "alerts.yml"]):
        ran = subprocess.run(["promtool", "check", *check], cwd=DEPLOY / "prometheus", timeout=60)
        assert ran.returncode == 0


@needs_promtool
@pytest.mark.parametrize(
    ("alert", "series", "values"),
    [
        ("AlarmRaised", 'foe_alarm{kind="expert", subject="top"}', "_x5 1x5"),
        ("RouteDown", 'foe_route_up{model="tickets"}', "1x5 0x5"),
        ("StoreDown", "foe_store_up", "1x5 0x5"),
        ("RecordsLost", "foe_store_lost", "0x5 7x5"),
        ("ConfigRefused", 'foe_config_reloads_total{outcome="refused"}', "_x5 1x5"),
    ],
)
def test_an_alert_is_quiet_until_its_metric_turns(alert, series, values, tmp_path):
    firing = f'count(ALERTS{{alertname="{alert}", alertstate="firing"}})'
    checks = [
        {"expr": firing, "eval_time": "4m", "exp_samples": []},
        {"expr": firing, "eval_time": "9m", "exp_samples": [{"labels": "{}", "value": 1}]},
    ]
    case = {"interval": "1m", "input_series": [{"series": series, "values": values}]}
    rules = [str(DEPLOY / "prometheus/alerts.yml")]
    cases = {"rule_files": rules, "tests": [case | {"promql_expr_test": checks}]}
    (tmp_path / "cases.yml").write_text(yaml.safe_dump(cases))
    subprocess.run(["promtool", "test", "rules", "cases.yml"], cwd=tmp_path, check=True, timeout=60)
