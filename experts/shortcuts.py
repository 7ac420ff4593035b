"""Quicker ways through a BERT-like classifier, which change its answers only by rounding."""

from operator import attrgetter
from typing import Any

import torch

from experts.unpadded import Parts, Unpadded

# What a family calls its list of layers, and the parts of each.
_BERT = (
    "encoder.layer",
    Parts(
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
    Parts(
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


def take_shortcuts(model: Any, shares_weights: bool = False) -> bool:
    """Whether the model now skips padding. One of another family is left as it is."""
    config = model.config
    family = _FAMILIES.get(config.model_type)
    if family is None or getattr(config, "is_decoder", False) or config.chunk_size_feed_forward:
        return False
    path, names = family
    layers = [Parts(*attrgetter(*names)(layer)) for layer in model.base_model.get_submodule(path)]
    # The unpadded layers copy weights, and have been measured on a CPU alone.
    if shares_weights or model.device.type != "cpu" or model.dtype != torch.float32:
        layers[-1].attention_norm.register_forward_hook(lambda _, __, states: states[:, :1])
        return False
    stack = Unpadded(layers, config.num_attention_heads)
    model.register_forward_pre_hook(stack.note_mask, with_kwargs=True)
    model.base_model.set_submodule(path, torch.nn.ModuleList([stack]))
    return True
