"""Certifying that a cheaper policy is nearly as good as asking everyone.

Policies are tested from the costliest down, stopping at the first that fails (fixed-sequence
testing), so the chance of certifying any bad one is at most RISK. Each test bets against "the mean
quality gap is at least the tolerance". If so, the bettor's wealth is a non-negative
supermartingale, and by Ville's inequality it reaches 1 / RISK with probability at most RISK. This
holds for any number of rows, and assumes only that they are drawn as future requests will be.
"""

import math
from bisect import bisect_left

import numpy as np

from fuser.arrays import Floats

RISK = 0.05
# The wealth is split evenly among bets of these sizes, as shares of the largest that is safe.
STAKES = np.array([0.1, 0.25, 0.5, 0.9])
_GOAL = math.log(len(STAKES) / RISK)


def passes(quality_gaps: Floats, tolerance: float, loss_range: float) -> bool:
    """Whether the mean is below `tolerance`, given values in random order and their bound."""
    if tolerance >= loss_range:
        return True
    margins = (tolerance - np.minimum(quality_gaps, loss_range)) / (loss_range - tolerance)
    log_wealth = np.log1p(STAKES[:, None] * margins).cumsum(1)
    return bool((np.logaddexp.reduce(log_wealth) >= _GOAL).any())


def count_certified(quality_gaps: Floats, tolerance: float, loss_range: float) -> int:
    """How many of the policies in [policies, rows], costliest first, are certified."""
    for count, policy in enumerate(quality_gaps):
        if not passes(policy, tolerance, loss_range):
            return count
    return len(quality_gaps)


def rows_needed(tolerance: float, loss_range: float) -> int:
    """The rows that it takes to certify a policy that always answers as everyone would."""
    growth = np.log1p(STAKES * tolerance / (loss_range - tolerance))
    return bisect_left(range(2**60), _GOAL, key=lambda rows: np.logaddexp.reduce(rows * growth))
