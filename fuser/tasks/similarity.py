"""How alike two experts' answers are: by equality, by all their words, or by their key terms.

Replies to one question share most of their words, since they repeat it. What they claim lies in
their *key terms*, the words that they add: the rare ones, above all those early or in bold.
"""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import combinations, pairwise, zip_longest
from operator import eq
from typing import Any, Self
from zlib import crc32

import numpy as np

from experts.core.inputs import text_of
from experts.core.parsing.answers import canonical, currencies_in, is_call
from experts.core.types import Input
from fuser.arrays import Floats, correlation
from fuser.tasks.base import Outputs

BUCKETS = 2**16
MAX_CHARACTERS = 4000
MIN_COUNT = 3  # rarer words count as this, so that a new text's weigh what a training text's did
NUMBER_RARITY = 5  # at least: a year or a count is common, and yet is the claim
BOLD, HALVED_AFTER = 4, 4
_WORD = re.compile(r"\w+")
_BOLD = re.compile(r"\*\*([^*\n]+)\*\*")

Terms = dict[str, float]  # of unit length

MAX_COMPARED = 1000  # rows on which the way to compare is chosen
_TOKEN = re.compile(r"\w+|[^\w\s]")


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
        bold = set(_words(" ".join(_BOLD.findall(text))))
        terms = {}
        added = [word for word in dict.fromkeys(_words(text)) if word not in asked]
        rarities = self.rarity[list(map(_bucket, added))].tolist()
        for place, (word, rarity) in enumerate(zip(added, rarities, strict=True)):
            weight = max(rarity, NUMBER_RARITY) if word.isdigit() else rarity
            terms[word] = weight * (BOLD if word in bold else 1) / (1 + place / HALVED_AFTER)
        length = math.hypot(*terms.values())
        return {word: weight / length for word, weight in terms.items()}


def cosine(one: Terms, other: Terms) -> float:
    return math.fsum(one[word] * other[word] for word in one.keys() & other.keys())


def likenesses(
    rows: Sequence[Outputs],
    inputs: Sequence[Input | None],
    experts: int,
    short: bool,
    key_terms: KeyTerms | None,
) -> Floats:
    """[rows, experts, experts]: how alike each pair is, from 0 to 1; 0 if either is missing."""
    likeness = np.zeros((len(rows), experts, experts))
    alike: Callable[[Any, Any], float] = cosine if key_terms else overlap
    if short:
        alike = eq
    for row, (outputs, item) in enumerate(zip_longest(rows, inputs)):
        texts = {expert: output.label or "" for expert, output in outputs.items()}
        answers: list[Any] = list(texts.values())
        if short:
            answers = list(map(canonical, answers))
        elif key_terms and len(answers) > 1:
            answers = key_terms.of(answers, text_of(item) or "")
        if short and len(currencies_in(texts.values())) > 1:
            answers = [(canonical(text), currencies_in([text])) for text in texts.values()]
        for expert in outputs:
            likeness[row, expert, expert] = 1
        for (j, one), (k, other) in combinations(zip(outputs, answers, strict=True), 2):
            calls = is_call(texts[j]) or is_call(texts[k])  # nearly the same call is another call
            same = texts[j] == texts[k] if calls else alike(one, other)
            likeness[row, j, k] = likeness[row, k, j] = same
    return likeness


def telling_key_terms(
    rows: Sequence[Outputs], inputs: Sequence[Input | None], qualities: Floats
) -> KeyTerms | None:
    """Fit key terms, and return them if agreeing in them tells quality better than all words do."""
    key_terms = KeyTerms.fit([[o.label or "" for o in outputs.values()] for outputs in rows])
    rows, inputs, qualities = rows[:MAX_COMPARED], inputs[:MAX_COMPARED], qualities[:MAX_COMPARED]
    others = np.array([[max(len(outputs) - 1, 1)] for outputs in rows])

    def tells(terms: KeyTerms | None) -> float:
        agreement = likenesses(rows, inputs, qualities.shape[1], False, terms).sum(2) - 1
        return float(correlation(agreement / others, qualities).mean())

    return key_terms if tells(key_terms) > tells(None) + 1 / np.sqrt(len(rows)) else None


def overlap(one: str, other: str) -> float:
    """Return the Dice coefficient of their words and word pairs."""
    ours, theirs = _grams(one[:MAX_CHARACTERS]), _grams(other[:MAX_CHARACTERS])
    return 2 * len(ours & theirs) / (len(ours) + len(theirs)) if ours or theirs else 1.0


@lru_cache(1024)  # a request compares the same texts at each of its steps
def _grams(text: str) -> frozenset[str]:
    words = _TOKEN.findall(text.casefold())
    return frozenset([*words, *map(" ".join, pairwise(words))])
