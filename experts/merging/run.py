"""Running one merge: open the recipe's models, run its method, and write the folder."""

import logging
import math
import os
import time
from collections.abc import Sequence
from pathlib import Path

import torch
from huggingface_hub import snapshot_download

from experts.core.errors import SetupError
from experts.local.loading import loading
from experts.local.merge_files import write_note
from experts.merging import adapters, vocabulary
from experts.merging.checkpoint import Checkpoint, open_checkpoint
from experts.merging.layers import restack
from experts.merging.methods import METHODS
from experts.merging.recipe import Example, Job, Piece, Recipe
from experts.merging.sources import SourceModels, in_order_of, warn_of_unnamed_labels, with_head_of
from experts.merging.vocabulary import (
    GENERATION,
    PROCESSOR,
    TOKENIZER,
    AuxiliaryFiles,
    commonest_chat_template,
    tokenizer_of,
)
from experts.merging.writing import atomic_folder, files_in, require_replaceable, write_model

log = logging.getLogger(__name__)


_DOWNLOADED = ["config.json", "model*.safetensors*", "adapter_*.json", "adapter_*.safetensors"]


def merge(
    recipe: Recipe,
    sources: SourceModels,
    folder: Path,
    examples: Sequence[Sequence[Example]] = (),
    shared_examples: Sequence[Example] = (),
) -> None:
    started = time.perf_counter()
    method = METHODS[recipe.method]
    require_replaceable(
        folder, (path for model in sources.auxiliary.donors for path in model.folders)
    )
    if method.same_shapes:
        sources.require_same_shapes()
    _warn_of_unused_filters(recipe, sources)
    with atomic_folder(folder) as draft:
        job = Job(method, sources, recipe.models, draft, examples, shared_examples)
        if rule := method.run(job):
            write_model(sources, rule, draft)
        note = {
            "models": [model.name for model in sources.models],
            "base_model": sources.base and sources.base.name,
            **job.note,
            "files": files_in(draft),
        }
        write_note(draft, recipe.method, time.perf_counter() - started, **note)


def _warn_of_unused_filters(recipe: Recipe, sources: SourceModels) -> None:
    """Warn of filters that match nothing, as in a recipe for another architecture."""
    given = (piece.parameters.values() for pieces in recipe.models for piece in pieces)
    for text in sorted({c.filter for settings in given for clauses in settings for c in clauses}):
        if not any(text in name for name in sources.names):
            log.warning("The filter %r is in no tensor's name, so it has no effect", text)


def open_sources(recipe: Recipe) -> SourceModels:
    """Open each of the recipe's models, and match their labels, tokens and layers."""
    base = recipe.base[0].model if recipe.base else None
    names = dict.fromkeys(p.model for pieces in [*recipe.models, recipe.base] for p in pieces)
    opened = {source: _open(source, recipe.folder, base) for source in names}
    first = max(opened.values(), key=lambda model: bool(model.labels))  # the first classifier
    warn_of_unnamed_labels(list(opened.values()))
    opened = {source: in_order_of(first, model) for source, model in opened.items()}
    opened, auxiliary = _with_one_tokenizer(opened, base, recipe)

    def assembled(pieces: Sequence[Piece]) -> Checkpoint:
        slices = [(opened[piece.model], piece.layers) for piece in pieces if piece.layers]
        return restack(slices) if slices else opened[pieces[0].model]

    models = list(map(assembled, recipe.models))
    if classifiers := [model for model in models if model.labels]:
        models = [model if model.labels else with_head_of(classifiers, model) for model in models]
    return SourceModels.of(
        models,
        assembled(recipe.base) if recipe.base else None,
        auxiliary,
        getattr(torch, recipe.dtype) if recipe.dtype else None,
    )


def _open(source: str, root: Path, base: str | None) -> Checkpoint:
    """Open a model. An adapter goes on the model before its `+`, else `base`, else its own."""
    base_source, _, name = ("", "", source) if (root / source).exists() else source.rpartition("+")
    folder = _locate(name, root)
    if not base_source and not (folder / adapters.SETTINGS).is_file():
        return open_checkpoint(source, folder)
    own = adapters.read_settings(source, folder).get("base_model_name_or_path")
    base_source = base_source or (base if base != source else None) or own or ""
    if not base_source or base_source == source:
        raise SetupError(f"the adapter {source} does not name its base; write BASE+{source}")
    return adapters.adapted(_open(base_source, root, None), source, folder)


def _locate(source: str, root: Path) -> Path:
    local = root / os.path.expanduser(source)  # noqa: PTH111 (Path raises for an unknown user)
    if local.exists():
        return local
    if source.startswith((".", "/", "~")) or ("/" in source and local.parent.is_dir()):
        raise SetupError(f"the model folder {local} does not exist")
    name, _, revision = source.partition("@")
    wanted = [*_DOWNLOADED, *TOKENIZER, *PROCESSOR, *GENERATION]
    with loading(f"{source}, which is no folder beside the recipe, from the hub"):
        return Path(snapshot_download(name, revision=revision or None, allow_patterns=wanted))


def _with_one_tokenizer(
    models: dict[str, Checkpoint], base: str | None, recipe: Recipe
) -> tuple[dict[str, Checkpoint], AuxiliaryFiles]:
    union = recipe.tokenizer == "union"
    donors = list(models.values()) if union else [models[recipe.tokenizer]]
    changed = None
    if recipe.pad_to_multiple_of > 1 or not vocabulary.same_vocabulary_files(list(models.values())):
        donor = next((model for model in donors if tokenizer_of([model])), None)
        if donor:
            tokenizer = tokenizer_of([donor])
            if union and vocabulary.extend(tokenizer, donors):
                changed = tokenizer
            tokens = tokenizer.get_vocab()
            size = max(max(tokens.values()) + 1, *map(vocabulary.size_of, donors))
            size = math.ceil(size / recipe.pad_to_multiple_of) * recipe.pad_to_multiple_of
            models = vocabulary.with_rows_of(tokens, size, donor, models, base)
        elif not union or recipe.pad_to_multiple_of > 1:
            raise SetupError(f"{donors[0].source} has no tokenizer to match the models' rows by")
    if template := recipe.chat_template:
        changed = changed or AuxiliaryFiles(donors).tokenizer()
        if template == "auto":
            template = commonest_chat_template(list(models.values()))
        changed.chat_template = template
    return models, AuxiliaryFiles([*donors, *models.values()], changed)
