"""Every method's results on a recorded set. The tables and plots are views of these."""

import asyncio
import os
import sys
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path

from threadpoolctl import threadpool_limits

from benchmarks.quality.catalogue import ALL, SETS, Entry
from benchmarks.quality.contest.baselines import cascades, simple, subsets
from benchmarks.quality.contest.baselines.router import router
from benchmarks.quality.contest.intervals import Bootstrap, Result
from benchmarks.quality.contest.methods import Method, replayed
from benchmarks.quality.contest.split import Split, clusters_of, in_every_order
from benchmarks.quality.contest.units import Unit, unit_of
from benchmarks.sets import BUNDLES, bundle_of, records
from foe_service.bundle.bundle import Bundle
from foe_service.core.policy import Policy
from foe_service.engine.engine import Engine
from foe_service.engine.trained import TrainedRoute
from foe_service.evaluation.evaluate import evaluate

MIXING = "Random mixing"
CASCADE = "Confidence cascade"
AGREEMENT = "Agreement cascade"
ROUTER = "Input-only router"
MAJORITY = "Majority of n samples"
SUBSET = "Best fixed subset"
BASELINES = (MIXING, CASCADE, AGREEMENT, ROUTER, SUBSET, MAJORITY)
MAJORITIES = (3, 5, 10)  # the numbers of samples that are listed one by one
MAX_PROCESSES = 4


@dataclass(frozen=True)
class Contest:
    """Every method's results on one set's test rows."""

    name: str
    unit: Unit
    rows: int
    clusters: int
    fuser: str
    default: Method
    everyone: Result
    served: dict[float | None, Result]  # by `foe eval`, at the budget of each floor and goal
    baselines: dict[str, Method]  # those that the set has the means for
    signals: list[str]  # that the confidence cascade reads
    vote: Result
    singles: dict[str, Result]
    best: str  # the single expert that train favours
    majorities: dict[str, Result]

    @property
    def entry(self) -> Entry:
        return SETS[self.name]


_held: dict[Path, Contest] = {}


def contests(data: Path, names: Iterable[str]) -> list[Contest]:
    """Side by side, a process each. No set is trained or measured twice in a run."""
    folders = [data / name for name in names]
    new = [folder for folder in folders if folder not in _held]
    processes = min(MAX_PROCESSES, os.cpu_count() or 1)
    with ProcessPoolExecutor(processes, get_context("spawn")) as pool:
        _held.update(zip(new, pool.map(hold, new, [BUNDLES] * len(new)), strict=True))
    return [_held[folder] for folder in folders]


def read_splits(bundle: Bundle, folder: Path) -> tuple[Split, Split]:
    mark = SETS[folder.name].cluster_mark
    known, unseen = (
        in_every_order(records(folder, "train"), list(bundle.calls)),
        records(folder, "test"),
    )
    return (
        Split.read(bundle, known, Bootstrap(clusters_of(known, mark), resamples=0)),
        Split.read(bundle, unseen, Bootstrap(clusters_of(unseen, mark))),
    )


def hold(folder: Path, bundles: Path = BUNDLES) -> Contest:
    bundle, entry = bundle_of(folder, bundles), SETS[folder.name]
    print(f"Measuring on {folder.name}", file=sys.stderr)
    with threadpool_limits(1):
        train, test = read_splits(bundle, folder)
        engine = Engine(TrainedRoute(bundle))
        served = {b: _evaluated(engine, folder, test, b) for b in entry.floors | entry.goals}
        return Contest(
            folder.name,
            unit_of(bundle),
            len(test),
            test.bootstrap.count,
            bundle.training["fuser"] + "+input" * bundle.training["reads_input"],
            *replayed(bundle, test),
            served,
            _baselines(bundle, train, test),
            sorted({name for name, _ in cascades.choose_signals(train).values()}),
            subsets.vote(bundle, test),
            {name: test.taking(columns[0]) for name, columns in test.experts.items()},
            simple.best_single(train),
            {
                f"{n} of {name}": simple.majority_of(test, columns[:n])
                for name, columns in test.experts.items()
                for n in MAJORITIES
                if n <= len(columns) and test.answers is not None
            },
        )


def _baselines(bundle: Bundle, train: Split, test: Split) -> dict[str, Method]:
    found = {
        MIXING: simple.mixing(train, test),
        CASCADE: cascades.confidence_cascade(train, test),
        SUBSET: subsets.fixed_subset(bundle, train, test),
    }
    if any(train.inputs):
        found[ROUTER] = router(train, test)
    if train.answers is not None:
        found[AGREEMENT] = cascades.agreement_cascade(train, test)
        if len(train.samples) > len(train.experts):
            found[MAJORITY] = simple.majority(train, test)
    return {name: found[name] for name in BASELINES if name in found}


def _evaluated(engine: Engine, folder: Path, test: Split, budget: float | None) -> Result:
    policy = Policy.of(all=True) if budget is ALL else Policy.of(budget=budget)
    answers = asyncio.run(evaluate(engine.route, records(folder, "test"), policy)).answers
    return test.result(answers.quality, answers.belief[:, 0], answers.cost)
