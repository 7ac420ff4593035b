"""What people would use instead, each tuned on all of `train`."""

import warnings
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV, ShuffleSplit, cross_val_predict
from sklearn.neural_network import MLPClassifier, MLPRegressor

from benchmarks.quality.methods import Method, Result, quality
from benchmarks.sets import priced
from experts.core.inputs import text_of
from foe_service.bundle.bundle import Bundle
from foe_service.data.records import Record
from fuser.arrays import Floats
from fuser.fuser import CrossFit

LONGEST_CASCADE = 8
BEAM = 3


@dataclass
class Split:
    """The rows of one split, as the baselines read them."""

    bundle: Bundle
    records: list[Record]

    def __post_init__(self) -> None:
        rows, task = priced(self.bundle, self.records), self.bundle.task
        self.evidence, self.truth = rows.examples.evidence, rows.examples.truth
        self.cost = rows.charge * rows.examples.asked
        beliefs = (task.alone(self.evidence, k) for k in range(self.evidence.experts))
        self.quality = np.stack(
            [quality(self.bundle, belief, self.truth) for belief in beliefs], axis=1
        )
        self.confidence = np.where(self.evidence.seen, self.evidence.signals[:, :, 0], -9)

    @cached_property
    def stacked(self) -> Floats:
        """Every expert's probabilities, and the rank of its confidence."""
        stated = self.bundle.task.stated(self.evidence).reshape(len(self.truth), -1)
        if self.evidence.answers_are_outputs:  # and how alike the texts are
            stated = np.hstack([stated, self.evidence.support.reshape(len(self.truth), -1)])
        return np.hstack([stated, self.evidence.signals[:, :, 0]]).astype(np.float32)

    def alone(self, experts) -> Result:
        """One expert for all rows, or one for each."""
        rows = np.arange(len(self.truth))
        return Result(self.quality[rows, experts], self.cost[rows, experts])

    def with_everyone(self, belief: Floats) -> Result:
        return Result(quality(self.bundle, belief, self.truth), self.cost.sum(1))

    def cost_weights(self) -> Floats:
        return np.append(np.geomspace(3, 1e-3, 30) / self.cost.mean(), [0, 1e9])


def vote(train: Split, test: Split) -> Result:
    task = test.bundle.task
    return test.with_everyone(task.believe(task.vote(test.evidence), test.evidence, np.zeros(0)))


def linear_stacker(train: Split, test: Split) -> Result:
    """Logistic regression for labels, and ridge regression for numbers and texts' qualities."""
    if train.truth.dtype.kind == "f":
        return _stack(Ridge(), {"alpha": [1, 30, 1000, 30_000]}, train, test)
    return _stack(LogisticRegression(max_iter=300), {"C": [0.03, 0.3, 3, 30]}, train, test)


def published_mlp(train: Split, test: Split) -> Result:
    """Trained on whole rows only, as in the paper, with its penalty tuned."""
    kind = MLPRegressor if train.truth.dtype.kind == "f" else MLPClassifier
    model = kind(
        hidden_layer_sizes=128, learning_rate_init=0.003, early_stopping=True, random_state=0
    )
    return _stack(model, {"alpha": [1e-4, 1e-2, 1e-1]}, train, test)


def _stack(model, grid: dict, train: Split, test: Split) -> Result:
    search = GridSearchCV(model, grid, cv=ShuffleSplit(1, test_size=0.25, random_state=0))
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        answers = search.fit(train.stacked, train.truth).predict(test.stacked)
    if answers.dtype.kind != "f":
        return test.with_everyone(np.eye(test.evidence.width)[answers])
    if answers.ndim == 1:
        return test.with_everyone(answers[:, None])
    return test.with_everyone(np.where(test.evidence.seen, answers - answers.min(), -1))


