import math

import numpy as np
import pytest

from frugal.min_accuracy import certify
from frugal.tolerance import RISK


def rows(rng, count, overconfidence):
    confidence = rng.uniform(0.5, 1, count)
    return confidence, rng.random(count) < confidence - overconfidence


@pytest.mark.parametrize(("held_out", "overconfidence"), [(100, 0), (1000, 0), (1000, 0.1)])
def test_a_certified_accuracy_is_broken_no_more_often_than_the_risk(held_out, overconfidence):
    rng, thresholds = np.random.default_rng(0), []
    for _ in range(400):
        known = rows(rng, 500, 0)  # training's figures are no part of the proof, and may mislead
        thresholds.append(certify(known, rows(rng, held_out, overconfidence), 0.8, RISK).threshold)
    certified = np.array([t for t in thresholds if t < math.inf])
    accuracy = (certified.clip(min=0.5) + 1) / 2 - overconfidence
    assert len(certified) > 100
    assert np.count_nonzero(accuracy < 0.8) <= 400 * RISK + 3 * math.sqrt(400 * RISK)


def test_as_many_rows_as_it_asks_for_mostly_do():
    rng = np.random.default_rng(0)
    known = rows(rng, 5000, 0)
    needed = certify(known, rows(rng, 0, 0), 0.9, RISK).rows_needed
    found = [certify(known, rows(rng, needed, 0), 0.9, RISK).threshold for _ in range(200)]
    assert 0.55 < np.isfinite(found).mean() < 0.98


def test_no_number_of_rows_reaches_what_the_surest_answers_lack():
    rng = np.random.default_rng(0)
    found = certify(rows(rng, 3000, 0.3), rows(rng, 3000, 0.3), 0.9, RISK)
    assert (found.threshold, found.rows_needed) == (math.inf, None)
