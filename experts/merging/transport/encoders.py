"""The modules of a BERT or ViT classifier under common names, and their activations."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

ARCHITECTURES = ("BertForSequenceClassification", "ViTForImageClassification")

_CENTRE = 6  # patches a side; an image's border is mostly background


class Layer(NamedTuple):
    """The parts of one transformer layer."""

    query: nn.Linear
    key: nn.Linear
    value: nn.Linear
    output: nn.Linear
    up: nn.Linear
    down: nn.Linear
    attention_norm: nn.LayerNorm
    feed_forward_norm: nn.LayerNorm


class Anatomy:
    """The parts of a whole model."""

    def __init__(self, model: Any) -> None:
        self.model = model
        # ViT normalises what enters a branch, and BERT the sum that leaves it.
        self.is_vit = model.config.model_type == "vit"
        self.heads: int = model.config.num_attention_heads
        body, embeddings = model.base_model, model.base_model.embeddings
        self.embeddings = embeddings
        if self.is_vit:
            self.tokens = embeddings.patch_embeddings.projection
            self.positions: Tensor = embeddings.position_embeddings[0]
            self.norm = body.layernorm
        else:
            self.tokens = embeddings.word_embeddings
            self.positions = embeddings.position_embeddings.weight
            self.norm = embeddings.LayerNorm
            self.pooler = body.pooler.dense
        (stack,) = _parts(body, nn.ModuleList)
        self.layers = [Layer(*_parts(it, nn.Linear), *_parts(it, nn.LayerNorm)) for it in stack]
        self.classifier = model.classifier

    @property
    def token_rows(self) -> Tensor:
        """[width, words or pixels]: a view, with a row for each neuron."""
        return self.tokens.weight.flatten(1) if self.is_vit else self.tokens.weight.T


def _parts(module: nn.Module, kind: type) -> list[Any]:
    return [part for part in module.modules() if isinstance(part, kind)]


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
