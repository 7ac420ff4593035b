"""The one reading of a failure, from a server's reply or from an exception.

A status alone misleads: 400 also comes for an empty balance, 403 for a flagged input, and 500 for
a bad one. So words come first. They may quote the input, which lets a caller choose them, and so
words never make a fault certain unless it is the input's own.
"""

import re

from experts.core.errors import BusyError, ExpertError, OutageError, SetupError


def _words(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern.replace(" ", "[ _-]?"), re.IGNORECASE)


_BALANCE = _words(
    r"balance|\bcredits?\b|billing|payment|insufficient (quota|funds)|(spend\w*|usage) limit"
)
_KEY = _words(r"api key|authenticat|unauthori[sz]ed|invalid token|token (has )?expired")
_MODEL = _words(
    r"model not found|model\b.{0,80}(not exist|not found|deprecated|decommission|retired)"
)
_OVERLOAD = _words(r"out of memory|overload|unavailable|try again|rate limit|temporar|timed out")
_FLAGGED = _words(r"moderation|flagged|content (filter|policy|management)|safety system")
_TOO_LONG = _words(
    r"context (length|window|size)|(prompt|input|message|text|request)s? (is )?too (long|large)"
)

# Libraries name their exceptions alike, and most of them share no base class.
_OUTAGE_TYPES = re.compile("Timeout|Connect|Transport|Network|URLError|Memory|RateLimit")
_INPUT_TYPES = (ValueError, TypeError, IndexError, UnicodeEncodeError, UnicodeDecodeError)

_PASSING = (408, 409, 429, 502, 503, 504, 529)
_ABOUT_THE_REQUEST = (400, 413, 415, 422)


def read_words(summary: str, words: str, unread: bool) -> ExpertError | None:
    """The fault that an error's words name, if any."""
    if _FLAGGED.search(words) and not re.search("unavailable|timed out", words):
        return ExpertError(f"{summary} (the input was flagged)", unread, words, certain=True)
    if _TOO_LONG.search(words):
        return ExpertError(f"{summary} (the input is too long)", unread, words, certain=True)
    if _OVERLOAD.search(words):
        return None  # rate limits point to billing, and pass all the same
    for pattern, what in (_BALANCE, "the balance"), (_KEY, "the key"), (_MODEL, "`model`"):
        if pattern.search(words):
            return SetupError(f"{summary} (check {what})", unread, words, certain=False)
    return None


def read_status(
    status: int, words: str, wait_s: float | None = None, unread: bool = False
) -> ExpertError:
    """`unread` vouches that a 5xx came before the model ran. A 200 holds an error in its body."""
    summary = f"HTTP {status}" if status >= 300 else "the server sent an error"
    unread = unread or 300 <= status < 500
    # A proxy's page is about no input.
    named = read_words(summary, words, unread) if status not in (401, 502, 503, 504) else None
    if named:
        return named
    if status in _PASSING:
        return BusyError(summary, wait_s, unread, words)
    if status >= 500 or status < 300 or _OVERLOAD.search(words):
        return BusyError(summary, wait_s, unread, words, certain=bool(_OVERLOAD.search(words)))
    if status in _ABOUT_THE_REQUEST:
        return ExpertError(summary, unread, words)
    if status == 424:  # the server's own back end has failed
        return OutageError(summary, unread, words)
    return SetupError(summary, unread, words, certain=status != 403)


def read_exception(error: BaseException) -> ExpertError:
    """For a function or a model that raised. It did run, so the call is charged."""
    name, words = type(error).__name__, str(error)
    status = getattr(getattr(error, "response", error), "status_code", None)
    if isinstance(status, int):  # from an HTTP client within it
        read = read_status(status, words)
        kind = OutageError if isinstance(read, OutageError) else type(read)
        return kind(f"{name}, {read.summary}", False, words, read.certain)
    if any(_OUTAGE_TYPES.search(kind.__name__) for kind in type(error).__mro__):
        return OutageError(name, detail=words)
    if named := read_words(name, words, unread=False):
        return named
    if type(error) in _INPUT_TYPES:
        return ExpertError(name, detail=words)
    return OutageError(name, detail=words, certain=bool(_OVERLOAD.search(words)))
