"""The layers of a BERT-like classifier, rewritten to do the least work on each device.

In the last layer, only first tokens go on, which are all that the head reads. The linear layers get
no rows for padding. In float32 on a CPU, attention runs on each text alone. Elsewhere it runs on a
few groups, each padded to its own longest text. The host works those out, so it never waits for the
device. int8 traces these layers on one batch, so what it runs must read no shape as a number.
"""

from collections.abc import Iterator
from enum import Enum, auto
from itertools import pairwise
from operator import attrgetter
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.functional import embedding, scaled_dot_product_attention
from transformers.activations import GELUActivation

GROUPS = 4
TOKENS_STEP = 16  # attention is up to twice as quick at a multiple of this length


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
        batch = _Batch(self.real) if self.skips_padding else _GroupedBatch(self.real, states)
        rows = batch.unpad(states)
        for layer in self.layers:
            rows = layer(rows, batch)
        return rows[:, None]


class _Batch:
    """Goes between padded texts and rows, of which there is one for each real token."""

    def __init__(self, real: Tensor) -> None:
        self.mask = real[:, None, None].bool()
        self.lengths = real.sum(1)
        self._first_rows = self.lengths.cumsum(0) - self.lengths
        self._places = real.flatten().nonzero().flatten()
        self._rows = self._first_rows[:, None] + (real.cumsum(1) - 1).clamp(min=0)

    def unpad(self, padded: Tensor) -> Tensor:
        """From [texts, tokens, …] to [rows, …]."""
        return padded.flatten(0, 1).index_select(0, self._places)

    def pad(self, rows: Tensor, heads: Tensor) -> Tensor:
        """From [rows, all heads, width] to [texts, these heads, tokens, width], in one copy.

        The padding repeats a text's own rows, and `mask` hides it.
        """
        return embedding(self._rows[:, None] * rows.size(1) + heads[:, None], rows.flatten(0, 1))

    def firsts(self, rows: Tensor) -> Tensor:
        return rows.index_select(0, self._first_rows)

    def attend_once(self, queries: Tensor, rows: Tensor, scale: float) -> Tensor:
        """Mix each text's rows by its [texts, 1, heads, width] queries."""
        texts = self.pad(rows[:, None], torch.arange(1))
        return scaled_dot_product_attention(queries, texts, texts, self.mask, scale=scale)

    def attend(self, projected: Tensor, heads: int) -> Tensor:
        """From [rows, queries' keys' and values' heads, width] to [rows, heads, width]."""
        if torch.onnx.is_in_onnx_export():  # twice the work, but a trace cannot loop over texts
            thirds = torch.arange(3 * heads).chunk(3)
            queries, keys, values = (self.pad(projected, third) for third in thirds)
            mixed = scaled_dot_product_attention(queries, keys, values, self.mask)
            return self.unpad(mixed.transpose(1, 2))
        texts = projected.transpose(0, 1)[None].split(self.lengths.tolist(), dim=2)
        each = (scaled_dot_product_attention(*text.chunk(3, dim=1)) for text in texts)
        return torch.cat([text[0].transpose(0, 1) for text in each])


