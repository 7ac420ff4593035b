"""What do a few labels buy: picked at random or by `foe label`, with or without unlabelled rows?

Training gets 4,200 rows, of which only some keep their label. Each figure is one training run, so
with 50 labels it rests much on luck.
"""

import asyncio
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks.quality.catalogue import FEW_LABELS, OVERSPEND
from benchmarks.quality.contest.intervals import Bootstrap, Result
from benchmarks.quality.contest.units import UNITS
from benchmarks.quality.targets import mean_cost, verdict
from benchmarks.sets import records, table
from foe_service.config.loader import load_config
from foe_service.core.policy import Policy
from foe_service.data.labels import key_of
from foe_service.data.records import Record
from foe_service.engine.trained import TrainedRoute
from foe_service.evaluation.evaluate import evaluate
from foe_service.training import pipeline
from foe_service.training.picking import pick

PERCENT = UNITS["accuracy"]
ROWS, FLOOR_LABELS = 4200, 200
COMPARED, COUNTS = "cifar100", (50, FLOOR_LABELS, 600, 2000)
RANDOM, PICKED = "At random", "By `foe label`"
BESIDE = ", with unlabelled rows"


@dataclass(frozen=True)
class Trial:
    """A bundle at the set's budget: on test, and as its own training reported it."""

    result: Result
    reported: float
    error: float

    def __str__(self) -> str:
        reported = f"{PERCENT(self.reported)} ± {PERCENT(1.96 * self.error)}"
        return f"{PERCENT.at_cost(self.result)} ({reported})"


def run(data: Path) -> str:
    ways = _ways(data / COMPARED)
    floors = []
    for name, (budget, floor) in FEW_LABELS.items():
        if name == COMPARED:
            result = ways[RANDOM + BESIDE][FLOOR_LABELS].result
        else:
            result = _trial(data / name, first_labelled(_pool(data / name), FLOOR_LABELS)).result
        met = verdict(result, floor / PERCENT.scale, budget * (1 + OVERSPEND))
        figures = PERCENT.with_margin(result.quality), mean_cost(result)
        floors.append([name, f"{budget:g}", f"{floor:.1f}", *figures, met])
    lines = [[f"{count:,}", *(str(way[count]) for way in ways.values())] for count in COUNTS]
    return "\n\n".join(
        [
            f"With labels on the first {FLOOR_LABELS} of {ROWS:,} rows:",
            table(["Set", "Budget", "Floor", "Accuracy", "Mean cost", "Verdict"], floors),
            f"`{COMPARED}` at a budget of {FEW_LABELS[COMPARED][0]:g}, with the accuracy that "
            "training reported in brackets:",
            table(["Labels", *ways], lines),
        ]
    )


def first_labelled(rows: Sequence[Record], count: int) -> list[Record]:
    return [*rows[:count], *(replace(row, target=None) for row in rows[count:])]


def _pool(folder: Path) -> list[Record]:
    return records(folder, "train")[:ROWS]


def _ways(folder: Path) -> dict[str, dict[int, Trial]]:
    """Each count is a further round of `foe label`, which knows the labels so far."""
    pool, config = _pool(folder), load_config(folder / "foe.yaml")
    picked, ways = first_labelled(pool, 0), dict[str, dict[int, Trial]]()
    for before, count in zip((0, *COUNTS), COUNTS, strict=False):
        hows = {key_of(row): how for row, how in pick(config, picked, count - before, seed=0)}
        picked = [
            replace(true, extra={"picked": hows[key_of(row)]}) if key_of(row) in hows else row
            for row, true in zip(picked, pool, strict=True)
        ]
        for name, rows in (RANDOM, first_labelled(pool, count)), (PICKED, picked):
            alone = [row for row in rows if row.target is not None]
            ways.setdefault(name, {})[count] = _trial(folder, alone)
            ways.setdefault(name + BESIDE, {})[count] = _trial(folder, rows)
    return ways


def _trial(folder: Path, rows: list[Record]) -> Trial:
    bundle = pipeline.train(load_config(folder / "foe.yaml"), rows, None, None, seed=0).bundle
    budget, test = FEW_LABELS[folder.name][0], records(folder, "test")
    answers = asyncio.run(evaluate(TrainedRoute(bundle), test, Policy.of(budget=budget))).answers
    mean = Bootstrap([str(row) for row in range(len(test))]).mean
    low, high, share = bundle.operating_points.curve.around(budget)
    trial = Trial(
        Result(mean(answers.quality), mean(answers.cost)),
        low.quality + share * (high.quality - low.quality),
        low.error + share * (high.error - low.error),
    )
    print(f"{folder.name}, {bundle.training['rows']} rows: {trial}", file=sys.stderr)
    return trial
