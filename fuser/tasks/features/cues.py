"""What a reply gives away about itself: long thinking, hedging, and being cut off."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from experts.core.types import Output
from fuser.arrays import Floats, correlation
from fuser.tasks.base import Outputs
from fuser.tasks.features.signals import Scales

MIN_STANDARD_ERRORS = 3  # by which a cue must go with the quality of some expert's replies
_HEDGE = re.compile(
    r"\b(i (do not|don't|can ?not|can't|am not|could not|couldn't|believe|think)"
    r"|i'm (not|sorry|unable)|not (sure|certain|aware)|unable to|no (reliable|record|information)"
    r"|likely|probably|possibly|may be|verify|could you|unclear)"
)


def _hedging(output: Output) -> float | None:
    """In English. The start of a text is where a refusal or a doubt is put."""
    if output.text is None:
        return None
    return bool(_HEDGE.search(output.text[:600].casefold().replace("\u2019", "'")))


def _tokens(output: Output) -> float | None:
    return None if output.output_tokens is None else math.log1p(output.output_tokens)


# Bundles store these names, so what each one reads must not change.
CUES: dict[str, Callable[[Output], float | None]] = {
    "tokens": _tokens,
    "hedging": _hedging,
    "truncated": lambda output: bool(output.truncated),
}


@dataclass(frozen=True)
class Cues:
    """The cues that told good replies from bad in training, and each expert's usual values."""

    names: tuple[str, ...] = ()
    scales: tuple[Scales, ...] = ()

    @classmethod
    def fit(cls, rows: Sequence[Outputs], qualities: Floats, independent: int) -> Self:
        """`qualities` is [rows, experts]. Only the first `independent` rows are no repeats."""
        kept = {}
        for name, read in CUES.items():
            values = np.full(qualities.shape, np.nan)
            for row, outputs in enumerate(rows):
                for expert, output in outputs.items():
                    values[row, expert] = read(output)
            known = np.isfinite(values[:independent]).sum(0)
            if (abs(correlation(values, qualities)) * np.sqrt(known)).max() > MIN_STANDARD_ERRORS:
                kept[name] = Scales.fit([own[np.isfinite(own)].tolist() for own in values.T])
        return cls(tuple(kept), tuple(kept.values()))

    @property
    def width(self) -> int:
        return len(self.names)

    def signals(self, expert: int, output: Output) -> list[float]:
        pairs = zip(self.names, self.scales, strict=True)
        return [scales.signals(expert, CUES[name](output))[2] for name, scales in pairs]


NO_CUES = Cues()
