"""A model's config and weights, which stay on disk until a tensor is read.

Checkpoints spell one tensor's name in many ways: with the base model's prefix or without, with
legacy names, before or after transformers' renamings. So tensors are matched by the name that a
model with a head gives them once it is loaded.
"""

import json
import math
from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
import transformers
from safetensors import safe_open
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from experts.core.errors import SetupError
from experts.local.loading import HAS_ROUTERS, loading

WEIGHTS = "model.safetensors"
DTYPES = {
    **{"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16},
    **{"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8},
    **{"U8": torch.uint8, "BOOL": torch.bool},
}
_LABELLERS = ("Classif", "Segmentation", "Detection")
_QUANTISED = "it is quantised; merge the weights it was made from, and quantise the result"


class Architecture:
    """One architecture without weights, and how it names its tensors in files and once loaded."""

    def __init__(self, config: Any) -> None:
        name = (config.architectures or [""])[0]
        model_class = getattr(transformers, name, None)
        if name and not model_class:
            raise ValueError(
                f"transformers has no class {name}; if it has the form of one that it does have, "
                "name that under `architectures` in config.json"
            )
        model_class = model_class or transformers.MODEL_MAPPING[type(config)]
        with torch.device("meta"):
            self.skeleton = model_class(deepcopy(config))
        self.state = self.skeleton.state_dict()
        self.ties = self.skeleton.get_expanded_tied_weights_keys(all_submodels=True)
        self.prefix = f"{self.skeleton.base_model_prefix}."
        self.is_headless = self.skeleton.base_model is self.skeleton
        transforms = get_model_conversion_mapping(self.skeleton)
        self._renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        self._converters = [each for each in transforms if not isinstance(each, WeightRenaming)]

    def loaded_name(self, key: str) -> tuple[str, bool]:
        """Return a key's name in the loaded model, and whether loading fuses or reshapes it."""
        prefix = self.skeleton.base_model_prefix
        name, _ = rename_source_key(key, self._renamings, [], prefix, self.state)
        _, fused = rename_source_key(key, self._renamings, self._converters, prefix, self.state)
        return name, bool(fused)


_ARCHITECTURES: dict[str, Architecture] = {}


def architecture_of(config: Any) -> Architecture:
    """Return a config's architecture. It is cached, since a large model is slow to build."""
    key = config.to_json_string()
    if key not in _ARCHITECTURES:
        _ARCHITECTURES[key] = Architecture(config)
    return _ARCHITECTURES[key]


@dataclass(frozen=True)
class LazyTensor:
    """A tensor that is read from its file on demand."""

    key: str  # in the file
    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[], Tensor]  # a new tensor each time, with floats as float32
    parameter: str | None = None  # in the loaded model; None if it is fused there, or not used
    used: bool = True
    tied: bool = False  # it is a second name for another tensor

    @property
    def is_on_disk(self) -> bool:
        """Whether it is the file's tensor unchanged, so that some rows can be read alone."""
        return isinstance(self.read, _FileReader)

    def blocks(self, numbers: int) -> list[slice]:
        """Split its rows into runs of about `numbers` entries."""
        count = self.shape[0]
        step = max(1, numbers // math.prod(self.shape[1:]))
        return [slice(start, min(start + step, count)) for start in range(0, count, step)]

    def read_rows(self, rows: slice) -> Tensor:
        return self.read.rows(rows) if isinstance(self.read, _FileReader) else self.read()[rows]


@dataclass(frozen=True)
class Checkpoint:
    """A model's config and tensors."""

    source: str  # as the recipe has it
    folders: tuple[Path, ...]  # an adapter's comes before its base's
    config: Any
    tensors: Mapping[str, LazyTensor]

    @property
    def name(self) -> str:
        """The source without its path, which is particular to this machine."""
        return Path(self.source).name

    @cached_property
    def architecture(self) -> Architecture:
        return architecture_of(self.config)

    @property
    def skeleton(self) -> Any:
        """The model without weights. All that have its config share it."""
        return self.architecture.skeleton

    @property
    def labels(self) -> list[str]:
        """The labels that its head gives, if it has such a head."""
        if not any(word in type(self.skeleton).__name__ for word in _LABELLERS):
            return []
        return [str(self.config.id2label[i]) for i in range(self.config.num_labels)]

    def is_head(self, name: str) -> bool:
        parameter = self.tensors[name].parameter
        if parameter is None or self.architecture.is_headless:
            return False
        return not parameter.startswith(self.architecture.prefix)

    def axes(self, resize: Callable[[Any], None]) -> dict[str, int]:
        """Find the tensors that `resize` changes through the config, each with its axis."""
        config = deepcopy(self.config)
        resize(config)
        before = self.architecture.state
        after = architecture_of(config).state
        return {
            name: axis
            for name, stored in self.tensors.items()
            if stored.parameter
            for axis, size in enumerate(before[stored.parameter].shape)
            if size != after[stored.parameter].shape[axis]
        }

    def untied(self) -> Self:
        config = deepcopy(self.config)
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
        tensors = {name: replace(stored, tied=False) for name, stored in self.tensors.items()}
        return replace(self, config=config, tensors=tensors)

    def load(self, tensors: Mapping[str, Tensor] | None = None) -> Any:
        """Load it as a float32 model, with `tensors` in place of its own."""
        given = tensors or {}
        state = {
            stored.key: given[name] if name in given else stored.read()
            for name, stored in self.tensors.items()
            if stored.used and not stored.tied
        }
        with loading(self.source):
            return type(self.skeleton).from_pretrained(
                None, config=deepcopy(self.config), state_dict=state, dtype=torch.float32
            )


def open_checkpoint(source: str, folder: Path) -> Checkpoint:
    with loading(source):
        files = _weight_files(folder)
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        if getattr(config, "quantization_config", None):
            raise ValueError(_QUANTISED)
        if getattr(config, HAS_ROUTERS, False):
            raise ValueError("it routes each input, so it has no one set of weights to merge")
        stored = [tensor for file in files for tensor in list_tensors(file)]
        return Checkpoint(
            source, (folder,), config, by_loaded_name(stored, architecture_of(config))
        )


def _weight_files(folder: Path) -> list[Path]:
    if (folder / WEIGHTS).is_file():
        return [folder / WEIGHTS]
    index = folder / f"{WEIGHTS}.index.json"
    if index.is_file():
        shards = json.loads(index.read_bytes())["weight_map"].values()
        return [folder / shard for shard in sorted(set(shards))]
    if folder.suffix == ".gguf" or any(folder.glob("*.gguf")):
        raise ValueError(f"GGUF is not supported: {_QUANTISED}")
    if folder.is_file():
        raise ValueError("it is a file; name the model's folder")
    raise ValueError(f"it has no {WEIGHTS}; load it with transformers and call `save_pretrained`")


def list_tensors(path: Path) -> list[LazyTensor]:
    with safe_open(path, "pt", backend="pread") as file:
        slices = {key: file.get_slice(key) for key in file.offset_keys()}
        if any(part.get_dtype() not in DTYPES for part in slices.values()):
            raise ValueError(_QUANTISED)
        return [
            LazyTensor(
                key, tuple(part.get_shape()), DTYPES[part.get_dtype()], _FileReader(path, key)
            )
            for key, part in slices.items()
        ]


@dataclass(frozen=True)
class _FileReader:
    """Reads one tensor from a file, whole or by rows."""

    path: Path
    key: str

    def __call__(self) -> Tensor:
        return _read(self.path, self.key)

    def rows(self, rows: slice) -> Tensor:
        # Mapped for a moment, since without a map safetensors reads the whole tensor for a slice.
        with loading(str(self.path)), safe_open(self.path, "pt") as file:
            return file.get_slice(self.key)[rows].to(torch.float32, copy=True)


def _read(path: Path, key: str) -> Tensor:
    # Not mapped: the pages of a mapped file count as the process's memory until it is closed.
    with loading(str(path)), safe_open(path, "pt", backend="pread") as file:
        tensor = file.get_tensor(key)
    return tensor.float() if tensor.is_floating_point() else tensor


def by_loaded_name(stored: list[LazyTensor], architecture: Architecture) -> dict[str, LazyTensor]:
    """Key tensors by their loaded names, in the model's order. A tied one has each name."""
    state, tensors = architecture.state, {}
    for tensor in stored:
        name, fused = architecture.loaded_name(tensor.key)
        parameter = name if name in state and not fused else None
        if parameter and state[name].is_floating_point() and not tensor.dtype.is_floating_point:
            raise SetupError(f"{tensor.key} holds integers, so {_QUANTISED}")
        tensors[name] = replace(tensor, parameter=parameter, used=bool(parameter or fused))
    _tie(tensors, architecture.ties)
    prefix = architecture.prefix if architecture.is_headless else ""
    return {prefix + name: tensors[name] for name in state | tensors if name in tensors}


def _tie(tensors: dict[str, LazyTensor], ties: Mapping[str, str]) -> None:
    """Mark tied tensors. As in transformers, one saved apart is tied only if it is a copy."""
    for copy, original in ties.items():
        if original not in tensors and copy in tensors:
            tensors[original] = replace(tensors.pop(copy), key=original, parameter=original)
        if original in tensors and (
            copy not in tensors or torch.equal(tensors[copy].read(), tensors[original].read())
        ):
            tensors[copy] = replace(tensors[original], key=copy, parameter=copy, tied=True)
