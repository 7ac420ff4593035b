"""Every error as RFC 9457 problem details."""

import json
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any, get_type_hints

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from foe_service.errors import InputError, describe

MEDIA_TYPE = "application/problem+json"


def problem(status: int, detail: str, **more: Any) -> dict[str, Any]:
    title = HTTPStatus(status).phrase
    return {"type": "about:blank", "title": title, "status": status, "detail": detail} | more


def problem_reply(
    status: int, detail: str, headers: Mapping[str, str] | None = None, **more: Any
) -> Response:
    return Response(json.dumps(problem(status, detail, **more)), status, headers, MEDIA_TYPE)


def handle_errors(app: FastAPI) -> None:
    @app.exception_handler(InputError)
    async def refused(request: Request, error: InputError) -> Response:
        return problem_reply(422, str(error))

    @app.exception_handler(RequestValidationError)
    async def invalid(request: Request, failure: RequestValidationError) -> Response:
        error = min(failure.errors(), key=lambda error: error["type"] == "missing")
        if error["type"] == "json_invalid":
            return problem_reply(400, f"the body is not valid JSON: {error['ctx']['error']}")
        if isinstance(failure.body, bytes | None):
            return problem_reply(415, "send a JSON object, with Content-Type: application/json")
        known = get_type_hints(request.scope["endpoint"])["body"].model_fields
        return problem_reply(422, describe(error | {"loc": error["loc"][1:]}, known))

    @app.exception_handler(HTTPException)
    async def turned_away(request: Request, error: HTTPException) -> Response:
        if isinstance(error.__cause__, UnicodeDecodeError):
            return problem_reply(400, "the body is not text in UTF-8")
        return problem_reply(error.status_code, error.detail, error.headers)

    @app.exception_handler(Exception)
    async def crashed(request: Request, error: Exception) -> Response:
        return problem_reply(
            500, "this is a bug in foe-service; the server's log has the traceback"
        )
