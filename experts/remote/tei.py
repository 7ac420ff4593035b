"""The `tei` kind: a classifier behind Hugging Face's text-embeddings-inference."""

import math
from collections.abc import Sequence
from dataclasses import replace

from pydantic import BaseModel, TypeAdapter, ValidationError

from experts.core.errors import Failure, Fault, SetupError
from experts.core.inputs import pair_of
from experts.core.parsing.parser import OutputParser
from experts.core.types import Input, Output
from experts.remote.batches import BatchClient
from experts.remote.errors import ErrorReply, unexpected
from experts.remote.http import Endpoint
from experts.specs.kinds import TeiSpec
from experts.specs.urls import below

TOO_LONG = (413, 422)  # either, by version


class _Score(BaseModel):
    """One label's score."""

    label: str
    score: float


_REPLY = TypeAdapter(list[list[_Score]])


class TeiClient(BatchClient[list[str]]):
    """Sends a batch of texts to /predict."""

    def __init__(self, spec: TeiSpec, url: str, key: str | None, parser: OutputParser) -> None:
        if not parser.task.has_labels and parser.task.answer != "number":
            raise SetupError(
                f"the `tei` kind gives scores, and the task `{parser.task.name}` needs text"
            )
        self._endpoint = Endpoint(below(url, "/predict"), key, spec.headers)
        self._health = Endpoint(below(url.removesuffix("/predict"), "/health"), key, spec.headers)
        self._labels = parser.labels
        self._regress = parser.task.answer == "number"
        self._sets = parser.parts

    async def is_up(self) -> bool:
        return await self._health.answers()

    def row(self, item: Input) -> list[str] | Failure:
        unfit = Failure(Fault.INPUT, "it needs text or chat messages", billed=False)
        return pair_of(item) or unfit

    async def send(self, rows: Sequence[list[str]]) -> list[Output]:
        try:
            try:
                return await self._predict(rows, truncate=False)
            except ErrorReply as refusal:
                if len(rows) > 1 or refusal.status not in TOO_LONG:
                    raise
            # The server does not say when it cuts a text, so it may do so only once it has refused.
            (output,) = await self._predict(rows, truncate=True)
            return [replace(output, input_truncated=True)]
        except ErrorReply as refusal:
            raise refusal.failure(never_ran=refusal.status == 503) from None

    async def _predict(self, texts: Sequence[list[str]], truncate: bool) -> list[Output]:
        # Each text is in a list of its own, since two bare ones would be read as one pair.
        is_raw = self._regress or self._sets is not None  # or the server takes a softmax
        body = {"inputs": list(texts), "truncate": truncate, "raw_scores": is_raw}
        reply = await self._endpoint.call(body)
        try:
            rows = _REPLY.validate_json(reply)
            if len(rows) != len(texts):
                raise Failure(
                    Fault.OUTAGE, f"the server gave {len(rows)} results for {len(texts)} inputs"
                )
            return [self._output({each.label: each.score for each in row}) for row in rows]
        except ValidationError:
            raise unexpected(reply, self._endpoint.secrets, "that of /predict") from None

    def _output(self, scores: dict[str, float]) -> Output:
        if self._regress:
            if len(scores) != 1:
                raise SetupError(f"`regress` needs one score, and the model gives {len(scores)}")
            return Output(value=next(iter(scores.values())))
        if self._sets:
            sigmoids = {label: (1 + math.tanh(logit / 2)) / 2 for label, logit in scores.items()}
            return Output(**self._sets.prepare({"probs": sigmoids}))
        if len(scores) == 1:  # one logit, through a sigmoid
            ((label, p),) = scores.items()
            return Output(probs={label: p, self._labels.opposite(label): 1 - p})
        return Output(probs=scores)
