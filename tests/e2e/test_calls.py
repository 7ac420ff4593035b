"""Samples and learned token caps, live: OpenAI's client, a gateway, a worker and a real model.

The records are made up, since collecting enough on a CPU would take minutes. Every reply is real.
"""

import json
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass

import httpx
import openai
import pytest
import transformers
from prometheus_client.parser import text_string_to_metric_families

import foe_service
from tests.support import verbose_model
from tests.support.servers import PATIENCE_S, Server, eventually

pytestmark = pytest.mark.slow

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BRIEF, LONG = "What is the capital of Kenya?", "Write a long story about a lighthouse."
BUDGET = 2.5  # less than two calls cost without a cap


@dataclass
class Reply:
    question: str
    text: str
    finish_reason: str
    usage: object
    foe: dict

    @property
    def calls(self):
        """Each call's name, lowered cap and output."""
        return [
            (name, step.get("token_caps", {}).get(name), output)
            for step in self.foe["explain"]
            for name, output in step.get("outputs", {}).items()
        ]


def ask(client, question, stream, seed):
    reply = client.chat.completions.create(
        model="foe",
        messages=[{"role": "user", "content": question}],
        seed=seed,
        extra_body={"foe": {"budget": BUDGET, "explain": True}},
        **({"stream": True, "stream_options": {"include_usage": True}} if stream else {}),
    )
    if not stream:
        (choice,) = reply.choices
        return Reply(question, choice.message.content, choice.finish_reason, reply.usage, reply.foe)
    *chunks, last = reply
    text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    return Reply(question, text, chunks[-1].choices[0].finish_reason, last.usage, last.foe)


def totals(url):
    """By the metric's name, and by that with each of its labels' values."""
    page, sums = httpx.get(f"{url}/metrics", trust_env=False).text, Counter()
    for family in text_string_to_metric_families(page):
        for sample in family.samples:
            for key in [sample.name, *((sample.name, value) for value in sample.labels.values())]:
                sums[key] += sample.value
    return sums


@pytest.fixture(scope="module")
def traffic(tmp_path_factory):
    """The replies, by whether they were streamed, and both servers' metrics after them."""
    folder = tmp_path_factory.mktemp("calls")
    live = {"kind": "transformers", "model": MODEL, "device": "cpu", "temperature": 0.7}
    (path := folder / "foe.yaml").write_text(json.dumps(verbose_model.config(**live)))
    with ExitStack() as stack:
        worker = stack.enter_context(Server("worker", cwd=folder))
        foe_service.train(verbose_model.records(400), folder / "bundle", path, fuser="agreement")
        eventually(lambda: httpx.get(f"{worker.url}/readyz", trust_env=False).is_success)
        path.write_text(json.dumps(verbose_model.config(**live, worker=worker.url)))
        url = stack.enter_context(Server("serve", "bundle", "--no-steer", cwd=folder)).url
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="-", timeout=PATIENCE_S, max_retries=0)
        stack.enter_context(client)
        replies = {
            stream: [ask(client, question, stream, seed=1) for question in (BRIEF, LONG)]
            for stream in (False, True)
        }
        return replies, totals(url), totals(worker.url)


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def replies(request, traffic):
    return traffic[0][request.param]


def test_a_long_reply_is_cut_at_a_learned_cap_and_the_model_is_asked_again(replies):
    story = replies[1]
    (name, cap, output), *_ = story.calls
    assert story.foe["queried"][:2] == ["chat", "chat#2"]
    assert cap == story.foe["token_caps"][name] == output["output_tokens"] < verbose_model.OWN_CAP
    assert name in story.foe["failed"]


def test_no_reply_is_a_text_that_our_cap_cut(replies):
    for reply in replies:
        *_, (cap, output) = ((c, o) for name, c, o in reply.calls if name == reply.foe["chosen"])
        assert reply.text == output["text"] != ""
        if output.get("truncated"):
            assert (cap, output["output_tokens"]) == (None, verbose_model.OWN_CAP)
        assert reply.finish_reason == ("length" if output.get("truncated") else "stop")
        assert not any(o["text"] for _, cap, o in reply.calls if cap and o.get("truncated"))


def test_the_charge_is_that_of_the_tokens_used(replies):
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    for reply in replies:
        chat = [{"role": "user", "content": reply.question}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)
        read = len(prompt["input_ids"]) * len(reply.foe["queried"])
        written = sum(output["output_tokens"] for *_, output in reply.calls)
        summed = reply.foe["usage"]
        assert (summed["input_tokens"], summed["output_tokens"]) == (read, written)
        assert reply.usage.prompt_tokens == len(prompt["input_ids"])
        assert reply.foe["cost"] == pytest.approx(verbose_model.bill(read, written))
        for *_, output in reply.calls:
            # A model may spell a word in other pieces than its tokenizer does, and adds an end.
            spelt = len(tokenizer(output["text"]).input_ids)
            assert not spelt or spelt == pytest.approx(output["output_tokens"], abs=4)


def test_streaming_changes_nothing_under_one_seed(traffic):
    for whole, streamed in zip(*traffic[0].values(), strict=True):
        assert (whole.text, whole.calls) == (streamed.text, streamed.calls)


def test_both_servers_count_the_same_calls_and_no_failure(traffic):
    replies, gateway, worker = traffic
    replies = [reply for own in replies.values() for reply in own]
    calls = [call for reply in replies for call in reply.calls]
    assert gateway["foe_expert_calls_total", "chat"] == len(calls)
    assert worker["foe_worker_inputs_total"] == len(calls)
    assert gateway["foe_expert_calls_total", "failed"] == worker["foe_worker_failures_total"] == 0
    assert gateway["foe_spend_total"] == pytest.approx(sum(reply.foe["cost"] for reply in replies))
