"""The routes that OpenAI's and Anthropic's clients speak to."""

import asyncio
import json
import math
import time
from contextlib import suppress
from functools import partial
from typing import Any

from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.responses import JSONResponse

from experts.chat import completions, messages, responses
from experts.chat.apis import ReplyWriter
from experts.chat.common import without
from experts.core.chat import Json, Reply
from experts.core.errors import Failure
from experts.core.meter import Size
from foe_service.core.errors import InputError
from foe_service.engine.route import Route
from foe_service.rest.asgi.callers import KEY_NAME
from foe_service.rest.asgi.problems import chat_error_reply
from foe_service.rest.chat.exchange import Exchange
from foe_service.rest.chat.memory import Owners, RecentFailures, RecentItems
from foe_service.rest.chat.request import STATELESS, ChatRequest
from foe_service.rest.gateway import Gateway

COUNT_WITHIN_S = 30
# What a text completion has, and a chat has no place for or means otherwise.
_NOT_IN_A_CHAT = ("echo", "best_of", "suffix", "logprobs", "n", "tools")


_ANY_OBJECT = {"application/json": {"schema": {"type": "object"}}}
_DOCUMENTED: dict[str, Any] = {
    "openapi_extra": {"requestBody": {"required": True, "content": _ANY_OBJECT}},
    "responses": {"4XX": {"description": "Refused, in that API's shape."}},
}


def add_chat_routes(app: FastAPI, gateway: Gateway) -> None:
    about = {"object": "model", "created": int(time.time()), "owned_by": "foe-service"}
    failures, recent, owners = RecentFailures(), RecentItems(), Owners(gateway.recorder)

    async def answer(
        chat: ChatRequest, writer: ReplyWriter | None = None, relays: bool = True
    ) -> Response:
        engine = await gateway.engine_for(chat.body["model"])
        writer = writer or chat.api.Writer(chat.body)
        api = chat.api.NAME if relays else None
        return await Exchange(gateway, engine, chat, writer, failures, owners, api).reply()

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        """List the routes and their `aliases`."""
        return {"object": "list", "data": [{"id": name} | about for name in gateway.models]}

    @app.get("/v1/models/{name:path}", include_in_schema=False)
    async def one_model(name: str) -> dict[str, Any]:
        """Confirm one such name."""
        await gateway.engine_for(name)
        return {"id": name} | about

    @app.post("/v1/chat/completions", **_DOCUMENTED)
    async def chat(request: Request) -> Response:
        """Answer in OpenAI's chat API.

        The policy goes in the field `foe`.
        """
        return await answer(ChatRequest.read(completions, await _body(request), request.headers))

    @app.post("/v1/responses", **_DOCUMENTED)
    async def respond(request: Request) -> Response:
        """Answer in OpenAI's Responses API."""
        body, key = await _body(request), KEY_NAME.get()
        items = body.get("input")
        if isinstance(items, list) and all(isinstance(item, dict) for item in items):
            body["input"] = recent.expanded(key, items)
        chat = ChatRequest.read(responses, body, request.headers)
        if gateway.keyring.keys:
            await owners.check(key, body)
        keep = None if body.get("store") is False else partial(recent.add, key)
        return await answer(chat, responses.Writer(chat.body, keep))

    @app.api_route(
        "/v1/responses/{rest:path}", methods=["GET", "POST", "DELETE"], include_in_schema=False
    )
    async def stored() -> Response:
        """Give 404, since responses are not kept."""
        return chat_error_reply(responses, 404, f"this route is not supported, since {STATELESS}")

    @app.post("/v1/messages", **_DOCUMENTED)
    async def message(request: Request) -> Response:
        """Answer in Anthropic's Messages API."""
        return await answer(ChatRequest.read(messages, await _body(request), request.headers))

    @app.post("/v1/messages/count_tokens", **_DOCUMENTED)
    async def count_tokens(request: Request) -> Response:
        """Count a request's tokens, for free.

        With no `anthropic` expert to ask, estimate them.
        """
        chat = ChatRequest.read(messages, await _body(request), request.headers)
        engine = await gateway.engine_for(chat.body["model"])
        return await _count_tokens(engine.route, chat)

    @app.post("/v1/completions", **_DOCUMENTED)
    async def complete(request: Request) -> Response:
        """Answer a prompt, as a chat of one user message."""
        chat = ChatRequest.read(completions, _as_chat(await _body(request)), request.headers)
        return await answer(chat, TextWriter(chat.body), relays=False)


async def _body(request: Request) -> Json:
    """Return the JSON object. A web page can send any other type of content across sites."""
    kind = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if not kind.endswith(("/json", "+json")):
        raise HTTPException(415, "send a JSON object, with Content-Type: application/json")
    try:
        body = json.loads(await request.body(), parse_constant=_no_number)
    except UnicodeDecodeError:
        raise InputError("the body is not text in UTF-8") from None
    except ValueError as error:
        raise InputError(f"the body is not valid JSON: {error}") from None
    if not isinstance(body, dict):
        raise InputError("the body should be a JSON object")
    return body


def _no_number(word: str) -> None:
    raise ValueError(f"{word} is no number")


async def _count_tokens(route: Route, chat: ChatRequest) -> Response:
    from experts.remote.chat.client import ChatClient

    for name in sorted(route.pool, key=lambda name: name != route.baseline):
        expert, client = route.pool[name], route.pool[name].replicas[0].expert
        if (
            expert.spec.kind == "anthropic"
            and isinstance(client, ChatClient)
            and chat.options.original
        ):
            with suppress(Failure, TimeoutError):
                async with asyncio.timeout(COUNT_WITHIN_S):
                    said = await client.count_tokens(chat.options.original)
                return Response(said.body, said.status, said.headers, "application/json")
    tokens = math.ceil(Size.of(chat.messages, chat.options).likely_tokens)
    return JSONResponse({"input_tokens": tokens, "foe": {"estimated": True}})


def _as_chat(body: Json) -> Json:
    """Return a request for a text completion as one for a chat."""
    for key in _NOT_IN_A_CHAT:
        if body.get(key) and not (key in ("n", "best_of") and body[key] == 1):
            message = f"`{key}` is not supported in a text completion; use /v1/chat/completions"
            raise InputError(message, param=key)
    prompt = body.get("prompt")
    prompt = prompt[0] if isinstance(prompt, list) and len(prompt) == 1 else prompt
    if not isinstance(prompt, str):
        message = "prompt: should be one text; for several, use /v1/predict/batch"
        raise InputError(message, param="prompt")
    return without(body, "prompt", *_NOT_IN_A_CHAT) | {
        "messages": [{"role": "user", "content": prompt}]
    }


class TextWriter(completions.Writer):
    """Writes a text completion. There is no place for a refusal but the text."""

    kinds = "text_completion", "text_completion"

    def _finish(self, reply: Reply) -> str:
        return "content_filter" if reply.refusal else reply.finish

    def _choice(self, key: str, said: Json, finish: str | None) -> Json:
        text = said.get("content") or said.get("refusal") or ""
        return {"index": 0, "text": text, "logprobs": None, "finish_reason": finish}
