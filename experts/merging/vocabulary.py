"""Tokenizers and the other files beside the weights, and matching embedding rows by token.

A model that lacks a token takes the base's row, or else the mean of the models that have it, so
it doesn't move that row. Rows past the last token are padding, and are matched by position.
"""

import filecmp
import logging
import shutil
from collections import Counter
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import AddedToken

from experts.core.errors import SetupError
from experts.local.loading import load_tokenizer, loading
from experts.merging.checkpoint import Checkpoint, LazyTensor

log = logging.getLogger(__name__)

VOCABULARY = ("tokenizer.json", "vocab.*", "merges.txt", "*.model", "*.spm", "added_tokens.json")
TOKENIZER = (*VOCABULARY, "tokenizer_config.json", "special_tokens_map.json", "chat_template.*")
PROCESSOR = ("*processor_config.json",)
GENERATION = ("generation_config.json",)


_SPECIAL_IDS = ("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id")


def files_of(models: Sequence[Checkpoint], patterns: Sequence[str]) -> list[Path]:
    """Find the files in the first folder that has any, so that two tokenizers aren't mixed."""
    for folder in (folder for model in models for folder in model.folders):
        if files := sorted({file for pattern in patterns for file in folder.glob(pattern)}):
            return files
    return []


def tokenizer_of(models: Sequence[Checkpoint]) -> Any:
    """Load the tokenizer of the first model that has one."""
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
class AuxiliaryFiles:
    """The files beside the weights, and the models that they come from."""

    donors: Sequence[Checkpoint]  # each kind of file comes from the first that has it
    changed_tokenizer: Any = None

    def tokenizer(self) -> Any:
        tokenizer = self.changed_tokenizer or tokenizer_of(self.donors)
        if tokenizer is None:
            raise SetupError("none of the models has a tokenizer; save one into a model's folder")
        return tokenizer

    def image_processor(self) -> Any:
        files = files_of(self.donors, PROCESSOR)
        if not files:
            raise SetupError("none of the models has an image processor; save one beside a model")
        with loading(str(files[0])):
            return transformers.AutoImageProcessor.from_pretrained(files[0].parent)

    def save(self, folder: Path) -> None:
        if self.changed_tokenizer:
            self.changed_tokenizer.save_pretrained(folder)
        for kind in (PROCESSOR, GENERATION, () if self.changed_tokenizer else TOKENIZER):
            for file in files_of(self.donors, kind):
                shutil.copyfile(file, folder / file.name)


def size_of(model: Checkpoint) -> int:
    return getattr(model.config.get_text_config(), "vocab_size", 0)


def same_vocabulary_files(models: Sequence[Checkpoint]) -> bool:
    """Whether the vocabulary files are identical. It saves loading each model's tokenizer."""
    if len(set(map(size_of, models))) != 1:
        return False
    found = filter(None, (files_of([model], VOCABULARY) for model in models))
    same = partial(filecmp.cmp, shallow=False)
    return all(len(a) == len(b) and all(map(same, a, b)) for a, b in pairwise(found))


def extend(tokenizer: Any, models: Sequence[Checkpoint]) -> int:
    """Add the tokens that only other models have, and count them."""
    before = len(tokenizer)
    for model in models:
        other = tokenizer_of([model])
        if other is None:
            continue
        known = tokenizer.get_vocab()
        added = other.added_tokens_decoder
        new = sorted((i, token) for token, i in other.get_vocab().items() if token not in known)
        if pieces := sum(i not in added for i, _ in new):
            log.warning(
                "%s splits text in another way: %d of its tokens will match only as whole words",
                model.source,
                pieces,
            )
        tokenizer.add_tokens([added.get(i) or AddedToken(t, single_word=True) for i, t in new])
    return len(tokenizer) - before


@dataclass(frozen=True)
class _Table:
    """One model's tensor, and where in it each row of the result is: -1 if nowhere."""

    stored: LazyTensor
    axis: int
    rows: Tensor

    def take(self, wanted: Tensor) -> Tensor:
        return self.stored.read().movedim(self.axis, 0)[self.rows[wanted]]


def with_rows_of(
    tokens: Mapping[str, int],
    size: int,
    donor: Checkpoint,
    models: Mapping[str, Checkpoint],
    base: str | None,
) -> dict[str, Checkpoint]:
    """Give the models `size` rows each, in the order of `tokens`, which began as the donor's."""
    rows = {}
    for source, model in models.items():
        tokenizer = tokenizer_of([model])
        # Without a tokenizer, a model of the donor's size is taken to have the donor's tokens.
        if tokenizer or size_of(model) == size_of(donor):
            own_tokens = tokenizer.get_vocab() if tokenizer else tokens
            rows[source] = _rows(tokens, size, own_tokens, model)
    if all(own.equal(torch.arange(size_of(models[source]))) for source, own in rows.items()):
        return dict(models)

    tables = {}
    for source in rows:
        model = models[source]
        axes = model.axes(partial(_resize, size=size_of(model) + 1, donor=model))
        tables[source] = {
            n: _Table(model.tensors[n], axis, rows[source]) for n, axis in axes.items()
        }
    aligned = dict(models)
    for source, own in tables.items():
        tensors, config = dict(models[source].tensors), deepcopy(models[source].config)
        for name, table in own.items():
            everyone = {other: found[name] for other, found in tables.items() if name in found}
            fallback = [everyone.pop(base)] if base in everyone else []
            shape = tuple(size if i == table.axis else n for i, n in enumerate(table.stored.shape))
            read = partial(_filled, table, [fallback, list(everyone.values())])
            tensors[name] = replace(table.stored, shape=shape, read=read)
        _resize(config, size, donor)
        aligned[source] = replace(models[source], config=config, tensors=tensors)
    return aligned


def _resize(config: Any, size: int, donor: Checkpoint) -> None:
    ours = config.get_text_config()
    theirs = donor.config.get_text_config()
    ours.vocab_size = size
    for key in _SPECIAL_IDS:
        if getattr(theirs, key, None) is not None:
            setattr(ours, key, getattr(theirs, key))


def _rows(
    tokens: Mapping[str, int], size: int, own: Mapping[str, int], model: Checkpoint
) -> Tensor:
    """For each row of the result, give the model's row for that token, or -1."""
    taken = set(own.values())
    rows = [-1 if i in taken else i for i in range(size)]
    for token, i in tokens.items():
        rows[i] = own.get(token, -1)
    return torch.tensor([row if row < size_of(model) else -1 for row in rows])


def _filled(table: _Table, fallbacks: Sequence[Sequence[_Table]]) -> Tensor:
    """Reorder a table, and fill its missing rows from the first group that has them."""
    missing = table.rows < 0
    result = table.take(torch.ones_like(missing))
    result[missing] = 0
    for group in fallbacks:
        counts = torch.zeros(len(missing))
        for other in group:
            found = missing & (other.rows >= 0)
            if found.any():
                result[found] += other.take(found)
                counts += found
        result /= counts.clamp(min=1).reshape(-1, *[1] * (result.ndim - 1))
        missing &= counts == 0
    if missing.any():  # a row of zeros could outscore every real token
        result[missing] = result.sum(0) / (~missing).sum()
    return result.movedim(0, table.axis).contiguous()
