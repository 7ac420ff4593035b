"""Fusing answers that have several parts."""

from itertools import product

import numpy as np
import pytest

from foe_service.bundle.dataset import Dataset, read_collected, usable
from foe_service.config.loader import config_of
from foe_service.data.sources import Source
from foe_service.training.targets import fit_task
from fuser.evidence import random_subsets
from fuser.fuser import Fuser
from fuser.network import one_thread_each
from fuser.scorers.simple import solo_qualities
from fuser.selection import SCORERS
from fuser.tasks.multilabel import best_set, jaccard
from tests.support import invoices, taggers

SETTINGS = {
    invoices: {"task": "extract", "schema": invoices.SCHEMA},
    taggers: {"task": "multilabel", "labels": taggers.LABELS},
}


def encoded(made_up, count):
    config = config_of(SETTINGS[made_up] | {"experts": dict.fromkeys("abc")})
    records = read_collected(Source.of(map(made_up.record, range(count))), config)
    rows = [usable(record, "abc") for record in records]
    task = fit_task(config, records[:300], rows[:300])
    return task, Dataset.encode(records, "abc", task).examples, rows


@pytest.fixture(scope="module", params=SETTINGS, ids=["extract", "multilabel"])
def split(request):
    task, examples, _ = encoded(request.param, 1300)
    return task, examples.take(slice(300)), examples.take(slice(300, None))


def fitted(task, known, name):
    with one_thread_each():
        scorer = SCORERS[name].fit(task, known, np.random.default_rng(0))
    some = known.evidence.take(slice(None), subsets_of(known))
    return Fuser(task, scorer, task.calibrate(scorer.scores(task, some), some, known.truth))


def subsets_of(examples):
    return random_subsets(examples.evidence.seen, np.random.default_rng(0), whole=0.5)


@pytest.mark.parametrize("name", ["vote", "parts"])
def test_fusing_by_part_beats_every_expert_and_knows_how_good_it_is(split, name):
    task, known, unseen = split
    fuser = fitted(task, known, name)
    quality = task.quality(fuser(unseen.evidence), unseen.truth).mean()
    assert (
        quality > solo_qualities(task, unseen).max() + 0.03
    )  # it leads by 0.08, give or take 0.01
    belief = fuser(unseen.evidence.take(slice(None), subsets_of(unseen)))
    claimed = task.confidence(belief).mean()
    assert claimed == pytest.approx(task.quality(belief, unseen.truth).mean(), abs=0.06)
    assert task.regret(belief, belief) == pytest.approx(0, abs=1e-5)
    assert (task.quality(belief, task.as_truth(belief))[task.confidence(belief) > 0] == 1).all()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["single", "agreement", "gate", "mlp", "neighbours"])
def test_the_other_fusers_work_too(split, name):
    task, known, unseen = split
    assert task.quality(fitted(task, known, name)(unseen.evidence), unseen.truth).mean() > 0.65


def test_a_hidden_expert_leaves_no_trace_in_the_slots():
    task, examples, rows = encoded(invoices, 60)
    hidden = examples.evidence.take(slice(None), np.array([[False, True, True]]))
    rows, inputs = [{1: row[1], 2: row[2]} for row in rows], [f"invoice {n}" for n in range(60)]
    never_asked = task.encode(rows, np.zeros((60, 0)), inputs)
    assert np.array_equal(hidden.support, never_asked.support)
    assert np.array_equal(hidden.features, never_asked.features)


def test_the_chosen_set_is_about_the_best_of_all_sets():
    sets = np.array(list(product([False, True], repeat=5)))
    probs = np.random.default_rng(0).random((200, 5)) ** 2
    chances = np.where(sets, probs[:, None], 1 - probs[:, None]).prod(2)
    best = (chances @ jaccard(sets[:, None], sets)).max(1)
    chosen = best_set(probs, chances[:, 0])
    assert (best - (chances * jaccard(chosen[:, None], sets)).sum(1)).mean() < 0.002
