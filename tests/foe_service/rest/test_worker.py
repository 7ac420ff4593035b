import asyncio
import gc
import json
import os
import signal
import socket
import threading
import weakref
from contextlib import contextmanager

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families

from experts.core.errors import Failure, Fault, SetupError
from experts.core.expert import Ticket
from experts.core.meter import Size
from experts.core.threads import Threads
from experts.core.types import REQUEST_ID, Options, Output
from experts.factory import start_replicas
from experts.host import Host
from experts.remote.worker import read_reply, write_reply
from experts.specs.kinds import PythonSpec
from foe_service.config.loader import config_of, load_config
from foe_service.core.errors import InputError
from foe_service.data.judging import judge_config
from foe_service.pool.payment import Account, PricedInput, paid_attempts
from foe_service.pool.pool import start_pool
from foe_service.rest.worker import hosts_for
from tests.support.failures import BAD_INPUT, BAD_SETUP, BUSY, DOWN, sort_of
from tests.support.provider import Said, completion, refused
from tests.support.servers import PATIENCE_S, Server, eventually

CONFIG = """
task: classify
labels: [bad, good]
experts:
  rules:
    kind: python
    call: rules:predict
    label_map: {bad: good, good: bad}
    version: ${VERSION:-1}
    worker: ${WORKER:-}
  slow: {kind: python, call: "rules:wait", max_queue: 2, warm_up: loaded, worker: "${WORKER:-}"}
  llm:
    kind: openai
    url: ${LLM:-http://127.0.0.1:1}
    model: m
    api_key_env: LLM_KEY
    worker: ${WORKER:-}
  recorded:
"""
RULES = """
import asyncio
from pathlib import Path

def predict(texts):
    if "secret" in texts:
        raise ValueError(f"cannot read {texts}")
    return [None if text == "none" else {"label": "bad", "text": text} for text in texts]

async def wait(names):
    while not Path(__file__).with_name(names[0]).exists():
        await asyncio.sleep(0.01)
    return ["good"] * len(names)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("worker")
    (folder / "foe.yaml").write_text(CONFIG)
    (folder / "rules.py").write_text(RULES)
    return folder


@contextmanager
def working(folder, provider):
    settings = {"FOE_WORKER_KEY": "old,new", "LLM": provider.url, "LLM_KEY": "sk-1"}
    # The worker reads the gateway's config, with its own address in it, and must not call that.
    settings |= {"WORKER": "http://127.0.0.1:1"}
    with (
        Server("worker", cwd=folder, env=os.environ | settings) as server,
        httpx.Client(base_url=server.url, timeout=PATIENCE_S, trust_env=False) as server.http,
    ):
        server.http.headers["Authorization"] = "Bearer old"
        yield server


@pytest.fixture(scope="module")
def worker(folder, provider):
    with working(folder, provider) as server:
        server.while_loading = [
            server.http.get("/healthz"),
            server.http.get("/readyz"),
            server.http.post("/v1/ask", json={"expert": "slow", "inputs": ["a"]}),
        ]
        (folder / "loaded").touch()
        eventually(lambda: server.http.get("/readyz").is_success)
        yield server


@pytest.fixture
def connect(tmp_path, monkeypatch):
    """As a gateway that has only the config: no function's file, and no API key."""
    (tmp_path / "foe.yaml").write_text(CONFIG)

    def connect(url, name, called=None, **environment):
        with monkeypatch.context() as patch:
            for pair in ({"WORKER": url, "FOE_WORKER_KEY": "new, next"} | environment).items():
                patch.setenv(*pair)
            config = load_config(tmp_path / "foe.yaml")
            return start_replicas(
                config.experts[name], called or name, tmp_path, config.parsers[name]
            )[0]

    return connect


def failure(expert, inputs=("a",)):
    with pytest.raises(Failure) as caught:
        asyncio.run(expert.ask(inputs))
    return caught.value


def metric(worker, name, expert):
    families = text_string_to_metric_families(worker.http.get("/metrics").text)
    samples = (sample for family in families for sample in family.samples)
    wanted = (f"foe_worker_{name}", {"expert": expert})
    return next(sample.value for sample in samples if (sample.name, sample.labels) == wanted)


def test_it_answers_while_it_warms_up_but_is_not_ready(worker):
    statuses = [(r.status_code, r.headers.get("Retry-After")) for r in worker.while_loading]
    assert statuses == [(200, None), (503, "1"), (503, "1")]


