"""The task before anything is learnt: one expert's answer is passed on as it is."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from experts.core.parsing.parser import OutputParser
from experts.core.types import Input
from fuser.arrays import Floats
from fuser.evidence import Evidence
from fuser.tasks.base import Outputs


@dataclass(frozen=True)
class VerbatimTask:
    """It has the part of a `Task` that serving needs. No confidence is claimed."""

    parser: OutputParser
    loss_range: ClassVar[float] = 1.0

    def encode(
        self, rows: Sequence[Outputs], input_features: Floats, inputs: Sequence[Input | None] = ()
    ) -> Evidence:
        whole = self.parser.answer_of
        seen = np.array([[bool(outputs) and whole(outputs[0]) is not None] for outputs in rows])
        nothing = np.zeros((len(rows), 1, 1))
        return Evidence(seen, nothing.astype(int), nothing, nothing, input_features, 1)

    def vote(self, evidence: Evidence) -> Floats:
        return evidence.seen.astype(float)

    def believe(self, scores: Floats, evidence: Evidence, calibration: Floats) -> Floats:
        return scores

    def answer(self, belief: Floats, outputs: Outputs, names: Sequence[str]) -> dict[str, Any]:
        if self.parser.task.answer == "text":
            return {"output": outputs[0].text, "confidence": None, "chosen": names[0]}
        probs = {"probs": outputs[0].probs} if outputs[0].probs else {}
        return {"output": self.parser.answer_of(outputs[0]), "confidence": None} | probs
