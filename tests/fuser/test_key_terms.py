import math

import numpy as np
import pytest

from fuser.tasks.similarity import BUCKETS, KeyTerms, cosine

EVEN = KeyTerms(np.ones(BUCKETS))  # every word is as rare as any other


def ratio(text, terms=EVEN):
    """The weight of the second of two words, over that of the first."""
    first, second = terms.of([text], "")[0].values()
    return second / first


@pytest.mark.parametrize(
    ("text", "expected"),
    [("red fox", 0.8), ("red red RED fox", 0.8), ("red **fox**", 0.8 * 4), ("in 1969", 0.8 * 5)],
)
def test_early_words_bold_words_and_numbers_weigh_more(text, expected):
    assert ratio(text) == pytest.approx(expected)


def test_a_word_counts_once_for_each_row_and_a_new_one_as_if_seen_three_times():
    terms = KeyTerms.fit([["the the", "The"]] * 8 + [["the fox"]])
    assert ratio("the fox", terms) == ratio("the owl", terms)
    assert ratio("the fox", terms) == pytest.approx(0.8 * math.log(12 / 3) / math.log(12 / 9))


def test_texts_agree_by_what_they_add_to_the_question():
    texts = ["The capital of Peru is Lima.", "lima", "The capital of Peru is Cusco.", "Lima, Cusco"]
    lima, *others = EVEN.of(texts, "What is the capital of Peru?")
    assert [cosine(lima, other) for other in others] == pytest.approx(
        [1, 0, 1 / math.hypot(1, 0.8)]
    )


def test_a_text_that_adds_nothing_agrees_with_nothing():
    terms = KeyTerms.fit([[""], []])
    assert terms.of(["", "?!", "Peru"], "Peru?") == [{}, {}, {}]
    assert cosine({}, {}) == 0
