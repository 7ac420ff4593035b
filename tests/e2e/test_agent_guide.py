"""The guide to a cheaper agent, run as it stands against a made-up provider."""

import json
import random
import re
import shlex
from contextlib import contextmanager
from functools import partial
from statistics import fmean

import httpx
import pytest

from tests.support import crowd, manual
from tests.support.manual import shell
from tests.support.provider import completion, providing
from tests.support.servers import eventually, serving

pytestmark = pytest.mark.slow

PAGE = "docs/guides/agent.md"
blocks = partial(manual.blocks, PAGE)

USAGE = 600, 30
CALL_COSTS = {"small-model": 108e-6, "large-model": 1800e-6, "judge-model": 288e-6}
# The small model takes the first number for the order's, and the large one the last.
PLAIN = ["Where is order {}?", "Please find order {}.", "Has order {} been sent yet?"]
TRICKY = ["Sorry, I wrote 17 by mistake: I meant {}.", "Not invoice 88, but rather {} instead."]
# They report a tool's result in different words, so only the judge can tell that they agree.
REPORTS = {
    "large-model": "I have looked up order {}, and it left our warehouse earlier this morning.",
    "small-model": "Good news about your order {}: it was sent today and is on its way to you.",
}
TOOLS = [{"type": "function", "function": {"name": "find_order", "parameters": {"type": "object"}}}]


def numbers(text):
    return list(map(int, re.findall(r"\d+", text)))


def respond(body):
    model, last = body["model"], body["messages"][-1]
    if model == "judge-model":
        case = re.search(r'\{"question".*\}', last["content"])
        case = json.loads(case[0]) if case else {}  # `foe check` may send a plain text
        agrees = numbers(case.get("answer", "")) == numbers(case.get("reference", ""))
        return completion(json.dumps({"score": 10 * agrees}), USAGE)
    if "tools" not in body:
        return completion("How can I help?", USAGE)
    order = numbers(last["content"])[0 if model == "small-model" else -1]
    if last["role"] == "tool":
        return completion(REPORTS[model].format(order), USAGE)
    function = {"name": "find_order", "arguments": json.dumps({"order": order})}
    call = {"id": "c", "type": "function", "function": function}
    return completion(None, USAGE, "tool_calls", tool_calls=[call])


def run_jobs(ask, count, seed):
    """Run tool loops of two turns, and return the share that end on the right order."""
    rng, right = random.Random(seed), []
    for order in rng.sample(range(1000, 9999), count):
        body = {"model": "large-model", "tools": TOOLS}
        messages = [{"role": "user", "content": rng.choice(PLAIN * 2 + TRICKY).format(order)}]
        message = ask(body | {"messages": messages})
        (call,) = message["tool_calls"]
        found = f"Order {json.loads(call['function']['arguments'])['order']} was sent today."
        messages = [*messages, message, {"role": "tool", "tool_call_id": "c", "content": found}]
        right.append(numbers(ask(body | {"messages": messages})["content"]) == [order])
    return fmean(right)


@contextmanager
def gateway(command):
    """Serve, run the page's client, and yield the URL and a way to ask through that client."""
    with serving(*shlex.split(command)[1:]) as url:
        exec(blocks("python")[0].replace("http://127.0.0.1:8000", url), names := {})
        with names["client"] as client:
            create = client.chat.completions.create
            yield url, lambda body: create(**body).choices[0].message.to_dict()


def bill(provider):
    return sum(CALL_COSTS[body["model"]] for body in provider.bodies)


@pytest.fixture
def provider(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PROVIDER_KEY", "made-up")
    with providing() as provider:
        provider.does(respond)
        (config,) = blocks("yaml")
        (tmp_path / "foe.yaml").write_text(config.replace("http://127.0.0.1:8080/v1", provider.url))
        yield provider


def test_day_zero_leads_to_a_saving(provider, tmp_path):
    start, train, serve, spend, _ = blocks("sh")
    check, pass_through = start.splitlines()
    shell(check)
    provider.does(respond)

    def next_step():
        return httpx.get(f"{url}/v1/routes").json()["routes"][0]["next_step"]

    with gateway(pass_through) as (url, ask):
        assert run_jobs(ask, 150, seed=0) == 1
        eventually(lambda: next_step()["audits"] == 301)
        assert f"the {next_step()['needed']} that" in (manual.ROOT / PAGE).read_text()
    assert "agreement" in shell(train)
    assert "<strong>saves" in (tmp_path / "bundle/report.html").read_text()
    assert json.loads(shell("foe spend --json"))["saved"] < 0

    with gateway(serve) as (url, ask):
        assert run_jobs(ask, 200, seed=1) >= 0.97  # the small model alone is right 3 times in 4
    print(printed := shell(spend))
    assert re.findall("[a-z]+", blocks("text")[0]) == re.findall(
        "[a-z]+", printed.split("\n\n")[-1]
    )
    accounts = json.loads(shell("foe spend --json"))
    assert accounts["total"] == pytest.approx(bill(provider), rel=0.01)  # a stop may cut an audit
    assert accounts["saved"] > 0.25 * accounts["baseline"]


def test_a_log_leads_to_a_saving(provider, tmp_path):
    *_, serve, _, collect_and_train = blocks("sh")
    log = [json.loads(*blocks("jsonl"))]

    def logging(body):
        reply = respond(body)
        message = reply["choices"][0]["message"]
        log.append(body | {"messages": [*body["messages"], message], "usage": reply["usage"]})
        return message

    run_jobs(logging, 150, seed=0)
    crowd.write_lines(tmp_path / "log.jsonl", log)
    assert "agreement" in shell(collect_and_train)
    assert {body["model"] for body in provider.bodies} == {"small-model", "judge-model"}

    provider.does(respond)
    with gateway(serve) as (_, ask):
        assert run_jobs(ask, 50, seed=1) >= 0.97
    assert bill(provider) < 0.5 * 100 * CALL_COSTS["large-model"]
