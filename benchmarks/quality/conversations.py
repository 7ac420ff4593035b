"""The simulated agent of examples/agent-loop: what was promised, booked and billed."""

import json
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import httpx

from benchmarks.performance.servers import serving
from benchmarks.sets import FOE, table

EXAMPLE = Path(__file__).parents[2] / "examples/agent-loop"
JOBS = 200  # to train on, and as many new ones to measure on
STORED_WITHIN_S = 1


@dataclass(frozen=True)
class Served:
    """The new jobs, through a gateway."""

    agent: dict[str, float]  # what the agent counted, with the provider's bill
    promised: float  # for that many requests, by the bundle's default policy
    spend: dict[str, Any]


@dataclass(frozen=True)
class Simulation:
    """A running provider, and a folder for stores and bundles."""

    provider: str
    folder: Path
    turns: str
    jobs: int

    def day_zero(self) -> None:
        with self._gateway("-c", self._config(False), "--store", "first.db", "--audit", 1) as url:
            self._agent(url, 0)

    def alone(self) -> dict[str, float]:
        return self._agent(self.provider, self.jobs)

    def served(self, is_blind: bool) -> Served:
        """Train, and serve the new jobs. A blind config lists no prices of a cache."""
        config, name = self._config(is_blind), "blind" if is_blind else "aware"
        self._foe("train", "first.db", "-c", config, "-o", name)
        with self._gateway(name, "-c", config, "--store", f"{name}.db") as url:
            agent = self._agent(url, self.jobs)
            promised = httpx.get(f"{url}/v1/bundle").json()["default"]["cost"]
        spend = json.loads(self._foe("spend", "--store", f"{name}.db", "--json"))
        return Served(agent, promised * agent["requests"], spend)

    def _config(self, is_blind: bool) -> Path:
        text = re.sub(r"\$\{.*\}", self.provider, (EXAMPLE / "foe.yaml").read_text())
        path = self.folder / ("blind.yaml" if is_blind else "foe.yaml")
        path.write_text(re.sub(r".*cache.*\n", "", text) if is_blind else text)
        return path

    def _agent(self, url: str, first: int) -> dict[str, float]:
        flags = ["--url", f"{url}/v1", "--provider", self.provider, "--turns", self.turns]
        jobs = ["--jobs", str(first), str(first + self.jobs)]
        return json.loads(
            subprocess.check_output([sys.executable, EXAMPLE / "agent.py", *flags, *jobs])
        )

    def _foe(self, *arguments: Any) -> bytes:
        return subprocess.check_output([FOE, *map(str, arguments)], cwd=self.folder)

    @contextmanager
    def _gateway(self, *arguments: Any) -> Iterator[str]:
        command = [FOE, "serve", *map(str, arguments)]
        with serving(command, cwd=self.folder) as server, server.awake():
            yield f"http://127.0.0.1:{server.port}"
            time.sleep(STORED_WITHIN_S)


@contextmanager
def simulation(folder: Path, turns: str, jobs: int) -> Iterator[Simulation]:
    with serving([sys.executable, EXAMPLE / "provider.py"]) as provider, provider.awake():
        yield Simulation(f"http://127.0.0.1:{provider.port}", folder, turns, jobs)


def run(data: Path) -> str:
    bills, books = [], []
    for turns in "short", "long":
        with TemporaryDirectory() as folder, simulation(Path(folder), turns, JOBS) as world:
            world.day_zero()
            alone, aware, blind = world.alone(), world.served(False), world.served(True)
        ways = {"The reference alone": alone, "Default policy": aware.agent}
        for name, way in (ways | {"Blind to the cache": blind.agent}).items():
            saving = f"{1 - way['bill'] / alone['bill']:.0%}"
            bills.append([turns, name, f"{way['right']:.1%}", f"{way['bill']:.2f}", saving])
        bill = aware.agent["bill"]
        ratios = aware.promised / bill, aware.spend["total"] / bill
        books.append(
            [turns, *(f"{r:.3f}" for r in (*ratios, aware.spend["baseline"] / alone["bill"]))]
        )
    columns = [
        "Turns",
        "Promised / bill",
        "`foe spend` / bill",
        "`baseline` / the reference's bill",
    ]
    first = table(["Turns", "Served by", "Right steps", "Bill in USD", "Saving"], bills)
    return f"{first}\n\n{table(columns, books)}"
