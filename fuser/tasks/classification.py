"""The tasks of answering with one label: from a fixed list, or among a question's options."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from heapq import nlargest
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from scipy.special import expit

from experts.core.types import Input, Output
from fuser.arrays import Array, Bools, Floats, Ints, minimise, pick
from fuser.compiled import compiled
from fuser.evidence import Evidence
from fuser.tasks.base import Outputs, by_expert
from fuser.tasks.class_weights import ClassWeights
from fuser.tasks.signals import NO_CUES, SIGNALS, Cues, Scales, confidence_of

if TYPE_CHECKING:
    from torch import Tensor

MAX_LABELS_KEPT = 16  # of one output's probabilities, so that memory doesn't grow with classes


@dataclass(frozen=True)
class ClassificationTask:
    """Answers with one of a fixed list of labels. A belief is a probability for each."""

    labels: tuple[str, ...]
    scales: Scales
    top: int  # how many labels of an output are kept
    cues: Cues = NO_CUES
    weights: ClassWeights | None = None

    worst: ClassVar[float] = 0.0
    answers_recur: ClassVar[bool] = True

    @classmethod
    def fit(cls, labels: Sequence[str], rows: Sequence[Outputs], experts: int) -> Self:
        said = by_expert(rows, experts)
        scales = Scales.fit(map(confidence_of, own) for own in said)
        top = max((len(o.probs) for own in said for o in own if o.probs), default=1)
        return cls(tuple(labels), scales, min(top, MAX_LABELS_KEPT))

    @property
    def loss_range(self) -> float:
        return float(self.weights.scale * self.weights.judging.max()) if self.weights else 1.0

    def counts(self, truth: Array) -> Floats:
        """[labels]: how many of these rows have each."""
        return np.bincount(truth, minlength=len(self.labels)).astype(float)

    def chosen(self, belief: Floats) -> Bools:
        """[rows, labels]: each row's answer, if it has one."""
        return (np.arange(len(self.labels)) == self._best(belief)[:, None]) & (belief > 0)

    def _best(self, belief: Floats) -> Ints:
        return (belief * self.weights.deciding if self.weights else belief).argmax(-1)

    def _at_stake(self, belief: Floats) -> tuple[Floats, Floats | float]:
        """Return each label's share of what a mistake would cost, and the whole of that.

        The weighted loss is the plain loss of those shares, times that whole.
        """
        if not self.weights:
            return belief, 1.0
        stakes = belief * (self.weights.scale * self.weights.deciding).astype(belief.dtype)
        whole = stakes.sum(1)
        return stakes / whole.clip(min=1e-30)[:, None], whole

    def _weight_of(self, truth: Array) -> Floats | float:
        return self.weights.scale * self.weights.judging[truth] if self.weights else 1.0

    @cached_property
    def _positions(self) -> dict[str | None, int]:
        return {label: position for position, label in enumerate(self.labels)}

    def encode(
        self, rows: Sequence[Outputs], input_features: Floats, inputs: Sequence[Input | None] = ()
    ) -> Evidence:
        count, experts = len(rows), len(self.scales.quantiles)
        seen = np.zeros((count, experts), bool)
        answers = np.zeros((count, experts, self.top), int)
        weights = np.zeros((count, experts, self.top))
        signals = np.zeros((count, experts, SIGNALS + self.cues.width))
        confidences = np.zeros((count, experts))
        for row, outputs in enumerate(rows):
            for expert, output in outputs.items():
                confidence = confidence_of(output)
                seen[row, expert] = True
                confidences[row, expert] = math.nan if confidence is None else confidence
                for place, (weight, answer) in enumerate(self._backed(output)):
                    weights[row, expert, place], answers[row, expert, place] = weight, answer
                if self.cues.names:
                    signals[row, expert, SIGNALS:] = self.cues.signals(expert, output)
        self.scales.fill(signals, confidences, seen)
        return Evidence(seen, answers, weights, signals, input_features, len(self.labels))

    def _backed(self, output: Output) -> list[tuple[float, int]]:
        """Return the weights and answers that an output backs, its favourite first."""
        if not output.probs:
            return [(1.0, self._positions[output.label])] * self.top
        backed = ((p, self._positions[label]) for label, p in output.probs.items())
        best = nlargest(self.top, backed, key=lambda pair: (pair[0], -pair[1]))
        return best + best[:1] * (self.top - len(best))

    def truth(self, targets: Sequence[Any], rows: Sequence[Outputs] = ()) -> Array:
        return np.array([self._positions[target] for target in targets])

    def as_truth(self, belief: Floats) -> Array:
        return belief.argmax(1)

    def stated(self, evidence: Evidence) -> Floats:
        """Return probabilities. A lone label has its confidence, if that lies in (0, 1]."""
        confidence = self.scales.restore(evidence.signals)
        usable = (evidence.weights[:, :, 0] == 1) & (confidence > 0) & (confidence <= 1)
        return evidence.support * np.where(usable, confidence, 1)[:, :, None]

    def consensus(self, truths: Array) -> Floats:
        counts = np.full((len(truths), len(self.labels)), 0.5 / len(self.labels))
        np.add.at(counts, (np.arange(len(truths))[:, None], truths), 1)
        return np.log(counts)

    def vote(self, evidence: Evidence) -> Floats:
        """Give each expert one vote, shared by its probabilities. Confidence only breaks ties."""
        return evidence.support.sum(1) + evidence.votes / 1000

    def basis(self, evidence: Evidence) -> Floats:
        # Log-probabilities, squeezed into [0, 1]: a sum of these multiplies the experts' opinions.
        return evidence.support if self.top == 1 else np.log1p(100 * evidence.support) / 4.615

    def training_loss(self, scores: "Tensor", evidence: Evidence, truth: Array) -> "Tensor":
        import torch

        return torch.nn.functional.cross_entropy(scores, torch.from_numpy(truth))

    def calibrate(self, scores: Floats, evidence: Evidence, truth: Array) -> Floats:
        """Fit a temperature that is a power of the number of outputs.

        Under weights, fit also how far to lean toward the common labels. The simple fusers don't
        know that a label is rare, and its weight would then make it the answer everywhere.
        """

        def surprise(calibration: Floats) -> float:
            right = pick(self.believe(scores, evidence, calibration), truth)
            # The penalty keeps the fit finite where no row is wrong.
            return float(-np.log(right + 1e-9).mean() + calibration @ calibration / len(truth))

        return minimise(surprise, 3 if self.weights else 2)

    def believe(self, scores: Floats, evidence: Evidence, calibration: Floats) -> Floats:
        log_sharpness, power, *lean = calibration.tolist() or (0.0, 0.0)
        probs = _softmax(np.ascontiguousarray(scores), evidence.seen, 2.0**log_sharpness, power)
        if not (lean and self.weights):
            return probs
        leaning = probs * np.exp(lean[0] * self.weights.log_prior)
        return leaning / leaning.sum(1, keepdims=True).clip(min=1e-30)

    def alone(self, evidence: Evidence, expert: int) -> Floats:
        return self.as_given(evidence.support[:, expert])

    def as_given(self, belief: Floats) -> Floats:
        """Return a belief that keeps this one's likeliest label, whatever the weights."""
        if not self.weights:
            return belief
        return belief * (np.arange(belief.shape[1]) == belief.argmax(1)[:, None])

    def confidence(self, belief: Floats) -> Floats:
        return pick(belief, self._best(belief))

    def quality(self, belief: Floats, truth: Array) -> Floats:
        return 1 - self._weight_of(truth) * (1 - self.unweighted(belief, truth))

    def unweighted(self, belief: Floats, truth: Array) -> Floats:
        """Return the accuracy."""
        return ((self._best(belief) == truth) & (belief.max(1) > 0)).astype(float)

    def loss(self, belief: Floats, truth: Array) -> Floats:
        """Return the mean of the error rate and the Brier score."""
        shares, _ = self._at_stake(belief)
        brier = (shares * shares).sum(1) - 2 * pick(shares, truth) + 1
        return self._weight_of(truth) * (brier + (shares.argmax(1) != truth)) / 2

    def expected_loss(self, belief: Floats) -> Floats:
        shares, whole = self._at_stake(belief)
        return whole * _expected_loss(shares)

    def regret(self, belief: Floats, informed: Floats) -> Floats:
        (own, _), (better, whole) = self._at_stake(belief), self._at_stake(informed)
        missed = better.max(1) - pick(better, own.argmax(1))
        return whole * (((own - better) ** 2).sum(1) + missed) / 2

    def summary(self, belief: Floats, evidence: Evidence) -> Floats:
        return _summary(self._at_stake(belief)[0])

    def answer(self, belief: Floats, outputs: Outputs, names: Sequence[str]) -> dict[str, Any]:
        own = belief.tolist()
        probs = {label: round(p * 1e6) / 1e6 for label, p in zip(self.labels, own, strict=True)}
        label = self.labels[self._best(belief)]
        return {"output": label, "confidence": probs[label], "probs": probs}