def fixed_subset(train: Split, test: Split) -> Method:
    """The same experts for every row, fused by our own fuser and chosen out of fold.

    All subsets of up to two are tried, and larger ones grow from the best few of each size.
    """
    bundle, experts = train.bundle, train.evidence.experts
    known, prices = bundle.trained.examples, train.cost.mean(0)
    crossfit = CrossFit(known, tuple(planner.fuser for planner in bundle.folds.planners))

    def mask(subset):
        return np.isin(np.arange(experts), list(subset))

    def on_train(subset) -> Result:
        belief = crossfit.belief(np.arange(len(known)), known.asked & mask(subset))
        return Result(quality(bundle, belief, known.truth), prices[mask(subset)].sum()[None])

    def on_test(subset) -> Result:
        belief = bundle.folds.pooled.fuser(test.evidence.take(slice(None), mask(subset)))
        return Result(quality(bundle, belief, test.truth), test.cost @ mask(subset))

    tried = {
        frozenset(s): on_train(s) for size in (1, 2) for s in combinations(range(experts), size)
    }
    for size in range(2, experts):
        level = {subset: result for subset, result in tried.items() if len(subset) == size}
        best = sorted(level, key=lambda subset: -level[subset].quality.mean())[:BEAM]
        for subset in {*best, *_frontier(level)}:
            grown = (subset | {k} for k in range(experts))
            tried |= {larger: on_train(larger) for larger in grown if larger not in tried}
    return Method.of_pairs([(tried[subset], on_test(subset)) for subset in _frontier(tried)])


def _frontier(results: dict) -> list:
    keys = list(results)
    curve = Method.of_pairs([(result, result) for result in results.values()]).curve
    return [keys[int(point.cost_weight)] for point in curve.frontier]


def cascade(train: Split, test: Split) -> Method:
    """Take an expert's answer if its confidence reaches a threshold, else go on to the next.

    For each rate and each last expert, stages are put in front one at a time, each with the expert
    and the threshold that do best on train.
    """
    experts = range(train.evidence.experts)
    surest_first = (-train.confidence).argsort(0, kind="stable")
    thresholds = np.take_along_axis(train.confidence, surest_first, 0)
    can_cut = np.diff(thresholds, axis=0, append=-np.inf) < 0

    def run(split: Split, stages) -> Result:
        result = split.alone(stages[-1][0])
        for expert, threshold in stages[-2::-1]:
            sure, own = split.confidence[:, expert] >= threshold, split.alone(expert)
            result = Result(
                np.where(sure, own.quality, result.quality), own.cost + ~sure * result.cost
            )
        return result

    def worth(stages, cost_weight: float) -> Floats:
        result = run(train, stages)
        return result.quality - cost_weight * result.cost

    def grow(stages, cost_weight: float):
        while len(stages) < LONGEST_CASCADE:
            gains = np.take_along_axis(
                train.quality - worth(stages, cost_weight)[:, None], surest_first, 0
            )
            net = np.where(can_cut, gains.cumsum(0), -np.inf) - cost_weight * train.cost.sum(0)
            net[:, [expert for expert, _ in stages]] = -np.inf
            place, expert = np.unravel_index(net.argmax(), net.shape)
            if net[place, expert] <= 0:
                break
            stages = [(expert, thresholds[place, expert]), *stages]
        return stages

    pairs = []
    for cost_weight in train.cost_weights():
        grown = [grow([(last, -np.inf)], cost_weight) for last in experts]
        best = grown[np.argmax([worth(stages, cost_weight).mean() for stages in grown])]
        pairs.append((run(train, best), run(test, best)))
    return Method.of_pairs(pairs)


def router(train: Split, test: Split) -> Method:
    """One expert for each row, picked from the input alone. Without inputs, a mix of experts."""
    pairs = [(train.alone(k), test.alone(k)) for k in range(train.evidence.experts)]
    texts = [[text_of(record.input) or "" for record in split.records] for split in (train, test)]
    if any(texts[0]):
        words = TfidfVectorizer(min_df=2, sublinear_tf=True).fit(texts[0])
        known, unseen = map(words.transform, texts)
        for model in (Ridge(1), Ridge(10)):
            out_of_fold = cross_val_predict(model, known, train.quality)
            predicted = model.fit(known, train.quality).predict(unseen)
            for weighted_costs in train.cost_weights()[:, None] * train.cost.mean(0):
                choices = (
                    (out_of_fold - weighted_costs).argmax(1),
                    (predicted - weighted_costs).argmax(1),
                )
                pairs.append((train.alone(choices[0]), test.alone(choices[1])))
    return Method.of_pairs(pairs)
