"""The task of answering with one expert's text.

Answer j is expert j's text, and each expert backs it as far as its own is alike. A belief is the
quality expected of each text, scaled to [0, 1], and UNSEEN for the texts that are not at hand.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from scipy.special import expit, logit

from experts.core.types import Input
from fuser.arrays import Array, Floats, Ints, minimise, pick
from fuser.evidence import Evidence
from fuser.tasks.base import Outputs, by_expert
from fuser.tasks.signals import NO_CUES, SIGNALS, Cues, Projection, Scales
from fuser.tasks.similarity import KeyTerms, likenesses

if TYPE_CHECKING:
    from torch import Tensor

UNSEEN = -1.0
DECISIVE_STAKE = 0.15


def _chosen(belief: Floats) -> Ints:
    """Return the best text's column. Of those that tie it is the first, whatever the rounding."""
    return belief.round(9).argmax(-1)


@dataclass(frozen=True)
class GenerationTask:
    """Chooses among the experts' texts."""

    short: bool  # answers are equal or not, rather than more or less alike
    worst: float
    best: float
    stake: float  # what choosing well can gain on a row, scaled like a belief
    prior: Floats  # [experts]: the logit of each one's mean scaled quality
    confidences: Scales
    lengths: Scales
    embeddings: tuple[Projection, ...]
    loss_range: float | None
    decisive: bool  # where one text is poor, another expert's may well be good
    key_terms: KeyTerms | None = None  # without them, free texts are compared by all their words
    cues: Cues = NO_CUES

    answers_recur: ClassVar[bool] = True

    @classmethod
    def fit(
        cls, rows: Sequence[Outputs], qualities: Floats, short: bool, loss_range: float | None
    ) -> Self:
        """Fit on the texts and their `qualities`: [rows, experts], NaN where there is no text."""
        worst, best = float(np.nanmin(qualities)), float(np.nanmax(qualities))
        scaled = (qualities - worst) / (best - worst)
        means = (np.nansum(scaled, 0) + np.nanmean(scaled)) / (np.isfinite(scaled).sum(0) + 1)
        said = by_expert(rows, qualities.shape[1])
        stake = float(np.mean(np.nanmax(scaled, 1) - np.nanmean(scaled, 1))) + 1e-3
        return cls(
            short=short,
            worst=worst,
            best=best,
            stake=stake,
            prior=logit(means).astype(np.float32),
            confidences=Scales.fit([o.confidence for o in own] for own in said),
            lengths=Scales.fit([[len(o.text or "") for o in own] for own in said]),
            embeddings=tuple(Projection.fit([o.embedding for o in own]) for own in said),
            loss_range=loss_range,
            decisive=short or stake > DECISIVE_STAKE,
        )

    def encode(
        self, rows: Sequence[Outputs], input_features: Floats, inputs: Sequence[Input | None] = ()
    ) -> Evidence:
        experts = len(self.prior)
        seen = np.zeros((len(rows), experts), bool)
        likeness = likenesses(rows, inputs, experts, self.short, self.key_terms)
        dimensions = max(len(projection.centre) for projection in self.embeddings)
        signals = np.zeros((*seen.shape, SIGNALS + 1 + self.cues.width + dimensions))
        for row, outputs in enumerate(rows):
            for expert, output in outputs.items():
                own = [
                    *self.confidences.signals(expert, output.confidence),
                    self.lengths.signals(expert, len(output.text or ""))[0],
                    *self.cues.signals(expert, output),
                    *self.embeddings[expert](output.embedding),
                ]
                signals[row, expert, : len(own)] = own
                seen[row, expert] = True
        slots = np.arange(experts) * seen[:, :, None]
        return Evidence(
            seen, slots, likeness, signals, input_features, experts, answers_are_outputs=True
        )

    def truth(self, targets: Sequence[Any], rows: Sequence[Outputs] = ()) -> Array:
        return np.nan_to_num(np.array(targets, float), nan=self.worst)

    def as_truth(self, belief: Floats) -> Array:
        return self.worst + belief.clip(min=0).astype(float) * (self.best - self.worst)

    def _scaled(self, qualities: Floats) -> Floats:
        return (qualities - self.worst) / (self.best - self.worst)

    def stated(self, evidence: Evidence) -> Floats:
        """Return hidden states, as in the paper, with the text's other signals."""
        return evidence.signals / 2

    def consensus(self, truths: Array) -> Floats:
        means = (self._scaled(truths).sum(1) + expit(self.prior)) / (truths.shape[1] + 1)
        return logit(means) - self.prior + 1

    def vote(self, evidence: Evidence) -> Floats:
        """Favour the text most like the others: a majority, or minimum Bayes risk decoding."""
        return 3 * (evidence.support.sum(1) - evidence.seen) / evidence.count

    def basis(self, evidence: Evidence) -> Floats:
        both = evidence.seen[:, :, None] & evidence.seen[:, None, :]
        if self.short:  # an expert speaks for the answers like its own, and against the rest
            return (2 * evidence.support - 1) * both / np.sqrt(evidence.count[:, None])
        own = np.eye(evidence.experts, dtype=bool)
        others = both & ~own
        pairs = np.maximum(others.sum((1, 2), evidence.weights.dtype, keepdims=True), 1)
        usual = (evidence.support * others).sum((1, 2), keepdims=True) / pairs
        return (both & own) + (evidence.support - usual) * others / evidence.count[:, None]

    def training_loss(self, scores: "Tensor", evidence: Evidence, truth: Array) -> "Tensor":
        import torch

        logits, wanted = scores + torch.from_numpy(self.prior - 1), self._scaled(truth)
        losses = torch.nn.functional.binary_cross_entropy_with_logits(
            logits, torch.from_numpy(wanted).float(), reduction="none"
        )
        return (losses * torch.from_numpy(evidence.seen / np.sqrt(evidence.count))).sum(1).mean()

    def calibrate(self, scores: Floats, evidence: Evidence, truth: Array) -> Floats:
        wanted = self._scaled(truth)

        def error(calibration: Floats) -> float:
            squared = (self.believe(scores, evidence, calibration) - wanted) ** 2
            fit = (squared * evidence.seen / evidence.count).sum() / self.stake
            return float(fit + calibration @ calibration / 10)

        return minimise(error, 2)

    def believe(self, scores: Floats, evidence: Evidence, calibration: Floats) -> Floats:
        log_factor, shift = calibration.tolist() or (0, 0)
        return np.where(
            evidence.seen, expit(scores * 2.0**log_factor + self.prior + (shift - 1)), UNSEEN
        )

    def alone(self, evidence: Evidence, expert: int) -> Floats:
        own = evidence.seen & (np.arange(evidence.experts) == expert)
        return np.where(own, 1.0, UNSEEN)

    def confidence(self, belief: Floats) -> Floats:
        return belief.max(1)

    def quality(self, belief: Floats, truth: Array) -> Floats:
        return np.where(belief.max(1) > UNSEEN, pick(truth, _chosen(belief)), self.worst)

    def loss(self, belief: Floats, truth: Array) -> Floats:
        """Return the chosen text's quality gap, plus the squared error of each text's belief."""
        scaled = self._scaled(truth)
        seen = belief > UNSEEN
        errors = (belief - scaled) * seen
        count = np.maximum(seen.sum(1), 1)
        error = (errors**2).sum(1) / count
        if not self.decisive:  # knowing that all the texts are poor does not help to choose one
            error -= (errors.sum(1) / count) ** 2
        return (1 - pick(scaled, belief.argmax(1))) / 2 + error

    def expected_loss(self, belief: Floats) -> Floats:
        """Return what the best text lacks, or a constant if no other expert would supply it."""
        expected_loss = 1 - np.maximum(belief.max(1), 0)
        return expected_loss if self.decisive else np.full_like(expected_loss, 0.5)

    def regret(self, belief: Floats, informed: Floats) -> Floats:
        chosen = belief.argmax(1)
        poorest = np.where(informed > UNSEEN, informed, 1).min(1)
        worth, believed = pick(informed, chosen), pick(belief, chosen)
        # With nothing to answer from, one is worse off than with the poorest text.
        worth = np.where(believed > UNSEEN, worth, poorest - self.stake / 2)
        misjudged = np.where(believed > UNSEEN, believed - worth, 0) ** 2
        regret = informed.max(1) - worth + misjudged / 2
        return regret if self.decisive else regret / (4 * self.stake)

    def summary(self, belief: Floats, evidence: Evidence) -> Floats:
        best = np.maximum(belief.max(1, keepdims=True), 0)
        behind = (best - belief) * evidence.seen / self.stake
        return np.concatenate([behind.clip(max=3), 4 * best - 2, np.log(1.01 - best) + 1], axis=1)

    def answer(self, belief: Floats, outputs: Outputs, names: Sequence[str]) -> dict[str, Any]:
        chosen = int(_chosen(belief))
        confidence = round(float(belief[chosen]), 6)
        return {"output": outputs[chosen].text, "confidence": confidence, "chosen": names[chosen]}
