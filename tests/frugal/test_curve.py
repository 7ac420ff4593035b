from dataclasses import replace

import numpy as np
import pytest

from frugal.calibration import in_company
from frugal.curve import Curve, Point, lifts
from frugal.tolerance import RISK, count_certified, passes, rows_needed

CURVE = Curve(
    tuple(
        Point(cost_weight, cost, quality, calls=1, error=0)
        for cost_weight, cost, quality in [
            (4, 1, 0.6),
            (3, 2, 0.61),
            (2, 3, 0.897),
            (1, 5, 0.9),
            (-1, 9, 0.89),
        ]
    )
)


def test_a_budget_mixes_neighbours_on_the_hull():
    assert [point.cost for point in CURVE.frontier] == [1, 3, 5]
    assert [CURVE.for_budget(1.5, draw).cost for draw in (0.0, 0.24, 0.26, 0.99)] == [3, 3, 1, 1]
    assert [CURVE.for_budget(budget, 0.5).cost for budget in (0.5, 3, 9, 20)] == [1, 3, 5, 5]


def test_the_default_is_the_cheapest_within_half_a_percent_of_the_best():
    assert CURVE.default.cost == 3


def test_no_policy_comes_to_a_point_whose_lead_may_be_noise():
    cheap, *others = CURVE.points
    curve = Curve((cheap, *(replace(point, justified=point.cost < 3) for point in others)))
    assert (curve.default.cost, curve.for_budget(9, 0).cost) == (2, 2)
    assert (curve.holds_back, CURVE.holds_back) == (True, False)


def test_a_budget_pays_for_a_likely_gain_and_the_default_does_not():
    cheap, *others = CURVE.points
    curve = Curve((cheap, *(replace(point, justified=False, likely=True) for point in others)))
    assert (curve.default.cost, curve.for_budget(9, 0).cost) == (1, 5)


def test_a_free_expert_lifts_a_curve_only_if_it_beats_answering_blind():
    def with_free(quality):
        return Curve((Point(9, 0, quality, 1, 0), *CURVE.points))

    assert [lifts(with_free(q), CURVE, blind_quality=0.5) for q in (0.4, 0.55)] == [False, True]


@pytest.mark.parametrize(("rows", "disagreement"), [(100, 0.03), (1000, 0.03), (1000, 0.3)])
def test_a_policy_just_past_the_tolerance_is_rarely_certified(rows, disagreement):
    rng, tolerance = np.random.default_rng(0), 0.03
    worse, better = (disagreement + tolerance) / 2, (disagreement - tolerance) / 2
    # Ten such policies: testing each on its own would certify one far more often.
    quality_gaps = rng.choice([1, -1, 0], (400, 10, rows), p=[worse, better, 1 - disagreement])
    assert np.mean([count_certified(trial, tolerance, 1) > 0 for trial in quality_gaps]) <= RISK


def test_a_policy_well_within_the_tolerance_is_certified():
    quality_gaps = np.random.default_rng(0).choice([1, -1, 0], (100, 1000), p=[0.012, 0.008, 0.98])
    assert np.mean([passes(trial, 0.03, 1) for trial in quality_gaps]) > 0.95


def test_testing_stops_at_the_first_failure():
    good, bad = np.zeros(500), np.ones(500)
    assert count_certified(np.stack([good, bad, good]), 0.02, 1) == 1


@pytest.mark.parametrize("tolerance", [0.005, 0.05, 0.3])
def test_rows_needed_is_exact_for_a_policy_that_never_falls_short(tolerance):
    needed = rows_needed(tolerance, 1)
    assert passes(np.zeros(needed), tolerance, 1)
    assert not passes(np.zeros(needed - 1), tolerance, 1)


def test_a_point_that_passes_the_paired_test_alone_does_not_count():
    passes = np.array([1, 0, 1, 0, 1, 1, 0, 1], bool)
    assert in_company(passes).tolist() == [0, 0, 0, 0, 1, 1, 0, 1]
