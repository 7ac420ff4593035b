"""An expert of any kind that a `foe worker` hosts."""

import json
import math
from collections.abc import Sequence
from urllib.parse import urlencode, urlsplit

from experts.core.errors import Failure, Fault, SetupError
from experts.core.expert import Expert, Outcome, Ticket
from experts.core.types import REQUEST_ID, Input, Options
from experts.remote.errors import ErrorReply, unexpected
from experts.remote.http import Endpoint
from experts.remote.keys import keys_in
from experts.remote.wire import PATIENCE_HEADER, read_reply, write_call
from experts.specs.urls import below

KEY_VARIABLE = "FOE_WORKER_KEY"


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
            raise unexpected(body, self._endpoint.key, "a worker's", "worker")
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
