"""What can go wrong with an expert, and the first reading of whose fault it was.

A status alone misleads: 400 also comes for an empty balance, 403 for a flagged input, and 500 for a
bad one. So the provider's code comes first. Some providers send no code, and for those a few of
their own phrases stand in. A message may quote the input, so no phrase convicts the expert: whether
other inputs succeed has the last word (foe_service/pool/blame.py).
"""

import re
from collections.abc import Collection
from dataclasses import KW_ONLY, dataclass, field, replace
from enum import StrEnum
from functools import partial
from typing import NamedTuple, Self

from experts.core.chat import Transcript, Usage


class SetupError(Exception):
    """The settings cannot work, so the expert, the merge or the reading cannot begin."""


class Fault(StrEnum):
    """Where the cause of a failure seems to lie."""

    INPUT = "input"
    SETUP = "set-up"  # a key, a balance or a setting: asking again cannot help until it is mended
    BAD_OUTPUT = "bad output"  # a form or a label that the config has no place for
    OUTAGE = "outage"  # the expert may answer the same input later
    TIMEOUT = "timeout"
    NOT_RUN = "not run"  # a queue of ours was full or slow, which says nothing against the expert


@dataclass(eq=False)
class Failure(Exception):
    """A call that gave no output."""

    fault: Fault
    summary: str  # in our own words, and all that a server logs
    detail: str | None = None  # words from elsewhere, which may quote the input
    _: KW_ONLY
    billed: bool = True  # false only if the model surely never ran
    certain: bool = True  # if not, only whether other inputs succeed can confirm the fault
    retry: bool = False  # asking again may succeed
    wait_s: float | None = None  # before that, if the server has said
    usage: Usage = field(default_factory=Usage)  # of a reply that was broken off
    transcript: Transcript | None = field(default=None, repr=False)  # to relay to a chat's caller
    refuses_tools: bool = False

    def __str__(self) -> str:
        return f"{self.summary}: {self.detail}" if self.detail else self.summary

    @classmethod
    def not_run(cls, summary: str, wait_s: float | None = None, detail: str | None = None) -> Self:
        """Make the failure of a call that a queue let go. It is retried only after a named wait."""
        retry = wait_s is not None
        return cls(Fault.NOT_RUN, summary, detail, billed=False, retry=retry, wait_s=wait_s)

    @property
    def may_be_input(self) -> bool:
        """Whether another input might have succeeded."""
        return self.fault is Fault.INPUT or not self.certain

    @property
    def counts_against_expert(self) -> bool:
        return self.fault is not Fault.NOT_RUN and not (self.fault is Fault.INPUT and self.certain)

    @property
    def is_our_check(self) -> bool:
        """Whether our own client refused the input, and sent nothing."""
        return self.fault is Fault.INPUT and self.certain and self.detail is None

    @property
    def signature(self) -> str:
        """Its words, without the ids and numbers that differ between two like failures."""
        return self.summary + re.sub(r"\S*\d\S*", "", self.detail or "")


class Cause(NamedTuple):
    """A cause that providers name, by their codes or else by their phrases."""

    advice: str
    codes: str
    phrases: str

    def is_named(self, words: str, codes: Collection[str]) -> bool:
        has_code = any(code.lower() in self.codes.split() for code in codes)
        return has_code or bool(re.search(self.phrases, words, re.IGNORECASE))


OVERLOAD = Cause(
    "try again later",
    "rate_limit_exceeded rate_limit_error overloaded_error resource_exhausted unavailable",
    r"out of memory|overloaded|(service|temporarily) unavailable|rate limit|timed out",
)
FLAGGED = Cause(
    "the input was flagged",
    "content_filter content_policy_violation",
    r"(was|moderation) flagged|content management policy|safety system",
)
TOO_LONG = Cause(
    "the input is too long",
    "context_length_exceeded exceed_context_size_error string_above_max_length request_too_large",
    r"context (length|window|size)|(prompt|input|message|text|request)s? (is )?too (long|large)",
)
SETUP_CAUSES = (
    Cause(
        "check the balance",
        "insufficient_quota billing_error billing_hard_limit_reached billing_not_active",
        r"credit balance is too low|insufficient balance|(no|more|insufficient) credits",
    ),
    Cause(
        "check the key",
        "invalid_api_key authentication_error api_key_invalid unauthenticated",
        r"(invalid|incorrect) api.key|api key (not valid|expired)",
    ),
    Cause(
        "check `model`",
        "model_not_found deploymentnotfound model_decommissioned",
        r"\bmodel\b.{0,80}(does not exist|not found)",
    ),
)