class _GroupedBatch:
    """The same, but attention runs on a few groups of neighbouring texts, each padded by itself.

    A group has a slot for each of its tokens and its padding. That is least if the texts are
    sorted. In a graph the host cannot read the mask, so there every slot is a row.
    """

    def __init__(self, real: Tensor, states: Tensor) -> None:
        self._layout = _Layout.of(real, states.device) if real.is_cpu else None
        shapes = self._layout.shapes if self._layout else [_Shape(*real.shape)]
        is_real = self._layout.slot_is_real if self._layout else real.flatten()
        mask = (1 - is_real.to(states.dtype)) * torch.finfo(states.dtype).min
        self._slots = [texts * tokens for texts, tokens in shapes]
        self._masks = [  # to add to the attention's scores
            own.view(texts, 1, 1, tokens)
            for own, (texts, tokens) in zip(mask.split(self._slots), shapes, strict=True)
        ]

    def unpad(self, padded: Tensor) -> Tensor:
        rows = padded.flatten(0, 1)
        return rows.index_select(0, self._layout.place_of_row) if self._layout else rows

    def firsts(self, rows: Tensor) -> Tensor:
        if self._layout:
            return rows.index_select(0, self._layout.first_row_of_text)
        return rows[:: self._masks[0].size(-1)]

    def attend_once(self, queries: Tensor, rows: Tensor, scale: float) -> Tensor:
        mixed = []
        by_group = queries.split([mask.size(0) for mask in self._masks])
        for asked, (texts, mask) in zip(by_group, self._groups(rows[:, None]), strict=True):
            mixed.append(scaled_dot_product_attention(asked, texts, texts, mask, scale=scale))
        return torch.cat(mixed)

    def attend(self, projected: Tensor, heads: int) -> Tensor:
        mixed = []
        for texts, mask in self._groups(projected):
            queries, keys, values = texts.chunk(3, dim=1)
            own = scaled_dot_product_attention(queries, keys, values, mask)
            mixed.append(own.transpose(1, 2).flatten(0, 1))
        if self._layout:
            return torch.cat(mixed).index_select(0, self._layout.slot_of_row)
        return mixed[0]

    def _groups(self, rows: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """From [rows, heads, width] to each group's [texts, heads, tokens, width] and mask."""
        slots = rows.index_select(0, self._layout.row_of_slot) if self._layout else rows
        by_group = slots.split(self._slots)
        for own, mask in zip(by_group, self._masks, strict=True):
            yield own.view(mask.size(0), -1, *own.shape[1:]).transpose(1, 2), mask


class _Shape(NamedTuple):
    """Of one group."""

    texts: int
    tokens: int


class _Layout(NamedTuple):
    """A batch's groups, and each token's place in the padded batch, its row and its slot."""

    shapes: list[_Shape]
    slot_is_real: Tensor
    place_of_row: Tensor
    slot_of_row: Tensor
    row_of_slot: Tensor  # padding repeats its text's last row, and the mask hides it
    first_row_of_text: Tensor

    @classmethod
    def of(cls, real: Tensor, device: torch.device) -> Self:
        """Work it out on the host. Spare rows, which repeat the first, round their number up."""
        lengths = real.numpy().sum(1)
        shapes = _group_shapes(lengths)
        widths = np.repeat([shape.tokens for shape in shapes], [shape.texts for shape in shapes])
        positions = np.arange(widths.max())
        slot_is_real = (positions < lengths[:, None])[positions < widths[:, None]]
        rows = lengths.sum().item()
        spare = np.zeros(max(to_round_up(rows), -rows % TOKENS_STEP), np.int64)
        arrays = (
            slot_is_real,
            np.append(np.flatnonzero(real.numpy()), spare),
            np.append(np.flatnonzero(slot_is_real), spare),
            slot_is_real.cumsum() - 1,
            lengths.cumsum() - lengths,
        )
        return cls(shapes, *(torch.from_numpy(a).to(device, non_blocking=True) for a in arrays))


def to_round_up(size: int) -> int:
    """Return what a size lacks of the next with four significant bits, which is an eighth at most.

    Libraries choose or compile a kernel for each shape that they meet, so few shapes are quicker.
    """
    return -size % 2 ** max(size.bit_length() - 4, 0)


def _group_shapes(lengths: NDArray[np.int64]) -> list[_Shape]:
    longest = np.maximum.accumulate(lengths)
    padded = longest + -longest % TOKENS_STEP
    cuts = _cuts(padded) if len(lengths) >= GROUPS else [0, len(lengths)]
    return [_Shape(end - start, padded.item(end - 1)) for start, end in pairwise(cuts)]


def _cuts(lengths: NDArray[np.int64]) -> list[int]:
    """Return where each group starts, and the end. Each cut is the one that saves the most.

    The lengths must not fall. Attention's work on a text is the square of its group's length.
    """
    work, texts = lengths**2, np.arange(len(lengths))
    cuts = np.array([0, len(lengths)])
    for _ in range(GROUPS - 1):
        group = cuts.searchsorted(texts, "right")
        start, end = cuts[group - 1], cuts[group]
        saved = (texts + 1 - start) * (work[end - 1] - work)  # by a cut after each text
        saved[cuts[1:] - 1] = -1  # which are there already
        cuts = np.sort(np.append(cuts, saved.argmax() + 1))
    return cuts.tolist()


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

    def forward(self, rows: Tensor, batch: _Batch | _GroupedBatch) -> Tensor:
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

    def forward(self, rows: Tensor, batch: _Batch | _GroupedBatch) -> tuple[Tensor, Tensor]:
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

    def forward(self, rows: Tensor, batch: _Batch | _GroupedBatch) -> tuple[Tensor, Tensor]:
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
