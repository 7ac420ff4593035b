"""The `tei` and `oip` kinds and the HTTP client, against mock servers on loopback."""

import asyncio
import json
import math
import struct
from pathlib import Path

import hypothesis
import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from hypothesis import strategies as st

from experts.core.errors import Failure, SetupError
from experts.core.types import Output
from experts.factory import start_here, start_replicas
from experts.remote.http import Endpoint
from experts.specs.kinds import KINDS, OipSpec, TeiSpec
from foe_service.config.loader import load_config
from foe_service.config.settings import Settings
from foe_service.core.errors import InputError
from tests.support.failures import BAD_INPUT, BAD_SETUP, BUSY, DOWN, sort_of
from tests.support.provider import Said, providing

BINARY = {"task": "classify", "labels": ["bad", "good"]}
THREE = {"task": "classify", "labels": ["bad", "fair", "good"]}
REGRESS = {"task": "regress"}
TEI = {"kind": "tei"}
OIP = {"kind": "oip", "model": "m", "classes": ["good", "bad"]}
UNNAMED = OIP | {"classes": []}


@pytest.fixture(scope="module")
def ask(provider):
    def ask(settings, reply, inputs=("hi",), task=BINARY, pages=()):
        provider.does(reply if callable(reply) else lambda body: reply)
        provider.pages = set(pages)
        spec = KINDS[settings["kind"]](**{"url": provider.url.removesuffix("/v1")} | settings)
        parser = Settings(**task).parser(spec.label_map)
        (expert,) = start_replicas(spec, "it", Path(), parser)
        try:
            results = asyncio.run(expert.ask(inputs))
        except Failure as error:
            results = [error] * len(inputs)
        return [parser.align(each) if isinstance(each, Output) else each for each in results]

    return ask


def scores(*rows):
    ranked = (sorted(row.items(), key=lambda pair: -pair[1]) for row in rows)
    return json.dumps([[{"label": k, "score": p} for k, p in row] for row in ranked]).encode()


def tei(body):
    """At most 32 inputs, of 1 to 10 characters. A longer text is less good."""
    texts = [text for (text,) in body["inputs"]]
    if not all(texts):
        return Said({"error": "empty"}, 400)
    if len(texts) > 32 or (max(map(len, texts)) > 10 and not body["truncate"]):
        return Said({"error": "too big"}, 413)
    lengths = [len(text[:10]) for text in texts]
    return scores(*({"bad": n / 16, "good": 1 - n / 16} for n in lengths))


def tensor(data, *shape, name="out"):
    return {"outputs": [{"name": name, "shape": shape, "datatype": "FP32", "data": data}]}


def test_tei_gets_two_texts_as_a_batch_and_its_scores_are_read_by_name(ask, provider):
    short, long = ask(TEI, tei, ["ab", [{"role": "user", "content": "abcdefghij"}]])
    assert (provider.last[0], provider.bodies[0]["inputs"]) == (
        "/predict",
        [["ab"], ["abcdefghij"]],
    )
    assert (short.probs["bad"], long.probs["bad"]) == (2 / 16, 10 / 16)


def test_a_batch_over_the_limit_of_tei_is_split_and_a_bad_input_fails_alone(ask):
    *good, empty, numbers = ask(TEI, tei, ["abcd"] * 70 + ["", [1.0]])
    assert {(output.probs["bad"], output.input_truncated) for output in good} == {(0.25, None)}
    assert (sort_of(empty), sort_of(numbers), len(good)) == (BAD_INPUT, BAD_INPUT, 70)


def test_a_text_too_long_for_tei_is_cut_and_says_so(ask):
    assert [output.input_truncated for output in ask(TEI, tei, ["a" * 11, "a"])] == [True, None]


def test_one_logit_is_a_raw_value_or_the_chance_of_one_of_two_classes(ask, provider):
    assert ask(TEI, scores({"LABEL_0": -3.5}), task=REGRESS)[0].value == -3.5
    assert provider.bodies[0]["raw_scores"]
    (output,) = ask(TEI | {"label_map": {"LABEL_0": "good"}}, scores({"LABEL_0": 0.75}))
    assert (output.probs, provider.bodies[0]["raw_scores"]) == ({"good": 0.75, "bad": 0.25}, False)
    swapped = TEI | {"label_map": {"good": "bad", "bad": "good"}}
    assert ask(swapped, scores({"good": 0.75}))[0].probs == {"bad": 0.75, "good": 0.25}
    assert "two `labels`" in str(ask(TEI, scores({"good": 0.75}), task=THREE)[0])
    assert "needs one score" in str(ask(TEI, tei, task=REGRESS)[0])


