"""Stackers: a model of their own over every expert's output."""

import warnings

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV, ShuffleSplit
from sklearn.neural_network import MLPClassifier, MLPRegressor

from benchmarks.quality.contest.baselines.subsets import judged
from benchmarks.quality.contest.intervals import Result
from benchmarks.quality.contest.split import Split
from foe_service.bundle.bundle import Bundle
from fuser.arrays import Floats


def linear_stacker(bundle: Bundle, train: Split, test: Split) -> Result:
    """Logistic regression for labels, and ridge regression for numbers and texts' qualities."""
    if train.rows.examples.truth.dtype.kind == "f":
        return _stack(Ridge(), {"alpha": [1, 30, 1000, 30_000]}, bundle, train, test)
    return _stack(LogisticRegression(max_iter=300), {"C": [0.03, 0.3, 3, 30]}, bundle, train, test)


def published_mlp(bundle: Bundle, train: Split, test: Split) -> Result:
    """Trained on whole rows only, as in the paper, with its penalty tuned."""
    kind = MLPRegressor if train.rows.examples.truth.dtype.kind == "f" else MLPClassifier
    model = kind(
        hidden_layer_sizes=128, learning_rate_init=0.003, early_stopping=True, random_state=0
    )
    return _stack(model, {"alpha": [1e-4, 1e-2, 1e-1]}, bundle, train, test)


def _stacked(bundle: Bundle, split: Split) -> Floats:
    """Every expert's probabilities, and the rank of its confidence."""
    evidence = split.rows.examples.evidence
    stated = bundle.task.stated(evidence).reshape(len(split), -1)
    if evidence.answers_are_outputs:  # and how alike the texts are
        stated = np.hstack([stated, evidence.support.reshape(len(split), -1)])
    return np.hstack([stated, evidence.signals[:, :, 0]]).astype(np.float32)


def _stack(model, grid: dict, bundle: Bundle, train: Split, test: Split) -> Result:
    search = GridSearchCV(model, grid, cv=ShuffleSplit(1, test_size=0.25, random_state=0))
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        search.fit(_stacked(bundle, train), train.rows.examples.truth)
    answers = search.predict(_stacked(bundle, test))
    if answers.dtype.kind != "f":
        return judged(bundle, test, np.eye(test.rows.examples.evidence.width)[answers])
    if answers.ndim == 1:
        return judged(bundle, test, answers[:, None])
    return judged(bundle, test, np.where(test.usable, answers - answers.min(), -1))
