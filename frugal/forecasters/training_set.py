"""What a forecaster learns from: states, sets of further experts, and what each set gained.

Some states are drawn at random, so that any prices and any failures are covered. The others are
those that a first draft of the planner comes to, since among many experts few of those would be
drawn by chance.
"""

from dataclasses import dataclass, fields
from typing import Self

import numpy as np

from frugal.limits import Limits
from frugal.planner import Forecaster, StateEstimate, decide
from fuser.arrays import Bools, Floats, Ints, chunks, in_parallel
from fuser.evidence import random_places, random_subsets
from fuser.fuser import CrossFit
from fuser.roster import Roster

MIN_STATES, MAX_STATES = 2000, 45_000  # of each of the two sorts
MAX_WORK = 8e10  # multiplications spent on asking the fuser about each sort
SINGLES, SETS = 12, 4  # at most, for each state
MAX_WALK_STEPS = 10

States = tuple[Ints, Bools, Bools]  # rows, who has been asked about each, and who was cut off


@dataclass(frozen=True)
class PlannerTrainingSet:
    """States, and what each of some further sets of experts gained there."""

    rows: Ints  # [states]
    asked: Bools  # [states, experts]
    cut: Bools  # [states, experts]
    belief: Floats  # [states, width]
    extra: Ints  # [states, sets, experts]: 0 outside the set, or else 1 + the level of the cap
    gains: Floats  # [states, sets]

    @classmethod
    def at(cls, states: States, crossfit: CrossFit, rng: np.random.Generator) -> Self:
        (rows, asked, cut), examples, task = states, crossfit.examples, crossfit.task
        roster = examples.evidence.roster
        members = _extras(examples.asked[rows] & ~asked, roster, rng)
        extra = members * (1 + roster.random_levels(members.shape, rng))

        def learn(part: slice) -> tuple[Floats, Floats]:
            informed = crossfit.belief(rows[part], examples.asked[rows[part]])
            belief, after = crossfit.belief(rows[part], asked[part], cut[part]), []
            for more in extra[part].swapaxes(0, 1):
                then_cut = cut[part] | examples.cut(rows[part], (more - 1).clip(min=0))
                then = crossfit.belief(rows[part], asked[part] | (more > 0), then_cut)
                after.append(task.regret(then, informed))
            return belief, task.regret(belief, informed)[:, None] - np.stack(after, axis=1)

        parts = chunks(len(rows), examples.evidence.width)
        beliefs, gains = zip(*in_parallel(learn, parts), strict=True)
        return cls(rows, asked, cut, np.concatenate(beliefs), extra, np.concatenate(gains))

    def joined(self, other: Self) -> Self:
        pairs = ((getattr(self, f.name), getattr(other, f.name)) for f in fields(self))
        return type(self)(*map(np.concatenate, pairs))


def random_states(crossfit: CrossFit, rng: np.random.Generator) -> States:
    """Subsets that leave somebody to ask. Most are small, and a few are empty."""
    examples = crossfit.examples
    rows = np.resize(rng.permutation(len(examples)), _count(crossfit))
    available = examples.asked[rows]
    asked = random_subsets(available, rng)
    thinned = (asked.sum(1) > 8) & (rng.random(len(asked)) < 0.7)
    asked[thinned] = random_subsets(asked[thinned], rng)
    whole = (asked == available).all(1)
    asked[whole] &= random_places(asked[whole], rng) > 0
    asked[rng.random(len(asked)) < 0.08] = False
    asked = examples.evidence.roster.with_drafts(asked) & available
    return rows, asked, examples.random_cuts(rows, asked, rng)


def visited_states(
    crossfit: CrossFit, draft: Forecaster, prices: Floats, rng: np.random.Generator
) -> States:
    """Where the draft goes at random cost weights, with prices shaken to try near-ties too."""
    examples, wanted, uncapped = crossfit.examples, _count(crossfit), prices[:, 0]
    starts = np.resize(rng.permutation(len(examples)), wanted // 2)
    visited: list[States] = []
    for part in chunks(len(starts), examples.evidence.numbers_per_row):
        rows = starts[part]
        cost_weight = 10 ** rng.uniform(-2.5, -1, len(rows)) / (uncapped.mean() or 1)
        asked, cut = np.zeros((2, len(rows), len(prices)), bool)
        for step in range(MAX_WALK_STEPS):
            visited.append((rows, asked, cut))
            evidence = examples.evidence.take(rows, asked, cut)
            belief = crossfit.belief(rows, asked, cut)
            forecast = draft.forecast(crossfit.fusers[0], evidence, belief)
            shaken = prices * rng.lognormal(0, 0.1 if step else 0, asked.shape)[:, :, None]
            limits = Limits(cost_weight, examples.asked[rows] & ~asked, shaken, shaken)
            state = StateEstimate(
                belief, evidence.answerable, forecast, evidence.roster, evidence.seen
            )
            steps = decide(state, limits)
            if not (going := ~steps.last & (steps.ask.sum(1) > 0)).any():
                break
            cut = (cut | steps.ask & examples.cut(rows, steps.levels))[going]
            rows, cost_weight, asked = rows[going], cost_weight[going], (asked | steps.ask)[going]
        if sum(len(rows) for rows, *_ in visited) >= wanted:
            break
    all_rows, all_asked, all_cut = map(np.concatenate, zip(*visited, strict=True))
    return all_rows, all_asked, all_cut


def _count(crossfit: CrossFit) -> int:
    evidence = crossfit.examples.evidence
    each = crossfit.fusers[0].scorer.work + 30 * evidence.numbers_per_row
    affordable = MAX_WORK / (each * (min(SINGLES, evidence.experts) + SETS))
    count = int(np.clip(affordable, MIN_STATES, MAX_STATES))
    return min(count, len(evidence) * 3 * evidence.experts)


def _extras(unasked: Bools, roster: Roster, rng: np.random.Generator) -> Bools:
    """For each state, single experts in turn and then some larger sets, readers with drafts."""
    left = np.maximum(unasked.sum(1, keepdims=True), 1)
    places = random_places(unasked, rng)
    extra = [
        places == turn % left for turn in range(min(SINGLES, unasked.shape[1] * roster.levels))
    ]
    for _ in range(SETS):
        sizes = 2 * ((left + 1) / 2) ** rng.random(left.shape)
        extra.append(random_places(unasked, rng) < sizes.astype(int))
    return roster.with_drafts(np.stack(extra, axis=1) & unasked[:, None]) & unasked[:, None]
