"""The first reading of a failure, from what providers really send."""

import json

import pytest

from experts.core.errors import read_exception, read_status
from experts.remote.errors import ErrorReply
from foe_service.pool.blame import can_blame_input

QUOTED = ["balance must not be negative", "cannot read 'my billing address'", "'I lost my API key'"]


@pytest.mark.parametrize(
    ("status", "words", "fault", "certain"),
    [
        (400, "Invalid input. Please fix it and try again.", "input", False),
        (400, "cannot read 'the server is overloaded'", "outage", False),
        (400, "This model's maximum context length is 4096 tokens", "input", True),
        (400, "Your credit balance is too low", "set-up", False),
        (402, "This request requires more credits", "set-up", True),
        (403, "Your input was flagged", "input", True),
        (404, "The model `x` does not exist", "set-up", False),
        (429, "Rate limit reached for moderation; see your billing page", "outage", True),
        (429, "Request too large for tokens per minute", "outage", False),
        (500, "Context size has been exceeded.", "outage", False),
        (500, "Content filter Service Unavailable", "outage", True),
        (503, "check your api key", "outage", True),
    ],
)
def test_words_and_status_together_say_whose_fault_it_is(status, words, fault, certain):
    error = read_status(status, words)
    assert (error.fault, error.certain) == (fault, certain)


def test_a_functions_own_words_and_urls_may_be_about_the_input():
    missing = type("HTTPError", (Exception,), {"status_code": 404})("no such page")
    for error in (missing, *map(ValueError, QUOTED)):
        assert can_blame_input(read_exception(error))


@pytest.mark.parametrize(
    ("status", "error", "fault", "advice"),
    [
        (429, {"code": "insufficient_quota", "message": "See your plan"}, "set-up", "balance"),
        (400, {"details": [{"reason": "API_KEY_INVALID"}], "message": "No"}, "set-up", "key"),
        (400, {"code": "context_length_exceeded", "message": "Zu lang"}, "input", "too long"),
        (400, {"metadata": {"raw": '{"error": {"code": "content_filter"}}'}}, "input", "flagged"),
        (400, {"type": "invalid_request_error", "message": "'my billing address'"}, "input", ""),
    ],
)
def test_a_providers_code_names_the_cause_whatever_its_words(status, error, fault, advice):
    failure = ErrorReply(status, {}, json.dumps({"error": error}).encode(), ()).failure()
    assert (failure.fault, advice in failure.summary) == (fault, True)


def test_a_wait_or_a_cause_is_read_from_within_the_body():
    error = {"message": "Provider error", "metadata": {"raw": "the GPU fell over"}}
    error["details"] = [{"@type": "RetryInfo", "retryDelay": "3.5s"}]
    failure = ErrorReply(429, {}, json.dumps([{"error": error}]).encode(), ()).failure()
    assert (failure.wait_s, failure.detail) == (3.5, "Provider error: the GPU fell over")
