from dataclasses import dataclass
from pathlib import Path

import crowd
import pytest
from hypothesis import settings

from foe_service.bundle import load_bundle
from foe_service.cli import main
from foe_service.config import load_config

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@dataclass(frozen=True)
class Project:
    """The crowd's files, trained once for all tests. Copy what a test would change."""

    config: Path
    records: Path
    bundle: Path


@pytest.fixture(scope="session")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    config = crowd.write_config(folder)
    records = crowd.write_lines(folder / "records.jsonl", crowd.records(2000))
    assert main(["train", str(records), "-c", str(config), "-o", str(folder / "bundle")]) == 0
    return Project(config, records, folder / "bundle")


@pytest.fixture(scope="session")
def bundle(project):
    return load_bundle(project.bundle)


@pytest.fixture(scope="session")
def config(project):
    return load_config(project.config)


@dataclass(frozen=True)
class Ran:
    status: int
    stdout: str
    stderr: str


@pytest.fixture
def foe(capfd):
    """Run the `foe` command in this process."""

    def run(*arguments):
        capfd.readouterr()
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
        return Ran(status, *capfd.readouterr())

    return run
