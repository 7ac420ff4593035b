"""The task of answering with a number, from experts whose numbers are on scales of their own.

A belief is a value, half the width of its interval, and its variance as a share of the target's.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from scipy.special import expit

from experts.core.types import Input
from fuser.arrays import Array, Floats, minimise
from fuser.evidence import Evidence
from fuser.tasks.base import Outputs
from fuser.tasks.signals import SIGNALS, Scales

if TYPE_CHECKING:
    from torch import Tensor

COVERAGE = 0.9


@dataclass(frozen=True)
class RegressionTask:
    """Maps each expert's value to the target's scale, and blends them."""

    mean: float
    spread: float
    scales: Scales
    lines: Floats  # [experts, 2]: slope and intercept, from a value to the standardised target
    precisions: Floats  # [experts]: what each explains of the target, over what it leaves
    loss_range: float | None

    answers_recur: ClassVar[bool] = True

    @classmethod
    def fit(
        cls,
        rows: Sequence[Outputs],
        targets: Sequence[float],
        experts: int,
        loss_range: float | None,
    ) -> Self:
        mean, spread = float(np.mean(targets)), float(np.std(targets))
        standard = (np.array(targets) - mean) / spread
        reported, lines, precisions = [], [], []
        for expert in range(experts):
            own = [i for i, outputs in enumerate(rows) if expert in outputs]
            values = np.array([rows[i][expert].value for i in own], float)
            reported.append(values.tolist())
            varies = len(own) > 2 and values.std() > 0 and standard[own].std() > 0
            if not varies:
                lines.append((0.0, 0.0))
                precisions.append(0.0)
                continue
            line = np.polynomial.Polynomial.fit(values, standard[own], 1)
            lines.append((line(1) - line(0), line(0)))
            explained = min(float(np.corrcoef(values, standard[own])[0, 1]) ** 2, 0.9999)
            precisions.append(explained / (1 - explained))
        scales = Scales.fit(reported)
        return cls(mean, spread, scales, np.array(lines), np.array(precisions), loss_range)

    @property
    def worst(self) -> float:
        """The quality of answering with the targets' mean."""
        return -(self.spread**2)

    def encode(
        self, rows: Sequence[Outputs], input_features: Floats, inputs: Sequence[Input | None] = ()
    ) -> Evidence:
        seen = np.zeros((len(rows), len(self.lines)), bool)
        signals = np.zeros((*seen.shape, SIGNALS + 1))
        for row, outputs in enumerate(rows):
            for expert, output in outputs.items():
                slope, intercept = self.lines[expert].tolist()
                estimate = max(-50.0, min(50.0, slope * (output.value or 0.0) + intercept))
                seen[row, expert] = True
                signals[row, expert] = (*self.scales.signals(expert, output.value), estimate)
        weights = expit(signals[:, :, -1:]) * seen[:, :, None]
        return Evidence(seen, np.zeros(weights.shape, int), weights, signals, input_features, 1)

    def truth(self, targets: Sequence[Any], rows: Sequence[Outputs] = ()) -> Array:
        return np.array(targets, float)

    def as_truth(self, belief: Floats) -> Array:
        return belief[:, 0].astype(float)

    def stated(self, evidence: Evidence) -> Floats:
        return evidence.signals[:, :, -1:]

    def consensus(self, truths: Array) -> Floats:
        return (truths.mean(1, keepdims=True) - self.mean) / self.spread

    def vote(self, evidence: Evidence) -> Floats:
        return self.basis(evidence).sum(1)

    def basis(self, evidence: Evidence) -> Floats:
        return evidence.signals[:, :, -1:] / evidence.count[:, None]

    def training_loss(self, scores: "Tensor", evidence: Evidence, truth: Array) -> "Tensor":
        import torch

        standard = torch.from_numpy((truth - self.mean) / self.spread).float()
        return ((scores[:, 0] - standard) ** 2).mean()

    def calibrate(self, scores: Floats, evidence: Evidence, truth: Array) -> Floats:
        """Fit a stretch for the scores, a variance from who was seen, and a conformal quantile.

        The quantile is of the errors, in units of that variance's root.
        """
        from sklearn.linear_model import GammaRegressor

        standard = (truth - self.mean) / self.spread

        def errors(stretch: Floats) -> Floats:
            return _stretched(scores, evidence, stretch)[:, 0] - standard

        stretch = minimise(lambda stretch: float(100 * (errors(stretch) ** 2).mean()), 2)
        squared = errors(stretch) ** 2 + 1e-9
        seen = self._variance_features(evidence)
        variance = GammaRegressor(alpha=0.01, max_iter=1000).fit(seen, squared)
        # Each row is here twice, whole and as a subset.
        level = min(1.0, COVERAGE * (1 + 2 / len(truth)))
        quantile = np.quantile(np.sqrt(squared / variance.predict(seen)), level, method="higher")
        return np.array([*stretch, quantile, variance.intercept_, *variance.coef_])

    def _variance_features(self, evidence: Evidence) -> Floats:
        """Return who was seen, and the log precision of the best and of all, if independent."""
        precisions = evidence.seen * self.precisions
        logs = np.log1p([precisions.max(1), precisions.sum(1)]).T
        return np.concatenate([evidence.seen / 3, 3 * logs], axis=1)

    def believe(self, scores: Floats, evidence: Evidence, calibration: Floats) -> Floats:
        if not calibration.size:
            calibration = np.zeros(6 + evidence.experts)
        features = self._variance_features(evidence)
        variance = np.exp(calibration[3] + features @ calibration[4:, None])
        variance[~evidence.answerable] = 1
        standard = _stretched(scores, evidence, calibration[:2]).astype(float)
        value = self.mean + self.spread * standard
        half_width = self.spread * calibration[2] * np.sqrt(variance)
        return np.concatenate([value, half_width, variance], axis=1)

    def alone(self, evidence: Evidence, expert: int) -> Floats:
        return self.mean + self.spread * evidence.signals[:, expert, -1:].astype(float)

    def confidence(self, belief: Floats) -> Floats:
        return np.full(len(belief), COVERAGE)

    def quality(self, belief: Floats, truth: Array) -> Floats:
        return -((belief[:, 0] - truth) ** 2)

    def loss(self, belief: Floats, truth: Array) -> Floats:
        return -self.quality(belief, truth) / self.spread**2

    def expected_loss(self, belief: Floats) -> Floats:
        return belief[:, 2]

    def regret(self, belief: Floats, informed: Floats) -> Floats:
        return self.loss(belief, informed[:, 0])

    def summary(self, belief: Floats, evidence: Evidence) -> Floats:
        standard = (belief[:, :1] - self.mean) / self.spread
        return np.concatenate([standard, abs(standard), belief[:, 2:]], axis=1)

    def answer(self, belief: Floats, outputs: Outputs, names: Sequence[str]) -> dict[str, Any]:
        value, half_width, _ = belief.tolist()
        digits = 6 - int(np.floor(np.log10(self.spread)))
        interval = [round(value - half_width, digits), round(value + half_width, digits)]
        return {"output": round(value, digits), "confidence": COVERAGE, "interval": interval}


def _stretched(scores: Floats, evidence: Evidence, stretch: Floats) -> Floats:
    log_factor, power = stretch.tolist()
    return scores * (2.0**log_factor * evidence.count**power)
