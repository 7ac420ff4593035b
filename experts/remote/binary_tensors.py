"""The Open Inference Protocol's binary extension: JSON, and then the tensors as raw bytes.

JSON has no agreed form for FP16, and Triton refuses it there, in inputs and outputs alike.
"""

import io
import json
import struct
from collections.abc import Iterator, Mapping
from typing import Any

MAX_FP16 = 65504
JSON_LENGTH = "Inference-Header-Content-Length"
_CODES = {
    **{"FP16": "e", "FP32": "f", "FP64": "d", "BOOL": "?"},
    **{"INT8": "b", "INT16": "h", "INT32": "i", "INT64": "q"},
    **{"UINT8": "B", "UINT16": "H", "UINT32": "I", "UINT64": "Q"},
}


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
