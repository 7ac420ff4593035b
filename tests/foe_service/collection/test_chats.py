"""Collecting from chat requests, and from inputs in several columns."""

import json
from pathlib import Path

import pytest

from foe_service.config.loader import load_config
from foe_service.core.inputs import digest
from foe_service.data.records import read_records
from foe_service.data.sources import Source
from tests.support.crowd import write_lines
from tests.support.provider import completion
from tests.support.traffic import TOOLS, says

QUESTION = [says("system", "Be brief."), says("user", "2 + 3?")]
ANSWERED = [*QUESTION, says("assistant", "5")]
JSON_MODE = {"type": "json_object"}
CALL = {"id": "c", "type": "function", "function": {"name": "add", "arguments": '{"x":2}'}}


def records():
    return list(map(json.loads, Path("r.jsonl").read_text().splitlines()))


def outputs_in(name):
    return [row.outputs for row in read_records(Source.of(name), load_config(Path("foe.yaml")))]


@pytest.fixture
def configure(provider, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(judge=False, **supports):
        def expert(name):
            return {"kind": "openai", "url": provider.url, "model": name}

        experts = {name: expert(name) | {"supports": own} for name, own in supports.items()}
        config = {"task": "generate", "experts": experts}
        Path("foe.yaml").write_text(
            json.dumps(config | ({"judge": expert("judge")} if judge else {}))
        )

    write(small=["tools", "response_format"], large=["tools", "response_format"])
    return write


@pytest.fixture
def collect(foe, provider, configure):
    """The run, and the bodies that it sent."""

    def run(rows, *flags, output="r.jsonl"):
        provider.says(completion("7"))
        ran = foe("collect", write_lines(Path("e.jsonl"), rows), "-o", output, *flags)
        return ran, sorted(provider.bodies, key=lambda body: body["model"])

    return run


def test_experts_and_judge_get_the_request_and_only_the_judge_its_answer(collect, configure):
    configure(judge=True, small=["tools", "response_format"])
    request = {"tools": TOOLS, "tool_choice": "auto", "response_format": JSON_MODE, "top_p": 0.5}
    _, (judge, small) = collect([{"messages": ANSWERED, "model": "old", **request}])
    assert small.items() >= (request | {"messages": QUESTION, "model": "small"}).items()
    case = json.loads(judge["messages"][0]["content"].split("\n\n")[1])
    request.pop("top_p")
    assert case == {"question": QUESTION, **request, "reference": "5", "answer": "7"}
    assert not judge.keys() & request.keys()


@pytest.mark.parametrize("output", ["r.jsonl", "r.csv", "r.tsv", "r.parquet"])
def test_a_logged_answer_is_not_paid_for_and_nothing_is_paid_for_twice(collect, output):
    calls = says("assistant", None) | {"tool_calls": [CALL]}
    rows = [
        {"messages": [*QUESTION, calls], "tools": TOOLS, "temperature": 1},
        {"messages": ANSWERED, "temperature": 0.5, "stop": "\n"},
        {"messages": QUESTION},
    ]
    ran, sent = collect(rows, "--logged-as", "large", output=output)
    assert (ran.status, [body["model"] for body in sent]) == (0, ["large", *["small"] * 3])
    written = outputs_in(output)
    assert written[0]["large"].tool_calls == [CALL]
    ran, sent = collect(rows, "--logged-as", "large", output=output)
    assert (ran.status, sent, outputs_in(output)) == (0, [], written)


def test_a_logged_answer_is_judged(collect, configure):
    configure(judge=True, large=[])
    rows = [{"id": model, "messages": ANSWERED, "model": model} for model in ("m1", "m2")]
    _, sent = collect(rows, "--logged-as", "large", "--logged-model=m1", "--logged-model=m2")
    assert [body["model"] for body in sent] == ["judge"]
    assert [row["outputs"]["large"]["score"] for row in records()] == [7, 7]


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (["--logged-as", "large"], [], "pass --logged-as large again"),
        ([], ["--logged-as", "large"], "leave --logged-as out"),
    ],
)
def test_an_answer_never_becomes_both_target_and_output(collect, first, second, message):
    collect([{"messages": ANSWERED}], *first)
    before, (ran, sent) = records(), collect([{"messages": ANSWERED}], *second)
    assert (ran.status, sent, records()) == (2, [], before)
    assert message in ran.stderr


@pytest.mark.parametrize(
    ("row", "flags", "message"),
    [
        ({"messages": ANSWERED}, ["--logged-as", "larg"], "did you mean 'large'"),
        ({"messages": QUESTION}, ["--logged-as", "large"], "end in an assistant message"),
        ({"messages": ANSWERED}, ["-o", "e.jsonl"], "take the answers out of its chats"),
        ({"input": "Hi", "response_format": JSON_MODE}, [], "e.jsonl:1: `response_format` cannot"),
    ],
)
def test_refused_before_anything_is_paid(collect, configure, row, flags, message):
    configure(large=[])
    ran, sent = collect([row], *flags)
    assert (ran.status, sent) == (2, [])
    assert message in ran.stderr


def test_a_row_goes_to_the_experts_that_it_would_go_to_live(collect, configure):
    configure(small=[], large=["tools"])
    ran, _ = collect([{"messages": QUESTION, "tools": TOOLS}, {"messages": QUESTION}])
    assert [[*row["outputs"]] for row in records()] == [["large"], ["large", "small"]]
    assert ran.status == 0
    assert "small is not asked about 1 rows" in ran.stderr


EARLIER = [
    {"id": "tools", "input": QUESTION, "tools": TOOLS, "temperature": 0.5},
    {"id": "format", "input": "Hi", "response_format": JSON_MODE},
    {"id": "answered", "input": ANSWERED},
    {"input": ANSWERED, "target": "five"},
]


@pytest.mark.parametrize("was_killed", [False, True])
def test_what_a_release_that_sent_only_inputs_collected_is_kept(collect, configure, was_killed):
    configure(large=["tools"])
    mark, output = load_config(Path("foe.yaml")).experts["large"].fingerprint, {"text": "old"}
    then = [
        row | {"outputs": {"large": output}, "fingerprints": {"large": mark}} for row in EARLIER
    ]
    if was_killed:
        entry = {"expert": "large", "fingerprint": mark, "output": output, "refreshed": False}
        keys = [digest(row.get("id"), row["input"]).hex() for row in EARLIER]
        write_lines(Path("r.jsonl.journal"), [entry | {"example": key} for key in keys])
    else:
        write_lines(Path("r.jsonl"), then)
    ran, sent = collect(EARLIER)
    assert (ran.status, sent, records()) == (0, [], then)
    assert ran.stderr.count("its experts were shown the assistant message") == 1


def test_the_same_columns_in_another_order_are_another_question(foe, provider, configure):
    configure(small=[])
    provider.says(completion("yes"))
    Path("e.tsv").write_text("It rains.\tIt is wet.\n")
    for one, other in ("ph", "ph", "hp"):
        columns = ["--input-column", one, "--input-column", other]
        assert foe("collect", "e.tsv", "--header", "p,h", *columns, "-o", "r.csv").status == 0
    assert [body["messages"][0]["content"] for body in provider.bodies] == [
        "p: It rains.\nh: It is wet.",
        "h: It is wet.\np: It rains.",
    ]
