"""What a server's refusal means for us: retry it, ask again another day, or give up."""

import json
import math
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

from experts.core.types import BusyError, ExpertError, OutageError

PASSING = (408, 409, 429)
BLAMING_INPUT = (400, 413, 422)


class Refusal(Exception):
    """A status other than 2xx, which each protocol turns into an ExpertError."""

    def __init__(
        self, status: int, headers: Mapping[str, str], body: bytes, key: str | None
    ) -> None:
        self.status = status
        self.headers = headers
        self.said = _error_in(body)
        self.summary = f"HTTP {status}"
        self.words = words_of(self.said, key)

    def error(self, key_name: str = "`api_key_env`", unread: bool = False) -> ExpertError:
        """The usual meaning. `unread` vouches that a 5xx came before the model saw the input."""
        status, unread = self.status, unread or self.status < 500
        if status in (401, 403):  # these replies quote parts of the key
            return OutageError(f"{self.summary}: the server refused us; check {key_name}", unread)
        is_passing = status in PASSING or status >= 500
        if is_passing and self.headers.get("x-should-retry") != "false":
            return BusyError(self.summary, self.wait_s, unread, self.words)
        # A wrong address, or an empty account, says nothing about this input.
        kind = ExpertError if status in BLAMING_INPUT else OutageError
        return kind(self.summary, unread, self.words)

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


def words_of(error: Any, key: str | None) -> str:
    if isinstance(error, dict):
        error = error.get("message", error.get("detail", error))
    words = str(error).replace(key, "[key]") if key else str(error)
    return " ".join(words[:3000].split())[:300]


def _error_in(body: bytes) -> Any:
    try:
        data = json.loads(body)
    except (ValueError, RecursionError):
        return body.decode(errors="replace")
    return data.get("error", data) if isinstance(data, dict) else data
