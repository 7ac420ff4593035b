"""Five digit readers. Each sees a different part of the 8×8 image, or sees it spoilt.

The digits are those of E. Alpaydin and C. Kaynak (UCI, CC BY 4.0), as shipped with scikit-learn.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from sklearn.neighbors import KNeighborsClassifier
from threadpoolctl import threadpool_limits

Pixels = Any  # [images, 8, 8], from 0 to 16


@cache
def digits() -> list[Any]:
    """The specialists' images, everyone else's, and their two lists of labels.

    A fuser that learnt from the specialists' own images would trust them too much.
    """
    images, labels = load_digits(return_X_y=True)
    return train_test_split(images, labels, train_size=500, random_state=0, stratify=labels)


def specialist(model: Any, view: Callable[[Pixels], Pixels], knows: range = range(10)) -> Any:
    """A `python` expert: a list of inputs in, a list of outputs out."""

    def look(images: Any) -> Any:
        return view(np.reshape(images, (len(images), 8, 8))).reshape(len(images), -1) / 4

    images, _, labels, _ = digits()
    known = np.isin(labels, knows)
    with threadpool_limits(1):  # on so little data, threads only wait for each other
        model.fit(look(images[known]), labels[known])

    def predict(inputs: list[list[float]]) -> list[dict[str, Any]]:
        rows = model.predict_proba(look(inputs)).round(4)
        return [{"probs": dict(zip(model.classes_, row, strict=True))} for row in rows]

    return predict


def _linear() -> Any:
    return LogisticRegression(max_iter=500)


blurred = specialist(_linear(), lambda image: image.reshape(-1, 4, 2, 2, 4).mean((2, 4)))
top = specialist(_linear(), lambda image: image[:, :4])
bottom = specialist(_linear(), lambda image: image[:, 4:])
high_digits = specialist(_linear(), lambda image: image, knows=range(5, 10))
striped = specialist(KNeighborsClassifier(5, weights="distance"), lambda image: image[:, ::2])
