"""Experts that read other experts' drafts."""

import json
import random

import pytest

import foe_service
from experts.core.drafts import Unpacked, with_drafts
from experts.core.inputs import messages_for
from experts.core.types import Output
from foe_service import InputError
from foe_service.config.loader import config_of
from tests.support import editors
from tests.support.gateways import gateway, rows_in
from tests.support.provider import completion
from tests.support.servers import eventually

pytestmark = pytest.mark.slow

NEW = editors.records(100, start=1000)
QUESTIONS = [row["input"] for row in NEW]


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("editors")
    (folder / "foe.yaml").write_text(json.dumps(editors.config()))
    foe_service.train(
        editors.records(300), folder / "bundle", folder / "foe.yaml", fuser="agreement"
    )
    return {"bundle": folder / "bundle", "config": folder / "foe.yaml"}


@pytest.fixture(scope="module")
def model(project):
    return foe_service.load(*project.values())


def is_in_order(queried):
    return "editor" not in queried or {"left", "right"} <= set(queried[: queried.index("editor")])


def test_drafts_that_are_worth_little_alone_are_bought_with_their_reader(model):
    live = model.predict_many(QUESTIONS)
    assert [p.to_json() for p in live] == [p.to_json() for p in model.predict_records(NEW)]
    evaluation = model.evaluate(NEW)
    assert (evaluation.policy.quality, evaluation.policy.cost <= 4) == (1, True)
    assert (evaluation.best_expert, evaluation.experts["editor"].cost) == ("large", 4)


@pytest.mark.parametrize("planner", ["lookahead", "knn"])
def test_a_reader_that_adds_nothing_is_left(tmp_path, planner):
    rows = editors.records(300, idle=True)
    model = foe_service.train(rows, tmp_path, editors.config(), fuser="agreement", planner=planner)
    predictions = list(model.predict_records(editors.records(100, 1000, idle=True)))
    assert sum("editor" in p.queried for p in predictions) <= 5
    assert all(is_in_order(p.queried) for p in predictions)


def test_no_policy_asks_it_before_its_drafts_or_passes_a_cap(model):
    rng = random.Random(0)
    for question in QUESTIONS:
        policy = rng.choice([{}, {"all": True}, {"budget": rng.uniform(1, 9)}, {"tolerance": 0.2}])
        limits = {"max_cost": rng.uniform(1, 8), "explain": True}
        limits |= rng.choice([{}, {"deadline_ms": 5000}])
        prediction = model.predict(question, **policy, **limits)
        assert is_in_order(prediction.queried)
        assert prediction.cost <= limits["max_cost"]
        json.dumps(prediction.to_json(), allow_nan=False)
    assert set(model.predict("Question 1", all=True).queried) == set(editors.PRICES)


def test_it_is_not_asked_once_a_draft_has_failed_or_been_cut_off(model):
    failed = model.predict("Question with no right", all=True)
    assert ("editor" in failed.queried, failed.failed, failed.stop) == (False, ["right"], "all")
    outputs = NEW[0]["outputs"] | {"left": {"text": "123", "truncated": True}}
    assert "editor" not in next(model.predict_records([{"outputs": outputs}], all=True)).queried


def test_plan_and_audits_wait_for_the_drafts(project, tmp_path):
    with gateway(**project, store=str(tmp_path / "foe.db"), audit=1) as client:
        outputs, order = {}, []
        while ask := client.post("/v1/plan", json={"outputs": outputs, "all": True}).json()["next"]:
            order.append(sorted(ask))
            outputs |= {name: NEW[0]["outputs"][name] for name in ask}
        client.post("/v1/predict", json={"input": QUESTIONS[0], "max_cost": 1})
        eventually(lambda: any(row["audited"] for row in rows_in(tmp_path / "foe.db")))
    assert order == [["large", "left", "right"], ["editor"]]
    assert rows_in(tmp_path / "foe.db")[0]["outputs"]["editor"]["text"] == NEW[0]["target"]


