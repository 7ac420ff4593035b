"""The weight-ensembling mixture of experts (Tang et al., 2024), as layers of a loaded model.

Each MLP's weights are θ + Σ r·τ, where a small router gives r from the mean of its outputs over one
input's tokens. θ is the task-arithmetic merge, which already holds λ·Στ, so our r is the paper's
less λ, and a model without its routers is that merge. The paper also averages r over the batch,
which would let one request change another's answer.
"""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D
from transformers.utils import cached_file

from experts.core.errors import SetupError

ROUTERS = "routers.safetensors"

_IN_MLP = re.compile(r"(.*\.\d+)\.(?:(?:intermediate|output)\.dense|(?:mlp|ffn)\.\w+)")
_ROWS_AT_ONCE = 8  # each row has a matrix of its own


def linear_layers(model: Any) -> dict[str, Any]:
    return {n: m for n, m in model.named_modules() if isinstance(m, nn.Linear | Conv1D)}


def out_by_in(layer: nn.Module, weight: Tensor) -> Tensor:
    """GPT-2 stores in×out. This also turns a result back."""
    return weight.mT if isinstance(layer, Conv1D) else weight


def mlps(model: Any) -> list[list[str]]:
    """The names of each MLP's linear layers. The first reads the MLP's input."""
    blocks = defaultdict(list)
    for name in linear_layers(model):
        if found := _IN_MLP.fullmatch(name):
            blocks[found[1]].append(name)
    return list(blocks.values())


def mlp_parameters(model: Any) -> list[str]:
    layers = [name for names in mlps(model) for name in names]
    return [name for n in layers for name, _ in model.get_submodule(n).named_parameters(n)]


class Router(nn.Module):
    """Gives each input its share of each task vector."""

    def __init__(self, width: int, count: int) -> None:
        super().__init__()
        self.hidden, self.output = nn.Linear(width, width), nn.Linear(width, count)
        for layer in (self.hidden, self.output):
            nn.init.normal_(layer.weight, std=0.01)
            nn.init.zeros_(layer.bias)

    def note_mask(self, _: Any, __: Any, batch: dict[str, Tensor]) -> None:
        self.mask = batch.get("attention_mask")

    def note_input(self, _: Any, inputs: tuple[Tensor]) -> None:
        scores = self.output(self.hidden(inputs[0]).relu()).flatten(1, -2)
        if self.mask is None:
            self.shares = scores.mean(1)
        elif self.mask.shape == scores.shape[:2]:
            real = self.mask[..., None].bool()
            self.shares = scores.where(real, 0).sum(1) / real.sum(1)
        else:
            raise SetupError("its MLPs do not read one row for each token, so they can't be routed")


class RoutedLinear(nn.Module):
    """A linear layer whose weights a router mixes for each input."""

    def __init__(self, layer: Any, router: Router, vectors: dict[str, Tensor]) -> None:
        """`vectors` has the task vectors of `weight` and any `bias`, stacked."""
        super().__init__()
        self.router = router
        self.weight = nn.Buffer(out_by_in(layer, layer.weight.detach()).contiguous())
        self.weight_vectors = nn.Buffer(out_by_in(layer, vectors["weight"]).flatten(1))
        self.bias = layer.bias
        self.register_buffer("bias_vectors", vectors.get("bias"))

    def forward(self, states: Tensor) -> Tensor:
        shares, rows = self.router.shares, states.flatten(1, -2)
        parts = map(self._product, rows.split(_ROWS_AT_ONCE), shares.split(_ROWS_AT_ONCE))
        outputs = torch.cat(list(parts))
        if self.bias is not None:
            outputs = outputs + (self.bias + shares @ self.bias_vectors)[:, None]
        return outputs.view(*states.shape[:-1], -1)

    def _product(self, rows: Tensor, shares: Tensor) -> Tensor:
        weights = torch.addmm(self.weight.flatten(), shares, self.weight_vectors)
        return (weights.view(-1, *self.weight.shape) @ rows.mT).mT


def add_routers(model: Any, vectors: dict[str, Tensor]) -> nn.ModuleList:
    """Gives each MLP an untrained router. `vectors` holds stacked task vectors by parameter."""
    routers = nn.ModuleList()
    for names in mlps(model):
        first = model.get_submodule(names[0])
        width = out_by_in(first, first.weight).shape[1]
        routers.append(router := Router(width, count=len(vectors[f"{names[0]}.weight"])))
        for name in names:
            layer = model.get_submodule(name)
            own = {part: vectors[f"{name}.{part}"] for part, _ in layer.named_parameters()}
            model.set_submodule(name, RoutedLinear(layer, router, own).to(layer.weight))
        model.register_forward_pre_hook(router.note_mask, with_kwargs=True)
        model.get_submodule(names[0]).register_forward_pre_hook(router.note_input)
    return routers


def save_routers(folder: Path, routers: nn.ModuleList, vectors: dict[str, Tensor]) -> None:
    """Task vectors go by their place in `mlp_parameters`: transformers renames its layers."""
    tensors = {f"vectors.{i}": stack for i, stack in enumerate(vectors.values())}
    # `save_file` would make it readable by its owner alone, and a worker may be another user.
    (folder / ROUTERS).write_bytes(save(tensors | routers.state_dict()))


def load_routers(model: Any, source: str) -> None:
    tensors = load_file(cached_file(source, ROUTERS))
    vectors = {name: tensors.pop(f"vectors.{i}") for i, name in enumerate(mlp_parameters(model))}
    add_routers(model, vectors).load_state_dict(tensors)
    # Its layers are no longer its family's, so the shortcuts through those must pass it by.
    model.config.model_type = f"routed-{model.config.model_type}"
