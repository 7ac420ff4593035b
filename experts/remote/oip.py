"""The `oip` kind: a model behind the Open Inference Protocol v2 (KServe, Triton, MLServer)."""

import math
import struct
from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import quote

from pydantic import BaseModel, ValidationError

from experts.core.errors import Failure, Fault, SetupError
from experts.core.inputs import text_of
from experts.core.parsing.parser import OutputParser
from experts.core.types import Input, Output
from experts.remote.batches import BatchClient
from experts.remote.binary_tensors import MAX_FP16, pack, unpack
from experts.remote.errors import ErrorReply, unexpected
from experts.remote.http import Endpoint, whole
from experts.specs.remote import OipSpec
from experts.specs.urls import below

Row = Sequence[str] | Sequence[float]


class _Tensor(BaseModel):
    """One output of a model."""

    name: str
    shape: list[int]
    data: list[Any]


class _Reply(BaseModel):
    """An inference response."""

    outputs: list[_Tensor]


class OipClient(BatchClient[Row]):
    """Sends a batch as one tensor, and reads one tensor back."""

    def __init__(self, spec: OipSpec, url: str, key: str | None, parser: OutputParser) -> None:
        if (spec.classes and not parser.labels.names) or (
            spec.output == "value" and parser.task.answer != "number"
        ):
            raise SetupError(f"`output: {spec.output}` does not suit the task `{parser.task.name}`")
        for label in spec.classes:
            parser.labels.match(label)
        self._spec = spec
        self._sets = parser.parts
        model = f"/v2/models/{quote(spec.model, safe='')}"
        if spec.model_version is not None:
            model += f"/versions/{quote(spec.model_version, safe='')}"
        self._infer = Endpoint(below(url, f"{model}/infer"), key)
        self._ready = Endpoint(below(url, f"{model}/ready"), key)

    async def is_up(self) -> bool:
        return await self._ready.answers()

    def row(self, item: Input) -> Row | Failure:
        text, datatype = text_of(item), self._spec.datatype
        if text is not None and datatype in (None, "BYTES"):
            return [text]
        if text is not None or not isinstance(item, list) or datatype == "BYTES":
            wanted = {None: "text or numbers", "BYTES": "text"}.get(datatype, "numbers")
            return Failure(Fault.INPUT, f"it needs {wanted}", billed=False)
        numbers: list[Any] = item
        if datatype == "FP16" and max(map(abs, numbers)) > MAX_FP16:
            return Failure(Fault.INPUT, "a number is too large for FP16", billed=False)
        if datatype is None or "INT" not in datatype:
            return numbers
        if any(number % 1 for number in numbers):
            return Failure(Fault.INPUT, "it needs whole numbers", billed=False)
        return [int(number) for number in numbers]

    async def send(self, rows: Sequence[Row]) -> list[Output]:
        body: dict[str, Any] = {"inputs": [self._tensor(rows)]}
        if self._spec.output_name is not None:  # some servers compute it only if it is asked for
            body["outputs"] = [{"name": self._spec.output_name}]
        sent, headers = pack(body) if self._spec.datatype == "FP16" else (body, {})
        try:
            async with self._infer.open(sent, headers) as response:
                said = await whole(response)
            reply = _Reply.model_validate(unpack(said, response.headers))
        except ErrorReply as refusal:
            raise await self._meaning(refusal) from None
        except (ValueError, LookupError, TypeError, RecursionError, struct.error):
            raise unexpected(said, self._infer.key, "an inference response") from None
        try:
            return [self._output(row) for row in _split(self._chosen(reply), len(rows))]
        except (ValidationError, TypeError, OverflowError):
            summary = f"the reply does not hold what `output: {self._spec.output}` says"
            raise Failure(Fault.SETUP, summary, certain=False) from None

    def _tensor(self, rows: Sequence[Row]) -> dict[str, Any]:
        spec, size, is_text = self._spec, len(rows[0]), isinstance(rows[0][0], str)
        shape = [size] if spec.input_shape is None else spec.input_shape
        if any(len(row) != math.prod(shape) or isinstance(row[0], str) != is_text for row in rows):
            raise Failure(Fault.INPUT, "the input does not fit `input_shape`", billed=False)
        return {
            "name": spec.input_name,
            "shape": [len(rows), *shape],
            "datatype": spec.datatype or ("BYTES" if is_text else "FP32"),
            "data": [value for row in rows for value in row],
        }

    async def _meaning(self, refusal: ErrorReply) -> Failure:
        """Some servers say 400 for a model that is not loaded, which is no fault of the input."""
        if refusal.status == 400:
            try:
                await self._ready.call()
            except (ErrorReply, Failure):
                summary = "HTTP 400: the model is not ready; check `model` and `model_version`"
                return Failure(Fault.OUTAGE, summary, refusal.words, billed=False, retry=True)
        return refusal.failure(never_ran=refusal.status == 503)

    def _chosen(self, reply: _Reply) -> _Tensor:
        tensors = [t for t in reply.outputs if self._spec.output_name in (None, t.name)]
        if len(tensors) != 1:
            names = ", ".join(tensor.name for tensor in reply.outputs)[:300]
            raise Failure(Fault.SETUP, "`output_name` should name one of the outputs", names)
        return tensors[0]

    def _output(self, row: list[Any]) -> Output:
        kind, classes = self._spec.output, self._spec.classes
        if kind in ("label", "value"):
            if len(row) != 1:
                raise SetupError(f"`output: {kind}` needs one entry an input, not {len(row)}")
            return Output(label=row[0]) if kind == "label" else Output(value=row[0])
        if len(row) == 1 and len(classes) == 2 and not self._sets:  # it scores the second class
            row = [0, row[0]] if kind == "logits" else [1 - row[0], row[0]]
        if len(row) != len(classes):
            raise SetupError(f"the model gives {len(row)} scores for {len(classes)} `classes`")
        if self._sets:  # each label has a probability of its own
            probs = [_softmax([0, logit])[1] for logit in row] if kind == "logits" else row
            return Output(**self._sets.prepare({"probs": dict(zip(classes, probs, strict=True))}))
        probs = _softmax(row) if kind == "logits" else row
        return Output(probs=dict(zip(classes, probs, strict=True)))


def _split(tensor: _Tensor, count: int) -> list[list[Any]]:
    """A row for each input. The data is row-major, and flat or nested."""
    flat = list(_flat(tensor.data))
    width, rest = divmod(len(flat), count)
    # A model without a batch axis can answer one input only.
    if rest or not width or (count > 1 and tensor.shape[:1] != [count]):
        raise Failure(Fault.OUTAGE, f"the output's shape does not fit {count} inputs")
    return [flat[start : start + width] for start in range(0, len(flat), width)]


def _flat(data: list[Any]) -> Iterator[Any]:
    for entry in data:
        yield from _flat(entry) if isinstance(entry, list) else [entry]


def _softmax(logits: Sequence[float]) -> list[float]:
    top = max(logits)
    weights = [math.exp(logit - top) for logit in logits]
    total = sum(weights)
    return [round(weight / total, 6) for weight in weights]
