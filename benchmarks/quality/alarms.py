"""How soon do audits name an expert that goes bad, and how often do they cry wolf?"""

import asyncio
import random
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.sets import bundle_of, records, table
from foe_service.core.policy import Policy
from foe_service.data.records import Record
from foe_service.engine.engine import Engine
from foe_service.engine.files import FileRun
from foe_service.engine.trained import TrainedRoute
from foe_service.monitoring.readings import Audit, Expectations
from foe_service.store.events import Alarm
from frugal.alarms import Detector, Reading

SETS = ("faces", "reviews", "speech")
RUNS, ROWS = 40, 3000
CLEAN_FIRST, WATCHED, LONG_RUN = 300, 1000, 10_000  # audits
SPOILED_SHARE = 0.5
SHIFT = 4  # how much commoner half of the classes become

Readings = dict[Alarm, Reading]


class Audited:
    """A set's test rows, served under the default policy and audited as a gateway does."""

    def __init__(self, folder: Path) -> None:
        self.route = TrainedRoute(bundle_of(folder), start=None)
        self.rows = records(folder, "test")[:ROWS]
        self._expectations = Expectations(self.route.bundle)

    def of(self, rows: Sequence[Record]) -> tuple[list[Readings], float]:
        """Return each row's readings, and the accuracy of the answers."""
        results = asyncio.run(FileRun(Engine(self.route), rows, Policy.of()).answer_all())
        readings, right = [], 0
        for row, result in zip(rows, results, strict=True):
            outputs = {name: output for name, output in row.outputs.items() if output}
            found = self._expectations.readings(Audit(self.route, result, outputs, ()))
            readings.append(found)
            right += result.answer["output"] == row.target
        return readings, right / len(rows)

    def spoiled(self, name: str) -> list[Record]:
        """Return the rows, on some of which this expert gives another row's output."""
        rng = random.Random(name)
        givers = [rng.choice(self.rows) if rng.random() < SPOILED_SHARE else r for r in self.rows]
        pairs = zip(self.rows, givers, strict=True)
        return [replace(r, outputs=r.outputs | {name: giver.outputs[name]}) for r, giver in pairs]


def first_raised(audits: Iterable[Readings]) -> dict[Alarm, int]:
    """Return the audit at which each alarm is raised, up to the first that names an expert."""
    tests, raised = {}, {}
    for count, readings in enumerate(audits, 1):
        for alarm, reading in readings.items():
            tests[alarm] = tests.get(alarm, Detector()).after(reading, len(readings))
            if tests[alarm].raised:
                raised.setdefault(alarm, count)
        if any(alarm.kind == "expert" for alarm in raised):
            break
    return raised


def _delays(audited: Audited, clean: list[Readings], name: str) -> list[str]:
    spoiled, accuracy = audited.of(audited.spoiled(name))
    delays, wrong = [], 0
    for rng in map(random.Random, range(RUNS)):
        raised = first_raised(rng.choices(clean, k=CLEAN_FIRST) + rng.choices(spoiled, k=WATCHED))
        delays.append(raised.get(Alarm("expert", name), np.inf) - CLEAN_FIRST)
        wrong += any(alarm.kind == "expert" and alarm.subject != name for alarm in raised)
    median, slow = np.quantile(delays, [0.5, 0.9], method="higher")
    shown = [f"{delay:.0f}" if delay < np.inf else f"over {WATCHED:,}" for delay in (median, slow)]
    return [name, f"{accuracy:.1%}", *shown, str(wrong)]


def _false_alarms(clean: list[Readings], weights: Sequence[Sequence[float] | None]) -> list[str]:
    """Return in how many runs an expert is named, and in how many only quality is reported."""
    kinds = Counter()
    for seed, own in enumerate(weights):
        raised = first_raised(random.Random(seed).choices(clean, own, k=LONG_RUN))
        kinds[min((alarm.kind for alarm in raised), default=None)] += 1
    return [str(kinds["expert"]), str(kinds["quality"])]


def _shifted(rows: Sequence[Record], seed: int) -> list[float]:
    classes = sorted({row.target for row in rows})
    commoner = set(random.Random(seed).sample(classes, len(classes) // 2))
    return [SHIFT if row.target in commoner else 1 for row in rows]


def run(data: Path) -> str:
    delays, false = [], []
    for name in SETS:
        audited = Audited(data / name)
        clean, accuracy = audited.of(audited.rows)
        delays += [[name, *_delays(audited, clean, each)] for each in audited.route.bundle.names]
        shifts = [_shifted(audited.rows, seed) for seed in range(RUNS)]
        counts = _false_alarms(clean, [None] * RUNS) + _false_alarms(clean, shifts)
        false.append([name, f"{accuracy:.1%}", *counts])
    first = ["Set", "Spoiled expert", "Accuracy", "Median audits", "Nine in ten", "Another named"]
    second = ["Set", "Accuracy", "Clean: expert", "Clean: quality"]
    second += ["Shifted: expert", "Shifted: quality"]
    return f"{table(first, delays)}\n\n{table(second, false)}"
