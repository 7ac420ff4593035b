"""`multilabel` and `extract`, from examples to every way of asking."""

import json
import shutil
from pathlib import Path

import pytest
from jsonschema import validate

import foe_service
from foe_service.bundle.dataset import read_collected
from foe_service.config.loader import config_of, load_config
from foe_service.data.sources import Source
from tests.support import crowd, invoices, taggers
from tests.support.gateways import ask, gateway, rows_in
from tests.support.manual import ROOT, blocks, shell
from tests.support.provider import completion
from tests.support.servers import serving

MADE_UP = {"extract": invoices, "multilabel": taggers}
SETTINGS = {"extract": {"schema": invoices.SCHEMA}, "multilabel": {"labels": taggers.LABELS}}
FIXTURES = ROOT / "tests/fixtures/v2"
each_task = pytest.mark.parametrize("task", MADE_UP)


def settings(task, **more):
    call = MADE_UP[task].__name__
    experts = {
        name: {"kind": "python", "call": f"{call}:{name}", "cost": {"per_call": price}}
        for name, price in zip("abc", [0.5, 1, 4], strict=True)
    }
    return {"task": task, "experts": experts} | SETTINGS[task] | more


def write_config(task, **more):
    Path("foe.yaml").write_text(json.dumps(settings(task, **more)))
    return Path("foe.yaml")


def examples(task, count):
    return [
        {"input": f"text {n}", "target": MADE_UP[task].target(f"text {n}")} for n in range(count)
    ]


def served(task, **options):
    return gateway(bundle=FIXTURES / task / "bundle", config=write_config(task), **options)


def chat(client, **more):
    body = {"model": "foe", "messages": [{"role": "user", "content": "text 1"}], **more}
    return client.post("/v1/chat/completions", json=body)


def read(path, task):
    return read_collected(Source.of(path), config_of(settings(task)))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@each_task
@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_what_is_collected_reads_back_from_any_format(task, suffix, foe):
    write_config(task)
    crowd.write_lines(Path("examples.jsonl"), given := examples(task, 25))
    assert foe("check", "examples.jsonl").status == 0
    assert foe("collect", "examples.jsonl", "-o", f"records.{suffix}").status == 0
    parts = load_config(Path("foe.yaml")).plain_parser.parts
    for row, record in zip(given, read(f"records.{suffix}", task), strict=True):
        assert record.target == row["target"]
        for name in "bc":
            assert parts.whole(record.outputs[name]) == MADE_UP[task].read(name, row["input"])


def test_a_table_may_have_a_column_for_each_field():
    Path("t.csv").write_text(
        "input;target.Vendor;target.total;target.currency;target.order;a.vendor;a.fields.total;b\n"
        'x;Acme;12,5;eur;007;Acme;3,25;"{""vendor"": ""Acme"", ""tot"\n'
        "y;;;;;;1;no idea\n"
    )
    first, second = read("t.csv", "extract")
    assert first.target == {"vendor": "Acme", "total": 12.5, "currency": "EUR", "order": "007"}
    assert first.outputs["a"].fields == {"vendor": "Acme", "total": 3.25}
    assert first.outputs["b"].fields == {"vendor": "Acme"}
    assert (second.target, second.outputs["b"].usable) == (None, False)
    Path("t.csv").write_text("input,target.vendor,target.total,target.currency,a\nx,A,1,yen,{}\n")
    with pytest.raises(ValueError, match=r"t\.csv:2: target: the field 'currency' does not fit"):
        read("t.csv", "extract")


def test_a_table_lists_labels_in_a_cell():
    Path("t.csv").write_text('input,target,a,c.probs.cat\nx,"dog, cat",cat|car,0.9\ny,[],none,0\n')
    first, second = read("t.csv", "multilabel")
    assert (first.target, first.outputs["a"].labels) == (["cat", "dog"], ["cat", "car"])
    assert first.outputs["c"].labels == ["cat"]
    assert second.target == second.outputs["a"].labels == second.outputs["c"].labels == []


def test_a_schema_is_typed_in_yaml_or_read_from_a_file():
    def schema(text):
        Path("foe.yaml").write_text(f"task: extract\nschema: {text}\nexperts: {{a: }}")
        return load_config(Path("foe.yaml")).settings.json_schema

    typed = schema("{properties: {n: {type: [number, null], maximum: 9}, e: {enum: [no, '1', 2]}}}")
    assert typed["properties"] == {
        "n": {"type": ["number", "null"], "maximum": 9},
        "e": {"enum": ["no", "1", 2]},
    }
    Path("s.json").write_text(json.dumps(typed), "utf-8-sig")
    assert schema("s.json") == typed
    for text, message in ("none.json", r"foe\.yaml:2: .*none\.json"), ("", "'schema' is missing"):
        with pytest.raises(ValueError, match=message):
            schema(text)


def test_a_bundle_needs_its_schema_but_not_its_descriptions():
    def load(**vendor):
        schema = invoices.SCHEMA | {
            "properties": invoices.SCHEMA["properties"] | {"vendor": vendor}
        }
        foe_service.load(FIXTURES / "extract/bundle", settings("extract", schema=schema))

    load(type="string", description="Who sent it")
    with pytest.raises(ValueError, match="the field 'vendor' is not as the bundle was trained"):
        load(type="string", maxLength=3)


