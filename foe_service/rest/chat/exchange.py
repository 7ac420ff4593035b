"""One chat from its request to its reply, whichever of OpenAI's routes it came by."""

import asyncio
import json
from collections.abc import AsyncIterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain

from fastapi import Response
from fastapi.responses import StreamingResponse

from experts.core.errors import FLAGGED
from experts.core.inputs import media_in, text_of
from experts.core.parsing.thinking import Thinking
from experts.core.types import Input, Options
from foe_service.core.inputs import digest
from foe_service.engine.engine import Engine
from foe_service.engine.request import Caller
from foe_service.rest.asgi.problems import chat_error, chat_error_reply
from foe_service.rest.chat.answer import Answer, Writer
from foe_service.rest.chat.repeats import RecentFailures
from foe_service.rest.chat.schema import ChatBody


@dataclass
class Exchange:
    """Asks the engine, and has the writer put the answer in the route's form."""

    engine: Engine
    body: ChatBody
    writer: Writer
    caller: Caller
    authorization: str | None
    failures: RecentFailures

    @cached_property
    def _key(self) -> bytes:
        """A new bundle or config may have mended what failed."""
        return digest(id(self.engine), self.authorization, self.body.model_dump())

    async def reply(self) -> Response:
        if self.failures and (message := self.failures.message_for(self._key)):
            free = {"cost": 0, "queried": [], "failed": []}
            return chat_error_reply(503, message, code="no_answer", foe=free)
        if self.body.stream:
            return await self._stream()
        if not (answer := await self._answer(self.body.options())).exists:
            return self._unanswered(answer)
        return Response(json.dumps(self.writer.whole(answer)), media_type="application/json")

    async def _answer(self, options: Options) -> Answer:
        item: Input = self.body.messages
        first, *others = self.body.messages
        is_plain = not others and first["role"] == "user" and not media_in(first)
        if is_plain and not self.engine.route.training["on_chats"]:
            item = text_of(item) or ""  # as the experts got it in training
        foe = self.body.foe
        return Answer(await self.engine.predict(item, foe.policy(), foe.id, options, self.caller))

    async def _stream(self) -> Response:
        pieces: asyncio.Queue[str | None] = asyncio.Queue()
        live = self.engine.config.settings.takes_any_text
        options = replace(self.body.options(), on_text=pieces.put_nowait if live else None)
        work = asyncio.create_task(self._answer(options))
        if serving := asyncio.current_task():  # it ends early if the caller hangs up
            serving.add_done_callback(lambda _: work.cancel())
        work.add_done_callback(lambda _: pieces.put_nowait(None))

        # The status waits for the first text, so that a refusal or a failure can still be one.
        first = await pieces.get()
        if first is None and not work.result().exists:
            return self._unanswered(work.result())

        async def events(piece: str | None) -> AsyncIterator[str]:
            writer = self.writer
            yield "".join(writer.begin())
            while piece is not None:
                if isinstance(piece, Thinking):
                    yield "".join(writer.think({"reasoning_content": piece}))
                else:
                    yield "".join(writer.say(piece))
                piece = await pieces.get()
            if not (answer := work.result()).exists:
                error = chat_error(503, "the expert broke off its answer", foe=answer.foe)
                yield "".join(writer.fail(error["error"]))
                return
            thought = writer.think(answer.thinking) if first is None and answer.thinking else ()
            said = writer.say(answer.content) if first is None and answer.content else ()
            yield "".join(chain(thought, said, writer.end(answer)))

        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        return StreamingResponse(events(first), headers=headers, media_type="text/event-stream")

    def _unanswered(self, answer: Answer) -> Response:
        if cause := answer.result.bad_input:
            code = "content_filter" if FLAGGED.advice in cause else "bad_input"
            return chat_error_reply(400, cause, code=code, foe=answer.foe)
        if answer.result.cost:
            self.failures.add(self._key, answer.result.why_unanswered)
        return chat_error_reply(503, answer.result.why_unanswered, code="no_answer", foe=answer.foe)
