"""The 95% intervals cover the truth about 95 times in 100, and are written truly."""

import numpy as np
import pytest

from foe_service.evaluation.report.units import Unit, number
from foe_service.evaluation.scores import Estimate

RUNS = 1000


def accuracy(rng, rows):
    return Estimate.of_quality((rng.random(rows) < 0.97) * 1.0), 0.97


def rare_losses(rng, rows):
    other = (rng.random(rows) < 0.9) * 1.0
    return Estimate.of_gain(other * (rng.random(rows) > 0.035), other), -0.9 * 0.035


def gain_in_scores(rng, rows):
    other = rng.beta(4, 2, rows)
    return Estimate.of_gain(other + rng.normal(0.02, 0.1, rows), other), 0.02


def cost(rng, rows):
    return Estimate.of(1 + 9.0 * (rng.random(rows) < 0.3)), 3.7


def share_of_cost(rng, rows):
    tokens = rng.gamma(4, size=rows)
    return Estimate.of_ratio(tokens * (0.2 + (rng.random(rows) < 0.5)), tokens), 0.7


def rmse_difference(rng, rows):
    """As the page writes it."""
    shared, own = rng.normal(size=(2, rows))
    quality, other = -((0.6 * shared + 0.8 * own) ** 2) * 0.81, -(shared**2)
    written = Unit("RMSE", -0.01).gain(Estimate.of_gain(quality, other), other.mean())
    return Estimate(*map(float, written.replace("−", "-").split("±"))), -0.1


@pytest.mark.parametrize("rows", [60, 600])
@pytest.mark.parametrize(
    "draw", [accuracy, rare_losses, gain_in_scores, cost, share_of_cost, rmse_difference]
)
def test_intervals_cover(draw, rows):
    rng = np.random.default_rng(0)
    drawn = (draw(rng, rows) for _ in range(RUNS))
    covered = np.mean([estimate.low <= truth <= estimate.high for estimate, truth in drawn])
    assert covered > 0.915
    # With a few events to count, no interval can be both safe and tight.
    assert covered < 0.98 or (rows == 60 and draw in (accuracy, rare_losses))


def test_rows_that_all_tie_still_leave_a_margin():
    assert Estimate.of_gain(np.ones(60), np.ones(60)).low < -0.032


def test_numbers_have_one_form():
    written = {0.00012: "0.00012", 6.6e-5: "0.000066", 123456: "123,000", -0.0: "0", -2.5: "−2.5"}
    assert {value: number(value) for value in written} == written
