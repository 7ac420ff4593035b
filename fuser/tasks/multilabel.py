"""The task of answering with any number of labels from a fixed list.

An expert backs a label that it names with a weight above a half, and any other with less, in both
cases by its probability. A score is a label's log-odds beyond its prior. A belief is the expected
Jaccard index, the chance that no label is right, each label's probability, and the labels chosen.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from heapq import nlargest
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from scipy.special import expit, log_expit, logit

from experts.core.types import Input, Output
from fuser.arrays import Array, Bools, Floats, minimise
from fuser.evidence import Evidence
from fuser.tasks.base import Outputs, by_expert
from fuser.tasks.class_weights import ClassWeights
from fuser.tasks.classification import MAX_LABELS_KEPT
from fuser.tasks.parts import PartsTask, by_part
from fuser.tasks.signals import SIGNALS, Scales, confidence_of

if TYPE_CHECKING:
    from torch import Tensor

NAMED, SPAN = 0.51, 0.49  # a weight is NAMED if the label is, plus SPAN times its probability
MAX_TOLD_APART = 32  # `parts` tells only this many of the commonest labels apart


def _odds_of_none(logits: Floats) -> Floats:
    """Return the log-odds that no label is right, if the labels are independent."""
    none = log_expit(-logits).sum(-1).clip(max=-1e-6)
    return none - np.log(-np.expm1(none))


@dataclass(frozen=True)
class MultilabelTask(PartsTask):
    """Decides on each label, and answers with the set that expects the best Jaccard index."""

    labels: tuple[str, ...]
    scales: Scales
    prior: Floats  # [labels]: the log-odds of each
    emptiness: float  # the log-odds of a target without labels, beyond what `prior` implies
    weights: ClassWeights | None = None  # on missing a label; naming one wrongly counts 1

    answers_recur: ClassVar[bool] = True

    @classmethod
    def fit(
        cls, labels: Sequence[str], rows: Sequence[Outputs], targets: Sequence[Any], experts: int
    ) -> Self:
        scales = Scales.fit(map(confidence_of, own) for own in by_expert(rows, experts))
        truth = np.array([[label in target for label in labels] for target in map(set, targets)])
        prior = logit((truth.sum(0) + 0.5) / (len(truth) + 1)).astype(np.float32)
        empty = logit(((~truth.any(1)).sum() + 0.5) / (len(truth) + 1))
        return cls(tuple(labels), scales, prior, float(empty - _odds_of_none(prior)))

    @property
    def loss_range(self) -> float:
        return (
            float(self.weights.scale * max(self.weights.judging.max(), 1)) if self.weights else 1.0
        )

    def counts(self, truth: Array) -> Floats:
        """[labels]: how many of these rows have each. A row's labels share it."""
        return (truth / truth.sum(1, keepdims=True).clip(min=1)).sum(0)

    def _at_stake(self, probs: Floats) -> tuple[Floats, Floats | float]:
        """Return the share of each label's stake that lies in missing it, and that stake."""
        if not self.weights:
            return probs, 1.0
        missing = probs * self.weights.deciding.astype(probs.dtype)
        whole = missing + 1 - probs
        return missing / whole, whole

    @cached_property
    def _positions(self) -> dict[str, int]:
        return {label: position for position, label in enumerate(self.labels)}

    @cached_property
    def _size(self) -> float:
        """The number of labels in a usual target. Dividing by it keeps a summed loss near 1."""
        return max(1.0, float(expit(self.prior).sum()))

    def encode(
        self, rows: Sequence[Outputs], input_features: Floats, inputs: Sequence[Input | None] = ()
    ) -> Evidence:
        backed = {(i, k): self._backed(o) for i, row in enumerate(rows) for k, o in row.items()}
        seen = np.zeros((len(rows), len(self.scales.quantiles)), bool)
        top = max(map(len, backed.values()), default=1)
        answers, weights = np.zeros((*seen.shape, top), int), np.zeros((*seen.shape, top))
        signals = np.zeros((*seen.shape, SIGNALS))
        for (i, k), pairs in backed.items():
            seen[i, k] = True
            signals[i, k] = self.scales.signals(k, confidence_of(rows[i][k]))
            padded = pairs + pairs[:1] * (top - len(pairs))
            answers[i, k], weights[i, k] = zip(*padded, strict=True)
        return Evidence(seen, answers, weights, signals, input_features, len(self.labels))

    def _backed(self, output: Output) -> list[tuple[int, float]]:
        """Return the position and weight of each label that is named, and of the likeliest few."""
        probs = output.probs or {}
        likeliest = nlargest(MAX_LABELS_KEPT, probs, key=probs.__getitem__)
        weights = {label: SPAN * probs[label] for label in likeliest}
        weights |= {label: NAMED + SPAN * probs.get(label, 1) for label in output.labels or ()}
        return [(self._positions[label], weight) for label, weight in weights.items()] or [(0, 0.0)]

    def truth(self, targets: Sequence[Any], rows: Sequence[Outputs] = ()) -> Array:
        truth = np.zeros((len(targets), len(self.labels)), bool)
        for row, target in enumerate(targets):
            truth[row, [self._positions[label] for label in target]] = True
        return truth

    def as_truth(self, belief: Floats) -> Array:
        return self.chosen(belief)

    def stated(self, evidence: Evidence) -> Floats:
        named = _named(evidence).astype(evidence.weights.dtype)
        return ((evidence.support - NAMED * named) / SPAN).clip(0, 1)

    def consensus(self, truths: Array) -> Floats:
        return logit((truths.sum(1) + expit(self.prior) / 2) / (truths.shape[1] + 0.5)) - self.prior

    def vote(self, evidence: Evidence) -> Floats:
        """Take a majority on each label. Probabilities only break ties."""
        share = (_named(evidence) + evidence.support / 100).sum(1) / evidence.count
        return 16 * (share - 0.5) - self.prior

    def basis(self, evidence: Evidence) -> Floats:
        said = 7 * evidence.support - 2 * evidence.seen[:, :, None].astype(evidence.weights.dtype)
        return said / np.sqrt(evidence.count[:, None])

    def part_features(self, evidence: Evidence) -> Floats:
        probs, support = self.stated(evidence), evidence.support
        seen = evidence.seen[:, :, None]
        sure = -np.log(1.001 - probs) / 3
        rivals = np.log1p(support.sum(2, keepdims=True) - support)
        rank = evidence.signals[:, :, :1] / 2
        tables: list[Array] = [seen, _named(evidence), probs, sure, rivals, rank]
        common = np.argsort(-self.prior, kind="stable")[:MAX_TOLD_APART]
        which = 2.0 * (np.arange(evidence.width)[:, None] == common)
        company = support[:, :, common].sum(1) / evidence.count
        prior = (self.prior - self.prior.mean())[None, :, None]
        return by_part(evidence, tables, [which[None], company[:, None], prior])

    def likeness(self, evidence: Evidence) -> Floats:
        named = _named(evidence)
        return np.stack([jaccard(named, own[:, None]) for own in named.swapaxes(0, 1)], axis=1)

    def training_loss(self, scores: "Tensor", evidence: Evidence, truth: Array) -> "Tensor":
        import torch

        logits, wanted = scores + torch.from_numpy(self.prior), torch.from_numpy(truth).float()
        return torch.nn.functional.binary_cross_entropy_with_logits(logits, wanted) * evidence.width

    def calibrate(self, scores: Floats, evidence: Evidence, truth: Array) -> Floats:
        """Fit Platt scaling for the labels, the chance of none, and the confidence, in turn."""
        logits = scores + self.prior
        labels = _platt(logits, truth)
        none = _platt(_odds_of_none(_scaled(logits, labels)) + self.emptiness, truth.sum(1) == 0)
        belief = self.believe(scores, evidence, np.array([*labels, *none, 0, 0]))
        claimed = logit(belief[:, 0].clip(1e-6, 1 - 1e-6))
        return np.array([*labels, *none, *_platt(claimed, self.unweighted(belief, truth))])

    def believe(self, scores: Floats, evidence: Evidence, calibration: Floats) -> Floats:
        labels, none, claim = calibration.reshape(3, 2) if calibration.size else np.zeros((3, 2))
        logits = _scaled(scores + self.prior, labels)
        probs = expit(logits)
        empty = expit(_scaled(_odds_of_none(logits) + self.emptiness, none))
        shares, whole = self._at_stake(probs)
        chosen = best_set(shares, empty / np.prod(whole, axis=1) if self.weights else empty)
        expected = expected_jaccard(chosen, probs, empty).clip(1e-6, 1 - 1e-6)
        confidence = expit(_scaled(logit(expected), claim)) * evidence.answerable
        return np.concatenate([confidence[:, None], empty[:, None], probs, chosen], axis=1)

    def alone(self, evidence: Evidence, expert: int) -> Floats:
        named, seen = _named(evidence)[:, expert], evidence.seen[:, expert, None]
        parts = [seen, ~named.any(1, keepdims=True), named, named]
        return np.concatenate(parts, axis=1, dtype=evidence.weights.dtype)

    def _probs(self, belief: Floats) -> Floats:
        return belief[:, 2 : 2 + len(self.labels)]

    def chosen(self, belief: Floats) -> Bools:
        return belief[:, -len(self.labels) :] > 0

    def quality(self, belief: Floats, truth: Array) -> Floats:
        """Return the Jaccard index, with each label that is missed counted by its weight."""
        plain = self.unweighted(belief, truth)
        if not self.weights:
            return plain
        chosen = self.chosen(belief)
        extra = (truth & ~chosen) @ (self.weights.judging - 1) / (truth | chosen).sum(1).clip(min=1)
        return 1 - self.weights.scale * (1 - plain + extra)

    def unweighted(self, belief: Floats, truth: Array) -> Floats:
        """Return the Jaccard index. A row with no answer gets 0, even if its target is empty."""
        return jaccard(self.chosen(belief), truth) * (belief[:, 0] > 0)

    def _extra_loss(self, chosen: Bools, probs: Floats) -> Floats | float:
        """Return about what the weights add to the Jaccard distance that these labels expect."""
        if not self.weights:
            return 0.0
        missed = probs * ~chosen
        unions = chosen.sum(1, keepdims=True) + 1 + missed.sum(1, keepdims=True) - missed
        return ((missed / unions) @ (self.weights.deciding - 1)).astype(probs.dtype)

    @property
    def _scale(self) -> float:
        return self.weights.scale if self.weights else 1.0

    def loss(self, belief: Floats, truth: Array) -> Floats:
        """Return the mean of the Jaccard distance and the labels' summed Brier score."""
        shares, _ = self._at_stake(self._probs(belief))
        weights = np.where(truth, self.weights.judging, 1) if self.weights else 1
        brier = self._scale * (weights * (shares - truth) ** 2).sum(1) / self._size
        return (brier + 1 - self.quality(belief, truth)) / 2

    def expected_loss(self, belief: Floats) -> Floats:
        shares, whole = self._at_stake(probs := self._probs(belief))
        brier = np.vecdot(whole * shares, 1 - shares) / self._size
        extra = self._extra_loss(self.chosen(belief), probs)
        return self._scale * (brier + 1 - belief[:, 0] + extra) / 2

    def regret(self, belief: Floats, informed: Floats) -> Floats:
        probs, empty = self._probs(informed), informed[:, 1]
        best, own = (
            expected_jaccard(chosen, probs, empty) - self._extra_loss(chosen, probs)
            for chosen in map(self.chosen, (informed, belief))
        )
        (shares, _), (better, whole) = self._at_stake(self._probs(belief)), self._at_stake(probs)
        brier = (whole * (shares - better) ** 2).sum(1) / self._size
        unanswered = -self._extra_loss(np.zeros(probs.shape, bool), probs)
        return self._scale * (brier + best - np.where(belief[:, 0] > 0, own, unanswered)) / 2

    def summary(self, belief: Floats, evidence: Evidence) -> Floats:
        probs, doubt = self._probs(belief), 1.001 - belief[:, :1]
        variance = 4 * probs * (1 - probs)
        overall = [np.log(doubt) / 2 + 1, 4 * doubt - 1, np.log1p(variance.sum(1, keepdims=True))]
        return np.concatenate([*overall, probs, 2 * variance], axis=1)

    def answer(self, belief: Floats, outputs: Outputs, names: Sequence[str]) -> dict[str, Any]:
        probs, chosen = self._probs(belief[None])[0], self.chosen(belief[None])[0]
        return {
            "output": [self.labels[position] for position in np.flatnonzero(chosen)],
            "confidence": round(float(belief[0]), 6),
            "probs": dict(zip(self.labels, probs.round(6).tolist(), strict=True)),
        }


