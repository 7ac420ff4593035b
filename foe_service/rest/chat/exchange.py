"""One chat, from its request to its reply.

If the reply that is served came in the caller's API, it is relayed as it came, with `foe` added. If
not, a writer puts it in that API.
"""

import asyncio
import json
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import Any

from fastapi import Response
from fastapi.responses import StreamingResponse

from experts.chat import responses
from experts.chat.apis import MALFORMED, Api, ReplyWriter, data_of, reply_of
from experts.chat.common import without
from experts.core.chat import COMMENT, Event, Json, Text, Transcript, Update, Usage, json_bytes
from experts.core.errors import FLAGGED
from experts.core.inputs import media_in, text_of
from experts.core.types import Input, Options, Output
from experts.specs.kinds import ChatSpec
from foe_service.bundle.reply_form import PLAIN_FORM
from foe_service.core.inputs import digest
from foe_service.engine.engine import Engine
from foe_service.engine.request import Result
from foe_service.engine.route import Route
from foe_service.rest.asgi.callers import KEY_NAME
from foe_service.rest.asgi.problems import chat_error_reply
from foe_service.rest.chat.memory import Owners, RecentFailures
from foe_service.rest.chat.request import ChatRequest
from foe_service.rest.gateway import Gateway

ABSTAINED = "No answer is sure enough for `min_accuracy`."
BROKEN_OFF = "the expert broke off its answer"
CLOSING_EVENTS = 8  # at most: the finish, the usage, the end, and comments between them
STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


