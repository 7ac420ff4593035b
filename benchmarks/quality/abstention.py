"""How much does `min_accuracy` answer, and does it keep its promise?"""

import asyncio
from pathlib import Path

import numpy as np

from benchmarks.quality.catalogue import MIN_ACCURACY, SETS
from benchmarks.quality.guarantees import RESAMPLES
from benchmarks.quality.targets import MET
from benchmarks.sets import bundle_of, priced, records, table
from foe_service.core.policy import Policy
from foe_service.engine.engine import Engine
from foe_service.engine.trained import TrainedRoute
from foe_service.evaluation.evaluate import evaluate
from frugal.curve import aims
from frugal.min_accuracy import certify
from frugal.replay import replay
from frugal.tolerance import RISK

HEADER = ["Set", "`min_accuracy`", "Policy", "Accuracy", "Answered", "Floor", "Mean cost"]
HEADER += [f"Broken, of {RESAMPLES}"]


def run(data: Path) -> str:
    lines = [
        _line(data / name, budget)
        for name in MIN_ACCURACY
        for budget in (None, SETS[name].budgets[1])
    ]
    return table(HEADER, lines)


def _line(folder: Path, budget: float | None) -> list[str]:
    (least, floor), engine = MIN_ACCURACY[folder.name], Engine(TrainedRoute(bundle_of(folder)))
    policy = Policy.of(min_accuracy=least, budget=budget, all=budget is None)
    score = asyncio.run(evaluate(engine.route, records(folder, "test"), policy)).evaluation.policy
    return [
        folder.name,
        f"{least:g}",
        "`all`" if budget is None else f"`budget` {budget:g}",
        f"{score.quality:.1%}",
        f"{score.answered:.1%}",
        f"{floor:.0%}, {MET if score.answered >= floor else 'missed'}" * (budget is None),
        f"{score.cost:.3g}",
        str(_broken(engine, folder, least, budget)),
    ]


def _broken(engine: Engine, folder: Path, least: float, budget: float | None) -> int:
    """The test split stands for all future traffic, and held-out rows are drawn from it."""
    bundle, resolver = engine.route.bundle, engine.route.resolver
    points, shares = [resolver.curve.everyone], [1.0]
    if budget is not None:
        *points, share = resolver.curve.around(budget)
        shares = [1 - share, share]
    outcomes = replay(bundle.folds.pooled, priced(bundle, records(folder, "test")), aims(points))
    confidence, right = outcomes.confidence, outcomes.quality == 1
    trained, broken = [resolver.thresholds.replayed(point, None)[0] for point in points], 0
    for seed in range(RESAMPLES):
        rows = np.random.default_rng(seed).integers(right.shape[1], size=len(bundle.held_out))
        thresholds = [
            [
                certify(
                    own, (confidence[k, rows], right[k, rows]), least, RISK / len(points)
                ).threshold
            ]
            for k, own in enumerate(trained)
        ]
        answered = (confidence >= np.array(thresholds)) * np.array(shares)[:, None]
        broken += (answered * right).sum() < least * answered.sum()
    return broken