def test_a_language_model_is_told_of_the_schema_and_it_is_reserved_for(provider, foe):
    plain = {"kind": "openai", "url": provider.url, "model": "m"}
    experts = {"a": plain, "b": plain | {"prompt": "Go", "supports": ["response_format"]}}
    config = load_config(write_config("extract", experts=experts))
    provider.says(completion('{"vendor": "Acme", "total": "?"}'))
    assert 'given for "total", "currency"' in foe("check").stdout
    told, held = provider.bodies
    assert json.dumps(invoices.SCHEMA) in told["messages"][0]["content"]
    assert "response_format" not in told
    assert held["response_format"]["json_schema"]["schema"] == invoices.SCHEMA
    assert all(
        s.meter.prompt_bytes > len(json.dumps(invoices.SCHEMA)) for s in config.experts.values()
    )


def test_a_missing_field_is_asked_for_further_and_never_made_up():
    with served("extract") as client:
        assert ask(client, "text 11", budget=0.5).json()["queried"] == ["a"]
        further = ask(client, "text 10", budget=0.5).json()
        stuck = ask(client, "text 10", max_cost=0.5)
    validate(further["output"], invoices.SCHEMA)
    assert further["field_confidence"].keys() == invoices.SCHEMA["properties"].keys()
    assert (len(further["queried"]), further["failed"]) == (2, [])
    assert (stuck.status_code, stuck.json()["output"]) == (503, None)
    assert 'no value that fits the schema was given for "total"' in stuck.json()["detail"]


def test_chat_honours_a_json_schema_that_answers_fit():
    def form(schema):
        return {"type": "json_schema", "json_schema": {"name": "bill", "schema": schema}}

    with served("extract") as client:
        output = ask(client, "text 1").json()["output"]
        for accepted in None, {"type": "json_object"}, form(invoices.SCHEMA):
            message = chat(client, response_format=accepted).json()["choices"][0]["message"]
            assert json.loads(message["content"]) == output
        for refused in (
            invoices.SCHEMA | {"required": ["order"]},
            {"type": "array"},
            [],
            {"properties": 1},
        ):
            reply = chat(client, response_format=form(refused))
            assert (reply.status_code, reply.json()["error"]["param"]) == (400, "response_format")


@each_task
def test_requests_are_stored_audited_and_corrected(task):
    target = MADE_UP[task].target("text 1")
    with served(task, store="foe.db", audit=1) as client:
        reply = ask(client, "text 1", budget=0.5).json()
        feedback = {"request_id": reply["request_id"]}
        assert client.post("/v1/feedback", json=feedback | {"target": "cow"}).status_code == 422
        assert client.post("/v1/feedback", json=feedback | {"target": target}).is_success
        said = chat(client).json()["choices"][0]["message"]["content"]
        assert type(json.loads(said)) is type(target)
    row = rows_in("foe.db")[0]
    assert (row["answer"], row["target"]) == (reply["output"], target)
    assert all(output.usable for output in read("foe.db", task)[0].outputs.values())


@each_task
def test_the_reference_is_served_without_a_bundle(task):
    with gateway(config=write_config(task, reference="b"), store="foe.db") as client:
        assert ask(client, "text 1").json()["output"] == MADE_UP[task].read("b", "text 1")


@pytest.mark.slow
@each_task
@pytest.mark.parametrize("labelled", [True, False])
def test_training_reports_what_fresh_rows_give(task, labelled):
    rows = [MADE_UP[task].record(n) | ({} if labelled else {"target": None}) for n in range(1400)]
    model = foe_service.train(rows[:600], "bundle", settings(task, reference="c"))
    fresh = model.evaluate(rows[600:], all=True, report="fresh.html")
    name = {"extract": "field accuracy", "multilabel": "Jaccard index"}[task]
    assert fresh.metric == (name if labelled else "agreement")
    assert fresh.metric in Path("bundle/report.html").read_text()
    assert fresh.policy.quality > (fresh.experts["c"].quality + 0.03 if labelled else 0.97)
    assert model.evaluate(rows[600:], budget=2).policy.cost < 2.4
    for prediction in model.predict_records(rows[600:], budget=1) if task == "extract" else ():
        validate(prediction.output, invoices.SCHEMA)


@pytest.mark.slow
def test_the_invoices_example_on_a_few_rows(tmp_path):
    shutil.copytree(ROOT / "examples/invoices", tmp_path, dirs_exist_ok=True)
    steps, _, curl, *_ = blocks("examples/invoices/README.md", "sh")
    shell(steps.replace("cd examples/invoices", "").replace(" 200 ", " 24 "), cwd=tmp_path)
    with serving("serve", "bundle", cwd=tmp_path) as url:
        reply = json.loads(shell(curl.replace("http://127.0.0.1:8000", url)))
    validate(reply["output"], load_config(tmp_path / "foe.yaml").settings.json_schema)
