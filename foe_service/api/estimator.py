"""Fusion of Experts as a scikit-learn classifier, for outputs that are at hand as arrays."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, check_is_fitted, column_or_1d

from foe_service.api.model import Model
from foe_service.bundle.dataset import read_collected
from foe_service.config.loader import config_of
from foe_service.core.errors import InputError
from foe_service.core.prediction import Prediction
from foe_service.data.sources import Source
from foe_service.training.pipeline import train
from fuser.arrays import Array, Bools, Floats

SUM_WITHIN = 0.05  # leaves room for rounded probabilities


class FusionClassifier(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """X holds each expert's probabilities: [rows, experts, classes], or those side by side.

    Classes are in the order of `classes`, or else sorted, as from `predict_proba`. An expert whose
    probabilities are all NaN was not asked. With no `budget` or `max_cost`, all the rest are used.
    """

    def __init__(
        self,
        *,
        costs: Sequence[float] | None = None,
        budget: float | None = None,
        max_cost: float | None = None,
        classes: Sequence[Any] | None = None,
        fuser: str | None = None,
        random_state: int = 0,
    ) -> None:
        self.costs = costs
        self.budget = budget
        self.max_cost = max_cost
        self.classes = classes
        self.fuser = fuser
        self.random_state = random_state

    def fit(self, X: Any, y: Any) -> Self:
        check_classification_targets(y := column_or_1d(y))
        self.classes_ = np.unique(y) if self.classes is None else np.asarray(self.classes)
        probs = self._probabilities(X)
        costs = np.ones(probs.shape[1]) if self.costs is None else self.costs
        if (len(y), len(costs)) != probs.shape[:2]:
            raise InputError(
                f"X has {len(probs)} rows and {probs.shape[1]} experts, for {len(y)} targets and "
                f"{len(costs)} `costs`"
            )
        places = {label: i for i, label in enumerate(self.classes_.tolist())}
        for label in set(y.tolist()) - places.keys():
            raise InputError(f"y holds {label!r}, which is not in `classes`")
        experts = {str(k): {"cost": {"per_call": cost}} for k, cost in enumerate(costs)}
        config = config_of(
            {
                "task": "classify",
                "labels": [*places.values()],
                "read_input": False,
                "experts": experts,
            }
        )
        pairs = zip(_rows(probs), y.tolist(), strict=True)
        rows = Source.of(row | {"target": places[label]} for row, label in pairs)
        self._bundle = train(
            config, read_collected(rows, config), self.fuser, None, self.random_state
        ).bundle
        self.n_features_in_ = probs[0].size
        return self

    def predict(self, X: Any) -> Array:
        best = self.predict_proba(X).argmax(1)
        return self.classes_[best]

    def predict_proba(self, X: Any) -> Floats:
        given = [prediction.probs or {} for prediction in self._predict(X)]
        probs = np.array([[p.get(str(i), 0) for i in range(len(self.classes_))] for p in given])
        if not (totals := probs.sum(1, keepdims=True)).all():
            raise InputError(f"row {totals.argmin()} of X has no expert that the policy affords")
        return probs / totals

    def queried(self, X: Any) -> Bools:
        """[rows, experts]: whom the planner asks. No other's probabilities touch the prediction."""
        asked = [prediction.queried for prediction in self._predict(X)]
        return np.array([[name in row for name in self._bundle.names] for row in asked])

    def _predict(self, X: Any) -> Iterator[Prediction]:
        check_is_fitted(self, "n_features_in_")
        if (probs := self._probabilities(X)).shape[1] != len(self._bundle.names):
            raise InputError(
                f"X has {probs.shape[1]} experts, and fit saw {len(self._bundle.names)}"
            )
        return Model(self._bundle, None).predict_records(
            _rows(probs),
            steer=False,  # in scikit-learn, a row's prediction does not depend on the others
            budget=self.budget,
            max_cost=self.max_cost,
            all=self.budget is None,
        )

    def _probabilities(self, X: Any) -> Floats:
        """[rows, experts, classes]"""
        X, classes = (
            check_array(X, allow_nd=True, ensure_all_finite="allow-nan"),
            len(self.classes_),
        )
        if X.shape[2:] != (classes,) and (X.ndim > 2 or X.shape[1] % classes):
            raise InputError(
                f"X has the shape {X.shape}, which is not {classes} probabilities for each expert; "
                "if y lacks some classes, list them all in `classes`"
            )
        probs = X.reshape(len(X), -1, classes).astype(float)
        sound = (abs(probs.sum(2) - 1) <= SUM_WITHIN) & (probs >= 0).all(2)
        for row, expert in np.argwhere(~sound & ~np.isnan(probs).all(2))[:1]:
            raise InputError(
                f"in row {row} of X, the {classes} numbers of expert {expert} are neither "
                "probabilities that sum to 1 nor all NaN"
            )
        return probs.clip(max=1)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.three_d_array = True
        return tags


def _rows(probs: Floats) -> Iterator[dict[str, Any]]:
    for row in probs:
        said = (k for k, asked in enumerate(~np.isnan(row[:, 0])) if asked)
        outputs = {str(k): {"probs": dict(enumerate(row[k].tolist()))} for k in said}
        # A budget's draw is seeded by the input, so a row fares the same wherever it stands.
        yield {"input": hashlib.sha256(row.tobytes()).hexdigest(), "outputs": outputs}
