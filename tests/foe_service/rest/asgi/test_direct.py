"""The direct way to /v1/predict gives what FastAPI's would."""

import json

import pytest
from fastapi.testclient import TestClient

from foe_service.core.errors import LimitError, StoreError
from foe_service.engine.trained import TrainedRoute
from foe_service.rest.app import create_app
from foe_service.rest.asgi.direct import DirectRoute
from foe_service.rest.asgi.middleware import Access, Middleware
from foe_service.rest.options import GatewayOptions
from tests.support.gateways import gateway_of

JSON = {"Content-Type": "application/json"}


@pytest.fixture(scope="module")
def gateway(project, bundle, config):
    return gateway_of(
        TrainedRoute(bundle, config), GatewayOptions(bundle=project.bundle, no_steer=True)
    )


@pytest.fixture(scope="module")
def post(gateway):
    """Both ways. It returns the status, and whether the direct way was taken."""
    app, passed_on = create_app(gateway), []
    app.middleware("http")(lambda request, rest: passed_on.append(request) or rest(request))
    plain, direct = (
        TestClient(Middleware(each, Access((), 1, 10)), raise_server_exceptions=False)
        for each in (app, DirectRoute(app, "/v1/predict"))
    )

    def seen(client, content, headers):
        passed_on.clear()
        reply = client.post("/v1/predict", content=content, headers=headers)
        del reply.headers["X-Request-ID"]
        return reply.status_code, reply.headers, reply.json() | {"request_id": None}

    def post(body, headers=JSON):
        content = body if isinstance(body, bytes) else json.dumps(body)
        expected = seen(plain, content, headers)
        assert seen(direct, content, headers) == expected
        return expected[0], not passed_on

    return post


@pytest.mark.parametrize(
    ("body", "status", "is_direct"),
    [
        ({"input": "ticket 1", "budget": 3}, 200, True),
        ({"input": "ticket 2", "id": "é😀", "all": True, "explain": True}, 200, True),
        ({"input": "ticket 3", "max_cost": 0}, 422, True),
        ({"input": [1, 2]}, 422, True),
        ({"input": "ticket 1", "budgte": 3}, 422, False),
        ({"input": "ticket 1", "budget": True}, 422, False),
        (["ticket 1"], 422, False),
        (b'{"input": "ticket 1", "budget": NaN}', 422, False),
        (b'\xef\xbb\xbf{"input": "ticket 1"}', 200, False),
        (b'{"input": "\xff"}', 400, False),
        (b'{"input": ', 400, False),
        (b"", 415, False),
    ],
)
def test_a_body_gets_the_same_reply_either_way(post, body, status, is_direct):
    assert post(body) == (status, is_direct)


def test_another_content_type_is_left_to_fastapi(post):
    body = {"input": "ticket 1"}
    assert post(body, {"Content-Type": "application/json; charset=utf-8"}) == (200, False)
    assert post(body, {"Content-Type": "text/plain"}) == (415, False)


@pytest.mark.parametrize(
    ("error", "status"), [(LimitError("spent"), 429), (StoreError("down"), 503), (KeyError(), 500)]
)
def test_an_error_gets_the_same_reply_either_way(post, gateway, monkeypatch, error, status):
    def fail(*_):
        raise error

    monkeypatch.setattr(gateway, "predict", fail)
    assert post({"input": "ticket 1"}) == (status, True)
