"""The benchmarks' intervals, and the rule for the cost of matching an expert."""

import numpy as np
import pytest

from benchmarks.quality.contest.intervals import Bootstrap, Result, interval
from benchmarks.quality.contest.methods import Method, frontier
from benchmarks.quality.matching import share_to_match
from benchmarks.quality.targets import verdict


def exactly(quality: float, cost: float) -> Result:
    return Result(np.full(3, quality), np.full(3, cost))


def method(*points: tuple[float, float]) -> Method:
    return Method([cost for _, cost in points], [exactly(*point) for point in points])


def test_copies_of_a_row_do_not_narrow_a_clustered_interval():
    right = (np.random.default_rng(0).random(200) < 0.7).astype(float)
    questions = [f"{i:03}" for i in range(200)]
    once = interval(Bootstrap(questions).mean(right))
    assert interval(Bootstrap(questions * 5).mean(np.tile(right, 5))) == pytest.approx(once)
    assert once[1] - once[0] == pytest.approx(2 * 1.96 * right.std() / 200**0.5, rel=0.15)


def test_a_difference_of_figures_is_paired():
    values, bootstrap = np.random.default_rng(0).normal(size=50), Bootstrap(list(range(50)))
    assert interval(bootstrap.mean(values + 1) - bootstrap.mean(values)) == pytest.approx((1, 1))


def test_the_correlation_is_pearsons():
    x, noise = np.random.default_rng(0).normal(size=(2, 80))
    figure = Bootstrap(list(range(80))).correlation(x + 5, x + noise)
    assert figure[0] == pytest.approx(np.corrcoef(x, x + noise)[0, 1])


def test_the_frontier_leaves_out_what_a_mix_beats_and_what_gains_nothing():
    points = [(0.9, 10), (0.5, 1), (0.6, 6), (0.8, 4), (0.9, 12), (0.4, 1)]
    assert frontier([exactly(*point) for point in points]) == [1, 3, 0]


def test_a_budget_mixes_two_points_and_is_a_ceiling():
    two = method((0.5, 1), (0.9, 5))
    assert two.at_budget(0.5) is None
    assert two.at_budget(2).quality[0] == pytest.approx(0.6)
    assert two.at_budget(50).cost[0] == 5


def test_a_lead_is_taken_at_the_rivals_cost():
    assert method((0.5, 1), (0.9, 5)).lead_over(exactly(0.6, 3))[0] == pytest.approx(0.1)


@pytest.mark.parametrize(
    ("points", "share"),
    [
        ([(0.6, 1), (0.9, 4), (0.7, 6), (0.95, 9)], "30%"),
        ([(0.85, 2), (0.9, 4)], "20%"),
        ([(0.6, 1), (0.8, 10)], "100%"),
        ([(0.6, 1), (0.79, 20)], "never"),
    ],
)
def test_matching_costs_what_the_first_crossing_does(points, share):
    assert share_to_match(method(*points), exactly(0.8, 10)) == share


def test_an_interval_ends_in_never_where_resamples_fall_short():
    dearer = Result(np.array([1.0, *[1.0] * 90, *[0.7] * 10]), np.full(101, 5.0))
    cheaper, best = (Result(np.full(101, q), np.full(101, c)) for q, c in ((0.6, 1), (0.8, 10)))
    assert share_to_match(Method([1, 5], [cheaper, dearer]), best) == "30% (30% to never)"


def test_a_target_needs_both_its_quality_and_its_cost():
    assert verdict(exactly(0.9, 5), 0.9, 5) == "met"
    assert verdict(exactly(0.9, 5), 0.91, None) == "short"
    assert verdict(exactly(0.9, 5.1), 0.8, 5) == "over budget"
