"""Hosted models that think, and the settings that they are sent."""

import asyncio
import math
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from experts.core.chat import Reply, Text
from experts.core.parsing.thinking import TAGS, AnswerFilter
from experts.core.types import Options
from foe_service.config.loader import load_config
from foe_service.core.errors import InputError
from foe_service.pool.pool import start_pool
from tests.experts.remote.test_openai import streaming, token
from tests.support.provider import chunk, completion, refused

OPENED = "starts_thinking: true"
# A message's fields, in the order in which a stream brings them, and what the config must say.
FORMS = [
    ({"reasoning_content": "Hm", "content": "\n\nB"}, ""),
    ({"reasoning": "Hm", "content": "B"}, OPENED),
    ({"content": [{"type": "thinking", "thinking": "Hm"}, {"type": "text", "text": "B"}]}, ""),
    *(({"content": f"\n{start}Hm\n{end}\n\nB"}, "") for start, end in TAGS.items()),
    ({"content": "Hm</think>B"}, OPENED),
]


@pytest.fixture
def start(provider, tmp_path):
    def start(settings="", task="generate"):
        path, expert = tmp_path / "foe.yaml", f"kind: openai, url: '{provider.url}', model: m"
        path.write_text(f"task: {task}\nexperts:\n  llm: {{{expert}, {settings}}}\n")
        replica_set = start_pool(load_config(path), ["llm"])["llm"]

        def ask(*replies, pieces=None, **sampling):
            provider.says(*replies)
            options = Options(sampling) if pieces is None else streaming(pieces, **sampling)
            return asyncio.run(replica_set.ask(["hi"], options))[0]

        return ask

    return start


def streamed(message):
    deltas = [
        {key: [piece] if isinstance(piece, dict) else piece}
        for key, value in message.items()
        for piece in value
    ]
    return [*({"choices": [{"delta": delta}]} for delta in deltas), chunk(finish="stop")]


@pytest.mark.parametrize(("message", "settings"), FORMS)
def test_every_form_of_thinking_is_kept_apart_streamed_or_not(start, message, settings):
    ask, pieces = start(settings), []
    for output in ask(completion(**message)), ask(streamed(message), pieces=pieces):
        assert (output.reasoning, output.text) == ("Hm", "B")
    said = [piece for piece in pieces if piece.text]
    assert (Reply(said).thinking, said[-1], len(Reply(said).text)) == ("Hm", Text("B"), 1)


@given(
    st.lists(st.sampled_from([*TAGS, *TAGS.values(), "<", "[", "a", " ", "\n"]), max_size=8),
    st.sets(st.integers(1, 50)),
    st.booleans(),
    st.booleans(),
)
def test_the_answer_is_the_same_however_a_stream_is_cut(parts, cuts, opened, apart):
    text = "".join(parts)
    if not opened and not apart:
        text = "<think>" + text  # a closing tag alone comes too late for a stream
    answer_filter = AnswerFilter(opened, apart)
    passed = "".join(answer_filter(text[i:j]) for i, j in pairwise([0, *sorted(cuts), 99]))
    whole = answer_filter.split(text)[1]
    assert passed == whole or (not passed and len(whole) < len("<thought>"))


def test_a_closing_tag_alone_is_read_and_changes_no_later_reply(start, monkeypatch):
    warnings = []
    monkeypatch.setattr("experts.remote.chat.client.log.warning", lambda *a: warnings.append(a))
    ask = start()
    assert ask(completion("Hm\n</think>\n\nB")).text == "B"
    assert OPENED in warnings[0][0]
    assert ask(completion("Once upon", finish="length")).text == "Once upon"
    about = "End it with </think>, then answer."
    assert ask(completion(about)).text == about


def test_under_an_opened_tag_only_a_finished_text_is_an_answer(start):
    ask = start(OPENED)
    assert ask(completion("B")).text == "B"
    assert not ask(completion("Hm"), stop="\n").usable
    assert ask(completion("Once", finish="length"), reasoning_effort="none").text == "Once"


