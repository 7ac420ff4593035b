"""Rows that are chat requests, as fine-tuning files, logs and published sets have them."""

import csv
import json
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from foe_service.config.loader import config_of
from foe_service.core.errors import InputError
from foe_service.data.records import read_records
from foe_service.data.sources import Source
from foe_service.training.text_metrics import load_metric
from tests.support.manual import ROOT
from tests.support.traffic import TOOLS, says

EXPERTS = {"a": {}, "b": {}}
GENERATE = config_of({"task": "generate", "experts": EXPERTS})
CLASSIFY = config_of({"task": "classify", "labels": ["safe", "rude"], "experts": EXPERTS})
QUESTION = [says("system", "Be brief."), says("user", "2 + 3?")]


def calling(arguments, name="add", id="c1"):
    call = {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
    return says("assistant", None) | {"tool_calls": [call]}


def chat(answer="5", **keys):
    last = says("assistant", answer) if isinstance(answer, str | list) else answer
    return {"messages": [*QUESTION, last], **keys}


def read(rows, config=GENERATE, logged_as=None):
    source = Source(rows) if isinstance(rows, Path) else Source.of(rows)
    return list(read_records(Source(**vars(source) | {"logged_as": logged_as}), config))


def test_the_last_assistant_message_is_the_target_and_the_rest_is_the_request():
    (row,) = read([chat("<think>Hm.</think>5", tools=TOOLS, temperature=0.3, max_tokens=9)])
    assert (row.input, row.target, row.outputs) == (QUESTION, "5", None)
    assert row.options.features == {"tools": TOOLS}
    assert (row.options.sampling, row.options.max_output_tokens) == ({"temperature": 0.3}, 9)


def as_parquet(rows, folder):
    keys = dict.fromkeys(key for row in rows for key in row)
    pq.write_table(pa.table({k: [r.get(k) for r in rows] for k in keys}), folder / "t.parquet")
    return folder / "t.parquet"


def as_csv(rows, folder):
    with (folder / "t.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, dict.fromkeys(key for row in rows for key in row))
        writer.writeheader()
        writer.writerows({key: json.dumps(value) for key, value in row.items()} for row in rows)
    return folder / "t.csv"


def as_arrays(value, folder=None):
    """As pandas gives the rows of a Parquet file."""
    if isinstance(value, dict):
        return {key: as_arrays(inner) for key, inner in value.items()}
    return np.array(list(map(as_arrays, value)), object) if isinstance(value, list) else value


@pytest.mark.parametrize("saved", [as_parquet, as_csv, as_arrays])
def test_every_form_of_a_chat_set_reads_alike(saved, tmp_path, caplog):
    rows = [
        chat(calling('{"x": 2}'), tools=TOOLS, temperature=0.5, stop=["\n"]),
        chat("5", tools=[]),
        chat("x" * 250_000, response_format={"type": "json_object"}),
    ]
    assert [(r.input, r.target, r.options) for r in read(saved(rows, tmp_path))] == [
        (r.input, r.target, r.options) for r in read(rows)
    ]
    assert not caplog.text


@pytest.mark.parametrize(
    ("answer", "right"),
    [
        (calling('{"y":3.0,"x":2}', id="other"), True),
        (calling({"x": 2, "y": 3}), True),
        (calling('{"x": 2, "y": 4}'), False),
        (calling('{"x": 2, "y": 3}', name="sub"), False),
        (says("assistant", "add x 2 y 3"), False),
    ],
)
def test_tool_calls_are_compared_by_name_and_parsed_arguments(answer, right):
    (wanted,) = read([chat(calling('{"x": 2, "y": 3}'))])
    (logged,) = read([chat(answer)], logged_as="a")
    assert load_metric("chrf", GENERATE)("a", logged.outputs["a"], wanted) == right


def test_a_logged_answer_is_an_output_with_its_usage(caplog):
    usage = {"prompt_tokens": 20, "completion_tokens": 2, "total_tokens": 30}
    usage["prompt_tokens_details"] = {"cached_tokens": 8}
    counted, uncounted = read([chat(usage=usage, target="five"), chat()], logged_as="a")
    assert (counted.input, counted.target) == (QUESTION, "five")
    assert counted.outputs["a"].to_json() == {
        "text": "5",
        "input_tokens": 20,
        "output_tokens": 10,
        "cached_input_tokens": 8,
    }
    assert (uncounted.target, uncounted.outputs["a"].output_tokens) == (None, None)
    assert "rows:2: it has no `usage`" in caplog.text


@pytest.mark.parametrize(
    "row", [chat(target="five"), chat(says("assistant", "5") | {"weight": 0}), chat("")]
)
def test_an_answer_that_is_not_the_target_is_kept_and_not_shown(row, caplog):
    (record,) = read([row])
    assert (record.input, record.target) == (QUESTION, row.get("target"))
    assert record.extra == {"logged_answer": row["messages"][-1]}
    assert "--logged-as" in caplog.text


def test_a_conversation_can_be_what_is_classified(caplog):
    judged = chat("Work it out yourself.", target="rude")
    answered, whole = read([chat("Safe."), judged], CLASSIFY)
    assert (answered.input, answered.target) == (QUESTION, "safe")
    assert (whole.input, whole.target) == (judged["messages"], "rude")
    assert "rows:2: its last assistant message is no label" in caplog.text


@pytest.mark.parametrize(
    ("row", "warning"),
    [
        (chat(n=3), "`n` is not supported"),
        (chat(temperature=21), "`temperature` would be refused"),
        (chat(tools=[{"type": "web_search"}]), "`tools` would be refused"),
        ({"messages": [says("assistant", "Hi")]}, "follows no question"),
        (chat(says("agent", "5")), "has the role 'agent'"),
    ],
)
def test_what_is_not_sent_as_a_request_would_be_is_named_once(row, warning, caplog):
    assert [record.options for record in read([row, row])] == [None, None]
    assert caplog.text.count(warning) == 1


def test_beside_a_plain_input_a_setting_is_the_users_own(caplog):
    (row,) = read([{"input": "Warm?", "temperature": 1, "seed": 3, "n": 2}])
    assert (row.options, caplog.text) == (None, "")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": [{"who": "me", "text": "Hi"}]}, "a `role` in each message"),
        ({"messages": "[{'role': 'user'}]"}, "should be a list in JSON"),
        (chat([{"type": "text", "text": "Wait"}, {"type": "video"}]), "holds 'video'"),
        (chat(says("assistant", None) | {"function_call": {"name": "f"}}), "'function_call'"),
        (chat(usage={"prompt_tokens": -1, "completion_tokens": 1}), "usage: "),
        (chat(calling("{}", name=None)), "with a `name`"),
        (chat(outputs={"a": {"text": "6"}}), "give a's answer"),
    ],
)
def test_a_chat_that_cannot_be_read_whole_is_refused(row, message):
    with pytest.raises(InputError, match=f"rows:1: .*{message}"):
        read([row], logged_as="a")