def _named(evidence: Evidence) -> Bools:
    return evidence.support > 0.5


def _scaled(logits: Floats, scaling: Floats) -> Floats:
    log_factor, shift = scaling.tolist()
    return logits * 2.0**log_factor + shift


def _platt(logits: Floats, wanted: Array) -> Floats:
    def surprise(scaling: Floats) -> float:
        scaled = _scaled(logits, scaling)
        # The penalty keeps the fit finite where nothing is wrong.
        total = (np.logaddexp(0, scaled) - wanted * scaled).sum() + scaling @ scaling
        return float(total / len(logits))

    return minimise(surprise, 2)


def jaccard(one: Bools, other: Bools) -> Floats:
    """Return the Jaccard index along the last axis. That of two empty sets is 1."""
    either = (one | other).sum(-1)
    return np.where(either, (one & other).sum(-1) / np.maximum(either, 1), 1.0)


def _expected(size: Floats, hits: Floats, missed: Floats, variance: Floats) -> Floats:
    union = np.maximum(size + missed, 1)
    return hits / union * (1 + variance / (union * (union + 1)))


def expected_jaccard(chosen: Bools, probs: Floats, empty: Floats) -> Floats:
    """Return the Jaccard index that each row's `chosen` labels expect, if labels are independent.

    A set of k expects its sum of probabilities times E[1 / (k + missed)], which is taken to second
    order. The empty set is right only if the truth is empty, which has the chance `empty`.
    """
    size, rest = chosen.sum(1), probs * ~chosen
    some = _expected(size, (probs * chosen).sum(1), rest.sum(1), (rest * (1 - rest)).sum(1))
    return np.where(size, some, empty)


def best_set(probs: Floats, empty: Floats) -> Bools:
    """Return the set with the best expected Jaccard index, as [rows, labels].

    It is some number of the likeliest labels. Labels that tie are taken or left together.
    """
    rounded = probs.round(9)
    ranked = -np.sort(-rounded, axis=1)
    hits, variance = ranked.cumsum(1), (ranked * (1 - ranked)).cumsum(1)
    sizes = np.arange(1, probs.shape[1] + 1, dtype=probs.dtype)
    worth = _expected(sizes, hits, hits[:, -1:] - hits, variance[:, -1:] - variance)
    worth[:, :-1][ranked[:, :-1] == ranked[:, 1:]] = -1
    least = np.take_along_axis(ranked, worth.argmax(1, keepdims=True), 1)
    return (rounded >= least) & (worth.max(1) > empty)[:, None]