def test_outputs_come_as_the_expert_gave_them_and_a_bad_input_fails_alone(worker, connect):
    names = ("inputs_total", "failures_total", "latency_seconds_count")
    before = [metric(worker, name, "rules") for name in names]
    inputs = ["é\x00\u2028", None, "none", {"image": "/etc/hostname"}, "b"]
    first, *bad, last = asyncio.run(connect(worker.url, "rules").ask(inputs))
    assert (first, last) == (Output(label="bad", text=inputs[0]), Output(label="bad", text="b"))
    assert [(sort_of(error), not error.billed) for error in bad] == [
        (BAD_INPUT, unread) for unread in (True, False, True)
    ]
    after = [metric(worker, name, "rules") for name in names]
    assert [new - old for old, new in zip(before, after, strict=True)] == [5, 3, 1]


def test_half_a_character_does_not_break_the_call(worker, connect):
    assert asyncio.run(connect(worker.url, "rules").ask(["\ud83d", "b"]))[1].text == "b"


def test_a_failure_is_logged_under_the_request_id_and_without_the_input(worker, connect):
    async def ask():
        REQUEST_ID.set("request-7")
        await connect(worker.url, "rules").ask(["a", "secret"])

    with pytest.raises(Failure, match=r"ValueError: cannot read .*secret") as caught:
        asyncio.run(ask())
    assert (sort_of(caught.value), caught.value.summary) == (BAD_INPUT, "ValueError")
    eventually(lambda: any("request-7" in line and "ValueError" in line for line in worker.log))
    eventually(lambda: any("request-7" in line and "/v1/ask" in line for line in worker.log))
    assert "secret" not in "".join(worker.log)


def test_chat_options_and_a_providers_wait_cross_the_wire(worker, connect, provider):
    llm, features = connect(worker.url, "llm"), {"response_format": {"type": "json_object"}}
    provider.says(completion("good", (7, 1)), refused(429, {"Retry-After": "3"}))
    options = Options({"temperature": 0.5}, 9, features, on_update=print)
    (output,) = asyncio.run(llm.ask([[{"role": "user", "content": "hi"}]], options))
    assert (output.text, output.input_tokens) == ("good", 7)
    assert provider.bodies[0].items() >= ({"temperature": 0.5, "max_tokens": 9} | features).items()
    (error,) = asyncio.run(llm.ask(["hi"]))
    assert (sort_of(error), error.wait_s, not error.billed) == (BUSY, 3, True)


def test_a_list_of_two_texts_reaches_the_expert_as_a_pair(worker, provider):
    provider.says(completion("good", (7, 1)))
    worker.http.post("/v1/ask", json={"expert": "llm", "inputs": [["a", "b"]]})
    assert provider.bodies[0]["messages"][-1]["content"] == "text: a\ntext_pair: b"


def test_a_full_queue_refuses_and_a_cancelled_call_leaves_it(worker, connect):
    slow = connect(worker.url, "slow")

    def until_queued(count):
        return asyncio.to_thread(eventually, lambda: metric(worker, "queue_depth", "slow") == count)

    async def overfill():
        stuck = asyncio.create_task(slow.ask(["never", "never"]))
        await until_queued(2)
        with pytest.raises(Failure, match=r"HTTP 429: .*max_queue") as caught:
            await slow.ask(["loaded"])
        assert (caught.value.billed, caught.value.retry, caught.value.wait_s) == (False, True, 1)
        assert (await connect(worker.url, "rules").ask(["a"]))[0].usable
        stuck.cancel()
        await until_queued(0)
        return await slow.ask(["loaded"])

    refusals = metric(worker, "refusals_total", "slow")
    assert asyncio.run(overfill()) == [Output(label="good")]
    assert metric(worker, "refusals_total", "slow") == refusals + 1
    assert metric(worker, "failures_total", "slow") == 0  # it left by no timeout
    assert sort_of(failure(slow, ["loaded"] * 3)) == BAD_SETUP


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"FOE_WORKER_KEY": "wrong"}, "check FOE_WORKER_KEY"),
        ({"FOE_WORKER_KEY": ""}, "check FOE_WORKER_KEY"),
        ({"VERSION": "2"}, "start both from the same config"),
        ({"called": "other"}, "this worker hosts rules, slow, llm"),
    ],
)
def test_a_worker_that_does_not_fit_is_a_fault_of_the_setup(worker, connect, settings, message):
    error = failure(connect(worker.url, "rules", **settings))
    assert (sort_of(error), message in str(error)) == (BAD_SETUP, True)


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"\xff",
        b"[]",
        b'{"expert": "rules", "inputs": []}',
        b'{"expert": "rules", "input": "a"}',
        b'{"expert": "rules", "inputs": ["a"], "\\ud83d": 1}',
        b'{"expert": "rules", "inputs": ["a"], "options": {"max_output_tokens": 0}}',
    ],
)
def test_a_malformed_call_is_refused(worker, body):
    reply = worker.http.post("/v1/ask", content=body)
    assert (reply.status_code, reply.headers["Content-Type"]) == (422, "application/problem+json")


