"""The same faults through every kind of expert, as `check`, `collect` and a gateway meet them."""

import json
import re
from contextlib import ExitStack
from dataclasses import dataclass

import httpx
import pytest
import transformers
from fastapi.testclient import TestClient

import foe_service
from experts.local.classifiers.heads import WithHead
from foe_service.bundle.folder import load_bundle
from foe_service.config.loader import load_config
from foe_service.core.files import read_json_lines
from foe_service.engine.trained import TrainedRoute
from foe_service.pool import monitor
from foe_service.rest.app import create_app
from foe_service.rest.options import GatewayOptions
from tests.experts.local.classifiers.test_classifier import TEXT, save, tokenizer
from tests.support.crowd import write_lines
from tests.support.gateways import gateway_of
from tests.support.provider import Said, completion, providing
from tests.support.servers import Server, eventually

KINDS = ["python", "transformers", "openai", "tei", "oip", "worker"]
LABELS = ["bad", "good"]
ROWS = [{"input": f"row {n}"} for n in range(12)]
# A status and its words. A kind that speaks no HTTP raises an exception with those words.
OF_THE_INPUT = {
    "refused": (400, "cannot read this"),
    "flagged": (403, "moderation flagged it"),
    "crash": (500, "the tokenizer gave up"),
    "error in a 200": (200, "a step gave up"),
}
OF_THE_EXPERT = {
    "balance": (400, "your credit balance is too low"),
    "key": (400, "API key not valid"),
    "unknown refusal": (400, "this cannot be done"),
    "outage": (503, "service unavailable"),
    "crash": (500, "something broke"),
    "full GPU": (500, "CUDA out of memory"),
    "error in a 200": (200, "a step gave up"),
}


@dataclass
class Trouble:
    """The fault that the expert now has with any input that holds `word`."""

    fault: tuple[int, str] | None = None
    word: str = ""

    def with_(self, sent):
        return self.fault if re.search(self.word, json.dumps(sent)) else None

    def maybe_raise(self, inputs):
        if fault := self.with_(inputs):
            raise (ValueError if fault[0] == 400 else RuntimeError)(fault[1])

    def respond(self, body):
        if fault := self.with_(body):
            return Said({"error": {"message": fault[1]}}, fault[0], {"Retry-After": "0"})
        if "messages" in body:
            return completion("good")
        if "truncate" in body:
            scores = [{"label": "bad", "score": 0.2}, {"label": "good", "score": 0.8}]
            return json.dumps([scores] * len(body["inputs"])).encode()
        count = body["inputs"][0]["shape"][0]
        return {"outputs": [{"name": "y", "shape": [count, 2], "data": [0.2, 0.8] * count}]}


TROUBLE = Trouble()


def function(inputs):
    TROUBLE.maybe_raise(inputs)
    return ["good"] * len(inputs)


def write_config(folder, expert):
    config = {"task": "classify", "labels": LABELS, "experts": {"it": expert | {"batch_size": 4}}}
    (folder / "foe.yaml").write_text(json.dumps(config))
    return folder / "foe.yaml"


@pytest.fixture(scope="module", params=KINDS)
def path(request, tmp_path_factory):
    """The config of one expert of each kind."""
    folder, kind = tmp_path_factory.mktemp("contract"), request.param
    with ExitStack() as stack:
        provider = stack.enter_context(providing())
        provider.does(TROUBLE.respond)
        provider.pages = {"/v2/models/m/ready"}
        root, chat = provider.url.removesuffix("/v1"), {"url": provider.url, "model": "m"}
        expert = {"kind": kind} | {
            "python": {"call": f"{__name__}:function"},
            "transformers": {"model": "./model"},
            "tei": {"url": root},
            "oip": {"url": root, "model": "m", "classes": LABELS},
        }.get(kind, chat | {"kind": "openai"})
        if kind == "transformers":
            config = transformers.BertConfig(**TEXT, id2label=dict(enumerate(LABELS)))
            save(folder, transformers.BertForSequenceClassification, config, tokenizer())
            patch, run = stack.enter_context(pytest.MonkeyPatch.context()), WithHead.__call__
            prepare = WithHead.prepare

            def prepare_with_texts(model, inputs):
                pairs = zip(inputs, prepare(model, inputs), strict=True)
                return [each._replace(data=(text, each.data)) for text, each in pairs]

            def run_or_raise(model, batch):
                texts, data = zip(*batch, strict=True)
                return TROUBLE.maybe_raise(texts) or run(model, data)

            patch.setattr(WithHead, "prepare", prepare_with_texts)
            patch.setattr(WithHead, "__call__", run_or_raise)
        if kind == "worker":
            url = stack.enter_context(Server("worker", "-c", write_config(folder, expert))).url
            eventually(lambda: httpx.get(f"{url}/readyz", trust_env=False).is_success)
            expert["worker"] = url
        yield write_config(folder, expert)


@pytest.fixture(autouse=True)
def trouble(monkeypatch):
    monkeypatch.setattr(monitor, "PROBE_GAP_S", 0)
    monkeypatch.setattr("experts.specs.base.FIRST_WAIT_S", 0)
    TROUBLE.fault, TROUBLE.word = None, ""
    return TROUBLE


@pytest.fixture(scope="module")
def lone_bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bundle")
    rows = [{"target": label, "outputs": {"it": {"label": label}}} for label in LABELS * 12]
    config = {"task": "classify", "labels": LABELS, "experts": {"it": None}}
    foe_service.train(rows, folder, config, fuser="vote", planner="knn")
    return folder


