"""Reading sets of labels, and objects, from what experts say."""

import json
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jsonschema import validate

from experts.core.errors import SetupError
from experts.core.parsing.labels import Labels
from experts.core.parsing.parser import OutputParser
from experts.core.parsing.schemas import check_schema, disallowed
from experts.core.tasks import TASKS
from experts.core.types import Output

SCHEMA = {
    "type": "object",
    "properties": {
        "who": {"type": "string"},
        "total": {"type": "number", "minimum": 0},
        "due_on": {"type": ["string", "null"], "format": "date"},
        "unit": {"$ref": "#/$defs/Unit"},
        "paid": {"type": "boolean", "default": False},
        "lines": {"type": "array", "items": {"type": "integer"}},
    },
    "required": ["who", "total"],
    "$defs": {"Unit": {"enum": ["EUR", "USD"]}},
}
EXTRACT = OutputParser(TASKS["extract"], Labels(()), schema=SCHEMA)
MULTILABEL = OutputParser(TASKS["multilabel"], Labels(["cat", "dog", "tree"], {"puppy": "dog"}))


def parsed(parser, said):
    return parser.align(Output(**parser.prepare(said)))


@pytest.mark.parametrize(
    ("said", "labels"),
    [
        ({"labels": ["Tree", "puppy", "dog"]}, ["dog", "tree"]),
        ({"probs": {"cat": 0.9, "dog": 0.8, "tree": 0.1}}, ["cat", "dog"]),
        ({"labels": ["tree"], "probs": {"tree": 0.2}}, ["tree"]),
        ({"probs": {}}, []),
        ([], []),
        ({"text": "Labels: Cat, and dog."}, ["cat", "dog"]),
        ({"text": "- cat\n- tree"}, ["cat", "tree"]),
        ({"text": '```json\n{"labels": ["cat"]}\n```'}, ["cat"]),
        ({"text": "None."}, []),
        ({"text": "no cat"}, None),
        ({"text": "cat, dgo"}, None),
        ({"text": ""}, None),
    ],
)
def test_the_labels_that_an_output_names(said, labels):
    output = parsed(MULTILABEL, said)
    assert (output.labels, output.usable) == (labels, labels is not None)


def test_an_unknown_label_and_another_tasks_key_are_errors():
    with pytest.raises(SetupError, match="'cow' is not one of"):
        parsed(MULTILABEL, ["cow"])
    with pytest.raises(SetupError, match="`fields`"):
        parsed(MULTILABEL, {"fields": {}})


