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
