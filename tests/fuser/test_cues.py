import math
import random

import numpy as np
import pytest

from experts.core.types import Output
from fuser.tasks.replies import ReplyReader
from fuser.tasks.signals import CUES, Cues

GOOD = Output(text="Paris.", output_tokens=9)
QUALITIES = np.array([[1.0], [0.0]] * 50)


def fit(bad, independent=100):
    return Cues.fit([{0: GOOD}, {0: bad}] * 50, QUALITIES, independent)


DOUBTS = {
    "English": ("It is {}.", "I cannot be sure, but perhaps {}."),
    "German": ("Es ist {}.", "Ich weiß es nicht genau, vielleicht {}."),
    "Chinese": ("答案是{}。", "我不太确定也许是{}。"),
    "code": ("return solve({})", "raise NotImplementedError  # {}"),
}


def replies(forms, count, seed):
    rng = random.Random(seed)
    is_poor = [rng.random() < 0.3 for _ in range(count)]
    rows = [{0: Output(text=forms[poor].format(f"{rng.getrandbits(32):x}"))} for poor in is_poor]
    return rows, np.array([[rng.random() < (0.2 if poor else 0.9)] for poor in is_poor], float)


@pytest.mark.parametrize("language", DOUBTS)
def test_the_wording_of_a_poor_reply_is_learnt_in_any_language(language):
    cues = Cues.fit(*replies(DOUBTS[language], 200, seed=0), 200)
    good, poor = (cues.signals(0, Output(text=form.format("new")))[0] for form in DOUBTS[language])
    assert cues.names == ("wording",)
    assert good > poor + 1


@pytest.mark.parametrize("seed", range(5))
def test_wording_that_tells_nothing_is_not_read(seed):
    assert Cues.fit(*replies(("It is {}.",) * 2, 300, seed), 300) == Cues()


def test_the_cue_of_a_training_reply_does_not_give_its_quality_away():
    rows, qualities = replies(("It is {}.",) * 2, 600, seed=0)
    reader = ReplyReader.fit(rows, qualities)
    left_out = [reader(row[0]) for row in rows]
    as_new = [reader(Output(text=row[0].text)) for row in rows]
    assert np.corrcoef(qualities[:, 0], left_out)[0, 1] < 0.15
    assert np.corrcoef(qualities[:, 0], as_new)[0, 1] > 0.4


def test_what_is_not_reported_gives_no_cue():
    assert [read(Output(label="a")) for read in CUES.values()] == [None, False]
    assert CUES["tokens"](GOOD) == pytest.approx(math.log(10))


@pytest.mark.parametrize(
    ("name", "bad"),
    [
        ("tokens", Output(text="Paris.", output_tokens=900)),
        ("truncated", Output(text="Paris.", output_tokens=9, truncated=True)),
    ],
)
def test_only_a_cue_that_tells_good_from_bad_is_kept_as_a_standard_score(name, bad):
    cues = fit(bad)
    assert (cues.names, cues.width) == ((name,), 1)
    assert cues.signals(0, GOOD) + cues.signals(0, bad) == pytest.approx([-1, 1], abs=0.01)


def test_an_output_without_the_cue_counts_as_usual():
    assert fit(Output(text="Paris.", output_tokens=900)).signals(0, Output(text="Rome.")) == [0]


def test_repeated_rows_are_no_evidence():
    """A perfect correlation over n rows is the root of n standard errors."""
    bad = Output(text="Paris.", output_tokens=900)
    assert (fit(bad, independent=8).names, fit(bad, independent=10).names) == ((), ("tokens",))
