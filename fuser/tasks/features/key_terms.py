"""How far two free texts make the same claim.

Replies to one question share most of their words, since they repeat it. What they claim lies in the
words that they add: the rare ones, above all those that come early or in bold.
"""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self
from zlib import crc32

import numpy as np

from fuser.arrays import Floats

BUCKETS = 2**16
MAX_CHARACTERS = 4000
MIN_COUNT = 3  # rarer words count as this, so that a new text's weigh what a training text's did
NUMBER_RARITY = 5  # at least: a year or a count is common, and yet is the claim
BOLD, HALVED_AFTER = 4, 4
_WORD = re.compile(r"\w+")
_BOLD = re.compile(r"\*\*([^*\n]+)\*\*")

Terms = dict[str, float]  # of unit length


def _words(text: str) -> list[str]:
    return _WORD.findall(text.casefold())


def _bucket(word: str) -> int:
    return crc32(word.encode()) % BUCKETS


@dataclass(frozen=True)
class KeyTerms:
    """Weighs a text's words."""

    rarity: Floats  # [BUCKETS]: the inverse document frequency of hashed words

    @classmethod
    def fit(cls, rows: Sequence[Iterable[str]]) -> Self:
        counts = np.zeros(BUCKETS)
        for texts in rows:
            words = {word for text in texts for word in _words(text[:MAX_CHARACTERS])}
            counts[list(map(_bucket, words))] += 1
        return cls(np.log((len(rows) + MIN_COUNT) / counts.clip(min=MIN_COUNT)).astype(np.float32))

    def of(self, texts: Iterable[str], question: str) -> list[Terms]:
        asked = set(_words(question[-MAX_CHARACTERS:]))
        return [self._terms(text[:MAX_CHARACTERS], asked) for text in texts]

    def _terms(self, text: str, asked: set[str]) -> Terms:
        bold, terms = set(_words(" ".join(_BOLD.findall(text)))), {}
        added = [word for word in dict.fromkeys(_words(text)) if word not in asked]
        rarities = self.rarity[list(map(_bucket, added))].tolist()
        for place, (word, rarity) in enumerate(zip(added, rarities, strict=True)):
            weight = max(rarity, NUMBER_RARITY) if word.isdigit() else rarity
            terms[word] = weight * (BOLD if word in bold else 1) / (1 + place / HALVED_AFTER)
        length = math.hypot(*terms.values())
        return {word: weight / length for word, weight in terms.items()}


def cosine(one: Terms, other: Terms) -> float:
    return math.fsum(one[word] * other[word] for word in one.keys() & other.keys())
