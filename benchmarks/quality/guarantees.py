"""Do `tolerance` and `budget` keep their promises?"""

import asyncio
from pathlib import Path

import numpy as np

from benchmarks.quality.catalogue import CLASSIFICATION
from benchmarks.recorded import live_config
from benchmarks.sets import bundle_of, priced, records, table
from foe_service.core.policy import Policy
from foe_service.engine.engine import Engine
from foe_service.engine.trained import TrainedRoute
from frugal.curve import Aims
from frugal.replay import replay
from frugal.tolerance import RISK, count_certified

RESAMPLES = 200
TOLERANCES = (0.005, 0.01, 0.02)
REQUESTS = 2000


def run(data: Path) -> str:
    folders = [data / name for name in CLASSIFICATION]
    header = ["Set", "Held-out rows", *(f"`tolerance` {t:g}" for t in TOLERANCES)]
    return "\n\n".join(
        [
            f"Resamples of {RESAMPLES} in which `tolerance` was broken ({RISK * RESAMPLES:.0f} are "
            "allowed), and the mean cost of the certified policy as a share of everyone's:",
            table(header, [_tolerance(folder) for folder in folders]),
            f"Mean spend over {REQUESTS:,} requests as a share of `budget`, hard rows last:",
            table(["Set", "Budget", "Steered", "`--no-steer`"], [_steering(f) for f in folders]),
        ]
    )


def _tolerance(folder: Path) -> list[str]:
    """The test split stands for all future traffic, so each policy's true quality gap is known."""
    bundle = bundle_of(folder)
    cost_weights = np.array(
        [point.cost_weight for point in bundle.operating_points.curve.points[::-1]]
    )
    outcomes = replay(
        bundle.folds.pooled, priced(bundle, records(folder, "test")), Aims.planned(cost_weights)
    )
    quality_gaps, costs = outcomes.quality[0] - outcomes.quality, outcomes.cost.mean(1)
    held_out, cells = len(bundle.held_out), []
    for tolerance in TOLERANCES:
        chosen = []
        for seed in range(RESAMPLES):
            sample = np.random.default_rng(seed).integers(quality_gaps.shape[1], size=held_out)
            chosen.append(
                count_certified(quality_gaps[1:, sample], tolerance, bundle.task.loss_range)
            )
        broken = (quality_gaps.mean(1)[chosen] > tolerance).sum()
        cells.append(f"{broken}, at {costs[chosen].mean() / costs[0]:.0%}")
    return [folder.name, f"{held_out:,}", *cells]


def _steering(folder: Path) -> list[str]:
    """A row is as hard as it is dear without steering, which is the worst order there is."""
    bundle, budget = bundle_of(folder), CLASSIFICATION[folder.name].budgets[1]
    config = live_config(folder)

    async def spend(rows, steer: bool) -> list[float]:
        engine, policy = Engine(TrainedRoute(bundle, config), steer), Policy(budget=budget)
        return [(await engine.predict(str(row), policy)).cost for row in rows]

    unsteered = asyncio.run(spend(range(REQUESTS), steer=False))
    steered = asyncio.run(spend(np.argsort(unsteered, kind="stable"), steer=True))
    shares = (f"{np.mean(costs) / budget:.1%}" for costs in (steered, unsteered))
    return [folder.name, f"{budget:g}", *shares]
