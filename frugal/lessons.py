"""What a forecaster learns from: states, sets of further experts, and what each set gained."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from fuser.arrays import Bools, Floats, Ints, chunks, in_parallel
from fuser.evidence import random_places, random_subsets
from fuser.fuser import CrossFit

MOST_STATES = 60_000
MOST_WORK = 1.2e11  # multiplications spent on asking the fuser
SINGLES, SETS = 12, 4  # at most, for each state


@dataclass(frozen=True)
class Lessons:
    rows: Ints  # [states]
    asked: Bools  # [states, experts]
    belief: Floats  # [states, width]
    extra: Bools  # [states, sets, experts]
    gains: Floats  # [states, sets]

    @classmethod
    def draw(cls, crossfit: CrossFit, seed: int) -> Self:
        rng = np.random.default_rng([seed, 3])
        examples, task = crossfit.examples, crossfit.task
        evidence = examples.evidence
        singles = min(SINGLES, evidence.experts)
        work = (singles + SETS) * (crossfit.fusers[0].scorer.work + 30 * evidence.numbers_per_row)
        count = int(np.clip(MOST_WORK / work, 4000, MOST_STATES))
        count = min(count, len(examples) * 4 * evidence.experts)

        rows = rng.permutation(np.resize(rng.permutation(len(examples)), count))
        asked = _states(examples.asked[rows], rng)
        extra = _extras(examples.asked[rows] & ~asked, singles, rng)

        def learn(part: slice) -> tuple[Floats, Floats]:
            informed = crossfit.belief(rows[part], examples.asked[rows[part]])
            belief = crossfit.belief(rows[part], asked[part])
            after = [
                task.regret(crossfit.belief(rows[part], asked[part] | more), informed)
                for more in extra[part].swapaxes(0, 1)
            ]
            return belief, task.regret(belief, informed)[:, None] - np.stack(after, axis=1)

        beliefs, gains = zip(*in_parallel(learn, chunks(count, evidence.width)), strict=True)
        return cls(rows, asked, np.concatenate(beliefs), extra, np.concatenate(gains))


def _states(available: Bools, rng: np.random.Generator) -> Bools:
    """Subsets that leave somebody to ask. Most are small, and a few are empty."""
    asked = random_subsets(available, rng)
    thinned = (asked.sum(1) > 8) & (rng.random(len(asked)) < 0.7)
    asked[thinned] = random_subsets(asked[thinned], rng)
    whole = (asked == available).all(1)
    asked[whole] &= random_places(asked[whole], rng) > 0
    asked[rng.random(len(asked)) < 0.08] = False
    return asked


def _extras(unasked: Bools, singles: int, rng: np.random.Generator) -> Bools:
    """For each state, single experts in turn and then some larger sets."""
    left = np.maximum(unasked.sum(1, keepdims=True), 1)
    places = random_places(unasked, rng)
    extra = [places == turn % left for turn in range(singles)]
    for _ in range(SETS):
        sizes = 2 * ((left + 1) / 2) ** rng.random(left.shape)
        extra.append(random_places(unasked, rng) < sizes.astype(int))
    return np.stack(extra, axis=1) & unasked[:, None]
