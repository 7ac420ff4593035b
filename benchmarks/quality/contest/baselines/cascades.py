"""Cascades: ask in turn, and stop at an answer that seems sure."""

from functools import partial
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy.stats import rankdata

from benchmarks.quality.contest.intervals import Result
from benchmarks.quality.contest.methods import Method
from benchmarks.quality.contest.split import Split
from fuser.arrays import Bools, Floats, Ints, pick

LENGTHS = (1, 2, 3, 4, 8)  # the most stages that a cascade may have; cross-validation picks one
FOLDS = 3
THRESHOLDS = 100  # tried for each expert, at even steps of its ranks
UNUSABLE = -1e300  # the confidence of an output that has no answer in it


class Stage(NamedTuple):
    """An expert, and the least confidence at which its answer is taken."""

    column: int
    threshold: float = -np.inf


def choose_signals(train: Split) -> dict[int, tuple[str, float]]:
    """For each expert, the signal whose rank best tells its quality on train, and its sign."""
    chosen = {}
    for column in train.firsts:
        fits = {}
        for name, table in train.signals.items():
            known = np.isfinite(table[:, column]) & train.usable[:, column]
            ranks, quality = rankdata(table[known, column]), train.quality[known, column]
            if known.any() and ranks.std() > 0 and quality.std() > 0:
                fits[name] = np.corrcoef(ranks, quality)[0, 1]
        if fits:
            name = max(fits, key=lambda name: abs(fits[name]))
            chosen[column] = name, np.sign(fits[name])
    return chosen


def confidence_cascade(train: Split, test: Split) -> Method:
    """As in FrugalGPT (Chen et al., 2023), but on what the reply reports, with no scoring model.

    An expert with no signal is passed over only when it gives no usable answer.
    """
    signals, weights = choose_signals(train), train.cost_weights()
    known, unseen = _confidence(train, signals), _confidence(test, signals)

    worth = np.zeros(len(LENGTHS))
    for left_out in train.folds(FOLDS):
        search = _Search(train, known, ~left_out)
        for weight in weights[1:]:
            for i, stages in enumerate(search.best(weight)):
                columns, cost = _run(train, known, stages)
                worth[i] += (pick(train.quality, columns) - weight * cost)[left_out].sum()

    search = _Search(train, known, np.ones(len(train), bool))
    cascades = [search.best(weight)[worth.argmax()] for weight in weights]
    return Method.tuned(
        dict.fromkeys([*((Stage(column),) for column in train.firsts), *cascades]),
        lambda stages: train.taking(*_run(train, known, stages)),
        lambda stages: test.taking(*_run(test, unseen, stages)),
    )


def _confidence(split: Split, signals: dict[int, tuple[str, float]]) -> Floats:
    confidence = np.zeros(split.usable.shape)
    for column, (name, sign) in signals.items():
        confidence[:, column] = np.nan_to_num(sign * split.signals[name][:, column], nan=UNUSABLE)
    return np.where(split.usable, confidence, UNUSABLE)


def _run(split: Split, confidence: Floats, stages: tuple[Stage, ...]) -> tuple[Ints, Floats]:
    """Whose answer each row gets, and what all its calls cost."""
    columns, cost = np.zeros(len(split), int), np.zeros(len(split))
    for column, threshold in reversed(stages):
        sure = confidence[:, column] >= threshold
        columns, cost = np.where(sure, column, columns), split.cost[:, column] + ~sure * cost
    return columns, cost


class _Search:
    """Grows cascades from the last stage, each time putting in front the stage that gains most."""

    def __init__(self, split: Split, confidence: Floats, rows: Bools) -> None:
        self._columns = split.firsts
        self._quality, self._cost, confidence = (
            table[rows][:, self._columns].T.copy()
            for table in (split.quality, split.cost, confidence)
        )
        # The lowest two thresholds take every output, and every usable one.
        levels, usable = np.linspace(0, 1, THRESHOLDS - 2), np.maximum(confidence, UNUSABLE / 2)
        ranked = np.quantile(usable, levels, axis=1, method="nearest").T
        self._thresholds = np.hstack([np.tile([UNUSABLE, UNUSABLE / 2], (len(ranked), 1)), ranked])
        # [experts, rows]: the highest threshold that each output reaches.
        pairs = zip(self._thresholds, confidence, strict=True)
        self._reached = np.stack([np.searchsorted(t, c, "right") - 1 for t, c in pairs])
        self._kept = np.stack([self._above(*pair) for pair in enumerate(self._quality)])

    def _above(self, expert: int, values: Floats) -> Floats:
        """[thresholds]: the sum of `values` over the rows where this expert reaches each."""
        return np.bincount(self._reached[expert], values, THRESHOLDS)[::-1].cumsum()[::-1]

    def best(self, weight: float) -> list[tuple[Stage, ...]]:
        """The best cascade of at most each of the LENGTHS."""
        grown = [each for last in range(len(self._columns)) for each in self._grow(last, weight)]
        return [
            max((each for each in grown if len(each[1]) <= length), key=lambda each: each[0])[1]
            for length in LENGTHS
        ]

    def _grow(self, last: int, weight: float) -> list[tuple[float, tuple[Stage, ...]]]:
        worth = self._quality[last] - weight * self._cost[last]
        used, stages = [last], (Stage(self._columns[last]),)
        grown, fees = [(worth.sum(), stages)], weight * self._cost.sum(1, keepdims=True)
        while len(stages) < max(LENGTHS):
            given_up = np.stack([self._above(k, worth) for k in range(len(self._columns))])
            gains = self._kept - given_up - fees
            gains[used] = -np.inf
            expert, level = np.unravel_index(gains.argmax(), gains.shape)
            if gains[expert, level] <= 0:
                break
            taken = np.where(self._reached[expert] >= level, self._quality[expert], worth)
            worth = taken - weight * self._cost[expert]
            used.append(expert)
            stages = (Stage(self._columns[expert], self._thresholds[expert, level]), *stages)
            grown.append((worth.sum(), stages))
        return grown


def agreement_cascade(train: Split, test: Split) -> Method:
    """Ask two, and a third if they differ. All three may be samples of one expert."""

    def run(split: Split, columns: tuple[int, ...]) -> Result:
        if len(columns) == 1:
            return split.taking(columns[0])
        one, other, third = columns
        agree, cost = split.agree(one, other), split.cost
        paid = cost[:, one] + cost[:, other] + ~agree * cost[:, third]
        return split.taking(np.where(agree, one, third), paid)

    def in_order(columns: tuple[int, ...]) -> bool:
        return all(k in train.firsts or k - 1 in columns[:i] for i, k in enumerate(columns))

    columns = range(len(train.samples))
    triples = ((*pair, k) for pair in combinations(columns, 2) for k in columns if k not in pair)
    settings = [*((column,) for column in train.firsts), *filter(in_order, triples)]
    return Method.tuned(settings, partial(run, train), partial(run, test))
