"""What a chat server's refusal means for us: retry it, ask again another day, or give up."""

import json
import math
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

from experts.types import BusyError, ExpertError, OutageError

PASSING = (408, 409, 429)
# The setting that mends each parameter that a model may refuse.
FIXES = {
    "max_tokens": "max_tokens_field: max_completion_tokens",
    "max_completion_tokens": "max_tokens_field: max_tokens",
    "temperature": "sampling: false",
    "logprobs": "logprobs: false",
    "top_logprobs": "logprobs: false",
}


def refusal(status: int, headers: Mapping[str, str], body: bytes, key: str | None) -> ExpertError:
    if status in (401, 403):  # these replies quote parts of the key
        return OutageError(
            f"HTTP {status}: the server refused us; check `api_key_env`", unread=True
        )
    error = _error_in(body)
    message = f"HTTP {status}: {words_of(error, key)}"
    if status in PASSING or status >= 500:
        if headers.get("x-should-retry") == "false":
            return OutageError(message, unread=status < 500)
        return BusyError(message, _wait_s(headers), unread=status < 500)
    if fix := FIXES.get(str(error.get("param")) if isinstance(error, dict) else ""):
        return OutageError(f"{message}; try `{fix}`", unread=True)
    # A wrong address, or an empty account, says nothing about this input.
    blames_input = status in (400, 413, 422)
    return (ExpertError if blames_input else OutageError)(message, unread=True)


def words_of(error: Any, key: str | None) -> str:
    words = str(error.get("message", error) if isinstance(error, dict) else error)
    return " ".join((words.replace(key, "[key]") if key else words).split())[:300]


def _error_in(body: bytes) -> Any:
    try:
        data = json.loads(body)
    except ValueError:
        return body.decode(errors="replace")
    return data.get("error", data) if isinstance(data, dict) else data


def _wait_s(headers: Mapping[str, str]) -> float | None:
    for name, unit_s in (("retry-after-ms", 0.001), ("retry-after", 1)):
        with suppress(KeyError, ValueError):
            if math.isfinite(wait := float(headers[name])):
                return max(wait * unit_s, 0)
    with suppress(KeyError, ValueError, OverflowError):
        return max(parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time(), 0)
    return None
