"""Other tools' files, through `foe collect`: the experts get the question that the file holds."""

import json
import os
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from foe_service.config.loader import config_of
from foe_service.data.records import read_records
from foe_service.data.sources import Source
from tests.support.provider import completion

WRITING = {"task": "generate"}
MOODS = {"task": "classify", "labels": ["glad", "sad"]}
TAGS = {"task": "multilabel", "labels": ["tea", "jam", "rye"]}


def user(text):
    return {"role": "user", "content": text}


def system(text):
    return {"role": "system", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


@pytest.fixture
def collect(foe, provider, tmp_path, monkeypatch):
    """Return each record's input and target, or else the message, once no call has been made."""
    monkeypatch.chdir(tmp_path)

    def run(content, *flags, task=WRITING, name="e.jsonl"):
        provider.does(lambda body: completion(task.get("labels", ["So."])[0]))
        experts = {"main": {"kind": "openai", "url": provider.url, "model": "big"}}
        Path("foe.yaml").write_text(json.dumps(task | {"experts": experts}))
        if content is not None:
            text = content if isinstance(content, str) else "\n".join(map(json.dumps, content))
            Path(name).write_text(text)
        ran = foe("collect", name, "-o", "r.jsonl", *flags)
        if ran.status:
            assert not provider.bodies
            return ran.stderr
        written = Path("r.jsonl").read_text()
        assert "Collected 0" in foe("collect", name, "-o", "r.jsonl", *flags).stderr
        assert Path("r.jsonl").read_text() == written
        return [(row["input"], row.get("target")) for row in records()]

    return run


def records():
    return list(map(json.loads, Path("r.jsonl").read_text().splitlines()))


@pytest.mark.parametrize("flags", [(), ("--input-column", "instruction")])
def test_an_instruction_comes_before_its_material(collect, flags):
    table = "Instruction,Input,Output\nShorten.,A long day,Day\nGreet me.,,Hello\n"
    rows = collect(table, *flags, name="e.csv")
    assert rows == [("Shorten.\n\nA long day", "Day"), ("Greet me.", "Hello")]


def test_an_instruction_keeps_its_context_history_and_system_prompt(collect):
    row = {"instruction": "Why?", "context": "Ice", "response": "Cold", "system": "Terse"}
    chat = [system("Terse"), user("Hi"), assistant("Yes"), user("Why?\n\nIce")]
    assert collect([row | {"history": [["Hi", "Yes"]]}]) == [(chat, "Cold")]


def test_a_system_prompt_is_sent_or_asked_about(collect):
    row = {"input": "Hi", "system": "Reply in French."}
    assert "--system-column system" in collect([row])
    assert collect([row], "--system-column", "system")[0][0] == [system(row["system"]), user("Hi")]
    Path("r.jsonl").unlink()
    assert collect([row], "--system-column", "") == [("Hi", None)]
    Path("r.jsonl").unlink()
    rows = [{"input": "Hi", "system_prompt": "Terse"}, {"input": "Ho", "system": "online-B"}]
    assert collect(rows) == [([system("Terse"), user("Hi")], None), ("Ho", None)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("e.jsonl", [{"input": "Ho"}, {"input": "Hi", "Persona": "Terse"}]),
        ("e.csv", "input,Persona\nHo,\nHi,Terse\n"),
    ],
)
def test_a_misspelt_system_column_is_refused_before_any_call(collect, name, content):
    message = collect(content, "--system-column", "persnoa", name=name)
    assert "no column 'persnoa' for --system-column; there are 'input', 'Persona'" in message
    rows = collect(content, "--system-column", "persona", name=name)
    assert rows == [("Ho", None), ([system("Terse"), user("Hi")], None)]


def test_a_system_column_may_be_in_a_logged_request_and_records_need_none(collect):
    row = {"request": {"persona": "Terse", "messages": [user("Hi")]}}
    rows = collect([row], "--system-column", "persona")
    assert rows == [([system("Terse"), user("Hi")], None)]
    assert collect(None, "--system-column", "persona", name="r.jsonl") == rows


def test_sharegpt_in_a_table(collect):
    turns = json.dumps([{"from": "user", "value": "Hi"}, {"from": "chatgpt", "value": "Ho"}])
    assert collect(f"id\tconversations\n1\t{turns}\n", name="e.tsv") == [([user("Hi")], "Ho")]
    assert "'observation'" in collect([{"conversations": [{"from": "observation", "value": ""}]}])


def test_a_batch_file(collect, provider):
    body = {"model": "x", "messages": [user("Hi")], "temperature": 0.5}
    rows = [{"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": body}]
    rows.append({"custom_id": "b", "body": {"model": "x", "input": "Ho", "instructions": "Terse"}})
    assert collect(rows) == [([user("Hi")], None), ([system("Terse"), user("Ho")], None)]
    assert [row["id"] for row in records()] == ["a", "b"]
    assert {body.get("temperature") for body in provider.bodies} == {0.5, None}


def test_logs_of_the_other_two_apis(collect, provider):
    usage, said = {"input_tokens": 7, "output_tokens": 3}, {"type": "output_text", "text": "Ho"}
    item = {"type": "message", "role": "assistant", "content": [said]}
    tool = {"name": "look", "input_schema": {"type": "object"}}
    rows = [
        {
            "request": {"model": "big", "input": "Hi"},
            "response": {"output": [item], "usage": usage},
        },
        {
            "request": {
                "model": "big",
                "system": "Terse",
                "messages": [user("Hi")],
                "tools": [tool],
            },
            "response": {"content": [{"type": "text", "text": "Ho"}], "usage": usage},
        },
    ]
    asked = collect(rows, "--logged-as", "main")
    assert asked == [([user("Hi")], None), ([system("Terse"), user("Hi")], None)]
    outputs = [row["outputs"]["main"] for row in records()]
    assert [(o["text"], o["input_tokens"]) for o in outputs] == [("Ho", 7)] * 2
    assert records()[1]["tools"][0]["function"]["name"] == "look"
    assert not provider.bodies
    assert "earlier turns" in collect([{"model": "x", "input": "Hi", "previous_response_id": "1"}])


