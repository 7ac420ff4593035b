"""Whatever goes wrong in some runs, a healthy one afterwards gives the records of a clean run."""

import json
import os
import random
import signal
import subprocess
import sys
import threading
from itertools import count
from pathlib import Path

import pytest

from foe_service import collect
from foe_service.collection.journal import open_journal
from foe_service.collection.table import RecordTable
from foe_service.config.loader import config_of
from foe_service.core.files import read_json_lines
from foe_service.data.sources import Source
from tests.support.manual import ROOT

pytestmark = pytest.mark.slow

SEEDS = 40
PASSING = [
    ConnectionError("refused"),
    RuntimeError("the vendor hiccuped"),
    ValueError("an odd reply"),
    ValueError("the credit balance is too low"),
    MemoryError(),
    None,  # returned for every input
]


class World:
    """Two experts, some rows that each cannot answer, and the faults of one run."""

    def __init__(self, seed, folder, run=None):
        rng, self.folder, self.lock = random.Random(seed), folder, threading.Lock()
        self.rows = [{"id": str(n), "input": f"row {n}"} for n in range(rng.randint(1, 90))]
        self.bad = {
            (name, row["input"]): rng.choice([ValueError("bad"), KeyError("bad"), "none"])
            for row in self.rows
            for name in "ab"
            if rng.random() < 0.05
        }
        self.sizes = {"batch_size": rng.choice([1, 4, 32]), "concurrency": rng.choice([1, 4])}
        self.calls, self.spells, self.death = count(), [], None
        if run is not None:
            rng = random.Random(f"{seed} {run}")
            for fault in rng.sample(PASSING, 2):
                start = rng.randrange(40)
                self.spells.append((range(start, start + rng.choice([1, 5, 30, 999])), fault))
            self.death = rng.randrange(120)

    def answer(self, name, inputs):
        with self.lock, (self.folder / "paid").open("a") as paid:
            number = next(self.calls)
            paid.writelines(json.dumps([name, item]) + "\n" for item in inputs)
        if number == self.death:
            os.kill(os.getpid(), signal.SIGKILL)
        faults = [fault for spell, fault in self.spells if number in spell]
        if faults and faults[0] is None:
            return [None] * len(inputs)
        for fault in [*faults, *(self.bad.get((name, item)) for item in inputs)]:
            if isinstance(fault, Exception):
                raise fault
        said = {"label": "yes", "latency_ms": 1}
        return [None if (name, item) in self.bad else said for item in inputs]

    def collect(self, name):
        experts = {
            n: {"call": lambda inputs, n=n: self.answer(n, inputs)} | self.sizes for n in "ab"
        }
        config = {"task": "classify", "labels": ["yes", "no"], "experts": experts}
        (self.folder / "paid").write_text("")
        if not (child := os.fork()):
            collect(self.rows, self.folder / name, config)
            os._exit(0)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) in (0, -signal.SIGKILL)
        return {tuple(call) for _, call in read_json_lines(self.folder / "paid")}

    def stored(self, name):
        """What is on disk, in the records or in the journal."""
        config = config_of(
            {"task": "classify", "labels": ["yes", "no"], "experts": {"a": {}, "b": {}}}
        )
        store = RecordTable(config, Source.of(self.rows), self.folder / name)
        with open_journal(self.folder / name) as journal:
            store.resume(journal)
        return {(name, row.input) for row in store.rows for name in row.outputs}


def check(seed, folder):
    folder.mkdir()
    for run in [0, 1, 2, None]:
        world = World(seed, folder, run)
        stored = world.stored("records.jsonl")
        assert not stored & world.collect("records.jsonl"), f"seed {seed} paid twice"
    world.collect("clean.jsonl")
    assert len(world.stored("clean.jsonl")) == 2 * len(world.rows), f"seed {seed} left rows"
    assert (folder / "records.jsonl").read_text() == (folder / "clean.jsonl").read_text(), seed


def test_faults_and_kills_change_no_record_and_no_stored_answer_is_paid_for_again(tmp_path):
    # In a process without threads, which is safe to fork.
    command = [sys.executable, "-m", __name__, tmp_path, str(SEEDS)]
    ran = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr[-2000:]


if __name__ == "__main__":
    for seed in range(int(sys.argv[2])):
        check(seed, Path(sys.argv[1], str(seed)))