@dataclass
class Exchange:
    """Asks the engine, and gives the caller the answer in its own API."""

    gateway: Gateway
    engine: Engine
    request: ChatRequest
    writer: ReplyWriter
    failures: RecentFailures
    owners: Owners
    relays: str | None  # the API whose replies the caller can take as they came

    @cached_property
    def _key(self) -> bytes:
        """What tells a repeat. A new bundle or config may have mended what failed."""
        policy = self.request.policy.model_dump()
        return digest(id(self.engine), KEY_NAME.get(), self.request.body, policy)

    async def reply(self) -> Response:
        if self.failures and (message := self.failures.message_for(self._key)):
            free = {"cost": 0, "queried": [], "failed": []}
            return self._error(503, message, "no_answer", free)
        if not self.request.is_stream:
            return self._finished(await self._predict(self.request.options))
        updates: asyncio.Queue[Update | None] = asyncio.Queue()
        options = replace(self.request.options, on_update=updates.put_nowait)
        work = asyncio.create_task(self._predict(options))
        if serving := asyncio.current_task():  # it ends early if the caller hangs up
            serving.add_done_callback(lambda _: work.cancel())
        work.add_done_callback(lambda _: updates.put_nowait(None))
        # The status waits for the first event, so that a refusal or a failure can still be one.
        first = await updates.get()
        if first is None:
            return self._finished(work.result())
        live = self._relayed if first.api == self.relays else self._translated
        headers = STREAM_HEADERS | first.headers
        return StreamingResponse(
            live(_in_batches(first, updates), work), 200, headers, "text/event-stream"
        )

    async def _predict(self, options: Options) -> Result:
        item: Input = self.request.messages
        first, *others = self.request.messages
        is_plain = not others and first["role"] == "user" and not media_in(first)
        if is_plain and not self.engine.route.training["on_chats"]:
            item = text_of(item) or ""  # as the experts got it in training
        policy = self.request.policy
        result = await self.gateway.predict(
            self.engine, item, policy.policy(), policy.id, policy.conversation, options
        )
        if self.gateway.keyring.keys and self.relays == responses.NAME:
            self.owners.note(KEY_NAME.get(), result)
        return result

    async def _relayed(
        self, batches: AsyncIterator[list[Update]], work: asyncio.Task[Result]
    ) -> AsyncIterator[str]:
        """Pass the events on as they come. Those that close the reply wait for `foe`."""
        held: list[Event] = []
        async for batch in batches:
            ready: list[Event] = []
            for update in batch:
                held.append(update.event)
                is_trailing = len(held) > 1 and not _goes_on(update)
                if not (update.is_closing or is_trailing):
                    ready, held = ready + held, []
            yield _encoded(ready)
        result = work.result()
        last = result.state.attempts[-1]
        yield _encoded(_with_foe(self.request.api, held, _foe(result)))
        if not (last.output or (last.failure and last.failure.transcript)):
            yield _encoded(self.writer.fail(BROKEN_OFF, _foe(result)))

    async def _translated(
        self, batches: AsyncIterator[list[Update]], work: asyncio.Task[Result]
    ) -> AsyncIterator[str]:
        yield _encoded(self.writer.begin())
        has_text = False
        async for batch in batches:
            pieces = [piece for update in batch for piece in update.pieces]
            has_text |= any(isinstance(piece, Text) for piece in pieces)
            events = [event for piece in pieces for event in self.writer.add(piece)]
            yield _encoded(events or [Event(COMMENT, "")])  # it is alive, though it says nothing
        result = work.result()
        output = result.state.attempts[-1].output
        if output is None:
            yield _encoded(self.writer.fail(BROKEN_OFF, _foe(result)))
            return
        reply = reply_of(output)
        # A text that might have been thinking, or the start of its tag, was held back to the end.
        rest = self.writer.add(Text(reply.text)) if reply.text and not has_text else ()
        yield _encoded(chain(rest, self.writer.end(reply, _foe(result))))

    def _finished(self, result: Result) -> Response:
        """Reply to a chat of which the caller has had nothing yet."""
        output, foe = served_output(result, self.engine.route), _foe(result)
        only = result.state.only_attempt
        if output is None:
            return self._unanswered(result, foe)
        transcript = output.transcript
        headers = transcript.headers if transcript and only else {}
        is_direct = bool(result.state.terms.options and result.state.terms.options.is_direct)
        needs_mending = output.message and not is_direct and reply_of(output).is_mended
        if transcript and self._fits(transcript) and not needs_mending:
            return self._as_it_came(transcript, foe, headers)
        reply = reply_of(output)
        if not self.request.is_stream:
            return _json_reply(self.writer.whole(reply, foe), 200, headers)
        said = (event for part in reply.parts for event in self.writer.add(part))
        return _stream_reply(chain(self.writer.begin(), said, self.writer.end(reply, foe)), headers)

    def _unanswered(self, result: Result, foe: Json) -> Response:
        """Pass on the provider's own error if only it was asked, and else say why in ours."""
        only, options = result.state.only_attempt, result.state.terms.options
        failure = only and only.failure
        transcript = failure.transcript if failure else None
        is_direct = bool(options and options.is_direct)
        if result.cost and not (is_direct and transcript) and not result.bad_input:
            self.failures.add(self._key, result.why_unanswered)
        if failure and transcript and transcript.status >= 400:
            headers = transcript.headers
            if result.cost and not is_direct:  # we have tried again already, and paid for it
                headers = headers | {"x-should-retry": "false"}
            if transcript.api == self.relays:
                return self._as_it_came(transcript, foe, headers)
            code = "content_filter" if FLAGGED.advice in failure.summary else None
            body = self.request.api.error_body(transcript.status, str(failure), None, code)
            return _json_reply(_beside_the_error(body, foe), transcript.status, headers)
        if transcript and is_direct and self._fits(transcript):  # a 200 that was broken off
            return self._as_it_came(transcript, foe, transcript.headers)
        if result.bad_input:
            code = "content_filter" if FLAGGED.advice in result.bad_input else "bad_input"
            return self._error(400, result.bad_input, code, foe)
        return self._error(503, result.why_unanswered, "no_answer", foe)

    def _fits(self, transcript: Transcript) -> bool:
        return transcript.api == self.relays and bool(transcript.events) == self.request.is_stream

    def _as_it_came(self, transcript: Transcript, foe: Json, headers: dict[str, str]) -> Response:
        if transcript.events:
            return _stream_reply(_with_foe(self.request.api, transcript.events, foe), headers)
        try:
            body = json.loads(transcript.body)
        except (ValueError, RecursionError):  # a proxy's page, which no browser should run
            return Response(transcript.body, transcript.status, headers, "text/plain")
        if isinstance(body, dict):
            body = _beside_the_error(body, foe) if transcript.status >= 400 else body | {"foe": foe}
        return _json_reply(body, transcript.status, headers)

    def _error(self, status: int, message: str, code: str, foe: Json) -> Response:
        return chat_error_reply(self.request.api, status, message, code=code, foe=foe)


