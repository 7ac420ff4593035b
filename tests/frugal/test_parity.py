import numpy as np
import pytest

from frugal.parity import Parity


@pytest.mark.parametrize(("rows", "labels"), [(100, 10), (1000, 30), (20_000, 100)])
@pytest.mark.parametrize(("wins", "losses"), [(0, 0.012), (0.02, 0.032), (0.1, 0.112)])
def test_a_policy_that_is_over_a_point_behind_is_seldom_sure_to_be_level(
    rows, labels, wins, losses
):
    rng, estimates = np.random.default_rng(0), []
    for _ in range(500):
        leads = rng.choice([1, -1, 0], rows, p=[wins, losses, 1 - wins - losses])
        disputed = leads[leads != 0].tolist()
        estimates.append(Parity.of(len(disputed), rows - len(disputed), disputed[:labels]))
    assert np.mean([estimate.sureness >= 0.95 for estimate in estimates]) <= 0.06
    covered = [abs(e.difference - (wins - losses)) <= 1.96 * e.error for e in estimates]
    assert np.mean(covered) >= 0.88


def test_agreeing_on_every_row_is_enough_only_with_many_rows():
    assert Parity.of(0, 30, []).sureness < 0.8 < 0.99 < Parity.of(0, 500, []).sureness
