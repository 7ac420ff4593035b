import os
import subprocess
import sys
import sysconfig

import pytest

from tests.support.manual import ROOT

PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]


@pytest.mark.slow
def test_the_demo_runs_from_a_wheel_outside_the_checkout(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path],
        cwd=ROOT,
        check=True,
    )
    (wheel,), site = tmp_path.glob("*.whl"), tmp_path / "site"
    subprocess.run([*PIP, "install", "--no-deps", "--no-index", "-t", site, wheel], check=True)

    # -S ignores the editable install's .pth file, so that only the wheel can supply our code.
    path = os.pathsep.join(
        [str(site), sysconfig.get_path("purelib"), sysconfig.get_path("platlib")]
    )
    ran = subprocess.run(
        [sys.executable, "-S", site / "bin" / "foe", "demo", "--no-serve", "-o", "kept"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": path},
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    assert "default policy" in ran.stdout
    assert "curl" not in ran.stdout
    assert all((tmp_path / "kept" / name).exists() for name in ("foe.yaml", "bundle/report.html"))
    assert (site / "foe_service/rest/static/index.html").exists()


WITHOUT_TORCH = """
import sys
from importlib.machinery import PathFinder
from pathlib import Path

class Lacking(PathFinder):
    @classmethod
    def find_spec(cls, name, *places):
        return None if name in ("torch", "transformers") else super().find_spec(name, *places)

sys.meta_path[sys.meta_path.index(PathFinder)] = Lacking

from foe_service.cli.main import main
from tests.support.gateways import ask, gateway

bundle, config, records, folder = map(Path, sys.argv[1:])
for each in Path("tests/fixtures").glob("v*/*/bundle"):
    assert main(["predict", str(each), str(each.with_name("records.jsonl"))]) == 0
with gateway(bundle=bundle, config=config, store=str(folder / "foe.db"), audit=1) as client:
    assert ask(client, "a", min_accuracy=0.5).json()["output"]
    client.get("/v1/bundle").raise_for_status()
sys.exit(main(["train", str(records), "-c", str(config), "-o", str(folder / "bundle")]))
"""


@pytest.mark.slow
def test_every_bundle_is_served_without_torch_and_training_says_that_it_needs_it(project, tmp_path):
    arguments = project.bundle, project.config, project.records, tmp_path
    command = [sys.executable, "-c", WITHOUT_TORCH, *arguments]
    ran = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (ran.returncode, "Traceback" in ran.stderr) == (2, False), ran.stderr
    assert "use the image `full`" in ran.stderr
