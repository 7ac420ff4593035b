"""examples/agent-loop: every figure of money, against the provider's own bill."""

import pytest

from benchmarks.quality.conversations import simulation

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("turns", ["short", "long"])
def test_the_books_match_the_bill_on_new_conversations(tmp_path, turns):
    with simulation(tmp_path, turns, jobs=80) as world:
        world.day_zero()
        alone, served = world.alone(), world.served(is_blind=False)
    bill = served.agent["bill"]
    assert served.spend["total"] == pytest.approx(bill)
    assert served.spend["baseline"] == pytest.approx(alone["bill"], rel=0.1)
    assert served.promised == pytest.approx(bill, rel=0.15)  # so few jobs differ by up to a tenth
    assert bill < alone["bill"]
    assert served.agent["right"] > 0.98
