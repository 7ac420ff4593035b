"""The names of a model's tensors.

Checkpoints spell one tensor in many ways: with the base model's prefix or without, with legacy
names, before or after transformers' renamings. So tensors are matched by the name that a model
with a head gives them once it is loaded.
"""

from copy import deepcopy
from typing import Any

import torch
import transformers
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key


class Naming:
    """How one architecture names its tensors, in files and once loaded."""

    def __init__(self, config: Any) -> None:
        name = (config.architectures or [""])[0]
        if not (named := getattr(transformers, name, None)) and name:
            raise ValueError(
                f"transformers has no class {name}; if it has the form of one that it does have, "
                "name that under `architectures` in config.json"
            )
        with torch.device("meta"):
            self.skeleton = (named or transformers.MODEL_MAPPING[type(config)])(deepcopy(config))
        self.state = self.skeleton.state_dict()
        self.ties = self.skeleton.get_expanded_tied_weights_keys(all_submodels=True)
        self.prefix = f"{self.skeleton.base_model_prefix}."
        self.bare = self.skeleton.base_model is self.skeleton
        transforms = get_model_conversion_mapping(self.skeleton)
        self._renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        self._converters = [each for each in transforms if not isinstance(each, WeightRenaming)]

    def loaded(self, key: str) -> tuple[str, bool]:
        """A key's name in the loaded model, and whether loading fuses or reshapes its tensor."""
        prefix = self.skeleton.base_model_prefix
        name, _ = rename_source_key(key, self._renamings, [], prefix, self.state)
        _, fused = rename_source_key(key, self._renamings, self._converters, prefix, self.state)
        return name, bool(fused)


_NAMINGS: dict[str, Naming] = {}


def naming_of(config: Any) -> Naming:
    """Fine-tunes share a config, and even without weights a large model takes long to build."""
    if (key := config.to_json_string()) not in _NAMINGS:
        _NAMINGS[key] = Naming(config)
    return _NAMINGS[key]
