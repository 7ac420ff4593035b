"""The error in a server's reply: its words without the key, and how long it asks us to wait."""

import json
import math
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

from experts.core.errors import BusyError, ExpertError, OutageError, SetupError
from experts.core.faults import read_status


class Refusal(Exception):
    """A status other than 2xx, which each protocol turns into an ExpertError."""

    def __init__(
        self, status: int, headers: Mapping[str, str], body: bytes, key: str | None
    ) -> None:
        self.status = status
        self.headers = headers
        self.said = error_in(body) or body.decode(errors="replace")
        self.summary = f"HTTP {status}"
        self.words = words_of(self.said, key)

    def error(self, key_name: str = "`api_key_env`", unread: bool = False) -> ExpertError:
        """`unread` vouches that a 5xx came before the model ran."""
        if self.status == 401:  # these replies quote parts of the key
            return SetupError(f"{self.summary}: the server refused us; check {key_name}", True)
        error = read_status(self.status, self.words, self.wait_s, unread)
        if isinstance(error, BusyError) and self.headers.get("x-should-retry") == "false":
            return OutageError(error.summary, error.unread, error.detail, error.certain)
        return error

    @property
    def wait_s(self) -> float | None:
        for name, unit_s in (("retry-after-ms", 0.001), ("retry-after", 1)):
            with suppress(KeyError, ValueError):
                if math.isfinite(wait := float(self.headers[name])):
                    return max(wait * unit_s, 0)
        with suppress(KeyError, ValueError, OverflowError):
            date = parsedate_to_datetime(self.headers["retry-after"])
            return max(date.timestamp() - time.time(), 0)
        return None


def error_in(body: bytes) -> Any:
    """What a JSON body holds under the keys that servers put errors in, if anything."""
    with suppress(ValueError, RecursionError):
        data = json.loads(body)
        data = data[0] if isinstance(data, list) and data else data  # as Gemini wraps it
        if isinstance(data, dict):
            return data.get("error") or (data if data.keys() & {"detail", "message"} else None)
    return None


def unexpected(body: bytes, key: str | None, wanted: str, setting: str = "url") -> ExpertError:
    """For a 200 whose body is not the answer. A proxy may have passed an error on in it."""
    if said := error_in(body):
        return error_sent(said, key)
    return OutageError(f"the reply is not {wanted}; check `{setting}`")


def error_sent(said: Any, key: str | None) -> ExpertError:
    return read_status(200, words_of(said, key))


def words_of(error: Any, key: str | None) -> str:
    if isinstance(error, dict):
        code, error = error.get("code"), error.get("message", error.get("detail", error))
        error = f"{error} ({code})" if isinstance(code, str) else error
    words = str(error)[:3000].split()
    # Servers quote a key whole, or by its two ends.
    hidden = ("[key]" if key and (key[:6] in w or key[-4:] in w) else w for w in words)
    return " ".join(hidden)[:300]
