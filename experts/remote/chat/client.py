"""Asking a chat model over HTTP, in its API and its dialect."""

import asyncio
import json
import logging
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from urllib.parse import urlsplit

from experts.chat import messages, responses
from experts.chat.apis import APIS, MALFORMED, Api
from experts.chat.common import picked, without
from experts.chat.dialects import (
    DIALECTS,
    EFFORT_AS_BUDGET,
    FOR_HINTS,
    FOR_STAND_INS,
    NO_TOOLS,
    Dialect,
    dropping,
)
from experts.core.chat import Json, Original, Transcript
from experts.core.errors import Failure, Fault, SetupError
from experts.core.expert import Expert, Outcome, Ticket
from experts.core.meter import LONGEST_REPLY, USUAL_REPLY
from experts.core.parsing.parser import OutputParser
from experts.core.parsing.thinking import AnswerFilter
from experts.core.types import HINTS, Input, Options, Output
from experts.remote.chat.body import body_for, cap_in, may_think, with_cap
from experts.remote.chat.logprobs import LabelWeigher
from experts.remote.chat.reply import Incoming, relayed
from experts.remote.errors import ErrorReply
from experts.remote.http import Endpoint
from experts.specs.kinds import ChatSpec, OpenAISpec
from experts.specs.urls import below

log = logging.getLogger(__name__)

# The setting that mends each parameter of the config's that a model may refuse.
FIXES = {
    "temperature": "leave its `temperature` out, or try `sampling: false`",
    "reasoning_effort": "change its `reasoning_effort`, or leave that out",
    "logprobs": "try `logprobs: false`",
    "top_logprobs": "try `top_logprobs: 5` or fewer, or else try `logprobs: false`",
    "max_tokens": "check its `max_output_tokens`",
    "max_completion_tokens": "check its `max_output_tokens`",
    "max_output_tokens": "check its `max_output_tokens`",
}
ABOUT_THE_BODY = (400, 403, 422)
# OpenAI's words, with a 400, when a reasoning model reaches the cap before it has a text.
UNFINISHED = "Could not finish the message because max_tokens"
_CAP_TOO_LARGE = re.compile(
    r"max_(completion_|output_)?tokens.{0,80}(too large|> \d+|exceed|at most|less than or equal)"
)
_MOST_ALLOWED = re.compile(r"(?:at most|>|equal to) `?(\d{3,})`?(?! *[-)\d])")
_NO_LOGPROBS = Dialect("logprobs", lambda body: without(body, "logprobs", "top_logprobs"))
_NO_STREAM_USAGE = dropping("stream_options", words="stream_options|include_usage")