def serving(bundle, path):
    return TestClient(
        create_app(
            gateway_of(
                TrainedRoute(load_bundle(bundle), load_config(path)), GatewayOptions(bundle=bundle)
            )
        )
    )


def statuses(client, *texts):
    return [client.post("/v1/predict", json={"input": text}).status_code for text in texts]


def standing(client):
    return client.get("/v1/experts").json()["experts"][0]


def collected(folder, path, **options):
    tally = foe_service.collect(ROWS, folder / "records.jsonl", path, **options)
    rows = [row.get("outputs", {}) for _, row in read_json_lines(folder / "records.jsonl")]
    return tally, ["absent" if "it" not in row else row["it"] and "answer" for row in rows]


@pytest.mark.parametrize("bad", [1, 11])
@pytest.mark.parametrize("fault", OF_THE_INPUT)
def test_collect_stores_null_for_a_bad_input_alone(path, trouble, tmp_path, fault, bad):
    trouble.fault, trouble.word = OF_THE_INPUT[fault], rf"row {bad}\b"
    tally, stored = collected(tmp_path, path)
    assert (tally.missing, stored) == (0, ["answer"] * bad + [None] + ["answer"] * (11 - bad))
    trouble.fault = None
    tally, stored = collected(tmp_path, path, retry_nulls=True)
    assert (tally.spent, stored) == (1, ["answer"] * 12)


@pytest.mark.parametrize("fault", OF_THE_EXPERT)
def test_collect_leaves_the_rows_of_a_broken_expert_to_the_next_run(path, trouble, tmp_path, fault):
    trouble.fault, trouble.word = OF_THE_EXPERT[fault], "row|worth seeing"
    tally, stored = collected(tmp_path, path)
    assert (tally.missing, stored) == (12, ["absent"] * 12)
    trouble.fault = None
    assert collected(tmp_path, path)[1] == ["answer"] * 12


@pytest.mark.parametrize("fault", OF_THE_EXPERT)
def test_check_shows_the_experts_own_words(path, trouble, foe, tmp_path, fault):
    trouble.fault, trouble.word = OF_THE_EXPERT[fault], "row"
    ran = foe("check", write_lines(tmp_path / "rows.jsonl", ROWS), "-c", path)
    assert (ran.status, trouble.fault[1] in ran.stdout) == (1, True)
    assert ("set-up]" in ran.stdout) == (fault in ("balance", "key"))


@pytest.mark.parametrize("fault", OF_THE_INPUT)
def test_bad_inputs_hurt_no_other_caller(path, trouble, lone_bundle, fault):
    trouble.fault, trouble.word = OF_THE_INPUT[fault], "odd"
    with serving(lone_bundle, path) as client:
        bad = statuses(client, "fine", *(f"odd {n}" for n in range(8)))[1:]
        assert (statuses(client, "fine too"), standing(client)["status"]) == ([200], "ok")
    # One crash of one expert, which is never repeated, does not show whose fault it was.
    is_unproven = fault in ("crash", "error in a 200") and "url" not in path.read_text()
    assert bad == [503 if is_unproven else 422] * 8


@pytest.mark.parametrize("fault", OF_THE_EXPERT)
def test_a_broken_expert_is_never_the_callers_fault(path, trouble, lone_bundle, fault):
    with serving(lone_bundle, path) as client:
        assert statuses(client, "fine") == [200]
        trouble.fault = OF_THE_EXPERT[fault]
        assert statuses(client, *(f"fine {n}" for n in range(6))) == [503] * 6
        eventually(lambda: standing(client)["status"] == "down")
        if trouble.fault[0] == 400 and "url" in path.read_text():  # refused, and so never run
            assert standing(client)["spend"] == 1


@pytest.mark.parametrize("kind", ["openai", "tei", "oip", "worker"])
def test_a_server_that_goes_and_returns_shows_so_without_a_call(lone_bundle, tmp_path, kind):
    with ExitStack() as stack:
        with providing() as first:
            chat = {"kind": "openai", "url": first.url, "model": "m"}
            expert = {
                "tei": {"kind": "tei", "url": first.url},
                "oip": chat | {"kind": "oip", "classes": LABELS},
                "worker": chat | {"worker": first.url},
            }.get(kind, chat)
            path = write_config(tmp_path, expert | {"ping_s": 0.05})
            client = stack.enter_context(serving(lone_bundle, path))
            assert standing(client)["status"] == "ok"
        eventually(lambda: standing(client)["status"] == "down")
        with providing(first.server_port) as second:
            eventually(lambda: standing(client)["status"] == "ok")
        assert (first.bodies, second.bodies, standing(client)["spend"]) == ([], [], 0)


def test_a_refusal_shown_to_be_the_inputs_earns_one_probe(lone_bundle, tmp_path, trouble):
    trouble.fault, trouble.word = OF_THE_INPUT["refused"], "odd"
    with providing() as provider:
        provider.does(trouble.respond)
        path = write_config(tmp_path, {"kind": "openai", "url": provider.url, "model": "m"})
        with serving(lone_bundle, path) as client:
            assert statuses(client, "private", *["odd"] * 9) == [200] + [422] * 9
            assert client.get("/v1/experts").json()["probe_spend"] == 1
    assert json.dumps(provider.bodies).count("private") == 1
