"""The guide to the student, run as it stands."""

import json
import shlex
import shutil
import socket
import subprocess
import sys
from contextlib import suppress

import httpx
import pytest

from tests.support.manual import ROOT, blocks, shell
from tests.support.servers import Server, eventually

pytestmark = pytest.mark.slow


def is_up(url):
    with suppress(httpx.TransportError):
        return httpx.get(f"{url}/readyz").is_success


def test_an_application_comes_to_be_answered_by_its_student(tmp_path, monkeypatch, request):
    copy, start, train, serve, save, refresh = blocks("docs/guides/student.md", "sh")
    shutil.copytree(ROOT / "examples/student", tmp_path / "examples/student")
    monkeypatch.chdir(shell(f"{copy}pwd", cwd=tmp_path).strip())
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    monkeypatch.setenv("PROVIDER", url := f"http://127.0.0.1:{port}")
    provide, pass_through = map(shlex.split, start.splitlines())
    provider = subprocess.Popen([sys.executable, *provide[1:], "--port", str(port)])
    request.addfinalizer(lambda: (provider.terminate(), provider.wait()))
    eventually(lambda: is_up(url))

    def run(block):
        return shell(block.replace("http://127.0.0.1:8000", server.url))

    with Server(*pass_through[1:]) as server:
        assert run(train).startswith("100.0% right")
    with Server(*shlex.split(serve)[1:]) as server:
        assert float(run(save).partition("%")[0]) > 98
        experts = httpx.get(f"{server.url}/v1/experts").json()["experts"]
        calls = {expert["name"]: expert["calls"] for expert in experts}
        assert calls["student"] > 900 > 300 > calls["large"]
        assert "the bundle" in run(refresh)
    assert json.loads(shell("foe spend --json"))["saved"] > 0
