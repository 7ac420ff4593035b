"""A recorded set: a folder with foe.yaml, train.jsonl.gz and test.jsonl.gz."""

import os
import subprocess
import sys
import time
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory

from foe_service.bundle.bundle import Bundle
from foe_service.bundle.dataset import read_collected
from foe_service.bundle.folder import load_bundle
from foe_service.config.loader import load_config
from foe_service.data.records import Record
from foe_service.data.sources import Source
from foe_service.training.targets import labelled
from frugal.replay import Priced

FOE = Path(sys.executable).with_name("foe")
PUBLISHED = ("--fuser", "neighbours", "--planner", "knn")
SCRATCH = TemporaryDirectory(prefix="foe-benchmarks-")
# Where the default bundles are kept, each under its set's name. One that is there is not trained.
BUNDLES = Path(os.environ.get("BUNDLES", SCRATCH.name))
# Runs a command, then prints what it used. A child of this big process would inherit our peak.
METER = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True);"
    "used = resource.getrusage(resource.RUSAGE_CHILDREN);"
    "print(used.ru_utime + used.ru_stime, used.ru_maxrss)"
)


@dataclass(frozen=True)
class Trained:
    """A bundle, and what training it took."""

    folder: Path
    seconds: float
    peak_gb: float

    @cached_property
    def bundle(self) -> Bundle:
        return load_bundle(self.folder)


@dataclass(frozen=True)
class Measured:
    """What a command printed, and what it took."""

    output: str
    seconds: float
    cpu_s: float
    peak_gb: float


def measured(command: list) -> Measured:
    started = time.perf_counter()
    done = subprocess.run([sys.executable, "-c", METER, *command], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    output, _, used = done.stdout.rstrip().rpartition("\n")
    cpu_s, peak_kb = map(float, used.split())
    return Measured(output, time.perf_counter() - started, cpu_s, peak_kb / 2**20)


@cache
def train(folder: Path, *flags: str) -> Trained:
    """Always trained in this run, so that it can be timed."""
    return _train(folder, Path(SCRATCH.name, "-".join(["bundle", folder.name, *flags])), *flags)


def bundle_of(folder: Path, bundles: Path = BUNDLES) -> Bundle:
    return load_bundle(bundle_folder(folder, bundles))


def bundle_folder(folder: Path, bundles: Path = BUNDLES) -> Path:
    """Of the set's bundle under default settings."""
    if not (bundles / folder.name).exists():
        _train(folder, bundles / folder.name)
    return bundles / folder.name


def _train(folder: Path, bundle: Path, *flags: str) -> Trained:
    """`foe train` in a process of its own, as a user would run it."""
    print(f"Training on {folder.name}", *flags, file=sys.stderr)
    command = [FOE, "train", folder / "train.jsonl.gz", "-c", folder / "foe.yaml", "-o", bundle]
    ran = measured([*command, *flags])
    return Trained(bundle, ran.seconds, ran.peak_gb)


@lru_cache(2)
def records(folder: Path, split: str) -> list[Record]:
    return read_collected(Source(folder / f"{split}.jsonl.gz"), load_config(folder / "foe.yaml"))


def priced(bundle: Bundle, rows: list[Record]) -> Priced:
    config = bundle.own_config()
    return bundle.cost_model(config).apply(
        bundle.encode(labelled(rows, config, bundle.columns, bundle.truth))
    )


def table(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---", *["--:"] * (len(header) - 1)], *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
