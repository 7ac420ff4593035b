"""What a folder holds beside weights: the tokenizer, an image processor, generation settings."""

import shutil
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers

from experts.core.errors import SetupError
from experts.local.loading import load_tokenizer, loading
from experts.merging.checkpoint import Checkpoint

VOCABULARY = ("tokenizer.json", "vocab.*", "merges.txt", "*.model", "*.spm", "added_tokens.json")
TOKENIZER = (*VOCABULARY, "tokenizer_config.json", "special_tokens_map.json", "chat_template.*")
PROCESSOR = ("*processor_config.json",)
GENERATION = ("generation_config.json",)


def files_of(models: Sequence[Checkpoint], patterns: Sequence[str]) -> list[Path]:
    """From the first folder that has any: files of two tokenizers must not be mixed."""
    for folder in (folder for model in models for folder in model.folders):
        if files := sorted({file for pattern in patterns for file in folder.glob(pattern)}):
            return files
    return []


def tokenizer_of(models: Sequence[Checkpoint]) -> Any:
    """That of the first to have one."""
    for model in models:
        if files := files_of([model], VOCABULARY):
            with loading(f"the tokenizer of {model.source}"):
                return load_tokenizer(str(files[0].parent))
    return None


def commonest_chat_template(models: Sequence[Checkpoint]) -> str | None:
    templates = (getattr(tokenizer_of([model]), "chat_template", None) for model in models)
    counts = Counter(template for template in templates if isinstance(template, str))
    return counts.most_common(1)[0][0] if counts else None


@dataclass(frozen=True)
class Companions:
    """The files beside the weights, and the models that they come from."""

    donors: Sequence[Checkpoint]  # each kind of file comes from the first that has it
    changed_tokenizer: Any = None

    def tokenizer(self) -> Any:
        tokenizer = self.changed_tokenizer or tokenizer_of(self.donors)
        if tokenizer is None:
            raise SetupError("none of the models has a tokenizer; save one into a model's folder")
        return tokenizer

    def image_processor(self) -> Any:
        if not (files := files_of(self.donors, PROCESSOR)):
            raise SetupError("none of the models has an image processor; save one beside a model")
        with loading(str(files[0])):
            return transformers.AutoImageProcessor.from_pretrained(files[0].parent)

    def save(self, folder: Path) -> None:
        if self.changed_tokenizer:
            self.changed_tokenizer.save_pretrained(folder)
        for kind in (PROCESSOR, GENERATION, () if self.changed_tokenizer else TOKENIZER):
            for file in files_of(self.donors, kind):
                shutil.copyfile(file, folder / file.name)