class ChatClient(Expert):
    """One HTTP request for each input, and another for each free refusal that can be mended."""

    def __init__(self, spec: ChatSpec, url: str, key: str | None, parser: OutputParser) -> None:
        self._spec, self._api = spec, APIS[spec.api]
        self._warn = cache(log.warning)  # each warning once
        weighs = parser.task.answer == "label"
        self._weigher = LabelWeigher(parser, spec.label_map) if weighs else None
        root, headers = _root_of(url, self._api), spec.headers
        if self._api is messages and key:
            headers = {"x-api-key": key} | headers
            key = None
        self._endpoints = {n: Endpoint(below(root, a.PATH), key, headers) for n, a in APIS.items()}
        self._counter = Endpoint(below(root, "/messages/count_tokens"), key, headers)
        self._models = Endpoint(below(root, "/models"), None)  # so a ping counts toward no limit
        # What its refusals have taught.
        self._dialects: list[Dialect] = []
        self._tools_need_responses = False
        self._longest_reply: int | None = None

    async def is_up(self) -> bool:
        return await self._models.answers(is_health_route=False)

    async def ask(
        self, inputs: Sequence[Input], options: Options | None = None, ticket: Ticket | None = None
    ) -> list[Outcome]:
        options, ticket = options or Options(), ticket or Ticket()
        if len(inputs) == 1:
            return [await self._ask(inputs[0], options, ticket)]
        return await asyncio.gather(*(self._ask(item, options, ticket) for item in inputs))

    async def count_tokens(self, original: Original) -> Transcript:
        """Ask Anthropic's free route for the size of a request."""
        body = messages.without_foreign(original.body) | {"model": self._spec.model}
        try:
            said = await self._counter.call(body, _headers_for(messages, original))
        except ErrorReply as refusal:
            return _transcript_of(refusal, messages)
        return Transcript(messages.NAME, 200, {}, said.decode(errors="replace"))

    async def _ask(self, item: Input, options: Options, ticket: Ticket) -> Outcome:
        may_switch = "tools" in options.features and self._has_responses(options)
        try:
            if not (may_switch and self._tools_need_responses):
                try:
                    return await self._until_taken(self._api, item, options, ticket)
                except Failure as failure:  # GPT-5.6 thinks beside tools only on that route
                    if failure.billed or not may_switch or "/v1/responses" not in str(failure):
                        raise
            output = await self._until_taken(responses, item, options, ticket)
            self._tools_need_responses = True
            return output
        except Failure as failure:
            return failure
        except SetupError as error:  # no label fits
            return Failure(Fault.SETUP, str(error))

    async def _until_taken(self, api: Api, item: Input, options: Options, ticket: Ticket) -> Output:
        """Send the request, saying it another way for as long as a refusal calls for one."""
        spec = self._spec.as_written if options.is_direct else self._spec
        body = self._body(spec, api, item, options)
        untried, used = self._dialects_for(spec, api, options), []
        for known in filter(untried.__contains__, self._dialects):
            body = known.rewrite(body)
        longest = None
        while True:
            try:
                output = await self._post(api, body, options, ticket)
                break
            except ErrorReply as refusal:
                words = f"{refusal.words} {_param(refusal) or ''}"
                words = words if refusal.status in ABOUT_THE_BODY else ""
                if words.startswith(UNFINISHED) and not options.is_direct:
                    return Output(text="", output_tokens=cap_in(api, body), truncated=True)
                if dialect := next((each for each in untried if each.mends(words, body)), None):
                    untried.remove(dialect)
                    used.append(dialect)
                    body = dialect.rewrite(body)
                    if dialect.hint:  # the settings that gave way to it come back
                        options = replace(options, sampling=without(options.sampling, dialect.hint))
                        own = self._body(spec, api, item, options)
                        body = picked(own, ["temperature", "logprobs", "top_logprobs"]) | body
                elif lowered := _under_its_own_cap(api, body, options, words):
                    body, longest = lowered
                else:
                    raise _failure_of(refusal, api, body, options, spec) from None
        # Only now, since a refusal's words may quote what a caller chose.
        self._dialects += [d for d in used if d.is_remembered and d not in self._dialects]
        self._longest_reply = longest or self._longest_reply
        return output

    def _body(self, spec: ChatSpec, api: Api, item: Input, options: Options) -> Json:
        try:
            body = body_for(spec, api, item, options, weighs=self._weigher is not None)
        except MALFORMED:
            raise Failure(Fault.INPUT, "the chat cannot be put in its API", billed=False) from None
        cap = min(filter(None, [spec.max_output_tokens, options.max_output_tokens]), default=None)
        if cap is None and api is messages:  # that API needs one
            cap = LONGEST_REPLY
        if cap and self._longest_reply and not _is_callers_own(api, cap, options):
            cap = min(cap, self._longest_reply)
        key = spec.max_tokens_field if isinstance(spec, OpenAISpec) and api.NAME == "chat" else None
        return body if cap is None else with_cap(api, body, cap, key)

    async def _post(self, api: Api, body: Json, options: Options, ticket: Ticket) -> Output:
        endpoint = self._endpoints[api.NAME]
        answer_filter = AnswerFilter(opened=self._spec.starts_thinking and may_think(body))
        has_stops = bool(options.sampling.get("stop") or body.get("stop"))
        incoming = Incoming(api, options, ticket, endpoint.secrets, answer_filter, has_stops)
        async with endpoint.open(body, _headers_for(api, options.original)) as response:
            output = await incoming.read(response, cap_in(api, body))
        # Only the config can say so: any caller can have a model write the tag.
        if incoming.only_closed_thinking and not self._spec.starts_thinking:
            message = "%s wrote `</think>` alone; if it thinks so, set `starts_thinking: true`"
            self._warn(message, self._spec.model)
        return self._weigher.weigh(output, incoming.tokens) if self._weigher else output

    def _dialects_for(self, spec: ChatSpec, api: Api, options: Options) -> list[Dialect]:
        """Return the rewrites that may be tried. The caller's own model gets the fewest."""
        dialects = [*DIALECTS[api.NAME], _NO_STREAM_USAGE]
        if options.logprobs and getattr(spec, "logprobs", None) is None:
            dialects.append(_NO_LOGPROBS)
        if spec.reasoning_effort:
            dialects.append(EFFORT_AS_BUDGET)
        if not _is_untouched(api, options):
            dialects += FOR_STAND_INS
            dialects += [d for hint in HINTS & options.sampling.keys() for d in FOR_HINTS[hint]]
        return dialects

    def _has_responses(self, options: Options) -> bool:
        """Return whether this chat could go to the same provider's Responses route instead."""
        there = self._spec.model_copy(update={"api": responses.NAME})
        return self._api.NAME == "chat" and there.cannot_say(options) is None


