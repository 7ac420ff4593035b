from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import settings

from foe_service.bundle.folder import load_bundle
from foe_service.cli.main import main
from foe_service.config.loader import load_config
from tests.support import crowd, llms
from tests.support.postgres import running_postgres
from tests.support.provider import providing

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


@pytest.fixture(scope="session")
def provider():
    with providing() as provider:
        yield provider


@pytest.fixture(scope="session")
def postgres():
    with running_postgres() as server:
        yield server


@pytest.fixture(params=["sqlite", "postgresql"])
def store(request, tmp_path):
    """Where a new store can be made, on each database in turn."""
    if request.param == "sqlite":
        return str(tmp_path / "foe.db")
    return request.getfixturevalue("postgres").new_database()


@pytest.fixture(scope="session")
def llm_project(tmp_path_factory, provider):
    folder = tmp_path_factory.mktemp("llms")
    config, records = llms.write_config(folder, provider.url), llms.write_records(folder, 100)
    arguments = [
        records,
        "-c",
        config,
        "-o",
        folder / "bundle",
        "--fuser",
        "vote",
        "--planner",
        "knn",
    ]
    assert main(["train", *map(str, arguments)]) == 0
    return Project(config, records, folder / "bundle")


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
