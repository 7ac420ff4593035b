"""The API's reference at /docs. It shows what this gateway can answer, with examples that work.

It needs no key, and so its examples are made up.
"""

from collections.abc import Iterator, Sequence
from copy import deepcopy
from typing import Any

from fastapi import FastAPI, Response
from fastapi.openapi.docs import get_swagger_ui_html

from foe_service.engine.engine import Engine
from foe_service.engine.route import Route
from foe_service.rest.examples import made_up_input
from foe_service.rest.gateway import Gateway

STORED = ("/v1/feedback", "/v1/days", "/v1/keys", "/v1/requests", "/v1/requests/{request_id}")
ASKED = (
    *("/v1/predict", "/v1/predict/batch", "/v1/plan", "/v1/chat/completions", "/v1/responses"),
    *("/v1/messages", "/v1/messages/count_tokens", "/v1/completions"),
)
OF_ONE_ROUTE = ("/v1/bundle", "/v1/examples")

Bodies = dict[str, dict[str, Any]]  # by path, and then by the example's name


def add_docs(app: FastAPI, gateway: Gateway) -> None:
    @app.get("/docs", include_in_schema=False)
    async def docs() -> Response:
        """Show the endpoints that this gateway can answer, with examples to try.

        FastAPI's own page needs the internet, and has absolute paths that miss a proxy's prefix.
        """
        return get_swagger_ui_html(
            openapi_url="openapi.json",
            title=app.title,
            swagger_js_url="page/swagger-ui-bundle.js",
            swagger_css_url="page/swagger-ui.css",
            swagger_favicon_url="page/icon.svg",
        )

    @app.get("/openapi.json", include_in_schema=False)
    async def schema() -> dict[str, Any]:
        """Give the same as OpenAPI."""
        api = deepcopy(app.openapi())
        # The middleware checks keys; this gives /docs its button for entering one.
        api["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        api |= {"servers": [{"url": "."}], "security": [{"key": []}, {}]}
        _fit(api["paths"], gateway)
        return api


def _fit(paths: dict[str, Any], gateway: Gateway) -> None:
    """Give each path its examples, and drop those that would have none that works."""
    engines = [served.engine for served in gateway.routes.values() if served.engine]
    for path in STORED if gateway.recorder is None else ():
        del paths[path]
    for path in OF_ONE_ROUTE if gateway.file and engines else ():
        paths[path]["get"]["parameters"][0]["example"] = engines[0].name
    for path, examples in _bodies(engines).items():
        if examples:
            paths[path]["post"]["requestBody"]["content"]["application/json"]["examples"] = examples
        else:
            del paths[path]


def _bodies(engines: Sequence[Engine]) -> Bodies:
    bodies: Bodies = {path: {} for path in ASKED}
    for engine in engines:
        for path, name, body in _examples(engine.route):
            bodies[path][f"{engine.name}: {name}"] = {"value": {"model": engine.name} | body}
    return bodies


def _examples(route: Route) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """Yield the path, the name and the body of each request that this route would answer."""
    expert = next(name for name in route.profiles if name in route.config.experts)
    said = route.config.plain_parser.made_up_output.to_json()
    has_caps = any(profile.token_caps for profile in route.profiles.values())
    caps: dict[str, Any] = {"token_caps": {}} if has_caps else {}
    yield "/v1/plan", "start", {"outputs": {}} | caps
    yield "/v1/plan", "later", {"outputs": {expert: said}} | caps
    if not route.users_pool:
        return
    item, budget = made_up_input(route), float(f"{1.5 * route.curve().default.cost:.2g}")
    yield "/v1/predict", "budget", {"input": item, "budget": budget}
    yield "/v1/predict", "everyone", {"input": item, "id": "7", "all": True, "explain": True}
    yield "/v1/predict/batch", "budget", {"inputs": [item, item], "budget": budget}
    if isinstance(item, str):
        chat = {"messages": [{"role": "user", "content": item}]}
        yield "/v1/chat/completions", "text", chat
        yield "/v1/responses", "text", {"input": item}
        yield "/v1/messages", "text", chat | {"max_tokens": 1000}
        yield "/v1/messages/count_tokens", "text", chat
        yield "/v1/completions", "text", {"prompt": item}
