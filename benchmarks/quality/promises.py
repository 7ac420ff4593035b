"""Do the report's intervals hold on `test`, for bundles that were trained on few rows?"""

import asyncio
import logging
import random
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.quality.catalogue import SETS
from benchmarks.sets import BUNDLES, records, table
from foe_service.bundle.bundle import Bundle
from foe_service.bundle.folder import load_bundle, save_bundle
from foe_service.config.loader import load_config
from foe_service.engine.trained import TrainedRoute
from foe_service.evaluation.cross_validation import cross_validate
from foe_service.evaluation.evaluate import evaluate
from foe_service.evaluation.report.advice import advised, budgets
from foe_service.evaluation.scores import Estimate, Score, Z
from foe_service.training import pipeline

SUBSAMPLES = {60: 5, 200: 3, 1000: 2}  # of each set, by their rows
MAX_TEST_ROWS = 3000


class Claim(NamedTuple):
    """An interval of the report, and what the test rows gave."""

    kind: str
    stated: Estimate
    found: Estimate

    @property
    def holds(self) -> bool:
        return abs(self.found.mean - self.stated.mean) <= self.stated.margin + 1e-9

    @property
    def holds_within_noise(self) -> bool:
        """The test rows are a sample too."""
        margin = np.hypot(self.stated.margin, self.found.margin)
        return abs(self.found.mean - self.stated.mean) <= margin + 1e-9


def run(data: Path) -> str:
    claims = claims_by_size(data)
    kinds = dict.fromkeys(claim.kind for claim in claims[min(claims)])
    lines = [
        [kind, *(_held([c for c in own if c.kind == kind]) for own in claims.values())]
        for kind in kinds
    ]
    lines.append(["All", *map(_held, claims.values())])
    return table(["Interval", *(f"{size:,} rows" for size in claims)], lines)


def claims_by_size(data: Path) -> dict[int, list[Claim]]:
    claims, folders = defaultdict(list), [data / name for name in SETS]
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as processes:
        for own in processes.map(_claims_of_set, folders, [BUNDLES] * len(folders)):
            for size, claim in own:
                claims[size].append(claim)
    return claims


def _held(claims: list[Claim]) -> str:
    exactly, nearly = np.mean([(c.holds, c.holds_within_noise) for c in claims], axis=0)
    return f"{exactly:.0%} ({nearly:.0%}) of {len(claims)}"


def _claims_of_set(folder: Path, bundles: Path) -> list[tuple[int, Claim]]:
    trained = list(subsample_bundles(folder, bundles))
    return [(size, claim) for size, bundle in trained for claim in _claims(folder, bundle)]


def subsample_bundles(folder: Path, bundles: Path):
    logging.disable(logging.WARNING)
    rows, config = records(folder, "train"), load_config(folder / "foe.yaml")
    for size, count in SUBSAMPLES.items():
        for seed in range(count if size <= len(rows) else 0):
            if not (path := bundles / f"{folder.name}-{size}-{seed}").exists():
                sample = random.Random(f"{size} {seed}").sample(rows, size)
                save_bundle(pipeline.train(config, sample, None, None, 0).bundle, path)
            yield size, load_bundle(path)


def _claims(folder: Path, bundle: Bundle) -> list[Claim]:
    stated, route = (
        advised(cross_validate(bundle)),
        TrainedRoute(bundle, load_config(folder / "foe.yaml"), None),
    )
    test = records(folder, "test")
    test = random.Random(0).sample(test, min(len(test), MAX_TEST_ROWS))
    found = asyncio.run(evaluate(route, test, stated.policy))
    said, got = stated.evaluation, found.evaluation
    claims = [
        Claim("The setting's quality", _quality(said.policy), _quality(got.policy)),
        Claim("The setting's cost", stated.usage.mean_cost, found.usage.mean_cost),
        Claim("The best expert", _quality(said.baseline_score), _quality(got.baseline_score)),
        Claim("Everyone fused", _quality(said.all), _quality(got.all)),
    ]
    lines = zip(budgets(stated), budgets(found), strict=False)
    same = ((own, other) for own, other in lines if own.budget == other.budget)
    return claims + [Claim("Other budgets", own.quality, other.quality) for own, other in same]


def _quality(score: Score) -> Estimate:
    return Estimate(score.quality, Z * score.error)