@pytest.mark.parametrize("settings", [TEI, OIP])
@pytest.mark.parametrize(
    ("status", "kind"),
    [
        *((status, BAD_INPUT) for status in (400, 413, 422)),
        (404, BAD_SETUP),
        (424, DOWN),
        *((status, BUSY) for status in (429, 503)),
    ],
)
def test_each_status_has_its_meaning(ask, settings, status, kind):
    (error,) = ask(settings, Said({"error": "the cause"}, status), pages=["/v2/models/m/ready"])
    assert (sort_of(error), not error.billed) == (kind, True)
    assert (error.summary, error.detail) == (f"HTTP {status}", "the cause")


@pytest.mark.parametrize(
    ("settings", "reply"),
    [
        *((kind, reply) for kind in (TEI, OIP) for reply in (b"<html>", b"", {"error": "no"})),
        (TEI, scores({"bad": 0.5, "good": 0.5})),
        (TEI, scores({"bad": 7, "good": 0.5}, {"bad": math.nan, "good": 0.5})),
        (TEI, b"[[], []]"),
        (OIP, tensor([0.5, 0.5], 1, 2)),
        (OIP, tensor([0.2] * 6, 2, 3)),
        (OIP, tensor([], 2, 2)),
        (OIP, tensor([3, -1, 2, 5], 2, 2)),
        (OIP | {"output": "logits"}, tensor(["a", "b", None, {}], 2, 2)),
        (OIP | {"output": "logits"}, tensor([math.nan, 1, math.inf, 1], 2, 2)),
        (UNNAMED | {"output": "label"}, tensor([0.5] * 4, 2, 2)),
    ],
)
def test_garbage_is_never_a_prediction_or_the_fault_of_an_input(ask, provider, settings, reply):
    assert {error.fault for error in ask(settings, reply, ["a", "b"])} <= {"outage", "set-up"}
    assert len(provider.bodies) == 1


@pytest.mark.parametrize("data", [[0.9, 0.1, 0.3, 0.7], [[0.9, 0.1], [0.3, 0.7]]])
def test_oip_gets_text_as_bytes_and_its_scores_follow_the_order_of_classes(ask, provider, data):
    outputs = ask(OIP, tensor(data, 2, 2), ["é", "b"])
    assert [output.probs["good"] for output in outputs] == [0.9, 0.3]
    sent = {"name": "input", "shape": [2, 1], "datatype": "BYTES", "data": ["é", "b"]}
    assert (provider.last[0], provider.bodies) == ("/v2/models/m/infer", [{"inputs": [sent]}])


def test_oip_settings_reach_the_request(ask, provider):
    settings = {"model": "a/b", "model_version": "3", "input_name": "x", "output_name": "p"}
    settings |= {"input_shape": [2, 2], "datatype": "INT64"}
    reply = {"outputs": tensor([1], 1)["outputs"] + tensor([0.25, 0.75], 1, 2, name="p")["outputs"]}
    good, *bad = ask(OIP | settings, reply, [[1.0, 2, 3, 4], [1, 2], [0.5, 1, 1, 1], "text"])
    assert (good.probs["bad"], [sort_of(error) for error in bad]) == (0.75, [BAD_INPUT] * 3)
    assert provider.last[0] == "/v2/models/a%2Fb/versions/3/infer"
    sent = {"name": "x", "shape": [1, 2, 2], "datatype": "INT64", "data": [1, 2, 3, 4]}
    assert json.dumps(provider.bodies) == json.dumps(
        [{"inputs": [sent], "outputs": [{"name": "p"}]}]
    )
    assert "`output_name` should name one of the outputs: out, p" in str(ask(OIP, reply)[0])
    ask(OIP | {"input_shape": []}, reply, ["a", "b"])
    assert provider.bodies[0]["inputs"][0]["shape"] == [2]


