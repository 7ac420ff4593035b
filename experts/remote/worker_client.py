"""An expert of any kind that a `foe worker` hosts."""

import json
from collections.abc import Sequence

from experts.core.types import (
    REQUEST_ID,
    Expert,
    ExpertError,
    Input,
    Options,
    OutageError,
    Output,
    SetupError,
)
from experts.remote.errors import Refusal
from experts.remote.http import Endpoint
from experts.remote.keys import keys_in
from experts.remote.wire import read_reply, write_call
from experts.specs.urls import below

KEY_VARIABLE = "FOE_WORKER_KEY"


class WorkerClient(Expert):
    """Asks one expert at one worker."""

    def __init__(self, url: str, name: str, fingerprint: str | None) -> None:
        key = next(iter(keys_in(KEY_VARIABLE, SetupError)), None)
        self._endpoint = Endpoint(below(url, "/v1/ask"), key)
        self._name = name
        self._fingerprint = fingerprint

    async def ask(
        self, inputs: Sequence[Input], options: Options | None = None
    ) -> list[Output | ExpertError]:
        call, request_id = write_call(self._name, inputs, options), REQUEST_ID.get()
        try:
            body = await self._endpoint.call(
                call, {"X-Request-ID": request_id} if request_id else {}
            )
        except Refusal as refusal:
            raise _meaning(refusal) from None
        try:
            data = json.loads(body)
        except (ValueError, RecursionError):
            data = None
        return read_reply(data, self._fingerprint, len(inputs))


def _meaning(refusal: Refusal) -> ExpertError:
    if refusal.status == 404:
        summary = "HTTP 404: no such expert there; check `worker`, and the worker's --expert"
        return OutageError(summary, unread=True, detail=refusal.words)
    # A proxy also says 503 when the worker dies in the middle of a call, but names no wait.
    not_ready = refusal.status == 503 and refusal.wait_s is not None
    return refusal.error(KEY_VARIABLE, unread=not_ready)