@pytest.mark.parametrize(
    ("said", "kind", "unread"),
    [
        (Said({}, 503, {"Retry-After": "1"}), BUSY, True),
        (Said({}, 503), BUSY, False),
        (b"<html>", DOWN, False),
        (b"[" * 100_000, DOWN, False),
        ({"error": "no"}, BUSY, False),
        ([], DOWN, False),
        ([{"output": {"label": "good"}}] * 2, DOWN, False),
        ([{"output": {"probs": {"good": 7}}}], DOWN, False),
    ],
    ids=range(8),
)
def test_what_is_not_an_answer_is_never_taken_for_one(connect, provider, said, kind, unread):
    fingerprint = PythonSpec(kind="python", call="rules:wait").fingerprint
    provider.says({"fingerprint": fingerprint, "results": said} if type(said) is list else said)
    error = failure(connect(provider.url, "slow"))
    assert (sort_of(error), not error.billed) == (kind, unread)
    assert "fingerprint" not in str(error)


def test_a_function_is_asked_again_only_if_it_surely_did_not_run(connect):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        down = failure(connect(f"http://127.0.0.1:{closed.getsockname()[1]}", "rules"))
    spec = PythonSpec(kind="python", call="a:b")
    assert [spec.retry_in_s(down, attempts) is None for attempts in (1, 2, 3)] == [0, 0, 1]
    assert (
        spec.retry_in_s(Failure(Fault.OUTAGE, "HTTP 429", billed=False, retry=True, wait_s=7), 1)
        == 7
    )
    assert spec.retry_in_s(Failure(Fault.OUTAGE, "the connection broke", retry=True), 1) is None


ERRORS = st.builds(
    Failure,
    st.sampled_from(Fault),
    st.text(),
    st.none() | st.text(),
    billed=st.booleans(),
    certain=st.booleans(),
    retry=st.booleans(),
    wait_s=st.none() | st.floats(0, 99),
)
PROBS = st.dictionaries(st.text(), st.floats(0.01, 1), min_size=1, max_size=3)
OUTPUTS = st.fixed_dictionaries(
    {"probs": PROBS}, optional={"text": st.text(), "input_truncated": st.booleans()}
).map(lambda fields: Output(**fields))


@given(st.lists(OUTPUTS | ERRORS, max_size=3))
def test_results_cross_the_wire_unchanged(results):
    def plain(result):
        return result if isinstance(result, Output) else (type(result), vars(result))

    data = json.loads(json.dumps(write_reply("0" * 12, results)))
    assert list(map(plain, read_reply(data, "0" * 12, len(results)))) == list(map(plain, results))


@pytest.mark.parametrize(
    ("value", "count"),
    [
        ("", 0),
        ("http://a", 1),
        ("http://a, http://b,", 2),
        ("[http://a, '${NONE:-}', http://b]", 2),
    ],
)
def test_worker_is_one_address_or_many(tmp_path, value, count):
    path = tmp_path / "foe.yaml"
    path.write_text(CONFIG.replace("worker: ${WORKER:-}", f"worker: {value}"))
    assert load_config(path).experts["rules"].worker == ("http://a", "http://b")[:count]


def test_worker_needs_a_kind(tmp_path):
    (tmp_path / "foe.yaml").write_text(f"{CONFIG}    worker: http://a")
    with pytest.raises(InputError, match="worker: needs a `kind`"):
        load_config(tmp_path / "foe.yaml")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("rulez", "did you mean 'rules'"),
        ("recorded", "has no `kind`"),
        ("llm", "foe.yaml:12: expert llm: the environment variable"),
    ],
)
def test_what_cannot_be_hosted_ends_the_worker_with_the_cause(foe, folder, name, message):
    handler = signal.getsignal(signal.SIGTERM)
    ran = foe("worker", "-c", folder / "foe.yaml", "--expert", name, "--port", 0)
    signal.signal(signal.SIGTERM, handler)
    assert (ran.status, message in ran.stderr, "Traceback" in ran.stderr) == (2, True, False)


