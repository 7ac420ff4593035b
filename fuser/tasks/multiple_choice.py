"""The task of multiple choice, where "B" means nothing across rows but agreement does."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from scipy.special import expit

from fuser.arrays import Floats
from fuser.evidence import Evidence
from fuser.tasks.base import Outputs
from fuser.tasks.classification import ClassificationTask
from fuser.tasks.probabilities import sureness


@dataclass(frozen=True)
class MultipleChoiceTask(ClassificationTask):
    """Classification among the letters that some expert gave."""

    answers_recur: ClassVar[bool] = False

    def believe(self, scores: Floats, evidence: Evidence, calibration: Floats) -> Floats:
        # A letter that nobody gave may not be among this row's options, so it never leads.
        proposed = np.maximum(scores, expit(scores) / 100 + 1e-4)
        return super().believe(proposed * (evidence.votes > 0), evidence, calibration)

    def summary(self, belief: Floats, evidence: Evidence) -> Floats:
        return sureness(belief)

    def answer(self, belief: Floats, outputs: Outputs, names: Sequence[str]) -> dict[str, Any]:
        """`probs` has only the letters given; the rest is the chance that all are wrong."""
        answer = super().answer(belief, outputs, names)
        given = {label for o in outputs.values() for label in o.probs or [o.label]}
        return answer | {"probs": {k: p for k, p in answer["probs"].items() if k in given}}
