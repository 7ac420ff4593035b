"""A turn costs what its expert has not seen yet, in serving, in replay and in the accounts."""

import asyncio
import json

import pytest

from foe_service.bundle.dataset import read_collected
from foe_service.bundle.folder import load_bundle
from foe_service.cli.main import main
from foe_service.config.loader import load_config
from foe_service.core.policy import Policy
from foe_service.data.sources import Source
from foe_service.engine import conversations
from foe_service.engine.engine import Engine
from foe_service.engine.files import FileRun
from foe_service.engine.trained import TrainedRoute
from foe_service.training.targets import labelled
from frugal.curve import aims
from frugal.replay import replay
from tests.conftest import Project
from tests.support import agents, crowd
from tests.support.gateways import gateway, rows_in, spend_in
from tests.support.servers import eventually

pytestmark = pytest.mark.slow

NEW = range(100, 140)


@pytest.fixture(scope="module")
def agent(tmp_path_factory, provider):
    folder = tmp_path_factory.mktemp("agent")
    config, records = agents.write_project(folder, provider.url)
    assert main(["train", str(records), "-c", str(config), "-o", str(folder / "bundle")]) == 0
    return Project(config, records, folder / "bundle")


@pytest.fixture
def models(provider):
    models = agents.CachingModels()
    provider.does(models.respond)
    return models


def chat(client, messages, **foe):
    body = {"model": "foe", "messages": messages, "foe": foe}
    return client.post("/v1/chat/completions", json=body)


def bill_of_the_reference(seeds):
    models = agents.CachingModels()
    for seed in seeds:
        for messages in agents.turns(seed):
            models.output("large", messages)
    return models.bill["large"]


def test_the_promise_the_spend_and_the_baseline_follow_the_providers_bill(agent, models, tmp_path):
    with gateway(
        bundle=agent.bundle, config=agent.config, store=str(tmp_path / "foe.db")
    ) as client:
        replies = [chat(client, turn).json() for seed in NEW for turn in agents.turns(seed)]
        promised = client.get("/v1/bundle").json()["default"]["cost"] * len(replies)
    spend, bill = spend_in(tmp_path / "foe.db"), models.bill.total()
    assert {reply["choices"][0]["message"]["content"] for reply in replies} == {"right"}
    assert spend.total == pytest.approx(bill)
    assert promised == pytest.approx(bill, rel=0.1)
    assert spend.baseline == pytest.approx(bill_of_the_reference(NEW), rel=0.05)
    assert bill < bill_of_the_reference(NEW)
    assert len({row["conversation"] for row in rows_in(tmp_path / "foe.db")}) == len(NEW)


def test_the_curve_charges_a_conversation_as_the_request_loop_does(agent):
    config, bundle = load_config(agent.config), load_bundle(agent.bundle)
    route, records = (
        TrainedRoute(bundle, config),
        read_collected(Source.of(agents.records(NEW)), config),
    )
    scored = labelled(records, config, bundle.columns, bundle.truth)
    rows = route.resolver.cost_model.apply(bundle.encode(scored))
    (replayed,) = replay(bundle.folds.pooled, rows, aims([route.resolver.curve.default])).cost
    served = asyncio.run(FileRun(Engine(route), records, Policy.of()).answer_all())
    assert [result.cost for result in served] == pytest.approx(replayed)

    large = bundle.columns.index("large")
    asked = ["large" in result.to_json()["queried"] for result in served]
    assert replayed[asked].sum() > 1.3 * rows.charge[asked, large].sum()  # it has to catch up


def test_another_process_knows_the_last_turns_tokens_and_reserves_less(agent, models, store):
    *_, before, last = agents.turns(100)
    cap = agents.INPUT_PRICES["large"] * len(json.dumps(last)) / 2e6  # for half a token a byte
    options = {"bundle": agent.bundle, "config": agent.config, "store": store}

    def asked(client):
        return chat(client, last, all=True, max_cost=cap).json()["foe"]["queried"]

    with gateway(**options) as client:
        assert asked(client) == ["small"]
    with gateway(**options) as one, gateway(**options) as other:
        chat(one, before, all=True)
        eventually(lambda: len(rows_in(store)) == 2)
        assert asked(other) == ["small", "large"]


def test_only_the_latest_turns_are_remembered(monkeypatch):
    monkeypatch.setattr(conversations, "MAX_REMEMBERED", 3)
    known = conversations.Conversations()

    def turn_of(messages, key="a"):
        return asyncio.run(known.turn_of(messages, None, key, None, None))

    firsts, seconds = zip(*(list(agents.turns(seed))[:2] for seed in range(5)), strict=True)
    for messages in firsts:
        known.file(turn_of(messages), {"large": 10}, True)
    assert [bool(turn_of(each).history.sights) for each in seconds] == [False] * 2 + [True] * 3
    assert not turn_of(seconds[-1], key="b").history.sights


def test_collect_asks_a_conversations_turns_in_order(agent, models, foe, tmp_path):
    rows = [{"input": turn} for seed in range(3) for turn in reversed(list(agents.turns(seed)))]
    examples = crowd.write_lines(tmp_path / "examples.jsonl", rows)
    assert foe("collect", examples, "-c", agent.config, "-o", tmp_path / "out.jsonl").status == 0
    assert models.bill["large"] == pytest.approx(bill_of_the_reference(range(3)))
