"""Applying a LoRA adapter to its base: each weight becomes W + (alpha / r) B A.

It is the products that are merged. A mean of the A's times a mean of the B's is another matrix.
"""

import json
import re
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from experts.local.loading import loading
from experts.merging.checkpoint import (
    Architecture,
    Checkpoint,
    LazyTensor,
    architecture_of,
    by_loaded_name,
    list_tensors,
)

SETTINGS = "adapter_config.json"

_FACTOR = re.compile(r"(.*)\.lora_(embedding_)?A(\.weight)?")
_VARIANTS = (
    *("use_dora", "use_qalora", "layer_replication"),
    *("alora_invocation_tokens", "trainable_token_indices"),
)
# Other ways to start an adapter, such as PiSSA and LoftQ, change the base's weights too.
_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal")
_CLASSIFIERS = {
    "SEQ_CLS": "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING",
    "TOKEN_CLS": "MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING",
}


def read_settings(source: str, folder: Path) -> dict[str, Any]:
    with loading(source):
        settings = json.loads((folder / SETTINGS).read_bytes())
        init = settings.get("init_lora_weights", True)
        kind = settings.get("peft_type") if init in _PLAIN_INITS else init
        kind = next(filter(settings.get, _VARIANTS), kind)
        if kind != "LORA":
            raise ValueError(
                f"only plain LoRA is supported, not {kind}; "
                "fold it into its base with peft's `merge_and_unload`, and save that"
            )
        return settings


def adapted(base: Checkpoint, source: str, folder: Path) -> Checkpoint:
    settings = read_settings(source, folder)
    with loading(source):
        saved = {}
        for stored in list_tensors(folder / "adapter_model.safetensors"):
            key = stored.key.removeprefix("base_model.model.").replace(".base_layer.", ".")
            saved[key] = replace(stored, key=key)
        config = _config(base, folder, settings, saved)
        architecture = architecture_of(config)
        # An adapter changes an embedding and the head that was tied to it each by itself.
        own = [replace(stored, tied=False) for stored in base.tensors.values()]
        if base.architecture.is_headless and not architecture.is_headless:
            own = [replace(stored, key=architecture.prefix + stored.key) for stored in own]
        whole = [stored for key, stored in saved.items() if ".lora_" not in key]
        unknown = [
            s.key for s in whole if architecture.loaded_name(s.key)[0] not in architecture.state
        ]
        if unknown:
            raise ValueError(
                f"its base has no place for {unknown[0]}; "
                "put the whole model's config.json beside it"
            )
        tensors = {architecture.loaded_name(stored.key)[0]: stored for stored in [*own, *whole]}
        factors = {key: stored for key, stored in saved.items() if ".lora_" in key}
        _add_products(tensors, factors, architecture, settings)
        tensors = by_loaded_name(list(tensors.values()), architecture)
        model = Checkpoint(source, (folder, *base.folders), config, tensors)
        breaks_tie = any(
            not stored.tied and stored.parameter in architecture.ties for stored in tensors.values()
        )
        return (
            model.untied() if breaks_tie and any(s.tied for s in base.tensors.values()) else model
        )


def _add_products(
    tensors: dict[str, LazyTensor],
    factors: dict[str, LazyTensor],
    architecture: Architecture,
    settings: Mapping[str, Any],
) -> None:
    for match in filter(None, map(_FACTOR.fullmatch, list(factors))):
        module, embedding, suffix = match.groups("")
        a, b = (factors.pop(f"{module}.lora_{embedding}{side}{suffix}") for side in "AB")
        name, _ = architecture.loaded_name(f"{module}.weight")
        if name not in architecture.state or name not in tensors:
            raise ValueError(f"it adapts {module}, which its base does not have")
        # These store in × out. peft's `fan_in_fan_out` is one flag for layers of both kinds.
        layer = architecture.skeleton.get_submodule(name.removesuffix(".weight"))
        transposed = isinstance(layer, torch.nn.Embedding | transformers.Conv1D)
        shape = (b.shape[0], *a.shape[1:])
        if tensors[name].shape != (shape[::-1] if transposed else shape):
            raise ValueError(f"its factors for {module} do not fit its base")
        scale = _scale(settings, module, rank=a.shape[0])
        read = partial(_with_product, tensors[name], a, b, scale, transposed)
        tensors[name] = replace(tensors[name], read=read)
    if factors:
        raise ValueError(f"{next(iter(factors))} is not part of plain LoRA")


def _config(
    base: Checkpoint, folder: Path, settings: Mapping[str, Any], saved: Mapping[str, LazyTensor]
) -> Any:
    """Infer the config: peft saves a classifier's head and grown embeddings without one."""
    own = (folder / "config.json").is_file()
    config = transformers.AutoConfig.from_pretrained(folder) if own else deepcopy(base.config)
    if mapping := _CLASSIFIERS.get(settings.get("task_type", "")):
        config.architectures = [getattr(transformers, mapping)[type(config)].__name__]
        *_, last = architecture_of(config).state
        if last in saved:
            config.num_labels = saved[last].shape[0]
    architecture = architecture_of(config)
    for key, stored in saved.items():
        name, _ = architecture.loaded_name(key)
        if name in architecture.state and _holds_tokens(architecture.skeleton, name):
            config.get_text_config().vocab_size = stored.shape[0]
    return config


def _holds_tokens(skeleton: Any, name: str) -> bool:
    layer = skeleton.get_submodule(name.rpartition(".")[0])
    return isinstance(layer, torch.nn.Embedding) and layer is skeleton.get_input_embeddings()


def _scale(settings: Mapping[str, Any], module: str, rank: int) -> float:
    patterns = (settings.get("alpha_pattern") or {}).items()
    own = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", module))
    return next(own, settings["lora_alpha"]) / (rank**0.5 if settings.get("use_rslora") else rank)


def _with_product(
    weight: LazyTensor, a: LazyTensor, b: LazyTensor, scale: float, transposed: bool
) -> Tensor:
    product = b.read().flatten(1) @ a.read().flatten(1)
    return weight.read().add_(
        (product.T if transposed else product).view(weight.shape), alpha=scale
    )
