"""Answers, amounts, scores and fields as models write them: the value that was meant, or none."""
# ruff: noqa: RUF001

import json
import math
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from experts.core.parsing.answers import is_same, number_in
from experts.core.parsing.scores import score_in, top_of_scale
from experts.core.types import Output
from experts.remote.chat.logprobs import LabelWeigher, Token
from foe_service.config.settings import Settings

seeded = settings(max_examples=200, derandomize=True, deadline=None)
BOOK = {
    "title": "Book",
    "description": "A book",
    "type": "object",
    "properties": {
        "title": {"type": "string"},
        "price": {"type": "number"},
        "tags": {"type": "array", "items": {"type": "string"}},
    },
}


def read(text, **task):
    parser = Settings(**task).parser({})
    return parser.answer_of(parser.align(Output(text=text)))


def book(text):
    return read(text, task="extract", schema=BOOK)


@pytest.mark.parametrize(
    ("text", "number"),
    [
        *[(text, None) for text in ("€1.250", "$1.250", "1.250 €", "1,250 €", "EUR 12.500", "3,5")],
        ("($45.00)", None),
        ("1.250,50", "1250.5"),
        ("312,50 €", "312.5"),
        ("€ 1.250.000", "1250000"),
        ("1 250,00 ₽", "1250"),
        ("CHF 1'250.00", "1250"),
        ("1,250円", "1250"),
        ("-$1,250.75", "-1250.75"),
        ("1.250", "1.25"),
        ("答案：７２", "72"),
        ("所以答案是 72。", "72"),
        ("答えは72です。", "72"),
        ("Ответ: 72", "72"),
        ("الجواب: ٧٢", "72"),
    ],
)
def test_numbers(text, number):
    assert number_in(text) == (number and Decimal(number))