def _under_its_own_cap(
    api: Api, body: Json, options: Options, words: str
) -> tuple[Json, int | None] | None:
    """Mend a cap that is refused for being more than the model can write. None if it is not.

    Returns the body, and the most that the model ever writes if the refusal says that.
    """
    cap = cap_in(api, body)
    if cap is None or not _CAP_TOO_LARGE.search(words) or _is_callers_own(api, cap, options):
        return None
    key = next(key for key in api.CAP_KEYS if body.get(key))
    most = _MOST_ALLOWED.search(words)
    if most and int(most[1]) < cap and "context" not in words:
        return with_cap(api, body, int(most[1]), key), int(most[1])
    if api is not messages:  # what is left of its context is less than the cap, so it needs none
        return without(body, *api.CAP_KEYS), None
    return (with_cap(api, body, cap // 2, key), None) if cap > USUAL_REPLY else None


def _root_of(url: str, api: Api) -> str:
    """Return the address below which the API's routes are. Anthropic's is given without /v1."""
    parts = urlsplit(url)
    path = parts.path.rstrip("/").removesuffix(api.PATH)
    if api is messages and not path.endswith("/v1"):
        path += "/v1"
    return parts._replace(path=path).geturl()


def _headers_for(api: Api, original: Original | None) -> dict[str, str]:
    own = {"anthropic-version": messages.VERSION} if api is messages else {}
    return own | (original.headers if original and original.api == api.NAME else {})


def _is_untouched(api: Api, options: Options) -> bool:
    """Return whether the caller's request goes to the very model that it was written for."""
    return options.is_direct and options.original is not None and options.original.api == api.NAME


def _is_callers_own(api: Api, cap: int | None, options: Options) -> bool:
    original = options.original
    return bool(original and _is_untouched(api, options) and cap == cap_in(api, original.body))


def _param(refusal: ErrorReply) -> str | None:
    param = refusal.said.get("param") if isinstance(refusal.said, dict) else None
    return param if isinstance(param, str) else None


def _transcript_of(refusal: ErrorReply, api: Api) -> Transcript:
    text = refusal.text
    if refusal.status == 401:  # these replies quote parts of the key
        message = "the provider refused the gateway's own key for it; your key is in order"
        text = json.dumps(api.error_body(401, message, None, "invalid_api_key"))
    return Transcript(api.NAME, refusal.status, relayed(refusal.headers), text)


def _failure_of(
    refusal: ErrorReply, api: Api, body: Json, options: Options, spec: ChatSpec
) -> Failure:
    failure = refusal.failure()
    if "tools" in body and 400 <= refusal.status <= 500 and NO_TOOLS.search(refusal.words):
        summary = f"{refusal.summary} (the model takes no tools)"
        failure = Failure(Fault.INPUT, summary, refusal.words, billed=False, refuses_tools=True)
    elif refusal.status in ABOUT_THE_BODY and failure.counts_against_expert:
        failure = _of_a_setting(refusal, body, options, spec) or failure
    if options.original:
        failure.transcript = _transcript_of(refusal, api)
    return failure


def _of_a_setting(
    refusal: ErrorReply, body: Json, options: Options, spec: ChatSpec
) -> Failure | None:
    """Blame a setting that the server names: on the caller if the caller set it, else on us."""
    param = _param(refusal)
    named = [param] if param else re.findall(r"\w+", refusal.words)
    theirs = options.sampling.keys() | options.features.keys()
    if options.original:
        theirs |= options.original.body.keys() - {"model", "messages", "input"}
    failure = partial(Failure, detail=refusal.words, billed=False)
    for name in filter(body.__contains__, named):
        if name in theirs:
            summary = f"{refusal.summary} (the model refuses this `{name}`)"
            return failure(Fault.INPUT, summary, certain=bool(param))
        fix = f"check `{name}` in its `extra_body`" if name in spec.extra_body else FIXES.get(name)
        if fix:
            return failure(Fault.SETUP, f"{refusal.summary} ({fix})", certain=False)
    return None
