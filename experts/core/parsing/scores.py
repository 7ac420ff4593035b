"""Reading a judge's score. A reply that gives none, or two that differ, has no score."""

import math
import re
from dataclasses import dataclass

from experts.core.parsing import words
from experts.core.parsing.amounts import narrow
from experts.core.parsing.answers import number_in
from experts.core.parsing.parser import OutputParser

_NUMBER = r"-?\d+(?:\.\d+)?(?:e-\d+)?"
_RANGE = r"(?<![\d.])[01] ?(?:\([^()]*\) ?)?(?:[-\u2013\u2014~到至]|to|and|bis|à|до) ?(\d+)"
_OUT_OF = r"(?:/|\bout of|\bmax(?:imum)?:?|\bиз|\bsur|\bvon|满分) ?(\d+)(?:\.0)?"
_SCALE = re.compile(rf"{_RANGE}|{_OUT_OF}", re.IGNORECASE)
_ASIDE = re.compile(r"\([^()]*\)|\[[^\[\]]*\]")
_ENDED = rf"({_NUMBER})(?![.,]?\d| ?(?:[-\u2013\u2014~]|to|or) ?\d|%)"
_NAMED = rf"(?:{words.SCORE})(?:{words.IS}| of)?[^\w\n]*?\n?[ *]*{_ENDED}"
_FORMS = [  # the surest first
    re.compile(form, re.IGNORECASE)
    for form in (
        rf"(?:final|overall|total)[ _]{_NAMED}",
        _NAMED,
        rf"\[\[({_NUMBER})\]\]",
        rf"(?<![\d.])({_NUMBER})\** ?(?=/ ?10\b|out of 10\b)",
        rf"\A[\s*]*({_NUMBER})\**(?: ?/ ?\d| out of|\.?\s*\n| [-\u2013\u2014] \D)",
    )
]


def top_of_scale(text: str) -> int | None:
    """Return the highest score of the last scale that a text names, as in "from 1 to 5"."""
    tops = [int(found[1] or found[2]) for found in _SCALE.finditer(text)]
    return tops[-1] if tops else None


def score_in(text: str, top: float = math.inf) -> float | None:
    """`top` is that of the scale that was asked for, which then starts at 0."""
    text = narrow(text)
    if top < math.inf and any(int(stated) != top for stated in re.findall(_OUT_OF, text)):
        return None
    scores = _candidates(_ASIDE.sub(_unless_scale, text))
    is_in_range = top == math.inf or all(0 <= score <= top for score in scores)
    return scores.pop() if len(scores) == 1 and is_in_range else None


def _unless_scale(aside: re.Match[str]) -> str:
    is_scale = _SCALE.search(aside[0]) and not re.fullmatch(rf".{_NUMBER} ?/ ?\d+.", aside[0])
    return "" if is_scale else aside[0]


def _candidates(text: str) -> set[float]:
    for form in _FORMS:
        if found := form.findall(text):
            return set(map(float, found))
    # "The answer is 4" may be the judge's own answer to the question.
    number = None if "answer is" in text.lower() else number_in(text)
    return set() if number is None else {float(number)}


@dataclass(frozen=True)
class ScoreParser(OutputParser):
    """Reads a judge's outputs as numbers."""

    top: float = math.inf

    def _short_answer(self, text: str) -> str:
        return "" if (score := score_in(text, self.top)) is None else f"{score:.15f}"
