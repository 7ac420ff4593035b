"""The first reading of a failure, from what providers really send."""

import pytest

from experts.core.faults import read_exception, read_status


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
        (429, "You exceeded your current quota (insufficient_quota)", "set-up", False),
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
    for error in (missing, ValueError("balance must not be negative")):
        assert read_exception(error).can_blame_input
