"""The parts of a BERT or ViT classifier, under the same names for both.

A layer's parts are found by their order, since transformers renames ViT's between versions.
"""

from typing import Any, NamedTuple

from torch import Tensor, nn

ARCHITECTURES = ("BertForSequenceClassification", "ViTForImageClassification")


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