def test_oip_gives_logits_labels_and_values(ask):
    logits = OIP | {"output": "logits"}
    assert ask(logits, tensor([1000 + math.log(3), 1000], 1, 2))[0].probs["good"] == 0.75
    assert ask(logits, tensor([math.log(3)], 1, 1))[0].probs["bad"] == 0.75
    assert ask(OIP, tensor([0.75], 1))[0].probs == {"good": 0.25, "bad": 0.75}
    labels = UNNAMED | {"output": "label", "label_map": {"-1": "bad", "1": "good"}}
    assert [o.label for o in ask(labels, tensor([-1, 1.0], 2), ["a", "b"])] == ["bad", "good"]
    assert ask(labels, tensor(["Good"], 1, 1))[0].label == "good"


@hypothesis.settings(max_examples=25)
@hypothesis.given(
    st.lists(st.lists(st.integers(-9, 9), min_size=1, max_size=2), min_size=1, max_size=4)
)
def test_rows_of_any_lengths_get_their_own_answers(ask, rows):
    def add_up(body):
        (count, width), data = body["inputs"][0]["shape"], body["inputs"][0]["data"]
        return tensor([[sum(data[i * width : (i + 1) * width])] for i in range(count)], count, 1)

    outputs = ask(UNNAMED | {"output": "value"}, add_up, rows, REGRESS)
    assert [output.value for output in outputs] == [sum(row) for row in rows]


def test_a_400_from_a_model_that_is_not_ready_is_no_fault_of_the_input(ask):
    (error,) = ask(OIP, Said({"error": "unknown model"}, 400))
    assert (sort_of(error), not error.billed, error.detail) == (BUSY, True, "unknown model")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("kind: oip, url: 'http://a', model: m", "classes: should list the model's classes"),
        ("kind: oip, url: 'http://a', model: m, classes: [a, a]", "once each"),
        ("kind: oip, url: 'http://a', model: m, output: label, classes: [a, b]", "label_map"),
        ("kind: tei, url: ' , '", "url: should name a server"),
        ("kind: tei, url: 'http://a,b:80'", "url: should be of the form"),
        ("kind: tei, url: 'http://a..b'", "url: should be of the form"),
        ("kind: tei, url: ['http://a:secret']", "url: should be of the form"),
    ],
)
def test_a_wrong_setting_is_explained(tmp_path, settings, message):
    path = tmp_path / "foe.yaml"
    path.write_text(f"task: classify\nlabels: [a, b]\nexperts:\n  it: {{{settings}}}")
    with pytest.raises(InputError, match=f"foe.yaml:4: .*{message}") as caught:
        load_config(path)
    assert "secret" not in str(caught.value)


def test_what_cannot_suit_the_task_is_refused_at_the_start(ask):
    with pytest.raises(SetupError, match="'great' is not one of"):
        ask(OIP | {"classes": ["great", "bad"]}, None)
    with pytest.raises(SetupError, match="does not suit"):
        ask(OIP, None, task=REGRESS)
    with pytest.raises(SetupError, match="needs text"):
        ask(TEI, None, task={"task": "generate"})


def test_the_fingerprint_covers_the_order_of_classes_and_no_address():
    first = OipSpec(**OIP, url="http://a").fingerprint
    assert OipSpec(**OIP, url="http://b,http://c", worker="http://d").fingerprint == first
    assert OipSpec(**OIP | {"classes": ["bad", "good"]}, url="http://a").fingerprint != first


def test_a_worker_asks_several_urls_in_turn(provider):
    provider.does(tei)
    spec = TeiSpec(kind="tei", url=[f"{provider.url}/a", f"{provider.url}/b/predict"])
    expert, paths = start_here(spec, Path(), Settings(**BINARY).parser({})), []
    for _ in range(3):
        asyncio.run(expert.ask(["hi"]))
        paths.append(provider.last[0])
    assert paths == ["/v1/a/predict", "/v1/b/predict", "/v1/a/predict"]


def test_a_redirect_is_not_followed(ask, provider):
    (error,) = ask(TEI, Said({}, 307, {"Location": f"{provider.url}/elsewhere"}))
    assert (sort_of(error), error.summary, len(provider.bodies)) == (BAD_SETUP, "HTTP 307", 1)


def test_an_endless_reply_is_cut_off(ask, monkeypatch):
    monkeypatch.setattr("experts.remote.http.MAX_REPLY_BYTES", 2**20)
    (error,) = ask(TEI, Said("x" * 2**16 for _ in range(10_000)))
    assert (sort_of(error), str(error)) == (DOWN, "the reply is larger than 1 MiB")


