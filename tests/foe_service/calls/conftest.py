import json
from contextlib import contextmanager

import pytest
from fastapi.testclient import TestClient

import foe_service
from foe_service.bundle.folder import load_bundle
from foe_service.config.loader import config_of
from foe_service.engine.trained import TrainedRoute
from foe_service.rest.app import create_app
from foe_service.rest.options import GatewayOptions
from tests.support import thinkers
from tests.support.gateways import gateway_of


@pytest.fixture(scope="package")
def folder(tmp_path_factory):
    """A bundle of the pair whose long replies are wrong."""
    folder = tmp_path_factory.mktemp("thinkers") / "bundle"
    foe_service.train(thinkers.records(400), folder, thinkers.config(), fuser="agreement")
    return folder


@pytest.fixture(scope="package")
def gateway_with(folder, provider):
    @contextmanager
    def start(steer=False, ceiling=None, **large):
        route = TrainedRoute(load_bundle(folder), config_of(thinkers.config(provider.url, **large)))
        with TestClient(
            create_app(
                gateway_of(
                    route, GatewayOptions(bundle=folder, no_steer=not steer, max_cost=ceiling)
                )
            )
        ) as client:
            yield client

    return start


@pytest.fixture(scope="package")
def gateway(gateway_with):
    with gateway_with() as client:
        yield client


@pytest.fixture(scope="package")
def chat(gateway):
    def ask(foe, client=gateway, question="Is it so?", **settings):
        """The text, why it ended, the prediction, and every byte that the caller got."""
        messages = [{"role": "user", "content": question}]
        reply = client.post(
            "/v1/chat/completions", json={"messages": messages, "foe": foe, **settings}
        )
        assert reply.status_code == 200, reply.text
        if settings.get("stream"):
            *chunks, _ = (line.removeprefix("data: ") for line in reply.text.strip().split("\n\n"))
            *_, last = chunks = list(map(json.loads, chunks))
            text = "".join(c["choices"][0]["delta"].get("content") or "" for c in chunks)
        else:
            text = (last := reply.json())["choices"][0]["message"]["content"]
        return text, last["choices"][0]["finish_reason"], last["foe"], reply.text

    return ask
