"""The one reader of answers, as each task uses it."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from experts.core.parsing.answers import canonical, json_in, number_in, spelt_calls
from experts.core.types import Output
from foe_service.config.settings import Settings

SIGNS = {"task": "classify", "labels": ["-1", "1", "5"]}


def read(said, **settings):
    return (
        Settings(**settings).parser({}).align(Output(text=said) if isinstance(said, str) else said)
    )


@pytest.mark.parametrize(
    "text",
    [
        *("C) Oslo", "C. Oslo", "(C) Oslo", "**C)** Oslo", "C: Oslo", "Option C", "$C$", "[[C]]"),
        *("c)", "C。", "Answer: C", "**Answer:**\nC", "A is too far. So the answer is C) Oslo."),
        *("Answer: C\n\nExplanation: A is too far.", "Hence \\boxed{\\text{C}}", '{"answer": "C"}'),
        *("A) Bern\nActually, the answer is C.", "<think>A? B?</think>C", "Label: C"),
    ],
)
def test_the_usual_ways_to_give_a_letter(text):
    assert read(text, task="choose").label == "C"


@pytest.mark.parametrize(
    "text",
    [
        *("A good guess", "A) Bern\nC) Oslo", "A) Bern or C) Oslo", "A. Bern C. Oslo", "A: C"),
        *("The answer is not C", "I doubt the answer is C", "Answer: A or C", "<think>C"),
        "Answer: A\nNo, wait: it has to be Oslo",
    ],
)
def test_a_text_that_could_mean_two_things_gives_no_letter(text):
    assert not read(text, task="choose").usable


@pytest.mark.parametrize(
    ("text", "number"),
    [
        *(("81,", 81), ("$17.50", 17.5), ("+2", 2), ("\u22122", -2), ("-€1,200", -1200)),
        *(("9 * 9 = 81\n#### 81", 81), ("9 * 9. The answer is 81.", 81), ('{"answer": 81}', 81)),
        ("0." + "3" * 40, 1 / 3),
        *((text, None) for text in ("1,2", "3 or 4", "5%", "1/2", "nan", "9" * 400, "#### Step 1")),
    ],
)
def test_numbers(text, number):
    assert read(text, task="regress").value == number


@given(
    st.decimals(-(10**9), 10**9, places=2),
    st.sampled_from(["{}", "{:+}", "{:,}"]),
    st.sampled_from(["{}", "**{}**", "{}.", "«{}»", "{}\uff01", "So.\n#### {}"]),
)
def test_a_number_is_the_same_however_it_is_dressed(number, form, dress):
    text = dress.format(form.format(number))
    assert number_in(text) == number
    assert canonical(text) == canonical(str(number)) != canonical(str(number + 1))


@given(st.lists(st.sampled_from([*'(){}[]".,:$#\n 1A', "```", "\\boxed", "answer is", "</think>"])))
def test_no_text_breaks_the_reader(pieces):
    for task in ("choose", "regress", "generate"):
        read("".join(pieces), task=task)
    canonical("".join(pieces))


def test_a_reply_that_runs_away_in_spaces_is_still_read():
    assert json_in("```json\n{" + " " * 150_000 + "x") is None
    assert json_in("```json\n{" + " " * 150_000 + "}\n```") == {}


@pytest.mark.parametrize(
    ("one", "other", "same"),
    [
        ('{"b": 1.0, "a": "Oslo"}', '```json\n{"a":"oslo","b":1}\n```', True),
        ("(1, 2)", "[1, 2]", False),
        ("C#", "C", False),
        ("Name: Al\nLabel: spam", "Name: Bo\nLabel: spam", False),
        ("1" * 40, "1" * 39 + "2", False),
    ],
)
def test_only_the_form_is_disregarded(one, other, same):
    assert (canonical(one) == canonical(other)) == same


def test_tool_calls_are_compared_by_name_and_parsed_arguments():
    def calls(*each):
        said = [
            {"id": arguments, "function": {"name": "f", "arguments": arguments}}
            for arguments in each
        ]
        return canonical(spelt_calls(said))

    assert calls('{"a": 1, "b": "x"}', "") == calls("{}", '{"b":"x","a":1.0}')
    assert calls('{"b": "x"}') != calls('{"b": "X"}')


def test_a_sign_belongs_to_its_label():
    labels = [read(text, **SIGNS).label for text in ("+1", "\u22121", "**-1**", ".5")]
    assert labels == ["1", "-1", "-1", None]


def test_a_pipelines_score_is_its_confidence_and_a_mark_tells_nothing():
    outputs = [read(Output(label="1", score=score), **SIGNS) for score in (0.7, 0, 1)]
    assert [output.confidence for output in outputs] == [0.7, 1, 1]


@pytest.mark.parametrize("field", ["text", "label"])
def test_thinking_is_taken_out_of_any_experts_output(field):
    said = Output(**{field: "<think>Is it -1?</think>\n1"})
    for settings in SIGNS, {"task": "generate"}:
        output = read(said, **settings)
        assert (output.label, output.text, output.reasoning) == ("1", "1", "Is it -1?")
        assert read(Output(**output.to_json()), **settings) == output