VALUES = st.recursive(
    st.none() | st.integers(-1, 2) | st.sampled_from(["", "5", "text", "function", "[]", "\ud83d"]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["type", "text", "function", "arguments"]), inner)
    ),
    max_leaves=4,
)


def keyed(*keys):
    return st.dictionaries(st.sampled_from(keys), VALUES, max_size=3)


@settings(max_examples=200)
@given(
    keyed("content", "tool_calls", "refusal", "reasoning", "weight"),
    keyed("tools", "tool_choice", "response_format", "stop", "usage", "outputs", "target", "n"),
    st.sampled_from([None, "a"]),
)
def test_an_odd_chat_is_refused_or_loses_its_answer_and_nothing_else(answer, keys, logged_as):
    with suppress(InputError):
        (row,) = read([chat({"role": "assistant"} | answer, **keys)], logged_as=logged_as)
        assert row.input == QUESTION
        assert row.extra.keys() >= keys.keys() - {"outputs", "target"}


def test_released_chat_records_open_whole(caplog):
    path = ROOT / "tests/fixtures/v2/calls/chats.jsonl"
    written = list(map(json.loads, path.read_text().splitlines()))
    records = read(path)
    assert [record.to_json(path.parent) for record in records] == written
    keys = {key for row in written for output in row["outputs"].values() for key in output}
    assert keys >= {"message", "reasoning", "cached_input_tokens", "refusal", "filtered"}
    assert records[0].options.features == {"tools": written[0]["tools"]}
    assert not caplog.text
