"""One contract for every fuser, and how the default is chosen."""

import numpy as np
import pytest

from experts.core.types import Output
from fuser.evidence import random_subsets
from fuser.fuser import Fuser
from fuser.input_encoder import fit_input_encoder
from fuser.network import one_thread_each
from fuser.selection import SCORERS, choose_fuser
from fuser.tasks.base import Examples
from fuser.tasks.classification import ClassificationTask
from tests.support import crowd


def encode(rows, targets, labels, experts, input_features=None):
    task = ClassificationTask.fit(labels, rows, experts)
    evidence = task.encode(
        rows, np.zeros((len(rows), 0)) if input_features is None else input_features
    ).compact()
    return task, Examples(evidence, task.truth(targets), evidence.seen)


def choose(task, examples, name=None):
    with one_thread_each():
        return choose_fuser(task, examples, 0, name)[0]


@pytest.fixture(scope="module")
def gappy():
    """The crowd, with one output in five missing."""
    records = crowd.records(2600)
    rows = [
        {k: Output(**said) for k, said in enumerate(r["outputs"].values()) if (i + k) % 5}
        for i, r in enumerate(records)
    ]
    task, examples = encode(rows, [r["target"] for r in records], crowd.LABELS, 4)
    return task, examples.take(slice(600)), examples.take(slice(600, None))


@pytest.mark.parametrize("name", [name for name in SCORERS if name not in ("linear", "parts")])
def test_a_fuser_answers_from_any_subset_with_calibrated_confidence(gappy, name):
    task, known, unseen = gappy
    folds = choose(task, known, name).fusers
    fuser = Fuser(task, SCORERS[name].pooled([fold.scorer for fold in folds]), folds[0].calibration)
    asked = random_subsets(unseen.evidence.seen, np.random.default_rng(0), whole=0.5)
    belief = fuser(unseen.evidence.take(slice(None), asked))
    accuracy = task.quality(belief, unseen.truth).mean()
    assert belief.sum(1) == pytest.approx(1, abs=1e-5)
    assert accuracy > 0.76  # the cheap experts get 0.70
    assert belief.max(1).mean() == pytest.approx(accuracy, abs=0.06)


def test_where_only_one_expert_knows_anything_its_word_is_taken():
    rng = np.random.default_rng(0)
    truth = rng.integers(3, size=(300, 1))
    said = np.hstack(
        [np.where(rng.random((300, 1)) < 0.9, truth, 0), rng.integers(3, size=(300, 3))]
    )
    rows = [{k: Output(label=str(label)) for k, label in enumerate(row)} for row in said]
    task, examples = encode(rows, truth[:, 0].astype(str), ["0", "1", "2"], 4)
    belief = choose(task, examples).belief(np.arange(300), examples.asked)
    assert (belief.argmax(1) == said[:, 0]).mean() > 0.99


def keeps_the_input(telling, seed):
    rng = np.random.default_rng(seed)
    topics, truth = rng.integers(2, size=(2, 500))
    shown = topics if telling else rng.integers(2, size=500)
    inputs = [f"{['tax law', 'sea birds'][topic]} question {rng.integers(40)}" for topic in shown]
    said = np.where(np.arange(2) == topics[:, None], truth[:, None], rng.integers(2, size=(500, 2)))
    rows = [{k: Output(label=str(label)) for k, label in enumerate(row)} for row in said]
    _, features = fit_input_encoder(
        [(i, None) for i in inputs], 1.0 * (said == truth[:, None]), seed
    )
    task, examples = encode(rows, truth.astype(str), ["0", "1"], 2, features)
    return choose(task, examples).examples.evidence.input_features.size > 0


def test_an_input_that_tells_who_is_right_is_kept():
    assert keeps_the_input(telling=True, seed=0)  # its lead is over ten standard errors


@pytest.mark.slow
def test_an_input_that_tells_nothing_is_rarely_kept():
    # One draw in 30 keeps it, so this fails by chance less than once in 10,000 times.
    assert sum(keeps_the_input(telling=False, seed=seed) for seed in range(7)) <= 3


def test_lone_labels_and_partial_probabilities_keep_their_support_side_by_side():
    rows = [
        {0: Output(label="a"), 1: Output(probs={"c": 0.25, "a": 0.75})},
        {1: Output(probs={"a": 0.125, "b": 0.375, "c": 0.5})},
    ]
    support = encode(rows, ["a", "b"], ["a", "b", "c"], 2)[1].evidence.support
    assert support.tolist() == [[[1, 0, 0], [0.75, 0, 0.25]], [[0, 0, 0], [0.125, 0.375, 0.5]]]


def test_a_confidence_counts_by_its_rank_not_its_size():
    def ranks(scale):
        rows = [{0: Output(label="a", confidence=scale * c)} for c in (0.1, 0.2, 0.9)]
        return encode(rows, ["a"] * 3, ["a", "b"], 1)[1].evidence.signals[:, 0, 0]

    assert ranks(0.08).tolist() == ranks(100).tolist() == sorted(set(ranks(1).tolist()))
