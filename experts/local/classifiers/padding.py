"""Batches whose tokens are rows, so that linear layers do no work on padding.

Only attention needs to know a row's text. In float32 on a CPU, it runs on each text alone.
Elsewhere it runs on a few groups. The host works those out, so it never waits for the device.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import embedding, scaled_dot_product_attention

GROUPS = 4
TOKENS_STEP = 16  # attention is up to twice as quick at a multiple of this length


class UnpaddedBatch:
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


class GroupedBatch:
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