def test_the_judge_is_hosted_by_name_as_collect_expects_it(tmp_path):
    llm = "{kind: openai, url: 'http://a', model: m}"
    (tmp_path / "foe.yaml").write_text(f"task: generate\njudge: {llm}\nexperts:\n  llm: {llm}")
    config = load_config(tmp_path / "foe.yaml")
    assert list(hosts_for(config, [])) == ["llm"]
    assert (
        hosts_for(config, ["judge"])["judge"].spec
        == judge_config(config, agreement=False).experts["judge"]
    )


def test_a_host_is_ready_only_when_warm_and_alive(folder, monkeypatch):
    parser = load_config(folder / "foe.yaml").plain_parser

    def host_of(call, **settings):
        return Host(PythonSpec(kind="python", call=call, **settings), folder, parser)

    cold = host_of("rules:predict", warm_up="none")
    with pytest.raises(SetupError, match="`warm_up` text: returned None"):
        asyncio.run(cold.load())
    assert not cold.ready
    host = host_of("rules:wait", timeout_s=0.01)
    asyncio.run(host.load())
    assert (str(failure(host, ["never"])), host.waiting) == ("no answer within 0.01 s", 0)
    assert host.ready
    monkeypatch.setattr(type(host._expert), "alive", False)
    assert (host.ready, not failure(host).billed) == (False, True)


def test_cancelled_calls_do_not_pile_up_behind_a_hung_one():
    threads, hung, inputs = Threads(1), threading.Event(), {"a"}

    async def abandon(job):
        hanging = asyncio.create_task(threads.run(hung.wait, Ticket()))
        await asyncio.sleep(0)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(threads.run(job, Ticket()), 0.01)
        hanging.cancel()

    held = weakref.ref(inputs)
    asyncio.run(abandon(inputs.copy))
    del inputs
    gc.collect()
    left = held()
    hung.set()
    assert left is None


@pytest.mark.slow
def test_sigterm_ends_a_worker_that_is_still_loading(tmp_path, provider):
    (tmp_path / "foe.yaml").write_text(CONFIG)
    (tmp_path / "rules.py").write_text("import time\ntime.sleep(3600)")
    with working(tmp_path, provider) as server:
        assert server.http.get("/readyz").status_code == 503
        server.process.terminate()
        assert server.process.wait(PATIENCE_S) == 0


SLOW_MODULE = """
import time
from pathlib import Path

def predict(texts):
    with Path(__file__).with_name("ran").open("a") as ran:
        print(*texts, file=ran)
    time.sleep(600 if "hang" in texts else 0.3)
    return ["good"] * len(texts)
"""


@contextmanager
def lone_worker(folder, code="", **settings):
    (folder / "busy.py").write_text(SLOW_MODULE + code)
    expert = {"kind": "python", "call": "busy:predict", "concurrency": 1, "timeout_s": 1} | settings
    config = {"task": "classify", "labels": ["bad", "good"], "experts": {"it": expert}}
    (folder / "foe.yaml").write_text(json.dumps(config))
    with Server("worker", "-c", folder / "foe.yaml") as server:
        eventually(lambda: httpx.get(f"{server.url}/readyz", trust_env=False).is_success)
        expert |= {"worker": server.url, "concurrency": 64}
        yield server, start_pool(config_of(config), ["it"])["it"]


def test_of_a_burst_only_the_calls_that_ran_are_charged(tmp_path):
    async def pay(expert, account, text):
        async for _ in paid_attempts(
            expert, [PricedInput(text, Size.of(text), expert.spec.meter)], account, Ticket()
        ):
            pass

    async def burst(expert, account):
        await asyncio.gather(*(pay(expert, account, str(n)) for n in range(12)))

    with lone_worker(tmp_path, timeout_s=2) as (_, expert):
        asyncio.run(burst(expert, account := Account(100)))
    assert account.spent == len((tmp_path / "ran").read_text().split()) < 12
    assert not expert.replicas[0].health.is_open


def test_a_worker_whose_expert_has_died_exits(tmp_path):
    no_spare_threads = "import experts.core.threads as threads; threads.MAX_REPLACED = 0"
    with lone_worker(tmp_path, no_spare_threads) as (server, expert):
        with pytest.raises(Failure, match="no answer within"):
            asyncio.run(expert.ask(["hang"]))
        assert server.process.wait(PATIENCE_S) == 1
    assert "it can no longer answer" in server.log[-1]
