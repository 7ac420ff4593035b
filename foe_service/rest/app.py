"""The routes."""

import asyncio
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from importlib.metadata import version
from typing import Annotated, Any

from fastapi import FastAPI, Response
from fastapi.openapi.docs import get_swagger_ui_html

from experts.core.chat import json_bytes
from foe_service.core.aio import in_order
from foe_service.core.errors import InputError, LimitError, StoreError, suggestion
from foe_service.core.inputs import check_input
from foe_service.core.prediction import Prediction
from foe_service.data.records import parse_outputs
from foe_service.rest.asgi.direct import DirectRoute
from foe_service.rest.asgi.middleware import Access, Middleware
from foe_service.rest.asgi.problems import MEDIA_TYPE, handle_errors, problem, problem_reply
from foe_service.rest.asgi.server import run_app
from foe_service.rest.chat.routes import add_chat_routes
from foe_service.rest.examples import example_bodies
from foe_service.rest.gateway import Gateway
from foe_service.rest.history import add_store_routes
from foe_service.rest.page import add_page_routes
from foe_service.rest.schemas import (
    BatchBody,
    PlanBody,
    PlanReply,
    PredictBody,
    Predictions,
    Problem,
)
from foe_service.rest.status import add_status_routes


def _problems(**descriptions: str) -> dict[int | str, dict[str, Any]]:
    content = {MEDIA_TYPE: {"schema": Problem.model_json_schema()}}
    return {
        status.removeprefix("_"): {"description": text, "content": content}
        for status, text in descriptions.items()
    }


OFFERING = "a page to try it on at /, and the API's reference at /docs"
REFUSED = _problems(_4XX="The request is wrong, or its policy or its key affords no expert.")
UNANSWERED = _problems(_503="No expert answered. `cost` and `queried` say what was spent.")


def _reply(body: Any) -> Response:
    return Response(json_bytes(body), media_type="application/json")


def serve(gateway: Gateway, listener: socket.socket, access: Access) -> None:
    run_app(guarded_app(gateway, access), listener, OFFERING)


def guarded_app(gateway: Gateway, access: Access) -> Middleware:
    access = replace(access, named=lambda: gateway.keys)
    app = DirectRoute(create_app(gateway), "/v1/predict")
    return Middleware(app, access, gateway.metrics.served)


def create_app(gateway: Gateway) -> FastAPI:
    @asynccontextmanager
    async def watching(_: FastAPI) -> AsyncIterator[None]:
        watch = asyncio.create_task(gateway.watch())
        yield
        watch.cancel()
        await gateway.close()

    app = FastAPI(
        title="foe-service",
        summary="Fusion of Experts: ask only the models a request needs, and fuse their answers.",
        version=version("foe-service"),
        lifespan=watching,
        docs_url=None,
        redoc_url=None,
    )
    handle_errors(app)
    for_predict, for_batch, for_plan = example_bodies(gateway)

    @app.post("/v1/predict", response_model=Prediction, responses=REFUSED | UNANSWERED)
    async def predict(body: Annotated[PredictBody, for_predict]) -> Response:
        """Answer one input under a policy."""
        item, caller = check_input(body.input), gateway.caller(body.conversation)
        result = await gateway.engine.predict(item, body.policy(), body.id, caller=caller)
        if result.bad_input:
            return problem_reply(422, result.bad_input, None, **result.to_json())
        if not result.answered:
            return problem_reply(
                503, result.why_unanswered, {"Retry-After": "2"}, **result.to_json()
            )
        return _reply(result.to_json())

    @app.post("/v1/predict/batch", response_model=Predictions, responses=REFUSED)
    async def predict_batch(body: Annotated[BatchBody, for_batch]) -> Response:
        """Answer many inputs, each under the same policy. A bad one fails alone."""
        engine, policy = gateway.engine, body.policy()
        engine.route.check(policy)
        ids = [None] * len(body.inputs) if body.ids is None else body.ids
        if len(ids) != len(body.inputs):
            raise InputError(f"there are {len(ids)} `ids` for {len(body.inputs)} `inputs`")

        refusals: list[Exception] = []

        async def one(item: Any, id: str | None) -> Prediction:
            try:
                result = await engine.predict(check_input(item), policy, id, None, gateway.caller())
            except (LimitError, StoreError) as error:
                refusals.append(error)
                status = 429 if isinstance(error, LimitError) else 503
                return Prediction.refused(id, problem(status, str(error)))
            except InputError as error:
                return Prediction.refused(id, problem(422, str(error)))
            blame = {"error": problem(422, result.bad_input)} if result.bad_input else None
            return result.prediction().model_copy(update=blame) if blame else result.prediction()

        predictions = [p.to_json() async for p in in_order(map(one, body.inputs, ids))]
        if refusals and len(refusals) == len(predictions):
            raise refusals[0]
        return _reply({"predictions": predictions})

    @app.post("/v1/plan", response_model=PlanReply, responses=REFUSED)
    async def plan(body: Annotated[PlanBody, for_plan]) -> Response:
        """For callers who run the experts themselves: the answer so far, and whom to ask next."""
        engine = gateway.engine
        known = [name for name in engine.route.calls.names if name in engine.config.calls]
        for key, names in ("outputs", body.outputs), ("token_caps", body.token_caps or {}):
            for name in sorted(names.keys() - known):
                raise InputError(f"{key}: no expert is called {name!r}{suggestion(name, known)}")
        outputs = parse_outputs(body.outputs, engine.config.parsers)
        item = None if body.input is None else check_input(body.input)
        result = await engine.plan(
            outputs, item, body.policy(), body.id, body.token_caps, body.replaced_cost
        )
        ask = {call.name: call.token_cap for call in result.decision.ask}
        reply = result.to_json() | {"next": list(ask)}
        if body.token_caps is not None:
            caps = {name: cap for name, cap in {**body.token_caps, **ask}.items() if cap}
            reply["token_caps"] = caps
        # A second try takes the first one's place in `outputs`, and `max_cost` must count both.
        again = (a.cost for a in result.state.attempts if a.call.name in ask)
        if replaced_cost := body.replaced_cost + sum(again):
            reply["replaced_cost"] = replaced_cost
        return _reply(reply)

    add_chat_routes(app, gateway)
    add_status_routes(app, gateway)
    add_store_routes(app, gateway)
    add_page_routes(app)

    @app.get("/docs", include_in_schema=False)
    async def docs() -> Response:
        """FastAPI's own needs the internet, and has absolute paths that miss a proxy's prefix."""
        return get_swagger_ui_html(
            openapi_url="openapi.json",
            title=app.title,
            swagger_js_url="page/swagger-ui-bundle.js",
            swagger_css_url="page/swagger-ui.css",
            swagger_favicon_url="page/icon.svg",
        )

    # The middleware checks keys; this gives /docs its button for entering one.
    api = app.openapi()
    api["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    api["servers"] = [{"url": "."}]
    api["security"] = [{"key": []}, {}]
    return app