@dataclass(frozen=True)
class MultipleChoiceTask(ClassificationTask):
    """Classification among the letters that some expert gave.

    "B" means nothing across rows, but agreement does.
    """

    answers_recur: ClassVar[bool] = False

    def believe(self, scores: Floats, evidence: Evidence, calibration: Floats) -> Floats:
        # A letter that nobody gave may not be among this row's options, so it never leads.
        proposed = np.maximum(scores, expit(scores) / 100 + 1e-4)
        return super().believe(proposed * (evidence.votes > 0), evidence, calibration)

    def summary(self, belief: Floats, evidence: Evidence) -> Floats:
        return _sureness(belief)

    def answer(self, belief: Floats, outputs: Outputs, names: Sequence[str]) -> dict[str, Any]:
        """Answer with `probs` for only the letters given. The rest is the chance of none."""
        answer = super().answer(belief, outputs, names)
        given = {label for o in outputs.values() for label in o.probs or [o.label]}
        return answer | {"probs": {k: p for k, p in answer["probs"].items() if k in given}}


@compiled
def _softmax(scores: Floats, seen: Bools, sharpness: float, power: float) -> Floats:
    """Take the softmax of the scores × `sharpness` × the number of outputs to that `power`."""
    belief = np.empty_like(scores)
    for row, own in enumerate(belief):
        factor = sharpness * max(seen[row].sum(), 1) ** power
        best = scores[row].max()
        for label, score in enumerate(scores[row]):
            own[label] = np.exp((score - best) * factor)
        total = own.sum()
        for label in range(len(own)):
            own[label] /= total
    return belief


