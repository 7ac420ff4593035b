"""Each baseline finds what it should where the answer is known, and pays for every call."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.sparse import random_array
from sklearn.linear_model import Ridge

from benchmarks.quality.contest.baselines import cascades, router, simple
from benchmarks.quality.contest.intervals import Bootstrap
from benchmarks.quality.contest.split import Split, in_every_order
from experts.core.calls import Call, samples_of
from foe_service.data.records import Record

ROWS = 400


def pool(seed: int) -> Split:
    """The cheap expert is right on three rows in four. The input and its token count tell which."""
    rng = np.random.default_rng(seed)
    easy, always = rng.permutation(ROWS) >= ROWS / 4, np.ones(ROWS, bool)
    quality = np.stack([easy, always], axis=1)
    return Split(
        [Call("cheap", 1), Call("dear", 1)],
        quality.astype(float),
        np.tile([1.0, 10.0], (ROWS, 1)),
        np.ones((ROWS, 2), bool),
        {
            "stated confidence": rng.random((ROWS, 2)),
            "token count": np.where(quality, 50.0, 900.0),
        },
        [f"{'add' if e else 'prove'} {i % 50} things" for i, e in enumerate(easy)],
        Bootstrap(list(range(ROWS)), resamples=0),
    )


def top(method) -> tuple[float, float]:
    return method.results[-1].quality[0], method.results[-1].cost[0]


def test_mixing_lies_on_the_line_between_two_experts():
    assert simple.best_single(pool(0)) == "dear"
    assert simple.mixing(pool(0), pool(1)).at_budget(5.5).quality[0] == pytest.approx(0.875)


def test_the_cascade_reads_the_signal_that_tells_and_pays_for_both_calls():
    assert cascades.choose_signals(pool(0)) == {0: ("token count", -1)}
    assert top(cascades.confidence_cascade(pool(0), pool(1))) == pytest.approx((1, 3.5))


def test_without_a_signal_the_cascade_moves_on_from_a_missing_answer():
    train, test = (replace(s, signals={}, usable=s.quality > 0) for s in (pool(0), pool(1)))
    assert top(cascades.confidence_cascade(train, test)) == pytest.approx((1, 3.5))


def test_the_router_pays_for_one_call():
    assert top(router.router(pool(0), pool(1))) == pytest.approx((1, 3.25))


@pytest.mark.parametrize("baseline", [simple.mixing, cascades.confidence_cascade, router.router])
def test_no_choice_reads_the_quality_of_a_test_row(baseline):
    inverted = replace(pool(1), quality=1 - pool(1).quality)
    one, other = (baseline(pool(0), test).results for test in (pool(1), inverted))
    assert [r.cost[0] for r in one] == [r.cost[0] for r in other]


def test_the_routers_solver_is_ridge_regression():
    rng = np.random.default_rng(0)
    known = random_array((120, 30), density=0.2, format="csr", rng=rng)
    wanted = np.hstack([rng.random((120, 2)), np.full((120, 1), 7.0)])
    expected = Ridge(1).fit(known.toarray(), wanted).predict(known.toarray())
    assert router._ridge(known, wanted, 1, known) == pytest.approx(expected, abs=1e-2)


def sampled() -> Split:
    """Answer 0 is right. The last row's first two samples gave nothing."""
    answers = np.array([[0, 0, 1], [1, 0, 0], [0, 1, 2], [9, 9, 0]])
    return Split(
        samples_of("one", 3),
        (answers == 0).astype(float),
        np.tile([1.0, 2.0, 4.0], (4, 1)),
        answers != 9,
        {},
        [""] * 4,
        Bootstrap(list("abcd"), resamples=0),
        answers,
    )


def test_a_majority_counts_usable_answers_and_a_tie_goes_to_the_first():
    assert top(simple.majority(sampled(), sampled())) == pytest.approx((1, 7))


def test_the_agreement_cascade_asks_a_third_only_where_two_differ():
    assert top(cascades.agreement_cascade(sampled(), sampled())) == pytest.approx((0.75, 6))


def test_each_sample_comes_first_in_turn():
    samples = [*samples_of("a", 3), Call("b", 1)]
    turned = in_every_order([Record("q", outputs={"a": 1, "a#2": 2, "a#3": 3, "b": 4})], samples)
    assert [list(r.outputs.values()) for r in turned] == [[1, 2, 3, 4], [2, 3, 1, 4], [3, 1, 2, 4]]
