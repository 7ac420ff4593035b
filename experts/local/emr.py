"""An expert of a pack, as a transformers model whose weights are rebuilt whenever they are read.

The shared tensors are held once in a process, and nothing writes to them. A rebuilt weight belongs
to the call that read it and is freed with it, so experts can run side by side without a lock.
"""

import threading
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
import transformers
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.utils.parametrize import register_parametrization

from experts.local.merge_files import MASKS, OWN, SharedFiles, files_shared_by, read_marker

Tensors = dict[str, Tensor]


class _Shared:
    """The tensors that all experts of a pack read."""

    def __init__(self, files: SharedFiles, device: torch.device, dtype: torch.dtype) -> None:
        self.base, self.unified = (
            {name: tensor.to(device, dtype) for name, tensor in load_file(path).items()}
            for path in files
        )


_IN_USE: WeakValueDictionary[object, _Shared] = WeakValueDictionary()
_OPENING = threading.Lock()


def _open(expert: Path, device: torch.device, dtype: torch.dtype) -> _Shared:
    files = files_shared_by(expert)
    for path in files:
        if not path.is_file():
            raise ValueError(f"it needs {path}; keep it in the folder that `foe merge` wrote")
    key = (files, torch.empty(0, device=device).device, dtype)  # `cuda` is `cuda:0`
    with _OPENING:
        return _IN_USE.get(key) or _IN_USE.setdefault(key, _Shared(files, device, dtype))


class _Rebuilt(nn.Module):
    """A parametrization that rebuilds an expert's weight from the base's tensor."""

    def __init__(self, shared: _Shared, name: str, bits: Tensor, factors: Tensor) -> None:
        super().__init__()
        self.shared, self.name, self.bits, self.factors = shared, name, bits, factors

    def forward(self, base: Tensor) -> Tensor:
        return rebuild(base, self.shared.unified[self.name], self.bits, self.factors)

    def rows(self, ids: Tensor) -> Tensor:
        whole = (self.shared.base[self.name], self.shared.unified[self.name], self.bits)
        base, unified, bits = (nn.functional.embedding(ids, tensor) for tensor in whole)
        return rebuild(base, unified, bits, self.factors)


class _Rows(nn.Embedding):
    """Rebuilds only the rows that are looked up."""

    parametrizations: Any

    def forward(self, input: Tensor) -> Tensor:
        return self.parametrizations.weight[0].rows(input)


def _by_rows(kind: type) -> type:
    """Mix `_Rows` into an embedding's class. A subclass reaches it through `super()`."""
    return _Rows if kind is nn.Embedding else type(kind.__name__, (kind, _Rows), {})


def load_packed(
    loader: Any, expert: Path, device: torch.device, dtype: torch.dtype
) -> tuple[Any, dict[str, Any]]:
    """Return the model and its loading report, as `loader.from_pretrained` would."""
    shared = _open(expert, device, dtype)
    factors = factors_for(read_marker(expert).scale).to(device, dtype)
    rebuilt = {
        name: _Rebuilt(shared, name, bits.to(device), factors)
        for name, bits in load_file(expert / MASKS).items()
    }
    own = load_file(expert / OWN)
    base = {name: shared.base[name].cpu() for name in rebuilt}
    model, report = _assemble(loader, expert, base | own, dtype)
    # transformers renames tensors as it loads them, so a parameter is known by its memory. The few
    # that it rearranges or casts are copies, and the expert must hold those ready-made.
    held = {_memory(parameter) for parameter in model.parameters()}
    if copied := [name for name, tensor in base.items() if _memory(tensor) not in held]:
        own |= {name: rebuilt[name](shared.base[name]).cpu() for name in copied}
        model, report = _assemble(loader, expert, base | own, dtype)
    names = {_memory(tensor): name for name, tensor in base.items()}
    for module in list(model.modules()):
        for key, parameter in list(module.named_parameters(recurse=False)):
            if name := names.get(_memory(parameter)):
                setattr(module, key, nn.Parameter(shared.base[name], requires_grad=False))
                if isinstance(module, nn.Embedding) and key == "weight":
                    module.__class__ = _by_rows(type(module))
                register_parametrization(module, key, rebuilt[name], unsafe=True)
    return model, report


def _memory(tensor: Tensor) -> object:
    """Identify a tensor. Its address alone would also match its first slice or its transpose."""
    return tensor.data_ptr(), tensor.shape, tensor.stride()


def _assemble(loader: Any, expert: Path, tensors: Tensors, dtype: torch.dtype) -> Any:
    config = transformers.AutoConfig.from_pretrained(expert)
    with torch.device("meta"):
        kind = type(loader.from_config(config))  # an Auto class takes no `state_dict`
    model, report = kind.from_pretrained(
        None, config=config, state_dict=tensors, dtype=dtype, output_loading_info=True
    )
    if (expert / transformers.utils.GENERATION_CONFIG_NAME).is_file():
        model.generation_config = transformers.GenerationConfig.from_pretrained(expert)
    return model, report


def factors_for(scale: float) -> Tensor:
    """Build a [256, 8] table of each byte's bits times `scale`, to unpack and scale at once."""
    return torch.from_numpy(np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1)) * scale


def rebuild(base: Tensor, unified: Tensor, bits: Tensor, factors: Tensor) -> Tensor:
    """Compute an expert's weight in a new tensor, since others are reading the shared ones."""
    unpacked = nn.functional.embedding(bits.int(), factors).flatten(-2)
    steps = unpacked[..., : base.shape[-1]].contiguous()
    return torch.addcmul(base, steps, unified, out=steps)