def test_only_an_experts_own_replies_count_as_its_outputs(collect):
    models = ["big-2025-01-02", "tiny"]
    rows = [{"model": model, "messages": [user(model), assistant("Ho")]} for model in models]
    assert "--logged-model" in collect(rows, "--logged-as", "main")
    assert "--logged-model" in collect(rows[1:], "--logged-as", "main")
    collect(rows, "--logged-as", "main", "--logged-model", models[0])
    assert [row["outputs"]["main"]["text"] for row in records()] == ["Ho", "So."]


def test_a_logged_request_overrules_the_logs_own_keys_and_a_cut_reply_is_no_target(collect):
    request = {"system": "Terse", "messages": [user("Hi")]}
    row = {"request": request, "system": "prod", "response": completion("H", finish="length")}
    assert collect([row]) == [([system("Terse"), user("Hi")], None)]
    assert records()[0]["original_system"] == "prod"


def test_a_repeated_input_keeps_its_own_reply(collect):
    collect([{"messages": [user("Hi"), assistant(text)]} for text in "aba"], "--logged-as", "main")
    assert [row["outputs"]["main"]["text"] for row in records()] == list("aba")


def test_an_answer_is_not_shown_to_the_experts(collect):
    chat = [user("Fine day"), assistant("That sounds glad to me.")]
    assert "--whole-chat" in collect([{"messages": chat}], task=MOODS)
    assert "--whole-chat" in collect([{"input": repr(chat)}], task=MOODS)
    assert collect([{"messages": chat}], "--whole-chat", task=MOODS) == [(chat, None)]


def test_a_nested_question_goes_without_its_answer(collect):
    rows = [{"item": {"problem": "2+2", "solution": "#### 4"}, "target": "4"}]
    assert "--input-column item.problem" in collect(rows, "--input-column", "item")
    pq.write_table(pa.Table.from_pylist(rows), "e.parquet")
    assert collect(None, "--input-column", "item.problem", name="e.parquet") == [("2+2", "4")]


def task_of(text, *annotations):
    def made(labels, **more):
        food = {"type": "choices", "from_name": "food"}
        return {"result": [food | {"value": {"choices": [label]}} for label in labels]} | more

    return {"data": {"review": text}, "annotations": [made(a, **more) for a, more in annotations]}


def test_label_studio(collect):
    split = task_of("c", (["tea"], {}), (["jam"], {}))
    assert "disagree" in collect([split], task=TAGS)
    tasks = [task_of("a", (["jam", "tea"], {}), (["rye"], {"was_cancelled": True})), task_of("b")]
    assert collect(tasks, task=TAGS) == [("a", ["tea", "jam"]), ("b", None)]
    Path("r.jsonl").unlink()
    table = 'food,review\n"{""choices"": [""tea"", ""jam""]}",a\nrye,b\n'
    flags = "--input-column", "review", "--target-column", "food"
    assert collect(table, *flags, task=TAGS, name="e.csv") == [
        ("a", ["tea", "jam"]),
        ("b", ["rye"]),
    ]


def test_fasttext(collect):
    lines = '\ufeff__label__glad\t"Fine"  day\r\n\r\nrain again __label__sad\r\n'
    assert collect(lines, task=MOODS, name="e.txt") == [
        ('"Fine"  day', "glad"),
        ("rain again", "sad"),
    ]


@pytest.mark.parametrize("flags", [[], [f"--target-column={label}" for label in TAGS["labels"]]])
def test_a_column_for_each_label(collect, flags):
    assert "'jam' should hold 0 or 1" in collect(
        "input,tea,jam,rye\na,0,,1\n", *flags, task=TAGS, name="e.csv"
    )
    table = "input;Tea;Jam;Rye\na;TRUE;FALSE;TRUE\nb;;x;\nc;0;0.00;0\nd;;;\n"
    rows = collect(table, *flags, task=TAGS, name="e.csv")
    assert rows == [("a", ["tea", "rye"]), ("b", ["jam"]), ("c", []), ("d", None)]


def test_single_quotes(collect):
    table = "input,target\n'Well, it''s \"fine\"',glad\n"
    assert "--quoting single" in collect(table, task=MOODS, name="e.csv")
    rows = collect(table, "--quoting", "single", task=MOODS, name="e.csv")
    assert rows == [('Well, it\'s "fine"', "glad")]


def test_a_table_with_unknown_names_is_split_by_its_header(collect):
    said = collect('Text;Mood\nOne, two, "three" and, four;glad\n', task=MOODS, name="e.csv")
    assert "'Text', 'Mood'" in said


def test_no_row_of_a_pipe_is_lost():
    reading, writing = os.pipe()
    with os.fdopen(writing, "w") as pipe:
        pipe.write('{"input": "a"}\n{"input": "b"}\n')
    config = config_of(WRITING | {"experts": {"main": {}}})
    with os.fdopen(reading):
        rows = read_records(Source.of(f"/dev/fd/{reading}"), config)
        assert [row.input for row in rows] == ["a", "b"]
