"""Every error as RFC 9457 problem details, or on a chat route in the shape of its API."""

import json
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any, get_type_hints

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.types import Scope

from experts.chat.apis import APIS, Api
from experts.core.chat import json_bytes
from foe_service.core.errors import (
    InputError,
    LimitError,
    StoreError,
    UnknownModelError,
    Unquoted,
    describe,
)
from foe_service.core.policy import Policy

MEDIA_TYPE = "application/problem+json"
NO_QUOTA, NO_MODEL = "insufficient_quota", "model_not_found"
CHAT_ROUTES = dict.fromkeys(["/v1/chat/", "/v1/models", "/v1/completions"], "chat")
CHAT_ROUTES |= {"/v1/responses": "responses", "/v1/messages": "messages"}


def json_reply(body: Any) -> Response:
    """Reply with JSON, in which a caller's text may hold half of a character."""
    return Response(json_bytes(body), media_type="application/json")


def problem(status: int, detail: str, **more: Any) -> dict[str, Any]:
    title = HTTPStatus(status).phrase
    return {"type": "about:blank", "title": title, "status": status, "detail": detail} | more


def problem_reply(
    status: int, detail: str, headers: Mapping[str, str] | None = None, **more: Any
) -> Response:
    return Response(json.dumps(problem(status, detail, **more)), status, headers, MEDIA_TYPE)


def chat_error_reply(
    api: Api,
    status: int,
    message: str,
    headers: Mapping[str, str] | None = None,
    param: str | None = None,
    code: str | None = None,
    **more: Any,
) -> Response:
    # The official clients would repeat a 5xx twice, and with it every paid call.
    if status != 429 or code == NO_QUOTA:
        headers = {**(headers or {}), "x-should-retry": "false"}
    body = api.error_body(status, message, param, code)
    body["error"] |= more
    return Response(json.dumps(body), status, headers, "application/json")


def _api_of(scope: Scope) -> Api | None:
    return next((APIS[api] for path, api in CHAT_ROUTES.items() if path in scope["path"]), None)


def error_reply(
    scope: Scope,
    status: int,
    detail: str,
    headers: Mapping[str, str] | None = None,
    param: str | None = None,
) -> Response:
    if api := _api_of(scope):
        return chat_error_reply(api, status, detail, headers, param=param)
    return problem_reply(status, detail, headers)


def handle_errors(app: FastAPI) -> None:
    @app.exception_handler(InputError)
    async def refused(request: Request, error: InputError) -> Response:
        param = error.param
        # Their clients expect 400 for a setting of theirs; a policy is refused as on any route.
        is_theirs = _api_of(request.scope) and param not in Policy.model_fields
        return error_reply(request.scope, 400 if is_theirs else 422, str(error), param=param)

    @app.exception_handler(UnknownModelError)
    async def unknown_model(request: Request, error: UnknownModelError) -> Response:
        if api := _api_of(request.scope):
            return chat_error_reply(api, 404, str(error), param="model", code=NO_MODEL)
        return problem_reply(404, str(error), code=NO_MODEL)

    @app.exception_handler(LimitError)
    async def over_limit(request: Request, error: LimitError) -> Response:
        if api := _api_of(request.scope):
            return chat_error_reply(api, 429, str(error), code=NO_QUOTA)
        return problem_reply(429, str(error), code=NO_QUOTA)

    @app.exception_handler(StoreError)
    async def without_store(request: Request, error: StoreError) -> Response:
        return error_reply(request.scope, 503, str(error), {"Retry-After": "2"})

    @app.exception_handler(RequestValidationError)
    async def invalid(request: Request, failure: RequestValidationError) -> Response:
        error = min(failure.errors(), key=lambda error: error["type"] == "missing")
        if error["type"] == "json_invalid":
            return error_reply(
                request.scope, 400, f"the body is not valid JSON: {error['ctx']['error']}"
            )
        if error["loc"][0] in ("query", "path"):
            return error_reply(request.scope, 422, describe(error | {"loc": error["loc"][1:]}))
        if isinstance(failure.body, bytes | None):
            return error_reply(
                request.scope, 415, "send a JSON object, with Content-Type: application/json"
            )
        place = error["loc"][1:]
        error |= {"loc": place, "input": Unquoted(error.get("input"))}
        known = get_type_hints(request.scope["endpoint"])["body"].model_fields
        return problem_reply(422, describe(error, known))

    @app.exception_handler(HTTPException)
    async def turned_away(request: Request, error: HTTPException) -> Response:
        if isinstance(error.__cause__, UnicodeDecodeError):
            return error_reply(request.scope, 400, "the body is not text in UTF-8")
        return error_reply(request.scope, error.status_code, error.detail, error.headers)

    @app.exception_handler(Exception)
    async def crashed(request: Request, error: Exception) -> Response:
        return error_reply(
            request.scope, 500, "this is a bug in foe-service; the server's log has the traceback"
        )
