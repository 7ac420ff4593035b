import math

import numpy as np
import pytest

from experts.core.types import Output
from fuser.tasks.signals import CUES, Cues

GOOD = Output(text="Paris.", output_tokens=9)
QUALITIES = np.array([[1.0], [0.0]] * 50)


def fit(bad, independent=100):
    return Cues.fit([{0: GOOD}, {0: bad}] * 50, QUALITIES, independent)


@pytest.mark.parametrize(
    ("text", "hedges"),
    [
        ("I don\u2019t know.", True),
        ("I'M SORRY, no.", True),
        ("It is probably Paris.", True),
        ("Paris.", False),
        ("An unlikely hero: Frodo.", False),
        ("The delhi think tank.", False),
        ("Paris. " * 100 + "I think.", False),
    ],
)
def test_hedging_is_read_from_the_start_of_a_text(text, hedges):
    assert CUES["hedging"](Output(text=text)) is hedges


def test_what_is_not_reported_gives_no_cue():
    assert [read(Output(label="a")) for read in CUES.values()] == [None, None, False]
    assert CUES["tokens"](GOOD) == pytest.approx(math.log(10))


@pytest.mark.parametrize(
    ("name", "bad"),
    [
        ("tokens", Output(text="Rome.", output_tokens=900)),
        ("hedging", Output(text="Possibly Rome.", output_tokens=9)),
        ("truncated", Output(text="Ro", output_tokens=9, truncated=True)),
    ],
)
def test_only_a_cue_that_tells_good_from_bad_is_kept_as_a_standard_score(name, bad):
    cues = fit(bad)
    assert (cues.names, cues.width) == ((name,), 1)
    assert cues.signals(0, GOOD) + cues.signals(0, bad) == pytest.approx([-1, 1], abs=0.01)


def test_an_output_without_the_cue_counts_as_usual():
    assert fit(Output(text="Rome.", output_tokens=900)).signals(0, Output(text="Rome.")) == [0]


def test_repeated_rows_are_no_evidence():
    """A perfect correlation over n rows is the root of n standard errors."""
    bad = Output(text="Rome.", output_tokens=900)
    assert (fit(bad, independent=8).names, fit(bad, independent=10).names) == ((), ("tokens",))