@pytest.mark.parametrize(
    ("reply", "settings"),
    [
        (completion(None, finish="length"), ""),
        (completion("", finish="length", reasoning_content="B, or"), ""),
        (completion("<think>B, or", finish="length"), ""),
        (completion("B", finish="length"), OPENED),
    ],
)
def test_a_cap_spent_on_thinking_is_named(start, reply, settings):
    output = start(settings, "choose")(reply)
    assert (output.usable, output.output_tokens) == (False, 2)
    assert "cap on thinking" in output.why_no_answer


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        ([], [], {"content": "B", "reasoning": "B?"}),
        (["B", "?"], ["<|im_end|>"], {"content": "B", "reasoning": "B?"}),
        (["<think>", "B", "?", "</think>", "\n"], [], {"content": "<think>B?</think>\nB"}),
        (["B", "?", "</think>"], [], {"content": "B"}),
    ],
)
def test_probabilities_are_those_of_the_answers_token(start, before, after, message):
    tokens = [*(token(text, 0.1, C=0.8) for text in before), token("B", 0.9, A=0.1)]
    reply = completion(**message, logprobs=[*tokens, *(token(text, 0.9) for text in after)])
    assert start(task="choose")(reply).probs == {"B": 0.9, "A": 0.1}
    assert start()(reply).confidence == pytest.approx(math.log(0.9))


def test_probabilities_that_cover_only_the_thinking_are_left_out(start):
    reply = completion("B", reasoning="B?", logprobs=[token("B", 0.1, C=0.8), token("?")])
    output = start(task="choose")(reply)
    assert (output.label, output.probs, output.confidence) == ("B", None, None)


def test_thinking_stays_beside_a_tool_call_under_the_providers_name(start):
    calls = [{"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}]
    output = start()(completion(None, finish="tool_calls", tool_calls=calls, reasoning="Hm"))
    assert output.message == {"content": None, "tool_calls": calls, "reasoning": "Hm"}


@pytest.mark.parametrize(
    ("settings", "theirs", "sent"),
    [
        ("", {"top_p": 0.5}, {"top_p": 0.5}),
        ("", {"top_p": 1}, {"temperature": 0}),
        ("", {"reasoning_effort": "low"}, {"reasoning_effort": "low"}),
        ("extra_body: {top_p: 0.5}", {"temperature": 1}, {"temperature": 1}),
        ("sampling: false, extra_body: {top_p: 0.5}", {"temperature": 1}, {"top_p": 0.5}),
        (
            "reasoning_effort: high",
            {"reasoning_effort": "low"},
            {"reasoning_effort": "low", "temperature": 0},
        ),
        (
            "sampling: false, extra_body: {a: [false, '1', 2], reasoning: {effort: high}}",
            {"reasoning_effort": "low"},
            {"reasoning_effort": "low", "a": [False, "1", 2]},
        ),
        (
            "sampling: false, extra_body: {chat_template_kwargs: {enable_thinking: true}}",
            {"reasoning_effort": "none"},
            {"reasoning_effort": "none", "chat_template_kwargs": {"enable_thinking": False}},
        ),
    ],
)
def test_no_setting_of_ours_conflicts_with_the_callers(start, provider, settings, theirs, sent):
    start(f"temperature: 0, {settings}")(completion("B"), **theirs)
    (body,) = provider.bodies
    assert {key: body[key] for key in body.keys() - {"model", "messages", "max_tokens"}} == sent


def test_a_model_that_knows_no_effort_is_asked_again_without_the_callers(start, provider):
    replies = refused(400, param="reasoning_effort"), completion("B")
    assert start("temperature: 0, logprobs: true")(*replies, reasoning_effort="low").text == "B"
    assert (provider.bodies[1]["temperature"], provider.bodies[1]["logprobs"]) == (0, True)


@pytest.mark.parametrize(
    ("settings", "param", "fix"),
    [
        ("", "top_logprobs", "`top_logprobs: 5`"),
        ("top_logprobs: 5", "top_logprobs", "try `logprobs: false`"),
        ("reasoning_effort: low", "reasoning_effort", "its `reasoning_effort`"),
        ("extra_body: {thinking: true}", "thinking", "its `extra_body`"),
    ],
)
def test_a_refused_setting_of_the_config_is_named(start, settings, param, fix):
    error = start(f"logprobs: true, {settings}", "choose")(refused(400, param=param))
    assert (error.fault, fix in error.summary) == ("set-up", True)


def test_extra_body_cannot_lift_the_cap(start):
    with pytest.raises(InputError, match="cannot set `max_tokens`"):
        start("extra_body: {max_tokens: 9999}")


@pytest.mark.parametrize(
    "usage", [{"prompt_tokens_details": {"cached_tokens": 8}}, {"prompt_cache_hit_tokens": 8}]
)
def test_cached_input_is_counted(start, usage):
    reply = completion("B")
    reply["usage"] |= {"prompt_tokens_details": None} | usage
    assert start()(reply).cached_input_tokens == 8
