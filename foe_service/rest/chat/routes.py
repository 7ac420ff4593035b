"""The routes that OpenAI's clients speak to."""

import asyncio
import json
import time
from collections.abc import AsyncIterator
from dataclasses import replace
from typing import Annotated, Any

from fastapi import Body, FastAPI, Response
from fastapi.responses import StreamingResponse

from experts.core.inputs import text_of
from experts.core.prompts import media_in
from experts.core.types import Input, Options
from foe_service.core.errors import InputError
from foe_service.core.prediction import NO_ANSWER
from foe_service.engine.engine import Engine
from foe_service.engine.request import Result
from foe_service.rest.chat.reply import Answer, Completion, event
from foe_service.rest.chat.schema import MODEL, ChatBody
from foe_service.rest.gateway import Gateway
from foe_service.rest.problems import chat_error, chat_error_reply

EXAMPLE = {"model": MODEL, "messages": [{"role": "user", "content": "A lovely, slow film."}]}
REFUSED: dict[int | str, dict[str, Any]] = {"4XX": {"description": "Refused, in OpenAI's shape."}}


def add_chat_routes(app: FastAPI, gateway: Gateway) -> None:
    model = {"id": MODEL, "object": "model", "created": int(time.time()), "owned_by": "foe-service"}

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        """The one model, `foe`."""
        return {"object": "list", "data": [model]}

    @app.get("/v1/models/{name:path}", response_model=None, include_in_schema=False)
    async def one_model(name: str) -> dict[str, Any] | Response:
        return model if name == MODEL else _no_such_model(name)

    @app.post("/v1/chat/completions", responses=REFUSED)
    async def chat(body: Annotated[ChatBody, Body(examples=[EXAMPLE])]) -> Response:
        """Answer a chat, under the policy in `foe`."""
        if body.model != MODEL:
            return _no_such_model(body.model)
        engine, options = gateway.engine, body.options()
        settings = engine.config.settings
        # Elsewhere an answer is read out of the text, so there may be none in it.
        takes_any_text = settings.kind.answer == "text" and settings.answer_pattern is None
        for name in () if takes_any_text else sorted(options.needs & options.features.keys()):
            raise InputError(
                f"`{name}` needs the task `generate`, with no `answer_pattern`", param=name
            )
        if body.stream:
            return await _stream(engine, body, options, live=takes_any_text and not body.tools)
        answer = Answer(await _predict(engine, body, options))
        if not answer.result.answered:
            return _unanswered(answer)
        return Response(json.dumps(Completion().whole(answer)), media_type="application/json")


async def _predict(engine: Engine, body: ChatBody, options: Options) -> Result:
    item: Input = body.messages
    first, *others = body.messages
    is_plain = not others and first["role"] == "user" and not media_in(first)
    if is_plain and not engine.bundle.training["on_chats"]:
        item = text_of(item) or ""  # as the experts got it in training
    return await engine.predict(item, body.foe.policy(), body.foe.id, options)


async def _stream(engine: Engine, body: ChatBody, options: Options, live: bool) -> Response:
    pieces: asyncio.Queue[str | None] = asyncio.Queue()
    options = replace(options, on_text=pieces.put_nowait if live else None)
    work = asyncio.create_task(_predict(engine, body, options))
    if serving := asyncio.current_task():  # it ends early if the caller hangs up
        serving.add_done_callback(lambda _: work.cancel())
    work.add_done_callback(lambda _: pieces.put_nowait(None))

    # The status waits for the first text, so that a refusal or a failure can still be one.
    first = await pieces.get()
    if first is None and not work.result().answered:
        return _unanswered(Answer(work.result()))

    async def events(piece: str | None) -> AsyncIterator[str]:
        completion, sent = Completion(), ""
        yield completion.chunk(role="assistant", content=None if body.tools else "")
        while piece is not None:
            yield completion.chunk(content=piece)
            sent, piece = sent + piece, await pieces.get()
        answer = Answer(work.result())
        if not answer.result.answered:
            yield event(chat_error(503, "the expert broke off its answer", foe=answer.foe))
            return
        with_usage = bool(body.stream_options and body.stream_options.include_usage)
        for chunk in completion.last_chunks(answer, sent, with_usage):
            yield chunk

    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return StreamingResponse(events(first), headers=headers, media_type="text/event-stream")


def _unanswered(answer: Answer) -> Response:
    if cause := answer.result.bad_input:
        return chat_error_reply(400, cause, code="bad_input", foe=answer.foe)
    return chat_error_reply(503, NO_ANSWER, code="no_answer", foe=answer.foe)


def _no_such_model(name: str) -> Response:
    message = f"the model {name!r} does not exist: the one model here is {MODEL!r}"
    return chat_error_reply(404, message, param="model", code="model_not_found")
