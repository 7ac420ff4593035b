"""Elect, mask and rescale, a tensor at a time.

Fine-tune k is rebuilt as base + scale[k] × mask[k] × unified.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor


class Election:
    """As in the authors' code, a scale sums over tensors' means: a bias counts like a matrix."""

    def __init__(self, count: int) -> None:
        self._wanted, self._kept = [0.0] * count, [0.0] * count

    def elect(self, deltas: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """The unified tensor, and a packed mask for each fine-tune's change to the base."""
        positive = sum(deltas, torch.zeros(())) > 0
        masks = [torch.where(positive, delta > 0, delta < 0) for delta in deltas]
        largest = torch.zeros_like(deltas[0])
        for delta, mask in zip(deltas, masks, strict=True):
            torch.maximum(largest, delta.abs() * mask, out=largest)
        for k, (delta, mask) in enumerate(zip(deltas, masks, strict=True)):
            self._wanted[k] += float(delta.abs().mean())
            self._kept[k] += float((largest * mask).mean())
        return torch.where(positive, largest, -largest), [pack_bits(mask) for mask in masks]

    @property
    def scales(self) -> list[float]:
        pairs = zip(self._wanted, self._kept, strict=True)
        return [wanted / kept if kept else 0.0 for wanted, kept in pairs]


def pack_bits(mask: Tensor) -> Tensor:
    """Along the last axis, so that a row can be unpacked by itself."""
    return torch.from_numpy(np.packbits(mask.numpy(), axis=-1))
