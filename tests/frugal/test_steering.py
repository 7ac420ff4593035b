import pytest

from frugal.curve import Curve, Point
from frugal.steering import AnswerRates, Steering

CURVE = Curve(tuple(Point(1, cost, cost / 20, 1, 0) for cost in (0.5, 20)))


@pytest.mark.parametrize("one_hangs", [False, True])
def test_traffic_twice_as_costly_as_planned_is_steered_back(one_hangs):
    steering, spent = Steering(2, CURVE, AnswerRates([])), 0
    if one_hangs:
        steering.begin(2, steering.budget)
    for _ in range(2000):
        planned = max(steering.aim(steering.budget), 0.5)
        steering.settle(steering.begin(planned, steering.budget), 2 * planned)
        spent += 2 * planned
    assert spent / 2000 == pytest.approx(2, rel=0.02)
