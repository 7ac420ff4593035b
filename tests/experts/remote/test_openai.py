import asyncio
import math
import socket
import time
from email.utils import formatdate

import pytest

from experts.core.chat import Original
from experts.core.errors import Failure
from experts.core.inputs import messages_for
from experts.core.meter import Size
from experts.core.types import Options
from experts.specs.kinds import OpenAISpec
from foe_service.config.loader import Config
from foe_service.config.settings import Settings
from foe_service.core.errors import InputError
from foe_service.pool.pool import start_pool
from tests.support.failures import BAD_INPUT, BAD_SETUP, BUSY, sort_of
from tests.support.provider import Said, chunk, completion, refused, used

GENERATE = {"task": "generate"}
SENTIMENT = {"task": "classify", "labels": ["negative", "neutral", "positive"]}
CHOOSE = {"task": "choose"}
PRICE = {"per_million_input_tokens": 1e6, "per_million_output_tokens": 2e6}


@pytest.fixture
def ask(provider):
    def ask(reply, task=GENERATE, options=None, **settings):
        provider.says(reply)
        spec = OpenAISpec(**{"kind": "openai", "url": provider.url, "model": "m"} | settings)
        replica_set = start_pool(Config(Settings(**task), {"llm": spec}), ["llm"])["llm"]
        return asyncio.run(replica_set.ask(["hi"], options))[0]

    return ask


def streaming(pieces, **sampling):
    """The options of a caller who streams. What the reply says is added to `pieces`."""
    body = {"messages": [{"role": "user", "content": "hi"}], "stream": True} | sampling
    return Options(
        sampling, original=Original("chat", body), on_update=lambda u: pieces.extend(u.pieces)
    )


def token(text, p=0.5, **others):
    top = [
        {"token": t, "logprob": math.log(q) if q else -9999} for t, q in {text: p, **others}.items()
    ]
    return top[0] | {"top_logprobs": top}


def test_braces_and_quotes_stay_text():
    text = '{input} {0} "a" {{b}} \\1'
    assert messages_for('{"x": {input}}', text) == [{"role": "user", "content": f'{{"x": {text}}}'}]


def test_a_template_wraps_the_last_user_message_and_keeps_its_images():
    image = {"type": "image_url", "image_url": {"url": "data:,"}}
    chat = [
        {"role": "user", "content": [{"type": "text", "text": "one"}]},
        {"role": "user", "content": [image, {"type": "text", "text": "two"}]},
    ]
    first, last = messages_for("Say:", chat)
    assert first["content"] == "one"
    assert last["content"] == [{"type": "text", "text": "Say:\n\ntwo"}, image]
    assert chat[1]["content"][1]["text"] == "two"


def test_a_local_server_needs_no_key_and_is_sent_no_setting_that_nobody_gave(ask, provider):
    output = ask(completion("yes", logprobs=[token("y", 0.5), token("es", 0.25)]))
    assert (output.text, output.input_tokens, output.output_tokens) == ("yes", 10, 2)
    assert output.confidence == pytest.approx(math.log(0.125) / 2)
    (body,), (path, headers) = provider.bodies, provider.last
    assert (path, headers["Authorization"]) == ("/v1/chat/completions", None)
    assert body == {"model": "m", "messages": [{"role": "user", "content": "hi"}]}
    ask(completion("yes"), temperature=0, max_output_tokens=1024)
    assert provider.bodies == [body | {"temperature": 0, "max_tokens": 1024}]


def test_content_may_be_parts_or_null(ask):
    parts = [{"type": "thinking", "text": "hm"}, *({"type": "text", "text": t} for t in "ab")]
    assert ask(completion(parts)).text == "ab"
    assert not ask(completion(None, refusal="I will not")).usable


def test_a_billed_empty_reply_is_a_paid_failure(ask):
    output = ask(completion("", (10, 8), "length"), SENTIMENT)
    assert (output.usable, output.truncated) == (False, True)
    meter = OpenAISpec(kind="openai", url="http://127.0.0.1", model="m", cost=PRICE).meter
    assert meter.charge(output, Size.of("Hi")) == (26, False)