_PASSING = (408, 409, 429)
_FROM_A_PROXY = (502, 503, 504, 529)
_ABOUT_THE_REQUEST = (400, 403, 413, 415, 422)
_BACK_END_FAILED = 424
# Libraries name their exceptions alike, and most of them share no base class.
_OUTAGE_TYPES = re.compile("Timeout|Connect|Transport|Network|URLError|Memory|RateLimit")
_INPUT_TYPES = (ValueError, TypeError, IndexError, UnicodeEncodeError, UnicodeDecodeError)


def read_status(status: int, words: str, codes: Collection[str] = ()) -> Failure:
    """Read a server's error. A status of 200 stands for an error in the body of a reply."""
    summary = f"HTTP {status}" if status >= 300 else "the server sent an error"
    failure = partial(Failure, summary=summary, detail=words, billed=not 300 <= status < 500)
    if status == 402:
        return failure(Fault.SETUP, summary=f"{summary} (check the balance)")
    is_overload = OVERLOAD.is_named(words, codes)
    # A rate limit may point to the billing page, and passes all the same.
    if not is_overload and status not in _FROM_A_PROXY:
        named = _named_cause(failure(Fault.INPUT), codes, status in _ABOUT_THE_REQUEST)
        if named:
            return named
    if status in _PASSING or status in _FROM_A_PROXY:
        return failure(Fault.OUTAGE, retry=True, certain=not TOO_LONG.is_named(words, codes))
    if status >= 500 or status < 300:
        return failure(Fault.OUTAGE, retry=True, certain=is_overload)
    if status in _ABOUT_THE_REQUEST:
        return failure(Fault.OUTAGE if is_overload else Fault.INPUT, certain=False)
    return failure(Fault.OUTAGE if status == _BACK_END_FAILED else Fault.SETUP)


def read_exception(error: BaseException) -> Failure:
    """Read what a function or a model raised. It did run, so it is billed and not retried."""
    name, words = type(error).__name__, str(error)
    status = getattr(getattr(error, "response", error), "status_code", None)
    if isinstance(status, int):  # from an HTTP client within it
        read = read_status(status, words, [str(getattr(error, "code", ""))])
        if status == 404:  # the URL may hold the input
            read = Failure(Fault.OUTAGE, read.summary, certain=False)
        return Failure(read.fault, f"{name}, {read.summary}", words, certain=read.certain)
    is_lost = any(_OUTAGE_TYPES.search(kind.__name__) for kind in type(error).__mro__)
    if is_lost and "Timeout" in name and "Connect" not in name:  # one slow input may be why
        return Failure(Fault.TIMEOUT, name, words)
    fault = Fault.INPUT if type(error) in _INPUT_TYPES else Fault.OUTAGE
    if is_lost or OVERLOAD.is_named(words, ()):
        return Failure(fault, name, words, certain=fault is Fault.OUTAGE)
    unnamed = Failure(fault, name, words, certain=False)
    return _named_cause(unnamed, (), may_blame_input=True) or unnamed


def _named_cause(failure: Failure, codes: Collection[str], may_blame_input: bool) -> Failure | None:
    """Return the failure with the cause that its codes or its words name, if they name one."""
    of_the_input = (FLAGGED, TOO_LONG) if may_blame_input else ()
    for cause in (*of_the_input, *SETUP_CAUSES):
        if cause.is_named(failure.detail or "", codes):
            is_input = cause in of_the_input
            fault = Fault.INPUT if is_input else Fault.SETUP
            summary = f"{failure.summary} ({cause.advice})"
            return replace(failure, fault=fault, summary=summary, certain=is_input)
    return None