@seeded
@given(
    st.integers(0, 10**11),
    st.booleans(),
    st.sampled_from([",.", ".,", " ,", "'.", "\u202f,", "_,", "_."]),
    st.sampled_from(["{}", "€{}", "{} €", "EUR {}", "${}", "{} zł"]),
)
def test_an_amount_is_the_one_that_was_written_or_none(cents, is_whole, marks, form):
    amount = Decimal(cents // 100) if is_whole else Decimal(cents).scaleb(-2)
    text = form.format(f"{amount:,f}".translate(str.maketrans(",.", marks)).replace("_", ""))
    price = (book(json.dumps({"price": text})) or {}).get("price")
    assert price in (float(amount), None)
    assert price is not None or is_whole


@pytest.mark.parametrize(
    ("one", "other", "are_equal"),
    [
        ("$5", "5", True),
        ("5,00 €", "EUR 5", True),
        ("$5$", "€5", True),
        ("$5", "€5", False),
        ("The answer is £5.", "5 USD", False),
    ],
)
def test_two_currencies_are_not_equal(one, other, are_equal):
    assert is_same(one, other) == are_equal


@pytest.mark.parametrize(
    ("reply", "score"),
    [
        ('```json\n{"score": 7}\n```', 7),
        ("Score (0-10): 9", 9),
        ("**Rating [1–10]:** 8", 8),
        ("Score (out of 10): 6", 6),
        ("On a scale of 0 to 10, I give it 7/10.", 7),
        ("The answer is 4, which is right.\nScore: 10", 10),
        ("Accuracy score: 9\nStyle score: 5\nOverall score: 7", 7),
        ("Rating: [[3]]", 3),
        ("Reasons for my score:\n1. Correct.\n2. Clear.\n\n[[9]]", 9),
        ("It suits grade 5 readers. Upgrade 2 is wrong. 4/10", 4),
        ("Accuracy score: 9\nClarity: 4\nOverall: 6", 6),
        ("I give it a score of 8.", 8),
        ("**Score:**\n\n**8**", 8),
        ("I would not give a score of 10. It deserves a 6.", None),
        *[(text, None) for text in ("Score: 7,5/10", "Score: 4 (on a scale of 1-5)")],
        pytest.param("Score:" + " *" * 50_000 + "1/" + "3" * 5000, None, id="long"),
        ("评分（0-10）：8", 8),
        ("8\n\nIt is nearly right.", 8),
        *[(text, None) for text in ("Score: 7-8", "Score: 9\nScore: 5", "Score: 4/5", "Score: 85")],
        *[(text, None) for text in ("1. It is wrong.\n2. It is rude.", "The answer is 4.")],
        *[(text, None) for text in ("3 errors", "Score 0-10: 9", "Score from 0 to 10")],
    ],
)
def test_scores(reply, score):
    assert score_in(reply, 10) == score


def test_the_scale_that_a_prompt_names():
    prompts = [
        "From 1 (bad) to 5, where 1-2 is poor.",
        "A mark out of 100",
        "Say 1 for yes, 0 for no",
    ]
    assert list(map(top_of_scale, prompts)) == [5, 100, None]


@pytest.mark.parametrize(
    ("text", "labels"),
    [
        ("标签：退款，物流。", ["退款", "物流"]),
        ("退款和质量", ["退款", "质量"]),
        ("1、物流\n2、质量", ["物流", "质量"]),
        ("Метки: кот и пёс", ["кот", "пёс"]),
        ("قط، кот", ["кот", "قط"]),
        ("无", []),
        ("不是退款", None),
    ],
)
def test_lists_of_labels(text, labels):
    names = ["退款", "物流", "质量", "кот", "пёс", "قط"]
    assert read(text, task="multilabel", labels=names) == labels


@seeded
@given(
    st.sampled_from("ABCD"),
    st.sampled_from(["", "答案：", "答案是", "Ответ: ", "정답: ", "Die Antwort ist ", "Answer: "]),
    st.sampled_from(["{}", "（{}）", "**{}**", "{}。", "{}、肾脏", "「{}」", "{}) Kidney"]),
)
def test_an_option_is_read_whatever_the_script_around_it(letter, lead, form):
    assert read(lead + form.format(letter), task="choose") == letter


def test_two_options_are_no_answer():
    assert read("A、心脏 B、肾脏", task="choose") is None


@pytest.mark.parametrize(
    "said",
    [
        BOOK | {"properties": {"title": "Salt", "price": 5}},
        {"properties": {"title": "Salt", "price": 5}},
        {"title": {"type": "string", "value": "Salt"}, "price": {"value": "5"}},
        BOOK | {"title": "Salt", "price": 5},
    ],
)
def test_the_frame_of_the_schema_is_taken_off(said):
    assert book(json.dumps(said)) == {"title": "Salt", "price": 5}


def test_the_schema_itself_is_no_answer():
    assert book(json.dumps(BOOK)) is None


def test_no_word_within_single_quotes_passes_for_a_field():
    assert book("{'title': 'Dune' 'price': '3'}") is None
    assert book("{'title': 'It's cheap, price: 3, they say', 'tags': ['a']}") == {
        "title": "It's cheap, price: 3, they say",
        "tags": ["a"],
    }


TEXTS = st.text("ab '\"{}[],:\\é退", min_size=1).filter(lambda text: text == text.strip())
BOOKS = st.fixed_dictionaries(
    {"title": TEXTS, "price": st.integers(0, 999), "tags": st.lists(TEXTS)}
)


@seeded
@given(BOOKS, st.sampled_from([repr, json.dumps]), st.integers(1, 120))
def test_fields_are_those_that_were_written_or_none(fields, write, length):
    assert book(write(fields)) == fields
    assert (book(write(fields)[:length]) or {}).items() <= fields.items()


def test_labels_that_share_a_first_token_share_its_probability():
    parser = Settings(task="classify", labels=["refund", "card_lost", "card_declined"]).parser({})

    def probs(*tokens):
        top = [Token(token=t, logprob=math.log(p)) for t, p in (("refund", 0.4), ("card", 0.6))]
        said = [Token(token=t, logprob=math.log(p), top_logprobs=top) for t, p in tokens]
        output = Output(text="".join(text for text, _ in tokens), confidence=-0.1)
        return LabelWeigher(parser, ()).weigh(output, said).probs

    assert probs(("refund", 0.4)) == {"refund": 0.4, "card_lost": 0.3, "card_declined": 0.3}
    lost = probs(("card", 0.6), ("_lost", 0.75))
    assert lost == {"refund": 0.4, "card_lost": 0.45, "card_declined": 0.15}
