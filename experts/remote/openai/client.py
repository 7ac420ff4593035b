"""Asking a chat model over HTTP."""

import asyncio
import logging
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from pydantic import ValidationError

from experts.core.errors import Failure, Fault, SetupError
from experts.core.expert import Expert, Outcome, Ticket
from experts.core.parsing.parser import OutputParser
from experts.core.parsing.thinking import AnswerFilter
from experts.core.types import HINTS, Input, Options, Output
from experts.remote.errors import ErrorReply
from experts.remote.http import Endpoint, chunks, whole
from experts.remote.openai.body import body_for, may_think
from experts.remote.openai.logprobs import Lettering
from experts.remote.openai.reply import Reply
from experts.specs.kinds import OpenAISpec
from experts.specs.urls import below

log = logging.getLogger(__name__)

# The setting that mends each parameter that a model may refuse.
FIXES = {
    "max_tokens": "max_tokens_field: max_completion_tokens",
    "max_completion_tokens": "max_tokens_field: max_tokens",
    "temperature": "sampling: false",
    "logprobs": "logprobs: false",
    "top_logprobs": "logprobs: false",
}
FEW_ALTERNATIVES = 5  # the `top_logprobs` that the strictest servers allow
# OpenAI's words, with a 400, when a reasoning model reaches the cap before it has a text.
UNFINISHED = "Could not finish the message because max_tokens"


class OpenAIClient(Expert):
    """One HTTP request for each input."""

    def __init__(self, spec: OpenAISpec, url: str, key: str | None, parser: OutputParser) -> None:
        self._spec = spec
        self._key = key
        self._warn = cache(log.warning)  # each warning once
        weighs = parser.task.answer == "label"
        self._lettering = Lettering(parser, spec.label_map) if weighs else None
        self._endpoint = Endpoint(below(url, "/chat/completions"), key)
        # Without the key, a ping counts toward no limit.
        self._models = Endpoint(below(url.removesuffix("/chat/completions"), "/models"), None)

    async def is_up(self) -> bool:
        return await self._models.answers(is_health_route=False)

    async def ask(
        self, inputs: Sequence[Input], options: Options | None = None, ticket: Ticket | None = None
    ) -> list[Outcome]:
        return await asyncio.gather(*(self._ask(item, options or Options()) for item in inputs))

    async def _ask(self, item: Input, options: Options) -> Outcome:
        body = body_for(self._spec, item, options, weighs=self._lettering is not None)
        cap = options.cap(self._spec.max_output_tokens)
        try:
            reply = await self._post(body, options)
            output = reply.output(cap)
            return self._lettering.weigh(output, reply.answer_tokens) if self._lettering else output
        except Failure as error:
            return error
        except ErrorReply as refusal:
            if refusal.status == 400 and refusal.words.startswith(UNFINISHED):
                return Output(text="", output_tokens=cap, truncated=True)
            if unknown := HINTS.intersection(_named(refusal), options.sampling):
                self._warn(
                    "%s refuses a chat's `%s`, and goes without", body["model"], min(unknown)
                )
                others = {k: v for k, v in options.sampling.items() if k not in unknown}
                return await self._ask(item, replace(options, sampling=others))
            return _meaning(refusal, body, options, self._spec)
        except SetupError as error:  # no label fits
            return Failure(Fault.SETUP, str(error))
        except (ValidationError, OverflowError):
            return Failure(Fault.OUTAGE, "the reply is not a chat completion; check `url`")

    async def _post(self, body: dict[str, Any], options: Options) -> Reply:
        answer_filter = AnswerFilter(opened=self._spec.starts_thinking and may_think(body))
        reply = Reply(self._key, options.on_text, answer_filter, has_stops=bool(body.get("stop")))
        async with self._endpoint.open(body) as response:
            if response.content_type == "text/event-stream":
                await reply.read_events(chunks(response))
            else:
                reply.read_whole(await whole(response))
        # Only the config can say so: any caller can have a model write the tag.
        if reply.only_closed_thinking and not self._spec.starts_thinking:
            message = "%s wrote `</think>` alone; if it thinks so, set `starts_thinking: true`"
            self._warn(message, body["model"])
        return reply


def _named(refusal: ErrorReply) -> list[str]:
    """The settings that a refusal may be about."""
    if refusal.status not in (400, 403, 422):
        return []
    return [param] if (param := _param(refusal)) else re.findall(r"\w+", refusal.words)


def _param(refusal: ErrorReply) -> str | None:
    param = refusal.said.get("param") if isinstance(refusal.said, dict) else None
    return param if isinstance(param, str) else None


def _meaning(
    refusal: ErrorReply, body: dict[str, Any], options: Options, spec: OpenAISpec
) -> Failure:
    """A setting that the server names is the caller's fault if the caller set it, else ours."""
    error = refusal.failure()
    if error.fault is Fault.INPUT and error.certain:
        return error
    for name in filter(body.__contains__, _named(refusal)):
        if name in options.sampling or name in options.features:
            summary = f"{refusal.summary} (the model refuses this `{name}`)"
            return Failure(
                Fault.INPUT, summary, refusal.words, billed=False, certain=bool(_param(refusal))
            )
        if fix := _fix(name, spec):
            return Failure(
                Fault.SETUP,
                f"{refusal.summary} ({fix})",
                refusal.words,
                billed=False,
                certain=False,
            )
    return error


def _fix(name: str, spec: OpenAISpec) -> str | None:
    if name in spec.extra_body:
        return f"check `{name}` in its `extra_body`"
    if name == "reasoning_effort":
        return "change its `reasoning_effort`, or leave that out"
    if name == "top_logprobs" and spec.top_logprobs > FEW_ALTERNATIVES:
        return f"try `top_logprobs: {FEW_ALTERNATIVES}`, or else `logprobs: false`"
    return f"try `{FIXES[name]}`" if name in FIXES else None
