"""The error in a server's reply: its words without the key, its codes, and the wait it names."""

import json
import math
import re
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

from experts.core.errors import Failure, Fault, read_status

MAX_WORDS = 300  # characters
SHORTEST_KEY = 12  # the ends of a shorter secret could be part of any word
KEY_SETTINGS = "`api_key_env`, or put the key in `headers` if it wants another header"


class ErrorReply(Exception):
    """A status other than 2xx, which each protocol reads as a `Failure`."""

    def __init__(
        self, status: int, headers: Mapping[str, str], body: bytes, secrets: Sequence[str]
    ) -> None:
        self.status = status
        self.headers = headers
        self.text = hidden(body.decode(errors="replace"), secrets)
        self.said = error_in(body) or body.decode(errors="replace")
        self.summary = f"HTTP {status}"
        self.words = words_of(self.said, secrets)

    def failure(self, key_name: str = KEY_SETTINGS, never_ran: bool = False) -> Failure:
        """Read the error. `never_ran` vouches that a 5xx came before the model ran."""
        if self.status == 401:  # these replies quote parts of the key
            summary = f"{self.summary}: the server refused us; check {key_name}"
            return Failure(Fault.SETUP, summary, billed=False)
        failure = read_status(self.status, self.words, _codes(self.said))
        failure.billed = failure.billed and not never_ran
        failure.retry = failure.retry and self.headers.get("x-should-retry") != "false"
        failure.wait_s = self.wait_s
        return failure

    @property
    def wait_s(self) -> float | None:
        """The wait that the headers name, or else the body, as Gemini's does."""
        named = [(self.headers.get("retry-after-ms"), 0.001), (self.headers.get("retry-after"), 1)]
        named += [(str(d.get("retryDelay")).removesuffix("s"), 1) for d in _details(self.said)]
        for wait, unit_s in named:
            with suppress(ValueError):
                if wait and math.isfinite(float(wait)):
                    return max(float(wait) * unit_s, 0)
        with suppress(KeyError, ValueError, OverflowError):
            date = parsedate_to_datetime(self.headers["retry-after"])
            return max(date.timestamp() - time.time(), 0)
        return None


def error_in(body: bytes | str) -> Any:
    """Return what a JSON body holds under the keys that servers put errors in, if anything."""
    with suppress(ValueError, RecursionError):
        data = json.loads(body)
        data = data[0] if isinstance(data, list) and data else data  # as Gemini wraps it
        if isinstance(data, dict):
            return data.get("error") or (data if data.keys() & {"detail", "message"} else None)
    return None


def unexpected(body: bytes, secrets: Sequence[str], wanted: str, setting: str = "url") -> Failure:
    """Read a 200 whose body is not the answer. A proxy may have passed an error on in it."""
    if said := error_in(body):
        return error_sent(said, secrets)
    return Failure(Fault.OUTAGE, f"the reply is not {wanted}; check `{setting}`")


def error_sent(said: Any, secrets: Sequence[str]) -> Failure:
    """Read an error that came within a reply of status 200."""
    return read_status(200, words_of(said, secrets), _codes(said))


def words_of(error: Any, secrets: Sequence[str]) -> str:
    return " ".join(hidden(_message(error)[: 10 * MAX_WORDS], secrets).split())[:MAX_WORDS]


def hidden(text: str, secrets: Sequence[str]) -> str:
    """Return the text without the secrets. Servers quote a key whole, or by its two ends."""
    keys = [word for secret in secrets for word in secret.split() if word != "Bearer"]
    marks = [end for key in keys if len(key) >= SHORTEST_KEY for end in (key[:6], key[-4:])]

    def shown(word: re.Match[str]) -> str:
        is_secret = word[0].strip(".") in keys or any(mark in word[0] for mark in marks)
        return "[key]" if is_secret else word[0]

    return re.sub(r"[\w*.+/=~…-]+", shown, text) if keys else text


def _message(error: Any) -> str:
    if not isinstance(error, dict):
        return str(error)
    message = str(error.get("message", error.get("detail", error)))
    if cause := _upstream(error):
        message += f": {_message(cause)}"
    return f"{message} ({error['code']})" if isinstance(error.get("code"), str) else message


def _codes(error: Any) -> list[str]:
    """Return every code in an error. Providers put theirs under several keys."""
    if not isinstance(error, dict):
        return []
    own = [error.get("code"), error.get("type"), error.get("status")]
    own += [detail.get("reason") for detail in _details(error)]
    return [code for code in own if isinstance(code, str)] + _codes(_upstream(error))


def _upstream(error: dict[str, Any]) -> Any:
    """Return the provider's own error, which OpenRouter wraps in one of its own."""
    metadata = error.get("metadata")
    raw = metadata.get("raw") if isinstance(metadata, dict) else None
    return (error_in(raw) or raw) if isinstance(raw, str) else raw


def _details(error: Any) -> list[dict[str, Any]]:
    details = error.get("details") if isinstance(error, dict) else None
    return [each for each in details if isinstance(each, dict)] if isinstance(details, list) else []
