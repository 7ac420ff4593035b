"""How alike two experts' answers are."""

import re
from decimal import Decimal
from functools import lru_cache
from itertools import pairwise

MAX_CHARACTERS = 4000
_NUMBER = re.compile(r"[-+]?(\d{1,3}(,\d{3})+|\d+)?(\.\d+)?")
_WORD = re.compile(r"\w+|[^\w\s]")


def canonical(answer: str) -> str:
    """The form in which `$1,250.00` equals `1250`, and `**Paris.**` equals `paris`."""
    answer = " ".join(answer.casefold().split()).lstrip(" *\"'`$").rstrip(" *\"'`$.")
    if len(answer) < 28 and answer.strip("+-") and _NUMBER.fullmatch(answer):
        return f"{Decimal(answer.replace(',', '')).normalize() + 0:f}"
    return answer


def overlap(one: str, other: str) -> float:
    """The Dice coefficient of their words and word pairs."""
    ours, theirs = _grams(one[:MAX_CHARACTERS]), _grams(other[:MAX_CHARACTERS])
    return 2 * len(ours & theirs) / (len(ours) + len(theirs)) if ours or theirs else 1.0


@lru_cache(1024)  # a request compares the same texts at each of its steps
def _grams(text: str) -> frozenset[str]:
    words = _WORD.findall(text.casefold())
    return frozenset([*words, *map(" ".join, pairwise(words))])
