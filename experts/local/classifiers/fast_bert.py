"""The layers of a BERT-like classifier, rewritten to do the least work on each device.

In the last layer, only first tokens go on, which are all that the head reads. The linear layers get
no rows for padding. int8 traces these layers on one batch, so what it runs must read no shape as a
Python number.
"""

from enum import Enum, auto
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.activations import GELUActivation

from experts.local.classifiers.padding import GroupedBatch, UnpaddedBatch


class Layers(Enum):
    """How a model's layers run."""

    OWN = auto()  # as transformers has them
    UNPADDED = auto()
    GROUPED = auto()


class Submodules(NamedTuple):
    """Of one layer."""

    query: Any
    key: Any
    value: Any
    output: Any
    attention_norm: Any
    up: Any
    activation: Any
    down: Any
    norm: Any


class Stack(nn.Module):
    """Stands in for all of a model's layers."""

    def __init__(self, layers: list[Submodules], heads: int, skips_padding: bool) -> None:
        super().__init__()
        *inner, last = layers
        self.layers = nn.ModuleList(_Layer(parts, _Attention(parts, heads)) for parts in inner)
        self.layers.append(_Layer(last, _FirstTokenAttention(last, heads)))
        self.skips_padding = skips_padding
        for part in self.modules() if skips_padding else ():
            if type(part) is nn.Linear:  # MKL is quicker when it need not transpose
                part.weight.data = part.weight.data.T.contiguous().T

    def take_mask(
        self, _: Any, given: Any, batch: dict[str, Tensor]
    ) -> tuple[Any, dict[str, Tensor]]:
        """Keep the mask from transformers, which would read it back from the device."""
        others = {name: tensor for name, tensor in batch.items() if name != "attention_mask"}
        self.real = batch.get("attention_mask", torch.ones_like(batch["input_ids"]))
        return given, others

    def forward(self, states: Tensor, *_: Any, **__: Any) -> Tensor:
        batch = UnpaddedBatch(self.real) if self.skips_padding else GroupedBatch(self.real, states)
        rows = batch.unpad(states)
        for layer in self.layers:
            rows = layer(rows, batch)
        return rows[:, None]


class _Layer(nn.Module):
    """One transformer layer, on a row for each token."""

    def __init__(self, parts: Submodules, attention: nn.Module) -> None:
        super().__init__()
        self.attention, self.output = attention, parts.output
        self.attention_norm, self.norm = parts.attention_norm, parts.norm
        self.up, self.down = parts.up, parts.down
        # In place, or the allocator returns a tensor this wide to the system and faults it back in.
        is_gelu = type(parts.activation) is GELUActivation
        self.activation = torch.ops.aten.gelu_ if is_gelu else parts.activation

    def forward(self, rows: Tensor, batch: UnpaddedBatch | GroupedBatch) -> Tensor:
        rows, mixed = self.attention(rows, batch)
        rows = self.attention_norm(self.output(mixed).add_(rows))
        return self.norm(self.down(self.activation(self.up(rows))).add_(rows))


class _Attention(nn.Module):
    """Self-attention within each text, with one projection for queries, keys and values."""

    def __init__(self, parts: Submodules, heads: int) -> None:
        super().__init__()
        three = (parts.query, parts.key, parts.value)
        self.project = nn.Linear(parts.key.in_features, 3 * parts.key.out_features, device="meta")
        self.project.weight = nn.Parameter(torch.cat([each.weight for each in three]))
        self.project.bias = nn.Parameter(torch.cat([each.bias for each in three]))
        self.heads = heads

    def forward(self, rows: Tensor, batch: UnpaddedBatch | GroupedBatch) -> tuple[Tensor, Tensor]:
        """The rows that go on, and what each has gathered from its text."""
        projected = self.project(rows).view(rows.size(0), 3 * self.heads, -1)
        return rows, batch.attend(projected, self.heads).flatten(1)


class _FirstTokenAttention(nn.Module):
    """With one query for a text, no token needs a key or a value.

    q·(Kx + b) is (Kᵀq)·x plus a constant that softmax ignores, and Σ p(Vx + b) is V(Σ px) + b.
    """

    def __init__(self, parts: Submodules, heads: int) -> None:
        super().__init__()
        self.query, self.value_bias = parts.query, parts.value.bias
        self.shape = (heads, parts.query.out_features // heads)
        self.key = nn.Buffer(parts.key.weight.detach().unflatten(0, self.shape))
        self.value = nn.Buffer(parts.value.weight.detach().unflatten(0, self.shape).mT)

    def forward(self, rows: Tensor, batch: UnpaddedBatch | GroupedBatch) -> tuple[Tensor, Tensor]:
        firsts = batch.firsts(rows)
        queries = _by_head(self.query(firsts).view(-1, *self.shape), self.key)
        mixed = batch.attend_once(queries[:, None], rows, scale=self.shape[1] ** -0.5)
        return firsts, _by_head(mixed[:, 0], self.value).flatten(1) + self.value_bias


def _by_head(vectors: Tensor, matrices: Tensor) -> Tensor:
    """[texts, heads, a] and [heads, a, b] give [texts, heads, b]."""
    return (vectors.transpose(0, 1) @ matrices).transpose(0, 1)


# What a family calls its list of layers, and the parts of each.
_BERT = (
    "encoder.layer",
    Submodules(
        "attention.self.query",
        "attention.self.key",
        "attention.self.value",
        "attention.output.dense",
        "attention.output.LayerNorm",
        "intermediate.dense",
        "intermediate.intermediate_act_fn",
        "output.dense",
        "output.LayerNorm",
    ),
)
_DISTILBERT = (
    "transformer.layer",
    Submodules(
        "attention.q_lin",
        "attention.k_lin",
        "attention.v_lin",
        "attention.out_lin",
        "sa_layer_norm",
        "ffn.lin1",
        "ffn.activation",
        "ffn.lin2",
        "output_layer_norm",
    ),
)
_FAMILIES = dict.fromkeys(["bert", "camembert", "electra", "roberta", "xlm-roberta"], _BERT)
_FAMILIES["distilbert"] = _DISTILBERT


def take_shortcuts(model: Any, shares_weights: bool = False) -> Layers:
    """Replace a model's layers. One of another family is left as it is."""
    config = model.config
    family = _FAMILIES.get(config.model_type)
    if family is None or getattr(config, "is_decoder", False) or config.chunk_size_feed_forward:
        return Layers.OWN
    path, names = family
    layers = [
        Submodules(*attrgetter(*names)(layer)) for layer in model.base_model.get_submodule(path)
    ]
    if shares_weights:  # the stack copies some
        layers[-1].attention_norm.register_forward_hook(lambda _, __, states: states[:, :1])
        return Layers.OWN
    skips_padding = model.device.type == "cpu" and model.dtype == torch.float32
    stack = Stack(layers, config.num_attention_heads, skips_padding)
    model.register_forward_pre_hook(stack.take_mask, with_kwargs=True)
    model.base_model.set_submodule(path, torch.nn.ModuleList([stack]))
    return Layers.UNPADDED if skips_padding else Layers.GROUPED
