"""The regression by which a request's words, and a reply's, forecast quality."""

from typing import Any

import numpy as np

from fuser.arrays import Floats, Ints

PENALTY = 3  # near the best on every recorded set, from 600 rows to 16,000
STRESS = 0.1  # how far a measure's penalty falls with the evidence for it


def out_of_fold_ridge(table: Any, wanted: Floats, folds: Ints) -> tuple[Floats, Floats]:
    """Regress `wanted`, [rows, targets], on a sparse table whose rows are of about unit length.

    Return the folds' mean weights, [measures, targets], and each row's forecast by the fold that
    left it out. A forecast is of the difference from the mean.
    """
    forecasts, weights = np.zeros(wanted.shape), np.zeros((table.shape[1], wanted.shape[1]))
    names, mean = np.unique(folds), table.mean(0)
    for fold in names:
        own, others = np.flatnonzero(folds == fold), np.flatnonzero(folds != fold)
        found = _ridge(table[others], wanted[others] - wanted[others].mean(0))
        forecasts[own] = table[own] @ found - mean @ found
        weights += found / len(names)
    return weights, forecasts


def _ridge(table: Any, wanted: Floats) -> Floats:
    """Return the weights for centred targets.

    A measure that goes with a target beyond all chance is penalised less. Or else the few words
    that mark a small domain would be lost among the thousands that mark nothing.
    """
    from scipy.sparse import diags_array
    from sklearn.linear_model import Ridge

    spread = ((table * table).sum(0) - table.sum(0) ** 2 / len(wanted)).clip(min=1e-9)
    squared_errors = (table.T @ wanted) ** 2 / spread[:, None] / (wanted.var(0) + 1e-12)
    by_chance = 2 * np.log(squared_errors.size)
    scale = np.sqrt(1 + STRESS * (squared_errors.max(1) - by_chance).clip(min=0))
    ridge = Ridge(PENALTY, solver="sparse_cg", tol=0.01).fit(table @ diags_array(scale), wanted)
    return np.atleast_2d(ridge.coef_).T * scale[:, None]
