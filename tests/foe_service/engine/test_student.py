"""The student as a user meets it: trained by default, asked first, and audited like any expert."""

import asyncio
import json
import random
import shutil
from collections import Counter

import pytest

import foe_service
from experts.core.types import Options
from foe_service import InputError
from foe_service.bundle.folder import load_bundle
from foe_service.config.abilities import able_experts
from foe_service.config.loader import config_of
from foe_service.core.policy import Policy
from foe_service.engine.engine import Engine
from foe_service.engine.trained import TrainedRoute
from tests.support import crowd, tickets
from tests.support.gateways import gateway, rows_in
from tests.support.servers import eventually

pytestmark = pytest.mark.slow

NEW = tickets.records(300, start=2000)
TEXTS = [row["input"] for row in NEW]
QUICK = {"fuser": "agreement"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tickets")
    (folder / "foe.yaml").write_text(json.dumps(tickets.config()))
    foe_service.train(tickets.records(500), folder / "bundle", folder / "foe.yaml", **QUICK)
    return folder


@pytest.fixture(scope="module")
def model(folder):
    return foe_service.load(folder / "bundle", folder / "foe.yaml")


def as_chat(text):
    return [{"role": "system", "content": "Name the topic."}, {"role": "user", "content": text}]


def served(folder, **options):
    return gateway(bundle=folder / "bundle", config=folder / "foe.yaml", **options)


def test_it_answers_most_requests_for_nothing_and_as_well_as_the_best_expert(model, folder):
    evaluation = model.evaluate(NEW)
    assert evaluation.best_expert == "large"
    assert evaluation.policy.quality > evaluation.experts["large"].quality - 0.02
    assert evaluation.policy.cost < 0.25 * 20
    live, replayed = model.predict_many(TEXTS), list(model.predict_records(NEW))
    assert [p.to_json() for p in live] == [p.to_json() for p in replayed]
    assert sum(p.queried == ["student"] and p.cost == 0 for p in live) > 0.7 * len(live)
    assert "to the student alone" in (folder / "bundle/report.html").read_text()


def test_a_strange_input_goes_to_a_real_expert_if_any_can_be_afforded(model):
    for policy in {}, {"budget": 0.001}:
        prediction = model.predict(tickets.STRANGE, **policy)
        assert set(prediction.queried) in ({"small"}, {"large"}, {"small", "large"})
        assert prediction.failed == []
    stranded = model.predict(tickets.STRANGE, max_cost=0)
    assert (stranded.queried, stranded.cost) == (["student"], 0)
    assert "unlike those" in stranded.note


def test_what_a_record_says_of_an_earlier_student_is_not_believed(model):
    stale = [row | {"outputs": row["outputs"] | {"student": {"label": "account"}}} for row in NEW]
    assert model.evaluate(stale).to_json() == model.evaluate(NEW).to_json()
    bare = {"outputs": stale[0]["outputs"]}
    assert "student" not in next(model.predict_records([bare])).queried


def test_a_caller_who_runs_the_experts_is_never_told_to_ask_it(folder, model):
    with served(folder) as client:
        for row in NEW[:40]:
            outputs = {}
            while ask := (
                plan := client.post(
                    "/v1/plan", json={"input": row["input"], "outputs": outputs}
                ).json()
            )["next"]:
                outputs |= {name: row["outputs"][name] for name in ask}
            expected = model.predict(row["input"])
            assert (plan["output"], plan["cost"]) == (expected.output, expected.cost)


def test_a_chat_gets_its_answer_as_a_reply(folder):
    text, topic = "hello please help with my refund invoice thanks", "billing"
    messages = [{"role": "system", "content": "Name the topic."}, {"role": "user", "content": text}]
    with served(folder) as client:
        reply = client.post("/v1/chat/completions", json={"model": "foe", "messages": messages})
        (own,) = (e for e in client.get("/v1/experts").json()["experts"] if e["name"] == "student")
    assert reply.json()["choices"][0]["message"]["content"] == topic
    assert (reply.json()["foe"]["queried"], own["calls"], own["status"]) == (["student"], 1, "ok")


def test_without_live_experts_it_answers_only_a_policy_that_limits_cost(folder):
    alone = foe_service.load(folder / "bundle")
    assert alone.predict(TEXTS[0], max_cost=0).queried == ["student"]
    with pytest.raises(InputError, match="no expert has a `kind`"):
        alone.predict(TEXTS[0])


@pytest.mark.parametrize("setting", ["student", "read_input"])
def test_it_can_be_turned_off_in_serving_and_in_training(folder, tmp_path, setting):
    config = tickets.config(**{setting: False})
    off = foe_service.load(folder / "bundle", config)
    assert not any("student" in p.queried for p in off.predict_many(TEXTS[:20]))
    foe_service.train(tickets.records(100), tmp_path, config, **QUICK)
    assert load_bundle(tmp_path).names == ["small", "large"]
    with pytest.raises(InputError, match="--examples teach the student, and there is none"):
        foe_service.train(tickets.records(100), tmp_path, config, examples=tickets.examples(9))


def test_a_users_own_expert_keeps_the_name(folder, tmp_path):
    config, rows = json.loads(
        json.dumps([tickets.config(False), tickets.records(100)]).replace('"small"', '"student"')
    )
    foe_service.train(rows, tmp_path, config, **QUICK)
    assert (load_bundle(tmp_path).names, load_bundle(tmp_path).student) == (
        ["student", "large"],
        None,
    )
    with pytest.raises(InputError, match="a student of its own"):
        foe_service.load(folder / "bundle", config)


def test_examples_teach_it_but_those_that_are_records_too_do_not_flatter_it(tmp_path):
    def summary(examples):
        foe_service.train(
            tickets.records(60), tmp_path, tickets.config(), examples=examples, **QUICK
        )
        return load_bundle(tmp_path).training["student"]

    plain = summary(None)
    assert (
        summary([row | {"input": as_chat(row["input"].upper())} for row in tickets.examples(60)])
        == plain
    )
    more = summary(tickets.examples(1000, start=100))
    assert (more["rows"], more["examples"]) == (1060, 1000)
    assert more["quality_of_half"] > plain["quality_of_half"]


def test_rows_with_no_outputs_are_pointed_to_examples(foe, folder, tmp_path):
    rows = crowd.write_lines(tmp_path / "rows.jsonl", tickets.examples(50))
    assert (
        "--examples" in foe("train", rows, "-c", folder / "foe.yaml", "-o", tmp_path / "b").stderr
    )


def test_it_is_degraded_when_the_words_come_to_mean_something_else(folder, tmp_path, monkeypatch):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / "foe.yaml").write_text(json.dumps(tickets.config(reference="large")))
    moved = {"billing": "delivery", "delivery": "account", "account": "billing"}
    monkeypatch.setattr(tickets, "TRUTH", {text: moved[t] for text, t in tickets.TRUTH.items()})
    with served(tmp_path, store=str(tmp_path / "foe.db"), audit=1) as client:
        client.post("/v1/predict/batch", json={"inputs": TEXTS})
        eventually(lambda: client.get("/v1/bundle").json()["degraded"] == ["student"])
        after = client.post("/v1/predict/batch", json={"inputs": TEXTS[:50]}).json()["predictions"]
    assert Counter("student" in p["queried"] for p in after) == {False: 50}
    assert "student" in rows_in(tmp_path / "foe.db")[0]["outputs"]


