"""The arithmetic of a belief that is a probability for each label, [rows, labels]."""

import numpy as np

from fuser.arrays import Bools, Floats
from fuser.compiled import compiled


@compiled
def softmax(scores: Floats, seen: Bools, sharpness: float, power: float) -> Floats:
    """Of the scores times `sharpness`, and times the number of outputs to that `power`."""
    belief = np.empty_like(scores)
    for row, own in enumerate(belief):
        factor, best = sharpness * max(seen[row].sum(), 1) ** power, scores[row].max()
        for label, score in enumerate(scores[row]):
            own[label] = np.exp((score - best) * factor)
        total = own.sum()
        for label in range(len(own)):
            own[label] /= total
    return belief


@compiled
def expected_loss(belief: Floats) -> Floats:
    """[rows]: the mean of the error rate and the Brier score, if the belief is right."""
    losses = np.empty(len(belief), belief.dtype)
    for row, own in enumerate(belief):
        squares = 0.0
        for probability in own:
            squares += probability * probability
        losses[row] = 1 - (squares + own.max()) / 2
    return losses


@compiled
def sureness(belief: Floats) -> Floats:
    """[rows, 4]: how far the two likeliest answers are from certain, on two scales."""
    features = np.empty((len(belief), 4), belief.dtype)
    for row, own in enumerate(belief):
        second = first = 0.0
        for probability in own:
            second, first = max(second, min(first, probability)), max(first, probability)
        for place, short in enumerate((1.001 - second, 1.001 - first)):
            features[row, place], features[row, 2 + place] = np.log(short) / 2 + 1, 4 * short - 2
    return features


@compiled
def summary(belief: Floats) -> Floats:
    """[rows, 2 × labels + 4]: the probabilities, their roots, and the `sureness`."""
    rows, labels = belief.shape
    features = np.empty((rows, 2 * labels + 4), belief.dtype)
    for row, sure in enumerate(sureness(belief)):
        for label, probability in enumerate(belief[row]):
            features[row, label] = 2 * probability
            features[row, labels + label] = 2 * np.sqrt(probability)
        for place, value in enumerate(sure):
            features[row, 2 * labels + place] = value
    return features
