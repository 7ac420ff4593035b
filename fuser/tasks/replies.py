"""Reading a reply's words for how good it is, as learnt from the records.

That finds the doubt, the refusals and the broken forms of whatever models and language there are.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from experts.core.types import Output
from fuser.arrays import Floats, Ints
from fuser.ridge import out_of_fold_ridge
from fuser.tasks.base import Outputs
from fuser.vocabulary import Vocabulary, ends_of, grams_in, table_of

FOLDS = 4  # as the fuser's: row i is in fold i % FOLDS
MAX_CHARACTERS, END_CHARACTERS = 1200, 60
IN_THE_END = 0x2AAAAAAA  # changes a gram's hash, but not its lowest bit
MIN_REPLIES, MAX_REPLIES = 40, 20_000
_DIGIT = re.compile(r"\d")


def _grams_of(output: Output) -> Ints:
    """Return the grams of its text, and those of its end apart. All digits count as alike."""
    text = _DIGIT.sub("0", ends_of(output.text or "", MAX_CHARACTERS))
    return np.concatenate([grams_in(text), grams_in(text[-END_CHARACTERS:]) ^ IN_THE_END])


@dataclass(frozen=True)
class ReplyReader:
    """Forecasts how far a reply's quality is from its expert's mean. All experts share it."""

    vocabulary: Vocabulary
    weights: Floats  # [grams]
    centre: float
    # Each training reply by its `id`, with its forecast from the folds that left its row out.
    left_out: Mapping[int, tuple[Output, float]] = field(
        default_factory=dict, metadata={"derived": True}
    )

    @classmethod
    def fit(cls, rows: Sequence[Outputs], qualities: Floats) -> Self | None:
        """Learn from `qualities`, [rows, experts]. None if there are too few texts."""
        places = [(i, k) for i, row in enumerate(rows) for k, output in row.items() if output.text]
        places = [place for place in places if np.isfinite(qualities[place])][:MAX_REPLIES]
        numbers, experts = np.array(places, int).reshape(-1, 2).T
        if len(places) < MIN_REPLIES or len(set(numbers % FOLDS)) < 2:
            return None
        outputs = [rows[i][k] for i, k in places]
        grams = list(map(_grams_of, outputs))
        if not len(vocabulary := Vocabulary.fit(grams)):
            return None
        quality = qualities[numbers, experts]
        means = np.bincount(experts, quality) / np.bincount(experts).clip(min=1)
        table = table_of(map(vocabulary.vector, grams), len(vocabulary))
        wanted = (quality - means[experts])[:, None]
        weights, forecasts = out_of_fold_ridge(table, wanted, numbers % FOLDS)
        left_out = {id(o): (o, own.item()) for o, own in zip(outputs, forecasts, strict=True)}
        centre = (table.mean(0) @ weights).item()
        return cls(vocabulary, weights[:, 0].astype(np.float32), centre, left_out)

    def __call__(self, output: Output) -> float | None:
        if not output.text:
            return None
        if id(output) in self.left_out:
            return self.left_out[id(output)][1]
        positions, values = self.vocabulary.vector(_grams_of(output))
        return float(values @ self.weights[positions]) - self.centre