@compiled
def _expected_loss(belief: Floats) -> Floats:
    """[rows]: the mean of the error rate and the Brier score, if the belief is right."""
    losses = np.empty(len(belief), belief.dtype)
    for row, own in enumerate(belief):
        squares = 0.0
        for probability in own:
            squares += probability * probability
        losses[row] = 1 - (squares + own.max()) / 2
    return losses


@compiled
def _sureness(belief: Floats) -> Floats:
    """[rows, 4]: how far the two likeliest answers are from certain, on two scales."""
    features = np.empty((len(belief), 4), belief.dtype)
    for row, own in enumerate(belief):
        second = first = 0.0
        for probability in own:
            second, first = max(second, min(first, probability)), max(first, probability)
        for place, short in enumerate((1.001 - second, 1.001 - first)):
            features[row, place] = np.log(short) / 2 + 1
            features[row, 2 + place] = 4 * short - 2
    return features


@compiled
def _summary(belief: Floats) -> Floats:
    """[rows, 2 × labels + 4]: the probabilities, their roots, and the `_sureness`."""
    rows, labels = belief.shape
    features = np.empty((rows, 2 * labels + 4), belief.dtype)
    for row, sure in enumerate(_sureness(belief)):
        for label, probability in enumerate(belief[row]):
            features[row, label] = 2 * probability
            features[row, labels + label] = 2 * np.sqrt(probability)
        for place, value in enumerate(sure):
            features[row, 2 * labels + place] = value
    return features
