"""How alike two experts' answers are."""

import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import combinations, pairwise, zip_longest
from operator import eq
from typing import Any

import numpy as np

from experts.core.inputs import text_of
from experts.core.parsing.answers import canonical, is_call
from experts.core.types import Input
from fuser.arrays import Floats, correlation
from fuser.tasks.base import Outputs
from fuser.tasks.features.key_terms import KeyTerms, cosine

MAX_CHARACTERS = 4000
MAX_COMPARED = 1000  # rows on which the way to compare is chosen
_WORD = re.compile(r"\w+|[^\w\s]")


def likenesses(
    rows: Sequence[Outputs],
    inputs: Sequence[Input | None],
    experts: int,
    short: bool,
    key_terms: KeyTerms | None,
) -> Floats:
    """[rows, experts, experts]: from 0 to 1, and 0 where either gave no answer."""
    likeness = np.zeros((len(rows), experts, experts))
    alike: Callable[[Any, Any], float] = eq if short else cosine if key_terms else overlap
    for row, (outputs, item) in enumerate(zip_longest(rows, inputs)):
        texts = {expert: output.label or "" for expert, output in outputs.items()}
        answers: list[Any] = list(texts.values())
        if short:
            answers = list(map(canonical, answers))
        elif key_terms and len(answers) > 1:
            answers = key_terms.of(answers, text_of(item) or "")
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
    """Key terms, if agreeing in those says more about a text's quality than in all its words."""
    key_terms = KeyTerms.fit([[o.label or "" for o in outputs.values()] for outputs in rows])
    rows, inputs, qualities = rows[:MAX_COMPARED], inputs[:MAX_COMPARED], qualities[:MAX_COMPARED]
    others = np.array([[max(len(outputs) - 1, 1)] for outputs in rows])

    def tells(terms: KeyTerms | None) -> float:
        agreement = likenesses(rows, inputs, qualities.shape[1], False, terms).sum(2) - 1
        return float(correlation(agreement / others, qualities).mean())

    return key_terms if tells(key_terms) > tells(None) + 1 / np.sqrt(len(rows)) else None


def overlap(one: str, other: str) -> float:
    """The Dice coefficient of their words and word pairs."""
    ours, theirs = _grams(one[:MAX_CHARACTERS]), _grams(other[:MAX_CHARACTERS])
    return 2 * len(ours & theirs) / (len(ours) + len(theirs)) if ours or theirs else 1.0


@lru_cache(1024)  # a request compares the same texts at each of its steps
def _grams(text: str) -> frozenset[str]:
    words = _WORD.findall(text.casefold())
    return frozenset([*words, *map(" ".join, pairwise(words))])
