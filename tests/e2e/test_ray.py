"""deploy/ray.yaml on a real local Ray, started as the docs say."""

import json
import os
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from tempfile import TemporaryDirectory

import httpx
import pytest
import yaml

from foe_service.cli.main import main
from tests.support.deployed import DEPLOY, free_ports, small_demo
from tests.support.servers import FOE, PATIENCE_S

pytestmark = pytest.mark.slow

KEY = "for-callers"
CEILING = 20

# Wraps one of the demo's experts, to tell where it runs and to fail on request.
WATCHED = """
import os
from ray import serve
from specialists import striped as unwatched

def striped(inputs):
    if inputs[0][0] == 99:
        os._exit(1)
    with open("asked-in", "w") as file:
        file.write(serve.get_replica_context().deployment)
        file.write(f" sees {os.environ.get('CUDA_VISIBLE_DEVICES')!r}")
    return unwatched(inputs)
"""


@contextmanager
def ray_serving(folder):
    """On loopback, and asking nothing of any other machine."""
    # Without this file Ray asks cloud metadata addresses where it is, even with usage stats off.
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    # pytest's folders are too long for a socket's path.
    with TemporaryDirectory() as sockets, (folder / "ray.log").open("w") as log:
        env = os.environ | {
            "HOME": str(folder),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this keeps it to loopback
            "RAY_TMPDIR": sockets,
            "FOE_API_KEY": KEY,
        }
        command = [FOE.with_name("serve"), "run", "--address", "local", "ray.yaml"]
        options = {"cwd": folder, "env": env, "start_new_session": True}
        with subprocess.Popen(command, stdout=log, stderr=log, **options) as process:
            try:
                yield process
            finally:
                process.send_signal(signal.SIGINT)
                try:
                    process.wait(PATIENCE_S)
                finally:
                    with suppress(ProcessLookupError):
                        os.killpg(process.pid, signal.SIGKILL)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ray")


@pytest.fixture(scope="module")
def image(folder):
    demo = folder / "foe-demo"
    image, config = small_demo(demo), ["-c", f"{demo}/foe.yaml"]
    settings = yaml.safe_load((demo / "foe.yaml").read_text())
    del settings["experts"]["blurred"], settings["experts"]["high_digits"]  # each is a process
    (demo / "foe.yaml").write_text(yaml.safe_dump(settings))
    assert main(["collect", f"{demo}/examples.jsonl", "-o", f"{demo}/records.jsonl", *config]) == 0
    quickly = ["--fuser", "vote", "--planner", "knn"]
    assert main(["train", f"{demo}/records.jsonl", "-o", f"{demo}/bundle", *quickly, *config]) == 0
    (demo / "watched.py").write_text(WATCHED)
    text = (demo / "foe.yaml").read_text().replace("specialists:striped", "watched:striped")
    (demo / "watched.yaml").write_text(text)
    return image


@pytest.fixture(scope="module")
def client(folder, image):
    settings, (port,) = yaml.safe_load((DEPLOY / "ray.yaml").read_text()), free_ports(1)
    settings["http_options"]["port"] = port
    settings["applications"][0]["args"] |= {"max_cost": CEILING, "config": "foe-demo/watched.yaml"}
    (folder / "ray.yaml").write_text(yaml.safe_dump(settings))
    url, headers = f"http://127.0.0.1:{port}", {"Authorization": f"Bearer {KEY}"}
    with (
        ray_serving(folder) as process,
        httpx.Client(base_url=url, headers=headers, timeout=PATIENCE_S) as client,
    ):
        deadline = time.monotonic() + PATIENCE_S
        while not is_ready(client):
            log = (folder / "ray.log").read_text()
            assert "Traceback" not in log, log  # `serve run` outlives a deployment that fails
            assert process.poll() is None, log
            assert time.monotonic() < deadline, log
            time.sleep(0.5)
        yield client


def is_ready(client):
    with suppress(httpx.TransportError):
        return client.get("/readyz").is_success


def test_answers_are_those_of_a_single_process(client, folder, foe):
    demo = folder / "foe-demo"
    rows = (demo / "examples.jsonl").read_text().splitlines()[:40]
    (folder / "rows.jsonl").write_text("\n".join(rows))
    policy = ["--max-cost", CEILING, "-c", demo / "foe.yaml"]
    ran = foe("predict", demo / "bundle", folder / "rows.jsonl", *policy)
    expected = [json.loads(line) for line in ran.stdout.splitlines()]

    def ask(row):
        return client.post("/v1/predict", json={"input": json.loads(row)["input"]}).json()

    with ThreadPoolExecutor(8) as threads:
        answers = list(threads.map(ask, rows))
    for answer, alone in zip(answers, expected, strict=True):
        assert (answer["output"], answer["queried"]) == (alone["output"], alone["queried"])
        assert answer["probs"] == pytest.approx(alone["probs"])
    client.post("/v1/predict", json={"input": json.loads(rows[0])["input"], "all": True})
    assert (folder / "asked-in").read_text() == "striped sees ''"  # it reserved no GPU


def test_the_limits_and_the_ceiling_hold(client, image):
    body = {"input": image, "max_cost": 100}
    assert client.post("/v1/predict", json=body, headers={"Authorization": ""}).status_code == 401
    assert client.post("/v1/predict", content="[" * 100).status_code == 400
    assert f"at most {CEILING}" in client.post("/v1/predict", json=body).json()["note"]


def test_a_replica_that_dies_costs_only_its_own_answer(client, image):
    answer = client.post("/v1/predict", json={"input": [99, *image[1:]], "all": True}).json()
    assert answer["failed"] == ["striped"]
    assert answer["output"] is not None
