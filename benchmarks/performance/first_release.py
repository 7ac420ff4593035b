"""A request's CPU time, against that of the first release. It needs the repository's history."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from benchmarks.sets import BUNDLES, SCRATCH, bundle_folder, table

RELEASE = "561ed5a"
REPOSITORY = Path(__file__).parents[2]
REQUESTS_A_ROUND, ROUNDS = 200, 60

# How each version opens a bundle and answers a recorded row.
THEN = """
from foe_service.bundle import load_bundle
from foe_service.policy import Policy
from foe_service.service import Service
service = Service(load_bundle(bundle))
async def answer(row, policy):
    return (await service.predict_record(row, policy)).to_json()
"""
NOW = """
from foe_service.bundle.store import load_bundle
from foe_service.core.policy import Policy
from foe_service.engine.engine import Engine
from foe_service.engine.runtime import Runtime
engine = Engine(Runtime(load_bundle(bundle)))
async def answer(row, policy):
    return (await engine.predict_record(row, policy)).to_json()
"""
# For each line that it reads, it answers the next rows one at a time, and prints what that took.
TIMER = """
import itertools, sys, time, uvloop
from pathlib import Path
from benchmarks.sets import records
bundle, folder = map(Path, sys.argv[1:])
{version}
async def main(rows, policy):
    for count in map(int, sys.stdin):
        started, calls = time.process_time(), 0
        for row in itertools.islice(rows, count):
            calls += len((await answer(row, policy))["queried"])
        print(time.process_time() - started, calls, flush=True)
uvloop.run(main(itertools.cycle(records(folder, "test")), Policy(budget={budget})))
"""


def compare(folder: Path, budget: float) -> str:
    """Each version trains its own bundle. Then they take turns at the same rows."""
    source, bundle = _checked_out(), BUNDLES.resolve() / f"{folder.name}-{RELEASE}"
    if not bundle.exists():
        files = [folder.resolve() / "train.jsonl.gz", "-c", folder.resolve() / "foe.yaml"]
        foe = [sys.executable, "-c", "from foe_service.cli import main; main()"]
        subprocess.run([*foe, "train", *files, "-o", bundle], cwd=source, check=True)
    versions = {
        f"The first release, {RELEASE}": (source, bundle, THEN),
        "This version": (REPOSITORY, bundle_folder(folder), NOW),
    }
    with ExitStack() as stack:
        timers = [stack.enter_context(_timer(*own, folder, budget)) for own in versions.values()]
        rounds = [[_turn(timer) for timer in timers] for _ in range(1 + ROUNDS)][1:]
    requests, before_s = ROUNDS * REQUESTS_A_ROUND, [turns[0][0] for turns in rounds]
    rows = []
    for name, turns in zip(versions, zip(*rounds, strict=True), strict=True):
        seconds, calls = zip(*turns, strict=True)
        shares = sorted(ours / theirs for ours, theirs in zip(seconds, before_s, strict=True))
        spread = f"{shares[0]:.0%} to {shares[-1]:.0%}" if rows else ""
        figures = f"{sum(calls) / requests:.2f}", f"{sum(seconds) / requests * 1000:.2f}"
        rows.append([name, *figures, f"{sum(seconds) / sum(before_s):.0%}", spread])
    return table(["Version", "Calls", "CPU ms", "Share", "By round"], rows)


def _checked_out() -> Path:
    source, git = Path(SCRATCH.name, RELEASE), ["git", "-c", "advice.detachedHead=false"]
    subprocess.run([*git, "clone", "--quiet", "--no-checkout", REPOSITORY, source], check=True)
    subprocess.run([*git, "checkout", "--quiet", RELEASE], cwd=source, check=True)
    return source


@contextmanager
def _timer(
    source: Path, bundle: Path, version: str, folder: Path, budget: float
) -> Iterator[subprocess.Popen]:
    """With one thread, since idle ones that spin would count as CPU time."""
    script, env = TIMER.format(version=version, budget=budget), {"OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-c", script, bundle.resolve(), folder.resolve()]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=source, env=os.environ | env, **pipes) as timer:
        yield timer


def _turn(timer: subprocess.Popen) -> tuple[float, float]:
    print(REQUESTS_A_ROUND, file=timer.stdin, flush=True)
    seconds, calls = map(float, timer.stdout.readline().split())
    return seconds, calls
