"""A gateway in this process, with its background work running, and a look into its store."""

import json
from contextlib import contextmanager

from fastapi.testclient import TestClient

from foe_service.cli.accounts import read_spend
from foe_service.config.gateway_file import RouteEntry
from foe_service.data.store_rows import stored_rows
from foe_service.pool.pool import start_replicas
from foe_service.rest.app import guarded_app
from foe_service.rest.asgi.callers import API_KEY
from foe_service.rest.asgi.middleware import Access
from foe_service.rest.gateway import Gateway
from foe_service.rest.options import GatewayOptions
from foe_service.store.address import Address


@contextmanager
def gateway(**options):
    """All that it was told is in the store once it has closed."""
    served = Gateway.open(GatewayOptions(**options))
    with TestClient(guarded_app(served, Access.of(API_KEY, 10, 1000))) as client:
        client.gateway = served
        yield client


def gateway_of(route, options, start=start_replicas):
    """One whose only route has been built already."""
    gateway = Gateway(options, start)
    served = gateway.add("foe", RouteEntry(config=options.config, bundle=options.bundle))
    served.serve(route, served.entry)
    return gateway


def ask(client, item, key=None, **policy):
    body = json.dumps({"input": item, **policy})
    return client.post("/v1/predict", content=body, headers=headers(key))


def headers(key):
    return {"Content-Type": "application/json"} | (
        {"Authorization": f"Bearer {key}"} if key else {}
    )


def rows_in(store, route=None):
    return [row for _, row in stored_rows(Address.of(store), route, False, most=None)]


def spend_in(store):
    return read_spend(Address.of(store), None)
