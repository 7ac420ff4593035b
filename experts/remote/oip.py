"""The `oip` kind: a model behind the Open Inference Protocol v2 (KServe, Triton, MLServer).

JSON has no agreed form for FP16, and Triton refuses it there. So FP16 goes by the protocol's binary
extension: JSON, and then the tensors as raw bytes.
"""

import io
import json
import math
import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import quote

from pydantic import BaseModel, ValidationError

from experts.core.errors import Failure, Fault, SetupError
from experts.core.inputs import text_of
from experts.core.parsing.parser import OutputParser
from experts.core.types import Input, Output
from experts.remote.batches import BatchClient
from experts.remote.errors import ErrorReply, unexpected
from experts.remote.http import Endpoint, whole
from experts.specs.kinds import OipSpec
from experts.specs.urls import below

Row = Sequence[str] | Sequence[float]
MAX_FP16 = 65504
JSON_LENGTH = "Inference-Header-Content-Length"
_CODES = {
    **{"FP16": "e", "FP32": "f", "FP64": "d", "BOOL": "?"},
    **{"INT8": "b", "INT16": "h", "INT32": "i", "INT64": "q"},
    **{"UINT8": "B", "UINT16": "H", "UINT32": "I", "UINT64": "Q"},
}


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
        self._infer = Endpoint(below(url, f"{model}/infer"), key, spec.headers)
        self._ready = Endpoint(below(url, f"{model}/ready"), key, spec.headers)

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
            raise unexpected(said, self._infer.secrets, "an inference response") from None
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


def pack(request: dict[str, Any]) -> tuple[bytes, dict[str, str]]:
    """The body and headers for a request with one input of numbers."""
    tensor = dict(request["inputs"][0])
    data = tensor.pop("data")
    raw = struct.pack(f"<{len(data)}{_CODES[tensor['datatype']]}", *data)
    tensor["parameters"] = {"binary_data_size": len(raw)}
    head = json.dumps(request | {"inputs": [tensor], "parameters": {"binary_data_output": True}})
    headers = {"Content-Type": "application/octet-stream", JSON_LENGTH: str(len(head))}
    return head.encode() + raw, headers


def unpack(body: bytes, headers: Mapping[str, str]) -> Any:
    """A reply as it would be in JSON alone."""
    stream = io.BytesIO(body)
    reply = json.loads(stream.read(int(headers.get(JSON_LENGTH, len(body)))))
    for tensor in reply["outputs"] if JSON_LENGTH in headers else ():
        if "data" not in tensor:
            raw = stream.read(tensor["parameters"]["binary_data_size"])
            tensor["data"] = list(_values(raw, tensor["datatype"]))
    return reply


def _values(raw: bytes, datatype: str) -> Iterator[Any]:
    if datatype != "BYTES":
        yield from (value for (value,) in struct.iter_unpack(f"<{_CODES[datatype]}", raw))
        return
    stream = io.BytesIO(raw)
    while length := stream.read(4):
        yield stream.read(int.from_bytes(length, "little")).decode()
