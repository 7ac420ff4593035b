"""Reading a judge's score. A reply that gives none, or two that differ, has no score."""

import math
import re
from dataclasses import dataclass

from experts.core.parsing import words
from experts.core.parsing.amounts import narrow
from experts.core.parsing.answers import number_in
from experts.core.parsing.parser import OutputParser

_NUMBER = r"-?\d{1,20}(?:\.\d{1,20})?(?:e-\d{1,3})?"
_TO = r"(?:[-\u2013\u2014~到至]|to|and|bis|à|до)"
_RANGE = re.compile(
    rf"(?<![\d.])[01] ?(?:\([^()]{{0,80}}\) ?)?{_TO} ?(\d{{1,3}})(?!\d)", re.IGNORECASE
)
_OUT_OF = re.compile(
    r"(?:/|\bout of|\bmax:?|\bиз|\bsur|\bvon|满分) ?(\d{1,3})(?!\d)", re.IGNORECASE
)
_ASIDE = re.compile(r"\([^()]*\)|\[[^\[\]]*\]")

# A whole number, and no end of a range such as 7-8.
_ALONE = rf"(?<![\d.,])({_NUMBER})(?![.,]?\d| ?(?:[-\u2013\u2014~]|to|or) ?\d|%)"
_SCORE = rf"(?<![a-z])(?:{words.SCORE})"
# What leads from the word to its number, as in `**: `. A numbered list may not follow.
_MARK = rf"""(?:[ *"]{{0,5}}[:=]|{words.IS})[ *"\[(]{{0,9}}(?:\s{{1,9}}(?![\d]+[.)] ))?\*{{0,3}}"""
_OVERALL = re.compile(rf"\b(?:final|overall|total)(?:[ _]{_SCORE})?{_MARK}{_ALONE}", re.IGNORECASE)
# As in "Score: 9", "[[9]]" and "9/10", or a 9 that opens the reply.
_MARKED = [
    re.compile(form, re.IGNORECASE)
    for form in (
        rf"{_SCORE}{_MARK}{_ALONE}",
        rf"\[\[({_NUMBER})\]\]",
        rf"{_ALONE}\*{{0,3}} ?(?=/ ?10\b|out of 10\b)",
        rf"\A[\s*]*+({_NUMBER})\*{{0,3}}(?: ?/ ?\d| out of|\.? *+\r?\n| [-\u2013\u2014] \D)",
    )
]
_MENTIONED = re.compile(rf"{_SCORE}(?: of)? \*{{0,3}}{_ALONE}", re.IGNORECASE)


def top_of_scale(text: str) -> int | None:
    """Return the highest score of the scale that a text names, as in "from 1 to 5"."""
    return max(map(int, _RANGE.findall(text) or _OUT_OF.findall(text)), default=None)


def score_in(text: str, top: float = math.inf) -> float | None:
    """`top` is that of the scale that was asked for, which then starts at 0."""
    text = narrow(text)
    scores = _candidates(_ASIDE.sub(_unless_scale, text))
    is_on_scale = top_of_scale(text) in (top, None) and all(0 <= score <= top for score in scores)
    return scores.pop() if len(scores) == 1 and (top == math.inf or is_on_scale) else None


def _unless_scale(aside: re.Match[str]) -> str:
    is_scale = top_of_scale(aside[0]) and not re.fullmatch(rf".{_NUMBER} ?/ ?\d+.", aside[0])
    return "" if is_scale else aside[0]


def _candidates(text: str) -> set[float]:
    if found := _OVERALL.findall(text) or [n for form in _MARKED for n in form.findall(text)]:
        return set(map(float, found))
    if found := _MENTIONED.findall(text):  # in prose, so any other number may be the one
        unscaled = _OUT_OF.sub("", _RANGE.sub("", text))
        return set(map(float, [*found, *re.findall(_NUMBER, unscaled)]))
    # "The answer is 4" may be the judge's own answer to the question.
    number = None if "answer is" in text.lower() else number_in(text)
    return set() if number is None else {float(number)}


@dataclass(frozen=True)
class ScoreParser(OutputParser):
    """Reads a judge's outputs as numbers."""

    top: float = math.inf

    def _short_answer(self, text: str) -> str:
        return "" if (score := score_in(text, self.top)) is None else f"{score:.15f}"
