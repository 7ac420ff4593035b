"""The task of answering with one of a fixed list of labels."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from heapq import nlargest
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from experts.core.types import Input, Output
from fuser.arrays import Array, Floats, minimise, pick
from fuser.evidence import Evidence
from fuser.tasks import probabilities
from fuser.tasks.base import Outputs
from fuser.tasks.features.cues import NO_CUES, Cues
from fuser.tasks.features.signals import SIGNALS, Scales

if TYPE_CHECKING:
    from torch import Tensor

MAX_LABELS_KEPT = 16  # of one output's probabilities, so that memory doesn't grow with classes


def _confidence(output: Output) -> float | None:
    return max(output.probs.values()) if output.probs else output.confidence


@dataclass(frozen=True)
class ClassificationTask:
    """A belief is a probability for each label."""

    labels: tuple[str, ...]
    scales: Scales
    top: int  # how many labels of an output are kept
    cues: Cues = NO_CUES

    worst: ClassVar[float] = 0.0
    loss_range: ClassVar[float] = 1.0
    answers_recur: ClassVar[bool] = True

    @classmethod
    def fit(cls, labels: Sequence[str], rows: Sequence[Outputs], experts: int) -> Self:
        confidences: list[list[float]] = [[] for _ in range(experts)]
        top = 1
        for outputs in rows:
            for expert, output in outputs.items():
                top = max(top, len(output.probs or ()))
                if (confidence := _confidence(output)) is not None:
                    confidences[expert].append(confidence)
        return cls(tuple(labels), Scales.fit(confidences), min(top, MAX_LABELS_KEPT))

    @cached_property
    def _positions(self) -> dict[str | None, int]:
        return {label: position for position, label in enumerate(self.labels)}

    def encode(
        self, rows: Sequence[Outputs], input_features: Floats, inputs: Sequence[Input | None] = ()
    ) -> Evidence:
        count, experts, cues = len(rows), len(self.scales.quantiles), self.cues
        seen = np.zeros((count, experts), bool)
        answers = np.zeros((count, experts, self.top), int)
        weights = np.zeros((count, experts, self.top))
        signals = np.zeros((count, experts, SIGNALS + cues.width))
        confidences = np.zeros((count, experts))
        for row, outputs in enumerate(rows):
            for expert, output in outputs.items():
                confidence = _confidence(output)
                seen[row, expert] = True
                confidences[row, expert] = math.nan if confidence is None else confidence
                for place, (weight, answer) in enumerate(self._backed(output)):
                    weights[row, expert, place], answers[row, expert, place] = weight, answer
                if cues.names:
                    signals[row, expert, SIGNALS:] = cues.signals(expert, output)
        self.scales.fill(signals, confidences, seen)
        return Evidence(seen, answers, weights, signals, input_features, len(self.labels))

    def _backed(self, output: Output) -> list[tuple[float, int]]:
        """Weights and answers, the favourite first."""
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
        """Probabilities. A lone label has its confidence, if that looks like one."""
        confidence = self.scales.restore(evidence.signals)
        usable = (evidence.weights[:, :, 0] == 1) & (confidence > 0) & (confidence <= 1)
        return evidence.support * np.where(usable, confidence, 1)[:, :, None]

    def consensus(self, truths: Array) -> Floats:
        counts = np.full((len(truths), len(self.labels)), 0.5 / len(self.labels))
        np.add.at(counts, (np.arange(len(truths))[:, None], truths), 1)
        return np.log(counts)

    def vote(self, evidence: Evidence) -> Floats:
        """One expert, one vote, shared out by its probabilities. Confidence only breaks ties."""
        return evidence.support.sum(1) + evidence.votes / 1000

    def basis(self, evidence: Evidence) -> Floats:
        # Log-probabilities, squeezed into [0, 1]: a sum of these multiplies the experts' opinions.
        return evidence.support if self.top == 1 else np.log1p(100 * evidence.support) / 4.615

    def training_loss(self, scores: "Tensor", evidence: Evidence, truth: Array) -> "Tensor":
        import torch

        return torch.nn.functional.cross_entropy(scores, torch.from_numpy(truth))

    def calibrate(self, scores: Floats, evidence: Evidence, truth: Array) -> Floats:
        """Temperature scaling, with a temperature that is a power of the number of outputs."""

        def surprise(calibration: Floats) -> float:
            right = pick(self.believe(scores, evidence, calibration), truth)
            # The penalty keeps the fit finite where no row is wrong.
            return float(-np.log(right + 1e-9).mean() + calibration @ calibration / len(truth))

        return minimise(surprise, 2)

    def believe(self, scores: Floats, evidence: Evidence, calibration: Floats) -> Floats:
        log_sharpness, power = calibration.tolist() or (0.0, 0.0)
        scores, sharpness = np.ascontiguousarray(scores), 2.0**log_sharpness
        return probabilities.softmax(scores, evidence.seen, sharpness, power)

    def alone(self, evidence: Evidence, expert: int) -> Floats:
        return evidence.support[:, expert]

    def quality(self, belief: Floats, truth: Array) -> Floats:
        return ((belief.argmax(1) == truth) & (belief.max(1) > 0)).astype(float)

    def loss(self, belief: Floats, truth: Array) -> Floats:
        """The mean of the error rate and the Brier score."""
        brier = (belief * belief).sum(1) - 2 * pick(belief, truth) + 1
        return (brier + (belief.argmax(1) != truth)) / 2

    def expected_loss(self, belief: Floats) -> Floats:
        return probabilities.expected_loss(belief)

    def regret(self, belief: Floats, informed: Floats) -> Floats:
        missed = informed.max(1) - pick(informed, belief.argmax(1))
        return (((belief - informed) ** 2).sum(1) + missed) / 2

    def summary(self, belief: Floats, evidence: Evidence) -> Floats:
        return probabilities.summary(belief)

    def answer(self, belief: Floats, outputs: Outputs, names: Sequence[str]) -> dict[str, Any]:
        own = belief.tolist()
        probs = {label: round(p * 1e6) / 1e6 for label, p in zip(self.labels, own, strict=True)}
        label = self.labels[own.index(max(own))]
        return {"output": label, "confidence": probs[label], "probs": probs}
