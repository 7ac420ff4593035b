"""The plain ways to combine classifiers, which ask everyone and learn next to nothing.

FusionBench combines logits. Experts give probabilities, perhaps over only some labels, so those are
combined here; a label that an expert does not know gets 0 from it.
"""

import numpy as np

from fuser.arrays import Floats, Ints

EM_STEPS = 200


def ensembles(probs: Floats, weights: Floats) -> dict[str, Ints]:
    """Return each ensemble's label for each row, from [rows, experts, labels]."""
    return {
        "simple": probs.sum(1).argmax(1),
        "weighted": (weights @ probs).argmax(1),
        "max": probs.max(1).argmax(1),
    }


def mixture_weights(backing: Floats) -> Floats:
    """Fit the weights that make the truth likeliest, from its [rows, experts] probability."""
    weights = np.full(backing.shape[1], 1 / backing.shape[1])
    for _ in range(EM_STEPS):
        shares = (backing + 1e-6) * weights
        weights = (shares / shares.sum(1, keepdims=True)).mean(0)
    return weights
