"""A few days of the simulation of months, in which the true answers are known."""

import pytest

from benchmarks.quality.months import Months

pytestmark = pytest.mark.slow


def test_no_refresh_makes_answers_worse_and_the_promises_hold(tmp_path):
    outcome = Months(tmp_path, has_labels=False, days=7, requests=350).run()
    assert min(outcome.changes, default=0) > -0.03
    assert all(sum(days) <= 1 for days in outcome.broken.values())
    assert ("small" in outcome.degraded, outcome.degraded[-1]) == (True, "")
    assert set(outcome.degraded) <= {"", "small", "medium"}
