"""Counting the votes in `Evidence`, and the features that follow from the count."""

import numpy as np

from fuser.arrays import Bools, Floats, Ints
from fuser.compiled import compiled

NO_CAPS = np.zeros((0, 0), bool)  # in place of who was cut off, where nobody can be
NO_VOTES = 1e-6  # added to a total, so that it is never zero

Tally = tuple[Floats, Floats, Floats, Floats]  # the support, votes, shares and features


@compiled
def any_in_row(seen: Bools) -> Bools:
    found = np.empty(len(seen), np.bool_)
    for row in range(len(seen)):
        found[row] = seen[row].any()
    return found


@compiled
def count_votes(
    seen: Bools,
    answers: Ints,
    weights: Floats,
    signals: Floats,
    cut: Bools,
    owners: Ints,
    input_features: Floats,
    width: int,
) -> Tally:
    rows, columns, top = answers.shape
    support = np.zeros((rows, columns, width), weights.dtype)
    votes, shares = np.zeros((rows, width), weights.dtype), np.zeros((rows, width), weights.dtype)
    for row in range(rows):
        for column in range(columns):
            for place in range(top if seen[row, column] else 0):
                answer, weight = answers[row, column, place], weights[row, column, place]
                added = weight - support[row, column, answer]  # nothing, for a repeat
                votes[row, answer] += added * (1 + 0.3 * signals[row, column, 0])
                support[row, column, answer] = weight
        total = votes[row].sum() + NO_VOTES
        for answer in range(width):
            shares[row, answer] = votes[row, answer] / total
    owners = owners if len(owners) else np.arange(columns)
    features = _features(seen, signals, cut, owners, support, votes, shares, input_features)
    return support, votes, shares, features


@compiled
def _features(
    seen: Bools,
    signals: Floats,
    cut: Bools,
    owners: Ints,
    support: Floats,
    votes: Floats,
    shares: Floats,
    input_features: Floats,
) -> Floats:
    """A block for each thing known of the experts, three numbers on the lead, and the input's.

    An expert's entry is the sum over its samples, divided by the root of their number.
    """
    (rows, columns, kinds), experts = signals.shape, owners[-1] + 1
    agrees = experts * (1 + kinds)  # where each block starts
    backs, backs_surely, was_cut = agrees + experts, agrees + 2 * experts, agrees + 3 * experts
    end = was_cut + (experts if cut.shape[1] else 0)
    features = np.zeros((rows, end + 3 + input_features.shape[1]), support.dtype)
    for row in range(rows):
        own, leader, samples = features[row], votes[row].argmax(), np.zeros(experts)
        for column in range(columns):
            samples[owners[column]] += seen[row, column]
        for column, expert in enumerate(owners):
            part = 1 / np.sqrt(samples[expert]) if samples[expert] > 1 else 1.0
            if cut.shape[1]:
                own[was_cut + expert] += part * cut[row, column]
            if not seen[row, column]:
                continue
            own[expert] += part
            for kind in range(kinds):
                own[experts + expert * kinds + kind] += part * signals[row, column, kind]
            for answer in range(shares.shape[1]):
                own[agrees + expert] += part * support[row, column, answer] * shares[row, answer]
            backing = part * support[row, column, leader]
            own[backs + expert] += backing
            own[backs_surely + expert] += backing * signals[row, column, 0]
        lead, total = votes[row, leader], votes[row].sum() + NO_VOTES
        own[end], own[end + 1], own[end + 2] = np.log1p(lead), np.log1p(total - lead), lead / total
        for place, value in enumerate(input_features[row]):
            own[end + 3 + place] = value
    return features
