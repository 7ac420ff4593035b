"""Whose fault it was. Anything that is not one of these is our bug."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

# Pydantic speaks of Python's types, and the user wrote JSON or YAML.
_PLAIN_WORDS = {
    r"^\w+ should": "should",
    r"a dictionary or an instance of Price": "of the form {per_call: 1}",
    r"a (valid )?dictionary.*": "an object",
    r"a valid (tuple|list)": "a list",
    r", unable to .*| after validation.*": "",
}


class InputError(ValueError):
    """The user's file, flag or request is wrong: exit status 2, or HTTP 422."""

    def __init__(self, *args: object, param: str | None = None) -> None:
        super().__init__(*args)
        self.param = param  # the field of the request that is at fault


class UnknownModelError(InputError):
    """A request names a route, an alias or an expert that the gateway lacks: HTTP 404."""


class StoreError(RuntimeError):
    """The store is down, full or damaged: exit status 2, or HTTP 503."""


class LimitError(RuntimeError):
    """A key, or the whole gateway, has spent what it may: HTTP 429."""


class ExpertDiedError(RuntimeError):
    """A hosted model has lost its GPU, or hangs on every thread: exit status 1."""


@dataclass
class Unquoted:
    """Stands in an error for what a caller sent, which may be private: errors end up in logs."""

    value: Any

    def __repr__(self) -> str:
        kinds = {str: "a text", list: "a list", dict: "an object", type(None): "null"}
        return kinds.get(type(self.value), "") or repr(self.value)


def suggestion(word: str, known: Iterable[str], cutoff: float = 0.7) -> str:
    spellings = {name.lower(): name for name in known}
    close = get_close_matches(word.strip().lower(), spellings, n=1, cutoff=cutoff)
    return f"; did you mean {spellings[close[0]]!r}?" if close else ""


def describe(error: Any, known_keys: Iterable[str] = ()) -> str:
    """One of pydantic's errors, as a place and a cause."""
    *parents, key = [str(part) for part in error["loc"]] or [""]
    if error["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
        place, cause = parents, f"unknown key {key!r}{suggestion(key, set(known_keys) - {key})}"
    elif error["type"] == "missing":
        place, cause = parents, f"the key {key!r} is missing"
    elif error["type"] == "value_error":
        place, cause = [*parents, key], error["msg"].removeprefix("Value error, ")
    else:
        expectation = error["msg"]
        for theirs, ours in _PLAIN_WORDS.items():
            expectation = re.sub(theirs, ours, expectation)
        place, cause = [*parents, key], f"{expectation}, not {shorten(error['input'])}"
    return f"{'.'.join(place)}: {cause}" if any(place) else cause


def shorten(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 60 else text[:59] + "…"
