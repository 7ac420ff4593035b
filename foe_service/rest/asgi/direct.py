"""Calling a busy route without FastAPI's layers, which cost a quarter of a gateway's throughput.

Only a request that is plainly in order comes this way. FastAPI gets any other, and words its error.
"""

import json
from typing import Any, get_type_hints

from fastapi import FastAPI, Request, Response
from fastapi.routing import APIRoute
from starlette.types import Receive, Scope, Send

BODY = "foe_service.body"  # in a scope, once the middleware has read it
_JSON = (b"content-type", b"application/json")


class DirectRoute:
    """An app, one of whose routes is called directly. That route must take only a `body`."""

    def __init__(self, app: FastAPI, path: str) -> None:
        self._app = app
        (self._route,) = (r for r in app.routes if isinstance(r, APIRoute) and r.path == path)
        self._model = get_type_hints(self._route.endpoint)["body"]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if (body := self._body_of(scope)) is None:
            return await self._app(scope, receive, send)
        scope["route"] = self._route
        try:
            response = await self._route.endpoint(body)
        except Exception as error:
            handlers: Any = self._app.exception_handlers
            kind = next(kind for kind in type(error).__mro__ if kind in handlers)
            refusal: Response = await handlers[kind](Request(scope), error)
            await refusal(scope, receive, send)
            if kind is Exception:  # a bug, for the server to log
                raise
        else:
            await response(scope, receive, send)

    def _body_of(self, scope: Scope) -> Any:
        is_ours = scope.get("path") == self._route.path and scope.get("method") == "POST"
        if not (is_ours and _JSON in scope["headers"]):
            return None
        try:
            return self._model.model_validate(json.loads(scope[BODY].decode()))
        except ValueError:
            return None
