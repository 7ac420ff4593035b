"""One request, and three experts who cost 1, 4 and 8, or half of that under a lowered cap."""

import numpy as np
import pytest

from frugal.limits import Limits

PRICES = np.array([[[1, 0.5], [4, 2], [8, 4]]])
NO, YES = np.array([False]), np.array([True])


def limits(unasked=(1, 1, 1), prices=PRICES, **rest):
    rest = {name: np.array([value]) for name, value in rest.items()}
    return Limits(np.ones(1), np.array([unasked], bool), prices, prices, **rest)


def may_be_capped(limits, answerable=NO):
    return limits.offers(answerable)[0][0, :, 1].tolist()


def test_an_expert_is_affordable_if_unasked_and_its_reserve_fits():
    assert limits((0, 1, 1), money_left=4).affordable.tolist() == [[False, True, False]]


@pytest.mark.parametrize(
    ("time_left_ms", "answerable", "expected"),
    [(20, YES, [0, 1, 1]), (5, YES, [0, 0, 0]), (5, NO, [0, 0, 1]), (0, NO, [0, 0, 0])],
)
def test_a_late_expert_is_tried_only_as_the_last_hope(time_left_ms, answerable, expected):
    own = limits(latency_ms=[30, 20, 10], time_left_ms=time_left_ms)
    assert own.in_time(own.affordable, answerable).tolist() == [expected]


def test_until_there_is_an_answer_the_cheapest_unasked_expert_gets_no_cap():
    assert may_be_capped(limits()) == [False, True, True]
    assert may_be_capped(limits((0, 1, 1)))[1:] == [False, True]
    assert may_be_capped(limits(), YES) == [True, True, True]


def test_of_samples_at_one_price_the_last_stands_by():
    assert may_be_capped(limits(prices=PRICES[:, [1, 1, 1]])) == [True, True, False]


def test_a_capped_call_ties_up_the_fallbacks_money_too():
    own = limits(money_left=4.5)
    offered, reserve = own.offers(NO)
    assert reserve[0, 1:].tolist() == [[4, 3], [8, 5]]
    assert offered[0].tolist() == [[True, False], [True, True], [False, False]]
    assert may_be_capped(own, YES) == [True, True, True]


def test_without_an_affordable_fallback_nobody_is_capped():
    assert not any(may_be_capped(limits(money_left=0.9)))


def test_a_cap_must_leave_the_time_to_ask_the_fallback():
    own = limits(latency_ms=[10, 20, 21], time_left_ms=30)
    assert may_be_capped(own) == [False, True, False]


def test_a_fixed_first_expert_and_a_second_try_get_no_cap():
    assert may_be_capped(limits(first_expert=2)) == [False, True, False]
    assert may_be_capped(limits(cut=[False, True, False])) == [False, False, True]


def test_a_level_without_a_price_is_not_offered():
    prices = np.array([[[1, 0.5], [4, np.inf], [8, 4]]])
    assert may_be_capped(limits(prices=prices), YES) == [True, False, True]


@pytest.mark.parametrize(
    ("unasked", "money_left", "answerable", "again"),
    [
        ((0, 0, 0), 9, NO, True),
        ((0, 0, 1), 7, NO, True),
        ((0, 0, 1), 8, NO, False),
        ((0, 0, 0), 9, YES, False),
    ],
)
def test_a_second_try_is_for_a_request_with_no_other_hope(unasked, money_left, answerable, again):
    own = limits(unasked, money_left=money_left, cut=[False, True, False])
    assert own.with_second_tries(answerable).unasked.tolist() == [[False, again, unasked[2]]]