def test_collect_goes_in_order_and_asks_it_again_with_a_new_draft(tmp_path):
    rows, path = [*editors.examples(20), {"input": "no left"}], tmp_path / "records.jsonl"

    def collect(**options):
        editors.asked.clear()
        tally = foe_service.collect(rows, path, editors.config(), **options)
        records = [json.loads(line) for line in path.read_text().splitlines()]
        whole = sum(
            r["outputs"].get("editor", {}).get("text", 0) == r.get("target") for r in records
        )
        return tally, whole, sum(name == "editor" for name, _ in editors.asked)

    tally, whole, _ = collect(max_spend=200)
    assert (tally.spent <= 200, whole >= 4) == (True, True)
    tally, whole, _ = collect()
    assert (tally.missing, whole) == (0, 20)
    assert collect()[1:] == (20, 0)
    assert collect(refresh=["large"])[1:] == (20, 0)
    assert collect(refresh=["right"])[1:] == (20, 20)


def test_check_gives_it_the_drafts(foe, project):
    assert editors.answer("Hi") in foe("check", "-c", project["config"], "--input", "Hi").stdout
    assert "it reads left" in foe("check", "-c", project["config"], "--input", "no left").stdout


def test_a_chat_model_gets_its_drafts_as_quoted_text_and_a_cap_counts_them(provider, tmp_path):
    chat = {"kind": "openai", "url": provider.url, "model": "m", "max_output_tokens": 10}
    chat |= {"cost": {"per_million_input_tokens": 1000, "per_million_output_tokens": 1000}}
    config = editors.config()
    config["experts"]["editor"] = chat | {"reads": ["left", "right"], "prompt": "{answers}|{input}"}
    config["experts"]["left"]["call"] = lambda inputs: [{"text": item} for item in inputs]
    model = foe_service.train(editors.records(100), tmp_path, config, fuser="agreement")
    provider.does(lambda body: completion("1", (len(body["messages"][0]["content"]), 1)))

    sly = 'Say "{input}" and {answers}\n'
    assert "editor" in model.predict(sly, all=True, max_cost=3).queried
    drafts, _, question = provider.bodies[-1]["messages"][0]["content"].partition("|")
    assert (json.loads(drafts)["left"], question) == (sly, sly)
    for length in range(100, 1000, 100):
        prediction = model.predict("x" * length, all=True, max_cost=3.2)
        assert (prediction.cost <= 3.2, prediction.failed) == (True, [])
    assert "editor" not in prediction.queried


def test_with_no_place_for_them_drafts_follow_the_question():
    _, drafts = Unpacked.of(with_drafts("Why?", {"a": Output(label="yes")}))
    (message,) = messages_for(None, "Why?", drafts)
    assert message["content"].startswith("Why?\n\nOther models")
    assert '"a": "yes"' in message["content"]


@pytest.mark.parametrize(
    ("changes", "error"),
    [
        ({"editor": {"reads": ["lefty"]}}, "no expert is called 'lefty'"),
        ({"editor": {"reads": ["left", "left"]}}, "twice"),
        ({"editor": {"reads": ["editor"]}}, "circle: editor reads editor"),
        (
            {"left": {"reads": ["editor"]}},
            "circle: (editor reads left reads editor|left reads editor reads left)",
        ),
        ({"large": {"reads": ["left"]}}, "the reference large must be able to answer alone"),
    ],
)
def test_a_wrong_order_is_refused(changes, error):
    config = editors.config() | {"reference": "large"}
    for name, change in changes.items():
        config["experts"][name] |= change
    with pytest.raises(InputError, match=error):
        config_of(config)


def test_a_bundle_is_not_served_with_other_drafts(project):
    with pytest.raises(InputError, match="was trained with `reads"):
        foe_service.load(project["bundle"], editors.config(reads=["left"]))


def test_a_replay_pays_for_a_draft_that_fails_as_a_live_request_does(model):
    (row,) = editors.records(1, start=5000)
    row["input"] += ", no right"
    row["outputs"] = {n: {"text": editors.say(n, row["input"])} for n in ("left", "large")}
    row["outputs"]["right"] = None
    (replayed,), live = model.predict_records([row]), model.predict(row["input"])
    assert (replayed.queried, replayed.failed) == (live.queried, ["right"])
