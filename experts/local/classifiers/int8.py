"""A classifier whose linear layers multiply in 8 bits, run on the CPU by ONNX Runtime.

Weights have a scale for each output and activations one for each token, as in the vector-wise
quantization of LLM.int8() (Dettmers et al., 2022). ONNX Runtime's own `quantize_dynamic` has one
scale for a whole batch, which would make an answer depend on the inputs beside it.
"""

import io
import warnings
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import torch

from experts.core.errors import SetupError
from experts.local.devices import in_turn

Tensors = dict[str, torch.Tensor]

_LARGEST_ACTIVATION = 127
_LARGEST_WEIGHT = 63  # a CPU without VNNI adds two products in 16 bits, and more would overflow


def require_onnx() -> None:
    if not (find_spec("onnx") and find_spec("onnxruntime")):
        raise SetupError("`precision: int8` needs foe-service installed with its extra, `[onnx]`")


def quantize(model: Any, sample: Tensors) -> Callable[[Tensors], torch.Tensor]:
    """From a batch to its logits. `sample` is a batch of one, and `model` is changed."""
    import onnxruntime

    # The head stays in float32: it is little work, and its errors go straight into the answer.
    for name, layer in list(model.base_model.named_modules()):
        if type(layer) is torch.nn.Linear:
            model.base_model.set_submodule(name, _Int8Linear(layer))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # when its turn is over
    options.log_severity_level = 4  # failures are raised as well
    graph = _export(model, sample)
    session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
    names, run = [each.name for each in session.get_inputs()], in_turn(session.run)
    return lambda batch: torch.from_numpy(run(None, {n: batch[n].numpy() for n in names})[0])


def _export(model: Any, sample: Tensors) -> bytes:
    """By tracing, which needs no further package and a fraction of `torch.export`'s time."""
    batch = {name: torch.cat([tensor, tensor]) for name, tensor in sample.items()}
    if "attention_mask" in batch:
        batch["attention_mask"][0, -1] = 0  # a trace without padding may leave the mask out
    axes = {n: {0: "batch"} | ({1: "tokens"} if t.ndim == 2 else {}) for n, t in batch.items()}
    file: Any = io.BytesIO()
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.onnx.export(
            _Positional(model, list(batch)).eval(),
            tuple(batch.values()),
            file,
            input_names=list(batch),
            dynamic_axes=axes,
            opset_version=17,
            dynamo=False,
        )
    return file.getvalue()


class _Positional(torch.nn.Module):
    """A model that takes its tensors by position, as tracing needs."""

    def __init__(self, model: Any, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *tensors: torch.Tensor) -> torch.Tensor:
        return self.model(**dict(zip(self.names, tensors, strict=True))).logits


def _scale(rows: torch.Tensor, largest: int) -> torch.Tensor:
    return rows.abs().amax(-1, keepdim=True).clamp(min=1e-12) / largest


class _Int8Linear(torch.nn.Module):
    """A linear layer with its weights in eight bits."""

    def __init__(self, layer: torch.nn.Linear) -> None:
        super().__init__()
        weight = layer.weight.detach()
        scale = _scale(weight, _LARGEST_WEIGHT)
        self.weight = torch.nn.Buffer((weight / scale).round().to(torch.int8).T.contiguous())
        self.scale = torch.nn.Buffer(scale.flatten())
        self.bias = layer.bias

    def forward(self, states: torch.Tensor) -> torch.Tensor:
        scale = _scale(states, _LARGEST_ACTIVATION)
        product = _RoundedProduct.apply(states / scale, self.weight, self.scale) * scale
        return product if self.bias is None else product + self.bias


class _RoundedProduct(torch.autograd.Function):
    """`forward` is for the trace. `symbolic` is the same in ONNX Runtime's operators."""

    @staticmethod
    def forward(_: Any, states: Any, weight: Any, scale: Any) -> Any:
        return states.round() @ weight.float() * scale

    @staticmethod
    def symbolic(graph: Any, states: Any, weight: Any, scale: Any) -> Any:
        one = graph.op("Constant", value_t=torch.tensor(1.0))
        zero = graph.op("Constant", value_t=torch.tensor(128, dtype=torch.uint8))
        rounded = graph.op("QuantizeLinear", states, one, zero)
        product = graph.op("com.microsoft::MatMulIntegerToFloat", rounded, weight, one, scale, zero)
        shape = [None] * states.type().dim()
        return product.setType(states.type().with_sizes(shape))
