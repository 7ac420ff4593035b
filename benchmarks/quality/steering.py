"""Does a running server hold each budget, however many requests are in flight?

This tests whether a running server holds its budgets under load. One engine serves three budgets at
once, each on the set's first 3,000 test rows. The experts give their recorded outputs after a
random delay. A cell gives the accuracy, and the mean cost as a share of the budget. "Replay" is the
same without steering.
"""

import asyncio
import random
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from benchmarks.quality.catalogue import CLASSIFICATION
from benchmarks.sets import bundle_of, records, table
from experts.core.expert import Expert, Ticket
from experts.core.types import Input, Options, Output
from foe_service.core.policy import Policy
from foe_service.data.records import Record
from foe_service.engine.engine import Engine
from foe_service.engine.trained import TrainedRoute

IN_FLIGHT = (1, 64, 1000)
REQUESTS = 3000  # at each budget
MAX_TURNS = 12  # of the event loop, that a call takes


class Recorded(Expert):
    """Gives a test row's recorded output after a while. An input is the row's number."""

    def __init__(self, name: str, rows: Sequence[Record]) -> None:
        self._name, self._rows, self._rng = name, rows, random.Random(name)

    async def ask(
        self, inputs: Sequence[Input], options: Options | None = None, ticket: Ticket | None = None
    ) -> list[Output]:
        for _ in range(self._rng.randrange(MAX_TURNS)):
            await asyncio.sleep(0)
        return [self._rows[int(item)].outputs[self._name] for item in inputs]


def run(data: Path) -> str:
    header = ["Set", "Budget", "Replay", *(f"{count:,} in flight" for count in IN_FLIGHT)]
    return table(header, [line for name in CLASSIFICATION for line in _lines(data / name)])


def _lines(folder: Path) -> list[list[str]]:
    bundle, rows = bundle_of(folder), records(folder, "test")[:REQUESTS]
    config, budgets = bundle.own_config(), CLASSIFICATION[folder.name].budgets[:3]
    for name, spec in config.experts.items():
        config.experts[name] = spec.model_copy(update={"kind": "python", "concurrency": 1024})

    async def serve(in_flight: int, steer: bool) -> np.ndarray:
        """[budgets, 2]: the mean cost, and the accuracy."""
        route = TrainedRoute(bundle, config, lambda _, name: [Recorded(name, rows)])
        engine, done = Engine(route, steer), np.zeros((len(budgets), len(rows), 2))
        jobs = ((row, k) for row in range(len(rows)) for k in range(len(budgets)))

        async def caller() -> None:
            for row, k in jobs:
                said = (await engine.predict(str(row), Policy(budget=budgets[k]))).prediction()
                done[k, row] = said.cost, said.output == rows[row].target

        await asyncio.gather(*(caller() for _ in range(in_flight)))
        return done.mean(1)

    runs = [asyncio.run(serve(64, False)), *(asyncio.run(serve(n, True)) for n in IN_FLIGHT)]
    return [
        [folder.name, f"{budget:g}", *(f"{r[k, 1]:.1%} at {r[k, 0] / budget:.1%}" for r in runs)]
        for k, budget in enumerate(budgets)
    ]
