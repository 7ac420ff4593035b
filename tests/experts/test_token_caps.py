"""A lowered token cap, and a temperature, reach a language model wherever it runs."""

import asyncio
import json
import math
from contextlib import ExitStack

import httpx
import pytest

from experts.core.calls import Call
from experts.core.expert import Ticket
from experts.core.meter import Size
from experts.core.types import Options
from foe_service.config.loader import config_of
from foe_service.pool.payment import Account, PricedInput, paid_attempts
from foe_service.pool.pool import start_pool
from tests.experts.local.test_language_model import Tiny
from tests.support.provider import chunk, completion, refused, used
from tests.support.servers import Server, eventually

CAP = 2
SHARED = {
    "max_output_tokens": 5,
    "temperature": 2,
    "samples": 2,
    "breaker_failures": 1,
    "cost": {"per_million_input_tokens": 1e6, "per_million_output_tokens": 1e7},
}
HALF_A_CALL = [{"function": {"name": "f", "arguments": '{"a'}}]
CUT_OFF = {
    "half a text": completion("It is", (3, CAP), "length"),
    "only thinking": completion(None, (3, CAP), "length"),
    "thinking counted in the total": completion(None, None, "length")
    | {"usage": {"prompt_tokens": 3, "completion_tokens": 0, "total_tokens": 3 + CAP}},
    "streamed": [chunk(None, "length"), {"choices": [], "usage": used(3, CAP)}, "data: [DONE]"],
    "half a tool call": completion(None, (3, CAP), "tool_calls", tool_calls=HALF_A_CALL),
}


@pytest.fixture(scope="module", params=["in process", "on a worker"])
def pool(request, tmp_path_factory, provider):
    Tiny("chat", folder := tmp_path_factory.mktemp("caps"))
    experts = {
        "local": SHARED | {"kind": "transformers", "model": str(folder / "model")},
        "remote": SHARED | {"kind": "openai", "url": provider.url, "model": "m"},
    }
    config = {"task": "generate", "experts": experts}
    with ExitStack() as stack:
        if request.param == "on a worker":
            (folder / "foe.yaml").write_text(json.dumps(config))
            url = stack.enter_context(Server("worker", cwd=folder)).url
            eventually(lambda: httpx.get(f"{url}/readyz", trust_env=False).is_success)
            for expert in experts.values():
                expert["worker"] = url
        yield start_pool(config_of(config), experts)


def receipts_of(expert, options, count=1):
    """Of the only attempt, which has left the expert in good standing."""

    async def ask():
        meter = expert.spec.meter.under(options)
        calls = [PricedInput("bad", Size.of("bad"), meter) for _ in range(count)]
        return [r async for r in paid_attempts(expert, calls, Account(math.inf), Ticket(), options)]

    (receipts,) = asyncio.run(ask())
    assert (expert.failures, expert.replicas[0].health.failures) == (0, 0)
    return receipts


def test_a_local_model_stops_at_the_cap_and_counts_its_tokens(pool):
    (receipt,) = receipts_of(pool["local"], Call("it", 1, CAP).options(Options({"temperature": 0})))
    output = receipt.outcome
    assert (output.truncated, output.input_tokens, output.output_tokens) == (True, 3, CAP)
    assert (len(output.text.split()), receipt.cost) == (CAP, 3 + 10 * CAP)


@pytest.mark.parametrize("options", [None, Call("it", 2, 4).options(Options())])
def test_a_local_models_samples_differ(pool, options):
    assert len({receipt.outcome.text for receipt in receipts_of(pool["local"], options, 32)}) > 4


@pytest.mark.parametrize("reply", CUT_OFF)
def test_a_remote_reply_that_the_cap_cut_is_an_output(pool, provider, reply):
    provider.says(CUT_OFF[reply])
    (receipt,) = receipts_of(pool["remote"], Call("it", 2, CAP).options(Options()))
    output, (body,) = receipt.outcome, provider.bodies
    assert (body["max_tokens"], body["temperature"]) == (CAP, 2)
    assert (output.truncated, output.input_tokens, output.output_tokens) == (True, 3, CAP)
    assert receipt.cost == 3 + 10 * CAP


def test_so_is_a_refusal_that_only_says_that_the_cap_was_reached(pool, provider):
    words = "Could not finish the message because max_tokens or model output limit was reached."
    provider.says(refused(400, message=words, param=None))
    (receipt,) = receipts_of(pool["remote"], Call("it", 1, CAP).options(Options()))
    assert (receipt.outcome.truncated, receipt.outcome.usable) == (True, False)
    assert receipt.cost == receipt.call.meter.price.of(receipt.call.size.likely_tokens, CAP)
    assert receipt.is_estimated


def test_a_reply_that_ends_with_its_last_token_is_whole(pool, provider):
    provider.says(completion("Yes", (3, CAP)))
    assert (
        receipts_of(pool["remote"], Call("it", 1, CAP).options(Options()))[0].outcome.truncated
        is None
    )
