"""Asking an expert of any kind that a worker hosts, and the plain data that passes between them.

Outputs travel as the expert gave them. The gateway aligns them, so `label_map` applies once.
"""

import json
import math
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Annotated, Any
from urllib.parse import urlencode, urlsplit

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from experts.core.chat import Original, Transcript
from experts.core.errors import Failure, Fault, SetupError
from experts.core.expert import Expert, Outcome, Ticket
from experts.core.types import REQUEST_ID, Input, Options, Output
from experts.remote.errors import ErrorReply, unexpected
from experts.remote.http import Endpoint
from experts.specs.urls import below, keys_in

PATIENCE_HEADER = "X-Start-Within-Ms"  # how long a call may wait for its turn
KEY_VARIABLE = "FOE_WORKER_KEY"


class _Options(BaseModel):
    """The `Options` that can travel."""

    model_config = ConfigDict(extra="forbid")

    sampling: dict[str, Any] = {}
    max_output_tokens: Annotated[int, Field(ge=1)] | None = None
    features: dict[str, Any] = {}
    original: Original | None = None
    left_out: frozenset[str] = frozenset()
    is_direct: bool = False
    logprobs: bool = False


class CallBody(BaseModel):
    """What a gateway sends."""

    model_config = ConfigDict(extra="forbid")

    expert: str
    inputs: Annotated[list[Any], Field(min_length=1)]  # checked one by one, so that one fails alone
    options: _Options | None = None

    @property
    def chat_options(self) -> Options | None:
        return Options(**dict(self.options)) if self.options else None


def write_call(name: str, inputs: Sequence[Input], options: Options | None) -> dict[str, Any]:
    call: dict[str, Any] = {"expert": name, "inputs": list(inputs)}
    if options is not None:
        call["options"] = {key: getattr(options, key) for key in _Options.model_fields}
        call["options"]["original"] = options.original and vars(options.original)
        call["options"]["left_out"] = sorted(options.left_out)
    return call


class _Answered(BaseModel):
    """The result for an input that got an output."""

    output: Output
    transcript: Transcript | None = None

    @property
    def whole(self) -> Output:
        return replace(self.output, transcript=self.transcript) if self.transcript else self.output


class _Failed(BaseModel):
    """The result for one that did not."""

    error: Failure


class _Reply(BaseModel):
    """What a worker sends back."""

    fingerprint: Annotated[str, Field(pattern="^[0-9a-f]{12}$")]
    results: list[Annotated[_Answered | _Failed, Field(union_mode="left_to_right")]] = []
    error: Failure | None = None


def write_reply(fingerprint: str | None, outcome: Sequence[Outcome] | Failure) -> dict[str, Any]:
    """`outcome` is an error if the call failed as a whole."""
    if isinstance(outcome, Failure):
        return {"fingerprint": fingerprint} | _write(outcome)
    return {"fingerprint": fingerprint, "results": [_write(result) for result in outcome]}


def _write(outcome: Outcome) -> dict[str, Any]:
    if isinstance(outcome, Failure):
        return {"error": asdict(outcome)}
    transcript = {"transcript": vars(outcome.transcript)} if outcome.transcript else {}
    return {"output": outcome.to_json()} | transcript


def read_reply(data: Any, fingerprint: str | None, count: int) -> list[Outcome]:
    """Return the outcomes for `count` inputs. Raises a Failure if the whole call failed."""
    try:
        reply = _Reply.model_validate(data)
    except ValidationError:
        raise Failure(Fault.OUTAGE, "the reply is not a worker's; check `worker`") from None
    if reply.fingerprint != fingerprint:
        raise Failure(
            Fault.SETUP,
            f"the worker has other settings for it (fingerprint {reply.fingerprint}, here "
            f"{fingerprint}); start both from the same config",
        )
    if reply.error:
        raise reply.error
    if len(reply.results) != count:
        raise Failure(
            Fault.OUTAGE, f"the worker gave {len(reply.results)} results for {count} inputs"
        )
    return [r.whole if isinstance(r, _Answered) else r.error for r in reply.results]


class WorkerClient(Expert):
    """Asks one expert at one worker."""

    def __init__(self, url: str, name: str, fingerprint: str | None) -> None:
        key = next(iter(keys_in(KEY_VARIABLE, SetupError)), None)
        self._endpoint = Endpoint(below(url, "/v1/ask"), key)
        ready = urlsplit(below(url.removesuffix("/v1/ask"), "/readyz"))
        self._ready = Endpoint(ready._replace(query=urlencode({"expert": name})).geturl(), key)
        self._name = name
        self._fingerprint = fingerprint

    async def is_up(self) -> bool:
        return await self._ready.answers()

    async def ask(
        self, inputs: Sequence[Input], options: Options | None = None, ticket: Ticket | None = None
    ) -> list[Outcome]:
        headers = {"X-Request-ID": REQUEST_ID.get()} if REQUEST_ID.get() else {}
        if ticket and ticket.patience_s < math.inf:
            headers[PATIENCE_HEADER] = f"{ticket.patience_s * 1000:.0f}"
        try:
            body = await self._endpoint.call(write_call(self._name, inputs, options), headers)
        except ErrorReply as refusal:
            raise _meaning(refusal) from None
        try:
            data = json.loads(body)
        except (ValueError, RecursionError):
            data = None
        if not isinstance(data, dict) or "fingerprint" not in data:
            raise unexpected(body, self._endpoint.secrets, "a worker's", "worker")
        return read_reply(data, self._fingerprint, len(inputs))


def _meaning(refusal: ErrorReply) -> Failure:
    if refusal.status == 404:
        summary = "HTTP 404: no such expert there; check `worker`, and the worker's --expert"
        return Failure(Fault.SETUP, summary, refusal.words, billed=False)
    if refusal.status == 429:
        return Failure.not_run(refusal.summary, refusal.wait_s, refusal.words)
    # A proxy also says 503 when the worker dies in the middle of a call, but names no wait.
    not_ready = refusal.status == 503 and refusal.wait_s is not None
    return refusal.failure(KEY_VARIABLE, never_ran=not_ready)
