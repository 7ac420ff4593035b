"""Reading a JSON object from a model's reply, which may be wrapped in prose, or broken.

Only whole values are read. json-repair doesn't fit here: it completes a value that was cut off, and
reads `1 250` as 1.
"""

import ast
import json
import math
import re
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from experts.core.parsing.answers import MAX_JSON, json_in

MAX_DEPTH = 32
_KEY = re.compile(r"""(["']|(?<!"))([^\W\d][\w \-.]{0,79}|(?<=")[^"\n]{1,80})\1\s*:\s*""")
_ENDS = re.compile(r"[ \t]*(?:,(?!\d)|\}|\r?\n)")
# It ends at the quote that the next key or the object's end follows, so it may hold apostrophes.
_SINGLE_QUOTED = re.compile(
    r"""'((?:[^\\\n]|\\.)*?)'(?=[ \t]*(?:[}\r\n]|\Z|,\s*(?:["'}]|\w+\s*:|\Z)))"""
)
_RUNS_ON = re.compile(r"(?<!\\)'(?!\w)")  # only within a word is a bare quote surely an apostrophe
_IN_LITERAL = re.compile(r""" "(?:[^"\\]|\\.)*+" | '(?:[^'\\]|\\.)*+' | [][{}] """, re.VERBOSE)
_PYTHON = {"None": None, "True": True, "False": False}
_WORD = re.compile("|".join(_PYTHON))
_SKIPPED = re.compile(r'"(?:[^"\\]|\\.)*+"?|\w+|.', re.DOTALL)


def _finite(text: str) -> float:
    number = float(text)
    if not math.isfinite(number):
        raise ValueError(text)
    return number


_DECODER = json.JSONDecoder(parse_float=_finite, parse_constant=_finite, strict=False)


def object_in(text: str, is_field: Callable[[str], Any]) -> dict[str, Any] | None:
    """Find the last object that has a field, since a model may draft before it answers.

    A broken object gives those of its pairs that are whole. A number at the very end may have been
    cut short, and is left out.
    """
    whole = json_in(text)
    is_several = isinstance(whole, list) and len(whole) > 1
    if len(text) > MAX_JSON or is_several:
        return None
    found, start = None, text.find("{")
    while start >= 0:
        pairs, end = _object_at(text, start)
        if len(pairs) == 1 and not any(map(is_field, pairs)):  # as in {"invoice": {…}}
            (inner,) = pairs.values()
            pairs = inner if isinstance(inner, dict) else pairs
        if any(map(is_field, pairs)) or (found is None and text[start:end] == "{}"):
            found = pairs
        start = text.find("{", end)
    return found


def _object_at(text: str, start: int) -> tuple[dict[str, Any], int]:
    """Read the object at `start`, and return it with its end. Inner objects give no pairs."""
    with suppress(ValueError, RecursionError):
        whole, end = _DECODER.raw_decode(text, start)
        if _depth(whole) <= MAX_DEPTH:
            return whole, end
    pairs: dict[str, Any] = {}
    place, depth = start + 1, 1
    while depth and place < len(text):
        if depth == 1 and (key := _KEY.match(text, place)):
            place = key.end()
            try:
                pairs[key[2].strip()], place = _value_at(text, place)
            except (ValueError, RecursionError):
                if text.startswith("'", place):  # no word within it may pass for a key
                    place = (text + "\n").index("\n", place)
        elif piece := _SKIPPED.match(text, place):
            depth += (piece[0] in ("{", "[")) - (piece[0] in ("}", "]"))
            place = piece.end()
    return pairs, place


def _value_at(text: str, start: int) -> tuple[Any, int]:
    value: Any
    if (quoted := _SINGLE_QUOTED.match(text, start)) and not _RUNS_ON.search(quoted[1]):
        escaped = re.sub(r"(\\.)|'", lambda found: found[1] or r"\'", quoted[1])
        value, end = _literal(f"'{escaped}'"), quoted.end()
    elif word := _WORD.match(text, start):
        value, end = _PYTHON[word[0]], word.end()
    else:
        try:
            value, end = _DECODER.raw_decode(text, start)
        except ValueError:
            value = _literal(text[start : (end := _closing(text, start))])
    is_closed = end == len(text) and text[-1] in "\"']}"
    if not (is_closed or _ENDS.match(text, end)) or _depth(value) > MAX_DEPTH:
        raise ValueError("the value goes on, as in 1,250 or 2024-05-01")
    return value, end


def _closing(text: str, start: int) -> int:
    """Find the end of the list or object that opens at `start`."""
    depth = 0
    for piece in _IN_LITERAL.finditer(text, start) if text.startswith(("[", "{"), start) else ():
        depth += (piece[0] in ("{", "[")) - (piece[0] in ("}", "]"))
        if not depth:
            return piece.end()
    raise ValueError("it does not close")


def _literal(text: str) -> Any:
    """Read a value as Python writes it."""
    try:
        with warnings.catch_warnings(action="ignore"):  # of unknown escapes
            return json.loads(json.dumps(ast.literal_eval(text), allow_nan=False))
    except (SyntaxError, TypeError, MemoryError) as error:
        raise ValueError(text) from error


def _depth(value: Any) -> int:
    if not isinstance(value, dict | list):
        return 1
    inner = value.values() if isinstance(value, dict) else value
    return 1 + max(map(_depth, inner), default=0)
