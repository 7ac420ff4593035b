"""The compiled loops, against the plain arithmetic that they stand for."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from fuser.evidence import Evidence
from fuser.network import Network
from fuser.roster import Roster
from fuser.scorers.neural import Agreement, Gate

seeds = st.integers(0, 2**32)


@given(seeds, st.integers(1, 40), st.floats(0, 1))
def test_a_request_gets_the_forward_pass_that_training_has_in_any_batch(seed, width, density):
    rng = np.random.default_rng(seed)
    shapes = (width, 13), 13, (13, 5), 5
    network = Network(*(rng.normal(size=shape).astype("f4") for shape in shapes))
    inputs = rng.normal(size=(6, width)) * (rng.random((6, width)) < density)
    assert_allclose(network(inputs), network(inputs.astype("f4")), atol=1e-4)
    assert np.array_equal(network(inputs), [network(row[None])[0] for row in inputs])
    with pytest.raises(ValueError, match="do not fit"):
        network(np.zeros((1, width + 1)))


@given(seeds, st.sampled_from([(), (2, 1, 3)]), st.sampled_from([Agreement, Gate]))
def test_a_scorer_combines_arrays_as_it_does_the_tensors_that_it_learnt_on(seed, samples, scorer):
    rng, roster = np.random.default_rng(seed), Roster(samples)
    outputs = rng.normal(size=(4, roster.distinct(6) + 5 * (scorer is Gate)))
    basis = rng.normal(size=(4, 6, 5))
    learnt = scorer.combine(torch.from_numpy(outputs), torch.from_numpy(basis), roster)
    assert_allclose(scorer.combine(outputs, basis, roster), learnt.numpy())


def test_features_are_in_the_order_that_released_networks_read_them():
    # One expert with two samples that differ, one unasked, and one that was cut off.
    seen, roster = np.array([[True, True, False, False]]), Roster((2, 1, 1), ((), (), (9,)))
    answers, weights = np.array([[[1, 1], [0, 1], [0, 0], [0, 0]]]), np.zeros((1, 4, 2))
    weights[0, :2] = [1, 1], [0.75, 0.25]
    signals, cut = np.array([[[10 / 3], [0], [0], [0]]]), np.array([[False, False, False, True]])
    evidence = Evidence(seen, answers, weights, signals, np.array([[7.0]]), 2, False, roster, cut)
    assert_allclose(evidence.votes, [[0.75, 2.25]])
    first = np.array([2, 10 / 3, 0.75 + 0.375, 1.25, 10 / 3]) / np.sqrt(2)
    blocks = [number for own in first for number in (own, 0, 0)]
    expected = [*blocks, 0, 0, 1, np.log(3.25), np.log(1.75), 0.75, 7]
    assert_allclose(evidence.features, [expected], atol=1e-5)


def test_an_answer_out_of_range_is_an_error_and_no_wrong_number():
    one = np.ones((1, 1, 1))
    evidence = Evidence(np.ones((1, 1), bool), 5 * one.astype(int), one, one, np.zeros((1, 0)), 2)
    with pytest.raises(IndexError):
        _ = evidence.votes


def test_it_runs_where_no_cache_can_be_written():
    script = "from fuser.evidence import *; print(any_in_row(np.eye(2, 1, dtype=bool)))"
    nowhere = {"NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator"}
    env = os.environ | nowhere | {"NUMBA_CACHE_DIR": f"{os.devnull}/cache"}
    ran = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True)
    assert (ran.stdout, ran.stderr) == ("[ True False]\n", "")