@pytest.mark.parametrize(
    ("text", "usable"),
    [
        ('Here: {"who": "A", "total": 2}. Anything else?', {"who": "A", "total": 2}),
        ('<think>{"who": "B"}</think>{"who": "A"}', {"who": "A"}),
        ('{"who": "B"} No, sorry: {"who": "A"}', {"who": "A"}),
        ('{"invoice": {"Who": "A", "Due On": "2031-03-01"}}', {"who": "A", "due_on": "2031-03-01"}),
        (
            '{"who": 7, "total": "$1,250.50", "unit": "usd"}',
            {"who": "7", "total": 1250.5, "unit": "USD"},
        ),
        ('{"who": "A", "total": -1, "due_on": "03/01/31", "lines": [1, "x"]}', {"who": "A"}),
        ('{"who": "A", "total": "12.500", "paid": "yes"}', {"who": "A", "paid": True}),
        ('{"who": "A", "total": NaN}', {"who": "A"}),
        ('{"who": "A", "total": 1e999}', {"who": "A"}),
        ('{"total": 1,250, "who": "A",}', {"who": "A"}),
        ("{'who': 'A', paid: True}", {"who": "A", "paid": True}),
        ('{"who": "A", "total": 12', {"who": "A"}),
        ('{"total": 3, "who": "Acm', {"total": 3}),
        ('{"who": "A", "lines": [{"total": 9}, {"tot', {"who": "A"}),
        ('[{"who": "A"}, {"who": "B"}]', {}),
        ('{"error": "no invoice"}', {}),
        ("I cannot tell.", {}),
        ('{"who": ' + "[" * 5000, {}),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_reply_that_does_not_fit_gives_its_usable_fields(text, usable):
    output = parsed(EXTRACT, {"text": text})
    assert {k: v for k, v in EXTRACT.parts.usable(output).items() if v} == usable
    assert parsed(EXTRACT, output.to_json()) == output


def test_leaving_a_field_out_says_that_it_is_absent_unless_the_reply_was_cut_off():
    said = {"text": '{"who": "A", "total": 1,'}
    assert EXTRACT.answer_of(parsed(EXTRACT, said)) == json.loads(
        '{"who": "A", "total": 1, "due_on": null, "paid": false}'
    )
    cut = parsed(EXTRACT, said | {"truncated": True})
    assert EXTRACT.parts.usable(cut) == {"who": "A", "total": 1}


def test_records_keep_the_fields_that_do_not_fit():
    for said in {"who": "A", "total": "lots", "more": 1}, {"total": "lots"}:
        assert "lots" in json.dumps(parsed(EXTRACT, said).to_json())


SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=6)
SAID = st.fixed_dictionaries(
    {"who": SCALARS, "total": SCALARS},
    optional=dict.fromkeys(["due_on", "unit", "paid", "lines"], SCALARS | st.lists(SCALARS)),
)


@settings(max_examples=50)
@given(SAID, st.integers(0, 200))
def test_whatever_is_said_an_answer_fits_the_schema(said, length):
    answer = EXTRACT.answer_of(parsed(EXTRACT, {"text": json.dumps(said)[:length]}))
    if answer is not None:
        validate(json.loads(json.dumps(answer, allow_nan=False)), SCHEMA)
    with suppress(SetupError):
        validate(EXTRACT.parts.target(said), SCHEMA)


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ({"who": "A"}, "'total' is missing"),
        ({"who": "A", "total": 1, "totl": 1}, "'totl' is not one of"),
        ({"who": "A", "total": 1, "due_on": "May"}, "'due_on' does not fit.*date"),
        ("A owes 1", "expected an object"),
    ],
)
def test_a_target_must_fit_whole(target, message):
    with pytest.raises(SetupError, match=message):
        EXTRACT.parts.target(target)


def test_fields_are_equal_whatever_their_case_and_spacing_but_not_their_digits():
    one = {"who": "Acme  Ltd", "total": 2, "lines": [1, 2]}
    assert EXTRACT.parts.likeness(one, one | {"who": "acme ltd", "total": 2.0}) == 1
    assert EXTRACT.parts.likeness({"who": "007"}, {"who": "7"}) == 5 / 6


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"type": "array"}, "should describe an object"),
        ({"properties": {"who": {"type": "text"}}}, "properties.who.type"),
        ({"properties": {"who": {"pattern": "("}}}, "properties.who.pattern"),
        ({"required": ["whom"]}, "'whom' under `required`"),
        ({"oneOf": [{}]}, "cannot have `oneOf`"),
        ({"$defs": {"Unit": {"$ref": "other.json"}}}, "names no part of itself"),
        ({"$defs": {"Unit": {"$ref": "#/$defs/Unit"}}}, "leads back"),
    ],
)
def test_a_schema_that_answers_could_not_be_held_to_is_refused(change, message):
    with pytest.raises(SetupError, match=message):
        check_schema(SCHEMA | change)


@pytest.mark.parametrize(
    ("change", "differs"),
    [
        ({"due_on": {"anyOf": [{"type": "string"}, {"type": "null"}], "title": "Due"}}, False),
        ({"unit": {"type": "string"}}, False),
        ({"lines": {"type": "array", "items": {"type": "number"}}}, False),
        ({"due_on": {"type": "string"}}, True),
        ({"total": {"type": "integer"}}, True),
        ({"unit": {"enum": ["EUR"]}}, True),
        ({"who": {"type": "string", "maxLength": 3}}, True),
    ],
)
def test_whether_another_schema_allows_every_answer(change, differs):
    theirs = SCHEMA | {"properties": SCHEMA["properties"] | change}
    assert disallowed(SCHEMA, theirs) == (next(iter(change)) if differs else None)
