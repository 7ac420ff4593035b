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


class EncoderModules:
    """The modules of a whole model.

    A layer's modules are found by their order, since transformers renames ViT's between versions.
    """

    def __init__(self, model: Any) -> None:
        self.model = model
        # ViT normalises what enters a branch, and BERT the sum that leaves it.
        self.is_vit = model.config.model_type == "vit"
        self.heads: int = model.config.num_attention_heads
        body = model.base_model
        self.embeddings = embeddings = body.embeddings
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
        """A view of the token embeddings as [width, words or pixels]."""
        return self.tokens.weight.flatten(1) if self.is_vit else self.tokens.weight.T


def _parts(module: nn.Module, kind: type) -> list[Any]:
    return [part for part in module.modules() if isinstance(part, kind)]


class Activations:
    """Sums of two models' activations on the same inputs, at each place.

    Only sums are kept, so memory doesn't grow with the inputs. A place is "tokens", "positions",
    "pooler" or (a layer's index, the name of its module). The residual around the module "output"
    or "down" is at (the index, that name, "skip").
    """

    def __init__(
        self,
        source: EncoderModules,
        anchor: EncoderModules,
        batches: Iterable[Mapping[str, Tensor]],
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
        """Return the squared distances, [source neurons, anchor neurons].

        Between two standardised neurons, that is 2 − 2 × their correlation.
        """
        mean = {name: each / self._sums[place]["count"] for name, each in self._sums[place].items()}
        spreads = [(mean[x + x] - mean[x] ** 2).clamp(min=1e-12).sqrt() for x in "ab"]
        return 2 - 2 * (mean["ab"] - mean["a"].outer(mean["b"])) / torch.outer(*spreads)

    def size(self, place: Hashable) -> Tensor:
        """The mean absolute value of each of the anchor's neurons."""
        return self._sums[place]["size"] / self._sums[place]["count"]


def _record(parts: EncoderModules, batch: Mapping[str, Tensor]) -> dict[Hashable, Tensor]:
    """Run the model, and return [tokens, neurons] at each place."""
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
            attention_start = layer.attention_norm if parts.is_vit else layer.query
            mlp_start = layer.feed_forward_norm if parts.is_vit else layer.up
            watch((i, "output", "skip"), attention_start, entering=True)
            watch((i, "down", "skip"), mlp_start, entering=True)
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
