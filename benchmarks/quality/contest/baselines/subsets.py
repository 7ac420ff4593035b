"""Baselines that always ask the same experts, and combine them with the bundle's own parts."""

from functools import cache

import numpy as np

from benchmarks.quality.contest.intervals import Result
from benchmarks.quality.contest.methods import Method, frontier
from benchmarks.quality.contest.split import Split
from foe_service.bundle.bundle import Bundle
from fuser.arrays import Bools, Floats
from fuser.fuser import CrossFit

BEAM = 3


def judged(bundle: Bundle, test: Split, belief: Floats, asked: Bools | None = None) -> Result:
    """Of these beliefs, having asked these columns, or else all."""
    cost = test.cost.sum(1) if asked is None else test.cost @ asked
    return test.result(bundle.task.quality(belief, test.rows.examples.truth), belief[:, 0], cost)


def vote(bundle: Bundle, test: Split) -> Result:
    task, evidence = bundle.task, test.rows.examples.evidence
    return judged(bundle, test, task.believe(task.vote(evidence), evidence, np.zeros(0)))


def fixed_subset(bundle: Bundle, train: Split, test: Split) -> Method:
    """All pairs are tried, out of fold. Larger subsets grow from the best few of each size, and
    from the best for their cost. A subset is the number of samples that it takes of each expert.
    """
    known, prices = bundle.trained.examples, train.cost.mean(0)
    crossfit = CrossFit(known, tuple(planner.fuser for planner in bundle.folds.planners))
    experts = list(train.experts)

    def mask(counts: tuple[int, ...]) -> Bools:
        return np.array([n <= counts[experts.index(expert)] for expert, n, _ in train.samples])

    @cache
    def on_train(counts: tuple[int, ...]) -> Result:
        belief = crossfit.belief(np.arange(len(known)), known.asked & mask(counts))
        quality = bundle.task.quality(belief, known.truth).mean()
        return Result(np.array([quality]), np.array([prices @ mask(counts)]))

    def on_test(counts: tuple[int, ...]) -> Result:
        evidence = test.rows.examples.evidence.take(slice(None), mask(counts))
        return judged(bundle, test, bundle.folds.pooled.fuser(evidence), mask(counts))

    tried, kept = [], [(0,) * len(experts)]
    for size in range(1, len(train.samples) + 1):
        level = sorted(
            {
                (*counts[:k], counts[k] + 1, *counts[k + 1 :])
                for counts in kept
                for k, expert in enumerate(experts)
                if counts[k] < len(train.experts[expert])
            }
        )
        best = sorted(level, key=lambda counts: -on_train(counts).quality[0])[:BEAM]
        cheap = (level[i] for i in frontier(list(map(on_train, level))))
        kept = level if size == 1 else [*best, *cheap]
        tried += level
    return Method.tuned(tried, on_train, on_test)