def test_repeated_inputs_with_no_signal_give_no_student(tmp_path):
    rng = random.Random(0)
    rows = [row | {"input": f"{rng.getrandbits(64):x}"} for row in tickets.records(150)]
    foe_service.train(rows * 2, tmp_path, tickets.config(), **QUICK)
    assert load_bundle(tmp_path).student is None


def test_it_stands_in_for_no_expert_that_is_degraded_refuses_or_is_missing(folder, foe, tmp_path):
    bundle = load_bundle(folder / "bundle")
    route = TrainedRoute(bundle, config_of(tickets.config())).without(["small", "large"])
    result = asyncio.run(Engine(route).predict(tickets.STRANGE, Policy.of()))
    assert "student" not in result.to_json()["queried"]
    assert TrainedRoute(bundle).curve().default == bundle.operating_points.curve.default

    claude = {
        "kind": "anthropic",
        "model": "m",
        "url": "http://127.0.0.1:1",
        "cost": {"per_call": 1},
    }
    config = bundle.completing(config_of(tickets.config() | {"experts": {"large": claude}}))
    with pytest.raises(InputError, match="no expert can take this `seed`"):
        able_experts(config, config.experts, Options({"seed": 1}))
    with pytest.raises(InputError, match="no row has an output of small, large"):
        foe_service.load(folder / "bundle").evaluate([row | {"outputs": {}} for row in NEW])

    rows = crowd.write_lines(tmp_path / "rows.jsonl", NEW[:50])
    assert foe("compare", folder / "bundle", rows, "-c", folder / "foe.yaml").status == 0
