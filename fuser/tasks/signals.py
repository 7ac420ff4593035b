"""Signals: the numbers that tasks read off an output, beside its answer.

They are what the expert reported, the cues in its reply, and its hidden state. A confidence is a
feature, not a probability: one service says 0.08 when it is right. So each number is read against
what the same expert gave in training.
"""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from experts.core.types import Output
from fuser.arrays import Bools, Floats, correlation
from fuser.compiled import compiled
from fuser.tasks.base import Outputs
from fuser.tasks.replies import ReplyReader

QUANTILES = 255
SIGNALS = 3

MIN_STANDARD_ERRORS = 3  # by which a cue must go with the quality of some expert's replies

EMBEDDING_DIMENSIONS = 12
MAX_EMBEDDINGS = 4000  # that a projection is fitted on

Embedding = Sequence[float] | None


def confidence_of(output: Output) -> float | None:
    return max(output.probs.values()) if output.probs else output.confidence


@dataclass(frozen=True)
class Scales:
    """The distribution of each expert's reported numbers."""

    quantiles: Floats  # [experts, QUANTILES]

    def __post_init__(self) -> None:
        self.signals(0, None)  # compiled now, so that no request waits for that

    @classmethod
    def fit(cls, reported: Iterable[Iterable[float | None]]) -> Self:
        """Fit on each expert's numbers, leaving out those that are None."""
        known = [[value for value in own if value is not None] or [0.0] for own in reported]
        levels = (np.arange(QUANTILES) + 0.5) / QUANTILES
        return cls(np.stack([np.quantile(own, levels, method="nearest") for own in known]))

    @cached_property
    def _moments(self) -> Floats:
        return np.stack([self.quantiles.mean(1), self.quantiles.std(1)], axis=1)

    def signals(self, expert: int, value: float | None) -> tuple[float, float, float]:
        """Return the number's rank, extremeness and standard score; zeros if there is none."""
        number = math.nan if value is None else float(value)
        return _signals(self.quantiles, self._moments, expert, number)

    def fill(self, signals: Floats, values: Floats, seen: Bools) -> None:
        """Write the first `signals` of all the `seen`, from [rows, experts] with NaN for none."""
        _fill(self.quantiles, self._moments, signals, values, seen)

    def restore(self, signals: Floats) -> Floats:
        """[rows, experts]: the reported numbers again, from their standard scores."""
        restored = self.quantiles.mean(1) + signals[:, :, 2] * self.quantiles.std(1)
        return restored.astype(signals.dtype)


@compiled
def _signals(
    quantiles: Floats, moments: Floats, expert: int, value: float
) -> tuple[float, float, float]:
    own = quantiles[expert]
    if math.isnan(value) or own[0] == own[-1]:
        return 0.0, 0.0, 0.0
    below = (np.searchsorted(own, value) + np.searchsorted(own, value, side="right")) / 2
    rank = (below / QUANTILES - 0.5) * 3.4  # unit variance
    score = (value - moments[expert, 0]) / moments[expert, 1]
    return rank, rank * rank - 1, max(-4.0, min(4.0, score))


@compiled
def _fill(quantiles: Floats, moments: Floats, signals: Floats, values: Floats, seen: Bools) -> None:
    for row, expert in np.ndindex(seen.shape):
        if seen[row, expert]:
            own = _signals(quantiles, moments, expert, float(values[row, expert]))
            for place, signal in enumerate(own):
                signals[row, expert, place] = signal


def _tokens(output: Output) -> float | None:
    return None if output.output_tokens is None else math.log1p(output.output_tokens)


Read = Callable[[Output], float | None]

# Bundles store these names, so what each one reads must not change.
CUES: dict[str, Read] = {"tokens": _tokens, "truncated": lambda output: bool(output.truncated)}
WORDING = "wording"  # the cue that a `ReplyReader` gives


@dataclass(frozen=True)
class Phrases:
    """Finds fixed phrases at the start of a reply. Only bundles of format 2 read replies so."""

    pattern: str

    def __call__(self, output: Output) -> float | None:
        if output.text is None:
            return None
        return bool(re.search(self.pattern, output.text[:600].casefold().replace("\u2019", "'")))


@dataclass(frozen=True)
class Cues:
    """The cues that told good replies from bad in training, and each expert's usual values."""

    names: tuple[str, ...] = ()
    scales: tuple[Scales, ...] = ()
    wording: ReplyReader | Phrases | None = None

    @classmethod
    def fit(cls, rows: Sequence[Outputs], qualities: Floats, independent: int) -> Self:
        """Keep the cues that correlate with `qualities`, [rows, experts].

        Only the first `independent` rows count as evidence. The others repeat them.
        """
        reader = ReplyReader.fit(rows[:independent], qualities[:independent])
        kept = {}
        for name, read in (CUES | ({WORDING: reader} if reader else {})).items():
            values = np.full(qualities.shape, np.nan)
            for row, outputs in enumerate(rows):
                for expert, output in outputs.items():
                    values[row, expert] = read(output)
            known = np.isfinite(values[:independent]).sum(0)
            significance = correlation(values, qualities) * np.sqrt(known)
            # A forecast that goes against the truth has learnt only the other folds' noise.
            if (significance if name == WORDING else abs(significance)).max() > MIN_STANDARD_ERRORS:
                kept[name] = Scales.fit([own[np.isfinite(own)].tolist() for own in values.T])
        return cls(tuple(kept), tuple(kept.values()), reader if WORDING in kept else None)

    @property
    def width(self) -> int:
        return len(self.names)

    @cached_property
    def _readers(self) -> list[Read]:
        known = CUES | ({WORDING: self.wording} if self.wording else {})
        return [known[name] for name in self.names]

    def signals(self, expert: int, output: Output) -> list[float]:
        pairs = zip(self._readers, self.scales, strict=True)
        return [scales.signals(expert, read(output))[2] for read, scales in pairs]


NO_CUES = Cues()


@dataclass(frozen=True)
class Projection:
    """Maps one expert's embeddings to their few principal directions."""

    directions: Floats  # [size of the embedding, dimensions]
    centre: Floats  # [dimensions]

    @classmethod
    def fit(cls, embeddings: Sequence[Embedding]) -> Self:
        given = [embedding for embedding in embeddings if embedding][:MAX_EMBEDDINGS]
        table = np.array([embedding for embedding in given if len(embedding) == len(given[0])])
        if len(table) <= EMBEDDING_DIMENSIONS or not table.std(0).any():
            return cls(np.zeros((0, 0)), np.zeros(0))
        _, strengths, directions = np.linalg.svd(table - table.mean(0), full_matrices=False)
        # One scale for all, so that the faint directions stay faint.
        scaled = directions[:EMBEDDING_DIMENSIONS].T * (1.5 * np.sqrt(len(table)) / strengths[0])
        return cls(scaled.astype(np.float32), table.mean(0) @ scaled)

    def __call__(self, embedding: Embedding) -> Floats:
        """Project an embedding. One that is missing, or of an unknown size, gives zeros."""
        if not embedding or len(embedding) != len(self.directions):
            return np.zeros(len(self.centre))
        return (np.array(embedding) @ self.directions - self.centre).clip(-5, 5)
