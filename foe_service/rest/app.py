"""The gateway's app: its endpoints, behind the middleware."""

import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from importlib.metadata import version

from fastapi import FastAPI

from foe_service.rest.asgi.direct import DirectRoute
from foe_service.rest.asgi.middleware import Access, Middleware
from foe_service.rest.asgi.problems import handle_errors
from foe_service.rest.asgi.server import run_app
from foe_service.rest.chat.routes import add_chat_routes
from foe_service.rest.console.accounts import add_account_routes
from foe_service.rest.console.overview import add_overview_route
from foe_service.rest.console.requests import add_request_routes
from foe_service.rest.console.review import add_review_routes
from foe_service.rest.gateway import Gateway
from foe_service.rest.openapi import add_docs
from foe_service.rest.page import add_page_routes
from foe_service.rest.predict import add_predict_routes
from foe_service.rest.status import add_status_routes

OFFERING = "the console at /, and the API's reference at /docs"


def serve(gateway: Gateway, listener: socket.socket, access: Access) -> None:
    run_app(guarded_app(gateway, access), listener, OFFERING)


def guarded_app(gateway: Gateway, access: Access) -> Middleware:
    access = replace(access, named=lambda: gateway.keyring.names)
    app = DirectRoute(create_app(gateway), "/v1/predict")
    return Middleware(app, access, gateway.metrics.served)


def create_app(gateway: Gateway) -> FastAPI:
    @asynccontextmanager
    async def watching(_: FastAPI) -> AsyncIterator[None]:
        gateway.watch()
        yield
        await gateway.close()

    app = FastAPI(
        title="foe-service",
        summary="Fusion of Experts: ask only the models a request needs, and fuse their answers.",
        version=version("foe-service"),
        lifespan=watching,
        openapi_url=None,
    )
    handle_errors(app)
    add_predict_routes(app, gateway)
    add_chat_routes(app, gateway)
    add_status_routes(app, gateway)
    add_overview_route(app, gateway)
    add_account_routes(app, gateway)
    add_request_routes(app, gateway)
    add_review_routes(app, gateway)
    add_page_routes(app)
    add_docs(app, gateway)
    return app