def served_output(result: Result, route: Route) -> Output | None:
    """Return the reply to serve. Where nobody answered, a refusal or a filtered text stands in."""
    state, options = result.state, result.state.terms.options
    outputs = [attempt.output for attempt in state.attempts if attempt.output]
    if options and options.is_direct:
        return outputs[-1] if outputs else None
    if result.abstained:
        return Output(text="", refusal=ABSTAINED)
    if not result.answered:
        return next((output for output in outputs if output.declined), None)
    if "chosen" in result.answer:
        return state.outputs[state.terms.calls.names.index(result.answer["chosen"])]
    return _as_the_caller_expects(result, route)


def _as_the_caller_expects(result: Result, route: Route) -> Output:
    """Return a fused answer as the reply of an expert that gave it, or else in the usual form.

    The reference's reply comes first. An expert that has a `prompt` was asked in other words than
    the caller's, so its reply is not what the caller parses.
    """
    answer, config, state = result.answer["output"], route.config, result.state
    said = {state.terms.calls.at(column).expert: o for column, o in state.outputs.items()}
    for name in sorted(said, key=lambda name: name != config.reference):
        spec, output = config.experts[name], said[name]
        has_own_words = not isinstance(spec, ChatSpec) or spec.prompt is not None
        if not has_own_words and config.plain_parser.answer_of(output) == answer:
            return output
    form = (route.bundle and route.bundle.reply_form) or PLAIN_FORM
    counts = max((o.usage for o in said.values()), key=lambda usage: usage.input_tokens or 0)
    return Output(text=form.put(answer), **counts._asdict())


def _foe(result: Result) -> Json:
    """Return the rest of the prediction, with the tokens of all its calls."""
    usages = [attempt.output.usage for attempt in result.state.attempts if attempt.output]
    tokens = {key: sum(getattr(usage, key) or 0 for usage in usages) for key in Usage._fields[1:5]}
    return without(result.to_json(), "output") | {"usage": tokens}


async def _in_batches(
    first: Update, queue: asyncio.Queue[Update | None]
) -> AsyncIterator[list[Update]]:
    """Give the updates as they come, and together those that have come together."""
    batch: list[Update | None] = [first]
    while True:
        batch += [queue.get_nowait() for _ in range(queue.qsize())]
        yield [update for update in batch if update]
        if batch[-1] is None:
            return
        batch = [await queue.get()]


def _goes_on(update: Update) -> bool:
    """Return whether an event after a closing one is more of the reply, as of another choice."""
    return update.api == "chat" and update.event.name != COMMENT


def _with_foe(api: Api, events: Sequence[Event], foe: Json) -> list[Event]:
    """Return the events, with `foe` in the last ones: those that close the reply, or its error."""
    events = list(events)
    for place in range(max(len(events) - CLOSING_EVENTS, 0), len(events)):
        with suppress(*MALFORMED):
            data = data_of(events[place]) or {}
            holder = data["error"] if isinstance(data.get("error"), dict) else api.foe_place(data)
            if holder is not None:
                holder["foe"] = foe
                events[place] = Event.of(data, events[place].name)
    return events


def _beside_the_error(body: Json, foe: Json) -> Json:
    error = body.get("error")
    return body | ({"error": error | {"foe": foe}} if isinstance(error, dict) else {"foe": foe})


def _encoded(events: Iterable[Event]) -> str:
    return "".join(event.encoded() for event in events)


def _json_reply(body: Any, status: int, headers: Mapping[str, str]) -> Response:
    return Response(json_bytes(body), status, headers, "application/json")


def _stream_reply(events: Iterable[Event], headers: dict[str, str]) -> Response:
    return Response(_encoded(events), 200, STREAM_HEADERS | headers, "text/event-stream")