def test_a_proxy_is_used_except_for_loopback(ask, provider, monkeypatch):
    with providing() as proxy:
        proxy.does(tei)
        monkeypatch.setenv("http_proxy", proxy.url.removesuffix("/v1"))
        monkeypatch.setenv("no_proxy", "")
        assert (ask(TEI, tei)[0].usable, proxy.bodies) == (True, [])
        assert ask(TEI | {"url": "http://models.invalid"}, tei)[0].usable
        assert (proxy.last[0], provider.bodies) == ("http://models.invalid/predict", [])


def test_a_connection_is_kept_for_the_next_call_but_not_for_long(monkeypatch):
    async def port_of(request):
        await request.content.read()
        return web.Response(text=str(request.transport.get_extra_info("peername")[1]))

    async def connections(pause_s):
        async with RawTestServer(port_of) as server:
            endpoint = Endpoint(str(server.make_url("/")), None)
            first = await endpoint.call("x" * 2**21)
            await asyncio.sleep(pause_s)
            return len({first, await endpoint.call({})})

    assert asyncio.run(connections(0)) == 1
    monkeypatch.setattr("experts.remote.http.IDLE_S", 0.01)
    assert asyncio.run(connections(0.05)) == 2


@pytest.mark.parametrize(
    ("said", "kind"),
    [
        (b"", BUSY),
        (b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\n[", BUSY),
        (b"\x00\xff garbage\r\n\r\n", DOWN),
    ],
)
def test_a_call_that_breaks_off_may_have_been_read_and_is_not_repeated(said, kind):
    calls = []

    async def break_off(reader, writer):
        calls.append(await reader.readuntil(b"{}"))
        writer.write(said)
        writer.close()

    async def call():
        async with await asyncio.start_server(break_off, "127.0.0.1", 0) as server:
            await Endpoint(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", None).call({})

    with pytest.raises(Failure) as caught:
        asyncio.run(call())
    assert (sort_of(caught.value), not caught.value.billed, len(calls)) == (kind, False, 1)
    assert "127.0.0.1" not in str(caught.value)


@pytest.mark.parametrize(
    ("output", "datatype", "raw", "said"),
    [
        ({}, "FP16", struct.pack("<2e", 0.25, 0.75), Output(probs={"bad": 0.25, "good": 0.75})),
        ({"output": "label", "classes": ()}, "BYTES", b"\4\0\0\0good", Output(label="good")),
    ],
)
def test_fp16_travels_as_bytes_and_never_in_json(ask, provider, output, datatype, raw, said):
    tensor = {"name": "y", "shape": [1, 2], "datatype": datatype}
    head = json.dumps({"outputs": [tensor | {"parameters": {"binary_data_size": len(raw)}}]})
    reply = Said(head.encode() + raw, headers={"Inference-Header-Content-Length": len(head)})
    settings = OIP | {"datatype": "FP16", "classes": ["bad", "good"]} | output
    answer, too_large = ask(settings, reply, [[0.5, -2.0], [1e6, 0.0]])
    assert (answer, too_large.certain) == (said, True)
    ((sent,),) = (body["inputs"] for body in provider.bodies)
    assert ("data" in sent, sent["parameters"]) == (False, {"binary_data_size": 4})
    assert struct.unpack("<2e", provider.raw) == (0.5, -2.0)


def test_halving_a_batch_keeps_the_answers_of_one_half_when_the_other_fails(ask):
    def reply(body):
        texts = [text for (text,) in body["inputs"]]
        if "refused" in texts or "crash" in texts:
            return Said({"error": "no"}, 400 if "refused" in texts else 500)
        return scores(*[{"bad": 0.5, "good": 0.5}] * len(texts))

    results = ask(TEI, reply, ["a", "refused", "crash", "b"])
    assert [isinstance(result, Output) for result in results] == [True, False, False, False]


def test_a_multi_label_model_gets_a_sigmoid_for_each_label(ask, provider):
    task = THREE | {"task": "multilabel"}
    (output,) = ask(TEI, scores({"bad": 0.0, "fair": -900.0, "good": math.log(3)}), task=task)
    assert provider.bodies[0]["raw_scores"]
    assert output.probs == pytest.approx({"bad": 0.5, "fair": 0, "good": 0.75})


def test_a_tei_expert_is_known_by_its_address_unless_it_has_a_version():
    def marks(**more):
        return {TeiSpec(**TEI, url=f"http://127.0.0.1:{n}", **more).fingerprint for n in (1, 2)}

    assert (len(marks()), len(marks(version="one"))) == (2, 1)
