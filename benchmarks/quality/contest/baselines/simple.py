"""The baselines that learn no more than whom to ask."""

from functools import partial

import numpy as np

from benchmarks.quality.contest.intervals import Result
from benchmarks.quality.contest.methods import Method
from benchmarks.quality.contest.split import Split


def best_single(train: Split) -> str:
    return max(train.experts, key=lambda name: train.quality[:, train.experts[name]].mean())


def mixing(train: Split, test: Split) -> Method:
    """Each request goes at random to one of the two experts that suit the budget best."""
    return Method.tuned(train.firsts, train.taking, test.taking)


def majority_of(split: Split, columns: list[int]) -> Result:
    """The commonest usable answer of these, and the earliest of those that tie."""
    votes = [sum(split.agree(one, other) for other in columns) for one in columns]
    return split.taking(np.array(columns)[np.argmax(votes, 0)], split.cost[:, columns].sum(1))


def majority(train: Split, test: Split) -> Method:
    """Self-consistency (Wang et al., 2023): one expert is asked n times, whatever it says."""
    settings = [own[:n] for own in train.experts.values() for n in range(1, len(own) + 1)]
    return Method.tuned(settings, partial(majority_of, train), partial(majority_of, test))