@pytest.mark.parametrize("usage", [None, (0, 0)])
def test_missing_usage_is_not_taken_for_zero(ask, usage):
    output = ask(completion("yes", usage))
    assert (output.input_tokens, output.output_tokens) == (None, None)


def test_a_model_that_refuses_a_parameter_is_told_the_setting(ask, provider):
    error = ask(refused(400, param="max_tokens"), max_output_tokens=9)
    assert "its `max_output_tokens`" in str(error)
    assert "sampling: false" in str(ask(refused(400, param="temperature"), temperature=0))
    options = Options({"temperature": 0.2}, max_output_tokens=5000)
    settings = {
        "max_tokens_field": "max_completion_tokens",
        "sampling": False,
        "max_output_tokens": 1024,
    }
    ask(completion("yes"), options=options, **settings)
    assert provider.bodies[0].keys() == {"model", "messages", "max_completion_tokens"}
    assert provider.bodies[0]["max_completion_tokens"] == 1024


def test_usage_over_the_cap_is_reported(ask, monkeypatch):
    warnings = []
    monkeypatch.setattr(
        "foe_service.pool.pool.log.warning", lambda text, *a: warnings.append(text % a)
    )
    assert ask(completion("yes", (10, 50)), max_output_tokens=8, cost=PRICE).output_tokens == 50
    assert "wrote 50 tokens, over its cap of 8" in warnings[0]


@pytest.mark.parametrize(
    ("ending", "counted"),
    [
        ([chunk(finish="stop"), {"choices": [], "usage": used(3, 2)}, "data: [DONE]"], 2),
        ([chunk(finish="stop", usage=used(3, 2))], 2),
        (["data: [DONE]"], None),
    ],
)
def test_a_stream_gives_its_usage_last_or_with_a_choice_or_never(ask, provider, ending, counted):
    pieces = []
    events = [": keep-alive", chunk("a\u2028"), chunk("b"), *ending]
    output = ask(events, options=streaming(pieces))
    assert ([piece.text for piece in pieces], output.text, output.output_tokens) == (
        ["a\u2028", "b"],
        "a\u2028b",
        counted,
    )
    assert provider.bodies[0]["stream_options"] == {"include_usage": True}


@pytest.mark.parametrize("ending", [[{"error": {"message": "overloaded", "code": 500}}], []])
def test_a_stream_that_breaks_off_is_no_answer(ask, ending):
    error = ask([chunk("a"), *ending], options=streaming([]))
    assert sort_of(error) == BUSY
    assert error.billed


def test_label_probabilities_sum_spellings_and_skip_the_very_unlikely(ask, provider):
    tokens = [
        token(" "),
        token("Pos", 0.5, positive=0.1, neg=0.2, ne=0.1, neutral=0),
        token("itive"),
    ]
    output = ask(completion(" Positive", logprobs=tokens), SENTIMENT, logprobs=True)
    shares = {"positive": 0.6 / 0.9, "negative": 0.25 / 0.9, "neutral": 0.05 / 0.9}  # "ne" is split
    assert output.probs == pytest.approx(shares, abs=1e-6)
    assert (provider.bodies[0]["logprobs"], provider.bodies[0]["top_logprobs"]) == (True, 20)


def test_label_probabilities_are_read_where_the_answer_is(ask):
    tokens = [token("A"), token(" guess:"), token(" B", 0.6, C=0.2)]
    reply = completion("A guess: B", logprobs=tokens)
    assert not ask(reply, CHOOSE).usable
    assert ask(reply, CHOOSE | {"answer_pattern": r": (\w)"}).probs == {"B": 0.75, "C": 0.25}


def test_labels_are_mapped_once_and_need_no_logprobs(ask):
    task, label_map = {"task": "classify", "labels": ["1", "2"]}, {"0": "1", "1": "2"}
    reply = completion("0", logprobs=[token("0", 0.75, **{"1": 0.25})])
    assert ask(reply, task, label_map=label_map).probs == {"1": 0.75, "2": 0.25}
    assert ask(completion("Neutral."), SENTIMENT).label == "neutral"


