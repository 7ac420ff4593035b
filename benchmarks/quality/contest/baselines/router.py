"""A router: one expert for each request, picked from the input alone."""

import numpy as np
from scipy.sparse import csr_matrix, hstack
from sklearn.feature_extraction.text import TfidfVectorizer

from benchmarks.quality.contest.methods import Method
from benchmarks.quality.contest.split import Split
from fuser.arrays import Bools, Floats, Ints, pick

PENALTIES = (1, 3, 10, 30, 100)
FOLDS = 5
MAX_STEPS = 100  # of conjugate gradients


def router(train: Split, test: Split) -> Method:
    """Ridge regression from an input's words and length to each expert's quality and cost.

    The penalty and the operating points are chosen from predictions made out of fold.
    """
    known, unseen = _features(train.inputs, test.inputs)
    firsts, weights = np.array(train.firsts), train.cost_weights()
    quality, cost = train.quality[:, firsts], train.cost[:, firsts]
    wanted = np.hstack([quality, cost])
    varies = np.ptp(wanted, axis=0) > 0

    def predict(rows: Bools | slice, penalty: float, features: csr_matrix) -> Floats:
        predicted = np.tile(wanted[0], (features.shape[0], 1))
        predicted[:, varies] = _ridge(known[rows], wanted[rows][:, varies], penalty, features)
        return predicted

    def out_of_fold(penalty: float) -> Floats:
        predicted = np.zeros(wanted.shape)
        for out in train.folds(FOLDS):
            predicted[out] = predict(~out, penalty, known[out])
        return predicted

    def choose(predicted: Floats, weight: float) -> Ints:
        qualities, costs = np.hsplit(predicted, 2)
        return (qualities - weight * np.maximum(costs, cost.min(0))).argmax(1)

    def worth(predicted: Floats) -> float:
        return sum(pick(quality - w * cost, choose(predicted, w)).mean() for w in weights[1:])

    tried = {penalty: out_of_fold(penalty) for penalty in PENALTIES}
    penalty = max(tried, key=lambda penalty: worth(tried[penalty]))
    predicted = predict(slice(None), penalty, unseen)
    routes = [(firsts[choose(tried[penalty], w)], firsts[choose(predicted, w)]) for w in weights]
    return Method.tuned(
        [*zip(firsts, firsts, strict=True), *routes],
        lambda columns: train.taking(columns[0]),
        lambda columns: test.taking(columns[1]),
    )


def _features(known: list[str], unseen: list[str]) -> list[csr_matrix]:
    distinct = list(dict.fromkeys(known))
    words = TfidfVectorizer(min_df=2, sublinear_tf=True, token_pattern=r"\w+|[^\w\s]").fit(distinct)
    usual = np.log1p([len(text) for text in distinct])

    def encode(texts: list[str]) -> csr_matrix:
        length = (np.log1p([len(text) for text in texts]) - usual.mean()) / (usual.std() + 1e-9)
        return hstack([words.transform(texts), length[:, None] / 2], format="csr")

    return [encode(known), encode(unseen)]


def _ridge(known: csr_matrix, wanted: Floats, penalty: float, unseen: csr_matrix) -> Floats:
    """Solves for all the columns at once, where scikit-learn's sparse solvers take them in turn."""
    centre, mean = np.asarray(known.mean(0)).ravel(), wanted.mean(0)
    residual = known.T @ (wanted - mean)
    solution, direction = np.zeros(residual.shape), residual.copy()
    size = (residual * residual).sum(0)
    enough = 1e-6 * size + 1e-18
    for _ in range(MAX_STEPS):
        if (size <= enough).all():
            break
        image = known.T @ (known @ direction - centre @ direction) + penalty * direction
        step = size / np.maximum((direction * image).sum(0), 1e-300)
        solution += step * direction
        residual -= step * image
        size, before = (residual * residual).sum(0), size
        direction = residual + size / np.maximum(before, 1e-300) * direction
    return unseen @ solution - centre @ solution + mean
