"""The fields of a JSON object in a model's reply, which may be wrapped in prose, or broken."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from experts.core.parsing.answers import MAX_JSON, json_in

MAX_DEPTH = 32
_KEY = re.compile(r"""(["']?)([^\W\d][\w \-.]{0,79}|(?<=")[^"\n]{1,80})\1\s*:\s*""")
_ENDS = re.compile(r"[ \t]*(?:,(?!\d)|\}|\r?\n)")
_SINGLE_QUOTED = re.compile(r"'([^'\\\n]*)'")
_PYTHON = {"None": None, "True": True, "False": False}
_WORD = re.compile("|".join(_PYTHON))
_SKIPPED = re.compile(r'"(?:[^"\\]|\\.)*+"?|\w+|.', re.DOTALL)


def _finite(text: str) -> float:
    if not abs(number := float(text)) < float("inf"):
        raise ValueError(text)
    return number


_DECODER = json.JSONDecoder(parse_float=_finite, parse_constant=_finite, strict=False)


def object_in(text: str, is_field: Callable[[str], Any]) -> dict[str, Any] | None:
    """The last object that has a field, since a model may draft before it answers.

    Of a broken object, the pairs that are whole. A number at the very end may have been cut short,
    and is left out.
    """
    is_several = isinstance(whole := json_in(text), list) and len(whole) > 1
    if len(text) > MAX_JSON or is_several:
        return None
    found, start = None, text.find("{")
    while start >= 0:
        said, end = _object_at(text, start)
        if len(said) == 1 and not any(map(is_field, said)):  # as in {"invoice": {…}}
            said = inner if isinstance(inner := next(iter(said.values())), dict) else said
        if any(map(is_field, said)) or (found is None and text[start:end] == "{}"):
            found = said
        start = text.find("{", end)
    return found


def _object_at(text: str, start: int) -> tuple[dict[str, Any], int]:
    """Its own pairs, and never those of an object within it. With where it ends."""
    with suppress(ValueError, RecursionError):
        whole, end = _DECODER.raw_decode(text, start)
        if _depth(whole) <= MAX_DEPTH:
            return whole, end
    said: dict[str, Any] = {}
    place, depth = start + 1, 1
    while depth and place < len(text):
        if depth == 1 and (key := _KEY.match(text, place)):
            place = key.end()
            with suppress(ValueError, RecursionError):
                said[key[2].strip()], place = _value_at(text, place)
        elif piece := _SKIPPED.match(text, place):
            depth += (piece[0] in ("{", "[")) - (piece[0] in ("}", "]"))
            place = piece.end()
    return said, place


def _value_at(text: str, start: int) -> tuple[Any, int]:
    value: Any
    if quoted := _SINGLE_QUOTED.match(text, start):
        value, end = quoted[1], quoted.end()
    elif word := _WORD.match(text, start):
        value, end = _PYTHON[word[0]], word.end()
    else:
        value, end = _DECODER.raw_decode(text, start)
    is_closed = end == len(text) and text[-1] in "\"']}"
    if not (is_closed or _ENDS.match(text, end)) or _depth(value) > MAX_DEPTH:
        raise ValueError("the value goes on, as in 1,250 or 2024-05-01")
    return value, end


def _depth(value: Any) -> int:
    inner = value.values() if isinstance(value, dict) else value if type(value) is list else ()
    return 1 + max(map(_depth, inner), default=0)
