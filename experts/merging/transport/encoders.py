"""What two models' neurons do on the same inputs.

Only sums are kept, so memory does not grow with the inputs: the squared distance between two
standardised neurons is 2 − 2 × their correlation.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from experts.merging.transport.anatomy import Anatomy

_CENTRE = 6  # patches a side; an image's border is mostly background


class Activations:
    """A place is "tokens", "positions", "pooler" or (a layer's index, the name of its part).

    What skips past the part "output" or "down" is at (the index, that name, "skip").
    """

    def __init__(
        self, source: Anatomy, anchor: Anatomy, batches: Iterable[Mapping[str, Tensor]]
    ) -> None:
        self._sums: dict[Hashable, dict[str, Any]] = defaultdict(lambda: defaultdict(float))
        for batch in batches:
            ours, theirs = _record(source, batch), _record(anchor, batch)
            for place in ours:
                self._add(self._sums[place], ours[place].double(), theirs[place].double())

    def _add(self, sums: dict[str, Any], a: Tensor, b: Tensor) -> None:
        terms = {"a": a.sum(0), "aa": a.square().sum(0), "b": b.sum(0), "bb": b.square().sum(0)}
        terms |= {"ab": a.T @ b, "size": b.abs().sum(0), "count": torch.tensor(len(a))}
        for name, term in terms.items():
            sums[name] += term

    def squares(self, place: Hashable) -> Tensor:
        """[source neurons, anchor neurons]"""
        mean = {name: each / self._sums[place]["count"] for name, each in self._sums[place].items()}
        spreads = [(mean[x + x] - mean[x] ** 2).clamp(min=1e-12).sqrt() for x in "ab"]
        return 2 - 2 * (mean["ab"] - mean["a"].outer(mean["b"])) / torch.outer(*spreads)

    def size(self, place: Hashable) -> Tensor:
        """The mean absolute value of each of the anchor's neurons."""
        return self._sums[place]["size"] / self._sums[place]["count"]


def _record(parts: Anatomy, batch: Mapping[str, Tensor]) -> dict[Hashable, Tensor]:
    """[samples, neurons] at each place. A sample is a token."""
    seen: dict[Hashable, Tensor] = {}
    with ExitStack() as hooks:

        def watch(place: Hashable, module: torch.nn.Module, entering: bool = False) -> None:
            def note(_: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
                seen[place] = (inputs[0] if entering else output).clone()

            hooks.enter_context(module.register_forward_hook(note))

        watch("tokens", parts.tokens)
        for i, layer in enumerate(parts.layers):
            for name in ("query", "key", "value", "output", "up", "down"):
                watch((i, name), getattr(layer, name))
            watch(
                (i, "output", "skip"), layer.attention_norm if parts.is_vit else layer.query, True
            )
            watch((i, "down", "skip"), layer.feed_forward_norm if parts.is_vit else layer.up, True)
        if not parts.is_vit:
            watch("pooler", parts.pooler)
        parts.model(**batch)

    if parts.is_vit:
        patches = seen.pop("tokens")  # [images, width, rows, columns]
        centre = _central(*patches.shape[2:])
        kept = torch.cat([torch.tensor([True]), centre.flatten()]).expand(len(patches), -1)
        whole = {"tokens": patches[:, :, centre].transpose(1, 2).flatten(0, 1)}
    else:
        kept = batch["attention_mask"].bool()
        whole = {"pooler": seen.pop("pooler")}
    seen["positions"] = parts.positions[: kept.shape[1]].expand(len(kept), -1, -1)
    return {place: states[kept] for place, states in seen.items()} | whole


def _central(rows: int, columns: int) -> Tensor:
    top, left = max(0, (rows - _CENTRE) // 2), max(0, (columns - _CENTRE) // 2)
    centre = torch.zeros(rows, columns, dtype=torch.bool)
    centre[top : top + _CENTRE, left : left + _CENTRE] = True
    return centre