@pytest.mark.parametrize(
    ("status", "kind", "unread"),
    [
        (400, BAD_INPUT, True),
        (404, BAD_SETUP, True),
        *((status, BUSY, True) for status in (408, 409, 429)),
        *((status, BUSY, False) for status in (500, 503)),
    ],
)
def test_each_status_says_whether_to_retry_and_whether_tokens_are_owed(ask, status, kind, unread):
    error = ask(refused(status, message="the cause", code=status))
    assert (sort_of(error), not error.billed, str(error)) == (
        kind,
        unread,
        f"HTTP {status}: the cause",
    )


def test_waits_come_in_three_forms(ask):
    assert ask(refused(429, {"retry-after-ms": "250", "Retry-After": "1"})).wait_s == 0.25
    assert ask(refused(429, {"Retry-After": "7"})).wait_s == 7
    date = formatdate(time.time() + 86400, usegmt=True)
    assert 80000 < ask(refused(429, {"Retry-After": date})).wait_s <= 86400
    assert ask(refused(429, {"Retry-After": "soon"})).wait_s is None
    assert not ask(refused(500, {"x-should-retry": "false"})).retry


def test_what_is_not_a_completion_is_no_answer(ask):
    assert isinstance(ask(Said(["<html>"], headers={"Content-Type": "text/html"})), Failure)
    assert isinstance(ask({"error": "overloaded"}), Failure)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert not ask(None, url=f"http://127.0.0.1:{closed.getsockname()[1]}").billed


def test_the_key_is_sent_and_never_shown(ask, provider, monkeypatch):
    monkeypatch.setenv("A_KEY", "sk-secret\n")
    for status, message in [(401, "wrong key sk-se***et"), (500, "sk-secret is over quota")]:
        assert "sk-se" not in str(ask(refused(status, message=message), api_key_env="A_KEY"))
    assert provider.last[1]["Authorization"] == "Bearer sk-secret"
    with pytest.raises(InputError, match="is not set") as caught:
        ask(None, api_key_env="sk-pasted")
    assert "sk-pasted" not in str(caught.value)


def test_a_summary_quotes_nothing_that_the_server_said(ask):
    for reply in refused(400, message="bad: hi"), refused(500, message="hi"), {"error": "hi"}:
        error = ask(reply)
        assert "hi" in error.detail
        assert "hi" not in error.summary


def test_a_second_url_answers_when_the_first_is_down(ask, provider):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        urls = [f"http://127.0.0.1:{closed.getsockname()[1]}", provider.url]
        assert ask(completion("yes"), url=",".join(urls)).text == "yes"
        assert ask(completion("yes"), url=urls[::-1]).text == "yes"


@pytest.mark.parametrize(
    ("said", "fix"),
    [
        (Said(b'[{"error": {"message": "Unknown name \\"logprobs\\""}}]', 400), "logprobs: false"),
        (refused(403, message="You may not ask for logprobs"), "logprobs: false"),
        (refused(400, message="Only the default temperature is supported"), "sampling: false"),
    ],
)
def test_a_refused_setting_of_ours_is_named_without_a_param(ask, said, fix):
    error = ask(said, logprobs=True, temperature=0)
    assert (error.fault, fix in error.summary) == ("set-up", True)


def test_a_refused_setting_of_the_callers_and_a_long_prompt_are_the_inputs_fault(ask):
    theirs = ask(refused(400, param="temperature"), options=Options({"temperature": 0.3}))
    long = ask(refused(400, param="max_tokens", message="Over the maximum context length"))
    assert {(error.fault, error.certain) for error in (theirs, long)} == {("input", True)}


@pytest.mark.parametrize("finish", ["error", "insufficient_system_resource"])
@pytest.mark.parametrize("streamed", [False, True])
def test_half_a_text_that_ended_in_an_error_is_no_answer(ask, finish, streamed):
    said = (
        Said([chunk("Li"), chunk(finish=finish)]) if streamed else completion("Li", finish=finish)
    )
    error = ask(said, logprobs=True, temperature=0)
    assert (error.fault, error.billed) == ("outage", True)
