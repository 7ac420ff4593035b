"""The routes that OpenAI's clients speak to."""

import time
from typing import Annotated, Any

from fastapi import Body, FastAPI, Request, Response

from foe_service.rest.asgi.problems import chat_error_reply
from foe_service.rest.chat.answer import Writer
from foe_service.rest.chat.completion import ChatCompletion
from foe_service.rest.chat.exchange import Exchange
from foe_service.rest.chat.legacy import CompletionBody, TextCompletion
from foe_service.rest.chat.repeats import RecentFailures
from foe_service.rest.chat.responses.recent import RecentItems
from foe_service.rest.chat.responses.reply import ResponseWriter
from foe_service.rest.chat.responses.schema import STATELESS, ResponsesBody
from foe_service.rest.chat.schema import MODEL, ChatBody
from foe_service.rest.gateway import Gateway

TEXT = "A lovely, slow film."
REFUSED: dict[int | str, dict[str, Any]] = {"4XX": {"description": "Refused, in OpenAI's shape."}}


def _example(**fields: Any) -> Any:
    return Body(examples=[{"model": MODEL} | fields])


def add_chat_routes(app: FastAPI, gateway: Gateway) -> None:
    about = {"object": "model", "created": int(time.time()), "owned_by": "foe-service"}
    failures, recent = RecentFailures(), RecentItems()

    def names() -> list[str]:
        return list(dict.fromkeys([MODEL, *gateway.engine.config.aliases]))

    def no_such_model(name: str) -> Response:
        known = " or ".join(map(repr, names()))
        message = (
            f"the model {name!r} does not exist: the one model here is {known}; "
            "list other names for it under `aliases` in foe.yaml"
        )
        return chat_error_reply(404, message, param="model", code="model_not_found")

    async def answer(body: ChatBody, writer: Writer, request: Request) -> Response:
        if body.model not in names():
            return no_such_model(body.model)
        secret = request.headers.get("authorization")
        return await Exchange(
            gateway.engine, body, writer, gateway.caller(), secret, failures
        ).reply()

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        """The one model, as `foe` and under each of the config's `aliases`."""
        return {"object": "list", "data": [{"id": name} | about for name in names()]}

    @app.get("/v1/models/{name:path}", response_model=None, include_in_schema=False)
    async def one_model(name: str) -> dict[str, Any] | Response:
        return {"id": name} | about if name in names() else no_such_model(name)

    @app.post("/v1/chat/completions", responses=REFUSED)
    async def chat(
        body: Annotated[ChatBody, _example(messages=[{"role": "user", "content": TEXT}])],
        request: Request,
    ) -> Response:
        """Answer a chat, under the policy in `foe`."""
        return await answer(body, ChatCompletion(body), request)

    @app.post("/v1/responses", responses=REFUSED)
    async def respond(
        body: Annotated[ResponsesBody, _example(input=TEXT)], request: Request
    ) -> Response:
        """The same in the form of the Responses API, without its stateful features."""
        return await answer(body.chat(recent), ResponseWriter(body, recent), request)

    @app.api_route(
        "/v1/responses/{rest:path}", methods=["GET", "POST", "DELETE"], include_in_schema=False
    )
    async def stored() -> Response:
        return chat_error_reply(404, f"this route is not supported, since {STATELESS}")

    @app.post("/v1/completions", responses=REFUSED)
    async def complete(
        body: Annotated[CompletionBody, _example(prompt=TEXT)], request: Request
    ) -> Response:
        """Answer a prompt, as a chat of one user message."""
        return await answer(chat := body.chat(), TextCompletion(chat), request)
