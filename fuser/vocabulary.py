"""Texts as TF-IDF vectors of hashed grams: words, pairs of words, and runs of characters in a word.

The student, the input encoder and the reader of replies all read texts this way. In scripts that
have no spaces, each character counts as a word. Bundles store the hashes, so they must not change.
"""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from fuser.arrays import Floats, Ints
from fuser.compiled import compiled

UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[^\W_{UNSPACED}]+|\S")
SHORTEST_RUN, LONGEST_RUN = 2, 5  # of characters, with the spaces around a word
WORD, RUN = 0, 1  # the lowest bit of a hash

RUN_WEIGHT = 0.5  # a word has many runs, which would drown it out
MIN_TEXTS = 2  # that a gram must be in to be kept
MAX_SHARE = 0.98  # of the texts: a gram that is in more is a template's, and has no weight
MAX_GRAMS = 50_000


class Vector(NamedTuple):
    """A sparse row."""

    positions: Ints
    values: Floats


def ends_of(text: str, length: int) -> str:
    """Keep both ends of a long text, since the question may come before its material or after."""
    return text if len(text) <= length else f"{text[: length // 2]}\n{text[-length // 2 :]}"


def grams_in(text: str) -> Ints:
    """Return the distinct hashes of a text's grams, in order."""
    words = _WORD.findall(unicodedata.normalize("NFKC", text).casefold())
    spaced = f" {' '.join(words)} ".encode("utf-32-le", errors="replace")
    hashes = np.sort(_hashes(np.frombuffer(spaced, np.uint32)))
    return hashes[np.flatnonzero(np.diff(hashes, prepend=-1))]


@compiled
def _mixed(state: int, character: int) -> int:
    """Take one step of the hash FNV-1a."""
    return ((state ^ character) * 16777619) & 0xFFFFFFFF


@compiled
def _hashes(text: Ints) -> Ints:
    """Hash the grams of a text whose words each have one space on either side."""
    spaces = np.flatnonzero(text == ord(" "))
    hashes, count = np.empty(LONGEST_RUN * len(text), np.int64), 0
    for word in range(len(spaces) - 1):
        start, end = spaces[word], spaces[word + 1]
        state = 2166136261
        for place in range(start, spaces[min(word + 2, len(spaces) - 1)] + 1):
            state = _mixed(state, int(text[place]))
            if place > start + 1 and text[place] == ord(" "):  # the word, and then the pair
                hashes[count], count = state >> 2 << 1 | WORD, count + 1
        for first in range(start, end if end - start > 2 else start):
            state = 2166136261
            for place in range(first, min(first + LONGEST_RUN, end + 1)):
                state = _mixed(state, int(text[place]))
                if place - first + 1 >= SHORTEST_RUN:
                    hashes[count], count = state >> 2 << 1 | RUN, count + 1
    return hashes[:count].astype(np.int32)


@dataclass(frozen=True)
class Vocabulary:
    """The grams that recurred in some texts, and the weight of each."""

    hashes: Ints  # in order
    counts: Ints  # of the texts that have each
    texts: int

    def __post_init__(self) -> None:
        self.vector(grams_in("a"))  # compiled now, so that no request waits for that

    @classmethod
    def fit(cls, texts: Sequence[Ints], most: int = MAX_GRAMS) -> Self:
        """Keep the commonest grams of these texts, each given as its grams."""
        hashes, counts = np.unique(np.concatenate(texts), return_counts=True)
        commonest = np.argsort(-counts, kind="stable")[: min(most, (counts >= MIN_TEXTS).sum())]
        kept = np.sort(commonest)
        return cls(hashes[kept], counts[kept].astype(np.int32), len(texts))

    def __len__(self) -> int:
        return len(self.hashes)

    def vector(self, grams: Ints, is_fitted: bool = False) -> Vector:
        """Return a text's known grams, as their part of a vector of unit length.

        So the less of a text is known, the shorter its vector. One that `is_fitted` is among the
        vocabulary's own texts, and is read as if it were not.
        """
        return Vector(*_weighed(grams, self.hashes, self.counts, self.texts, is_fitted))

    def known_share(self, grams: Ints, is_fitted: bool = False) -> float:
        """Return the share of a text's grams that it knows, which is 1 for an empty text."""
        if not (len(grams) and len(self)):
            return float(not len(grams))
        places = self.hashes.searchsorted(grams).clip(max=len(self) - 1)
        is_known = (self.hashes[places] == grams) & (self.counts[places] >= MIN_TEXTS + is_fitted)
        return float(is_known.mean())


@compiled
def _weighed(
    grams: Ints, hashes: Ints, counts: Ints, texts: int, is_fitted: bool
) -> tuple[Ints, Floats]:
    positions, values = np.empty(len(grams), np.int32), np.empty(len(grams), np.float32)
    found, squares = 0, 1e-12
    for gram in grams:
        position = np.searchsorted(hashes, gram)
        is_kept = position < len(hashes) and hashes[position] == gram
        count = counts[position] - is_fitted if is_kept else 0
        if count > MAX_SHARE * (texts - is_fitted):
            continue
        weight = np.sqrt(np.log((texts + 1) / (count + 1)) + 0.5) * (
            RUN_WEIGHT if gram & RUN else 1
        )
        squares += weight * weight
        if count >= MIN_TEXTS:
            positions[found], values[found], found = position, weight, found + 1
    return positions[:found], values[:found] / np.float32(np.sqrt(squares))


def table_of(vectors: Iterable[Vector], width: int) -> Any:
    """Stack vectors as a sparse matrix."""
    from scipy.sparse import csr_array

    positions, values = zip(*vectors, strict=True)
    starts = np.cumsum([0, *map(len, positions)], dtype=np.int32)
    parts = np.concatenate(values), np.concatenate(positions).astype(np.int32), starts
    return csr_array(parts, (len(positions), width))
