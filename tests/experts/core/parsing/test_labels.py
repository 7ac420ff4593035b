import pytest

from experts.core.errors import SetupError
from experts.core.parsing.labels import Labels
from experts.core.types import Output

SENTIMENT = ["negative", "neutral", "positive"]


@pytest.mark.parametrize(
    ("labels", "given", "meant"),
    [
        (SENTIMENT, " Positive", "positive"),
        (["0", "1"], "1.0", "1"),
        (["café", "bar"], "cafe\u0301", "café"),
        (["us", "US"], "US", "US"),
    ],
)
def test_spelling_does_not_matter(labels, given, meant):
    assert Labels(labels).match(given) == meant


def test_a_spelling_that_fits_two_labels_is_not_guessed():
    with pytest.raises(SetupError, match="'Us'"):
        Labels(["us", "US"]).match("Us")


def test_classes_that_map_to_one_label_are_summed():
    labels = Labels(SENTIMENT, {"1 star": "negative", "2 stars": "negative", "5 stars": "positive"})
    aligned = labels.align(Output(probs={"5 stars": 0.25, "1 star": 0.5, "2 stars": 0.25}))
    assert aligned.probs == {"negative": 0.75, "positive": 0.25}


def test_the_map_wins_over_a_label_of_the_same_name():
    labels = Labels(["1", "2"], {"0": "1", "1": "2"})
    aligned = labels.align(Output(label="1", probs={"0": 0.2, "1": 0.8}))
    assert aligned == Output(label="2", probs={"1": 0.2, "2": 0.8})


def test_an_expert_may_know_only_some_classes():
    output = Output(probs={"positive": 0.9, "negative": 0.1})
    assert Labels(SENTIMENT).align(output) == output


@pytest.mark.parametrize("output", [Output(label="LABEL_2"), Output(probs={"LABEL_2": 1})])
def test_an_unmapped_label_is_named(output):
    with pytest.raises(SetupError, match=r"'LABEL_2'.*label_map"):
        Labels(SENTIMENT, {"LABEL_0": "negative"}).align(output)
