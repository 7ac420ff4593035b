"""Whose fault it was. Anything that is not one of these is our bug."""

from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any


class InputError(ValueError):
    """The user's file, flag or request is wrong: exit status 2, or HTTP 422."""


def suggestion(word: str, known: Iterable[str], cutoff: float = 0.7) -> str:
    close = get_close_matches(word.strip().lower(), list(known), n=1, cutoff=cutoff)
    return f"; did you mean {close[0]!r}?" if close else ""


def describe(error: Any, known_keys: Iterable[str] = ()) -> str:
    """One of pydantic's errors, as a place and a cause."""
    *parents, key = [str(part) for part in error["loc"]] or [""]
    if error["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
        place, cause = parents, f"unknown key {key!r}{suggestion(key, known_keys)}"
    elif error["type"] == "missing":
        place, cause = parents, f"the key {key!r} is missing"
    elif error["type"] == "value_error":
        place, cause = [*parents, key], error["msg"].removeprefix("Value error, ")
    else:
        expectation = (
            error["msg"]
            .replace("Input should", "should")
            .replace("a dictionary or an instance of Output", "an object")
        )
        place, cause = [*parents, key], f"{expectation}, not {shorten(error['input'])}"
    return f"{'.'.join(place)}: {cause}" if any(place) else cause


def shorten(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 60 else text[:59] + "…"
