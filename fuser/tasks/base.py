"""What differs between tasks. Everything else in fusing and planning is shared.

A fuser's *scores*, [rows, width], become a *belief*, whose columns each task defines: for a class
task, a probability for each label.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from experts.core.types import Input, Output
from fuser.arrays import Array, Bools, Floats, Ints
from fuser.evidence import Evidence

if TYPE_CHECKING:
    from torch import Tensor

# One row's usable outputs, by the expert's position.
Outputs = Mapping[int, Output]


def by_expert(rows: Sequence[Outputs], experts: int) -> list[list[Output]]:
    """Return each expert's usable outputs, over all the rows."""
    return [[row[expert] for row in rows if expert in row] for expert in range(experts)]


@dataclass(frozen=True)
class Examples:
    """Evidence with the truth about each row."""

    evidence: Evidence
    truth: Array  # [rows, …], in the task's own form
    asked: Bools  # [rows, experts]: includes those who were asked and gave nothing usable
    output_tokens: Floats | None = None  # [rows, experts], if there are caps; NaN if unknown

    def __len__(self) -> int:
        return len(self.truth)

    def take(self, rows: Any) -> "Examples":
        tokens = None if self.output_tokens is None else self.output_tokens[rows]
        return Examples(self.evidence.take(rows), self.truth[rows], self.asked[rows], tokens)

    def cut(self, rows: Ints, levels: Ints) -> Bools:
        """[rows, experts]: the calls that would be cut off at these levels of their caps."""
        if self.output_tokens is None:
            return np.zeros(levels.shape, bool)
        caps = self.evidence.roster.caps
        return self.output_tokens[rows] > caps[np.arange(len(caps)), levels]

    def random_cuts(self, rows: Ints, asked: Bools, rng: np.random.Generator) -> Bools:
        """Set random caps on half of the rows, and return which of the `asked` they cut off."""
        levels = self.evidence.roster.random_levels(asked.shape, rng)
        if levels.any():
            levels *= rng.random((len(rows), 1)) < 0.5
        return asked & self.cut(rows, levels)


class Task(Protocol):
    """How outputs are encoded, and how answers are believed, scored and given."""

    @property
    def worst(self) -> float:
        """The quality of a row that gets no answer."""
        ...

    @property
    def loss_range(self) -> float | None:
        """The most that one row's quality can differ by, if that is known."""
        ...

    @property
    def answers_recur(self) -> bool:
        """Whether an answer means the same in every row, so that a fuser can learn about it."""
        ...

    def encode(
        self, rows: Sequence[Outputs], input_features: Floats, inputs: Sequence[Input | None] = ()
    ) -> Evidence: ...

    def truth(self, targets: Sequence[Any], rows: Sequence[Outputs] = ()) -> Array: ...

    def as_truth(self, belief: Floats) -> Array:
        """Return the truth as it would be if the belief were right."""
        ...

    def stated(self, evidence: Evidence) -> Floats:
        """[rows, experts, numbers]: the outputs as the published methods read them."""
        ...

    def consensus(self, truths: Array) -> Floats:
        """Score the answers by the truths of each row's neighbours, [rows, neighbours, …]."""
        ...

    def vote(self, evidence: Evidence) -> Floats:
        """Score the answers by giving each expert an equal say."""
        ...

    def basis(self, evidence: Evidence) -> Floats:
        """[rows, experts, width]: the scores of each expert, in a form that can be summed."""
        ...

    def training_loss(self, scores: "Tensor", evidence: Evidence, truth: Array) -> "Tensor": ...

    def calibrate(self, scores: Floats, evidence: Evidence, truth: Array) -> Floats:
        """Fit what `believe` needs, on scores for rows that the scorer did not train on."""
        ...

    def believe(self, scores: Floats, evidence: Evidence, calibration: Floats) -> Floats:
        """Turn scores into a belief. An empty `calibration` takes them as they are."""
        ...

    def alone(self, evidence: Evidence, expert: int) -> Floats:
        """Return the belief that takes this expert's answer as right."""
        ...

    def confidence(self, belief: Floats) -> Floats:
        """[rows]: the chance that the answer is right, or the quality that is expected of it."""
        ...

    def quality(self, belief: Floats, truth: Array) -> Floats:
        """[rows]: what users are promised; higher is better."""
        ...

    def loss(self, belief: Floats, truth: Array) -> Floats:
        """[rows]: what fusers are chosen by. Unlike quality, it also punishes false certainty."""
        ...

    def expected_loss(self, belief: Floats) -> Floats:
        """[rows]: the loss that the belief itself expects."""
        ...

    def regret(self, belief: Floats, informed: Floats) -> Floats:
        """[rows]: the loss that a better informed belief expects of `belief`, less its own."""
        ...

    def summary(self, belief: Floats, evidence: Evidence) -> Floats:
        """[rows, features]: the belief, as a planner reads it."""
        ...

    def answer(self, belief: Floats, outputs: Outputs, names: Sequence[str]) -> dict[str, Any]:
        """Return one row's answer, as fields of a prediction."""
        ...
