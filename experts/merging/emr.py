"""EMR-Merging (Huang et al., 2024): many fine-tunes of one base in the memory of a few.

Fine-tune k is rebuilt as base + scale[k] × mask[k] × unified. A pack is written in one pass over
the fine-tunes, which holds one tensor of each.
"""

import hashlib
import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

import numpy as np
import torch
from torch import Tensor

from experts.core.errors import SetupError
from experts.local.merge_files import MARKER, MASKS, OWN, Marker, SharedFiles, shared_files
from experts.merging.checkpoint import Checkpoint
from experts.merging.recipe import Job, Method
from experts.merging.sources import SourceModels, require_own_heads, require_same_tokens
from experts.merging.writing import write_tensors

log = logging.getLogger(__name__)


class Election:
    """Elects the unified task vector a tensor at a time, and sums up each model's scale.

    As in the authors' code, a scale sums over tensors' means, so a bias counts like a matrix.
    """

    def __init__(self, count: int) -> None:
        self._wanted, self._kept = [0.0] * count, [0.0] * count

    def elect(self, deltas: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """Return the unified tensor, and a packed mask for each task vector."""
        positive = sum(deltas, torch.zeros(())) > 0
        masks = [torch.where(positive, delta > 0, delta < 0) for delta in deltas]
        largest = torch.zeros_like(deltas[0])
        for delta, mask in zip(deltas, masks, strict=True):
            torch.maximum(largest, delta.abs() * mask, out=largest)
        for k, (delta, mask) in enumerate(zip(deltas, masks, strict=True)):
            self._wanted[k] += float(delta.abs().mean())
            self._kept[k] += float((largest * mask).mean())
        return torch.where(positive, largest, -largest), [pack_bits(mask) for mask in masks]

    @property
    def scales(self) -> list[float]:
        pairs = zip(self._wanted, self._kept, strict=True)
        return [wanted / kept if kept else 0.0 for wanted, kept in pairs]


def pack_bits(mask: Tensor) -> Tensor:
    """Pack along the last axis, so that a row can be unpacked by itself."""
    return torch.from_numpy(np.packbits(mask.numpy(), axis=-1))


def pack(job: Job) -> None:
    sources = job.sources
    names = _expert_names(sources.models)
    require_own_heads(sources, "emr")
    require_same_tokens(sources, "emr")
    if len(names) <= 2:
        log.warning(
            "A pack is the size of two models and a bit, so it saves memory only from three"
        )
    shared = [name for name in sources.names if _is_shared(sources, name)]
    election = Election(len(names))
    with TemporaryFile(dir=job.folder) as file:
        masks = _Masks(file)
        unnamed = shared_files(job.folder, "0")
        _write_shared(sources, shared, election, masks, unnamed)
        checksum = _checksum(unnamed)
        for old, new in zip(unnamed, shared_files(job.folder, checksum), strict=True):
            old.rename(new)
        for k, (name, scale) in enumerate(zip(names, election.scales, strict=True)):
            folder = job.folder / name
            folder.mkdir()
            masks.write(k, folder / MASKS)
            _write_own(sources, sources.models[k], set(shared), folder)
            marker = Marker(checksum=checksum, scale=scale)
            (folder / MARKER).write_text(marker.model_dump_json(indent=2) + "\n")
    job.note["experts"] = names


METHOD = Method(pack, base="required")


def _expert_names(models: Sequence[Checkpoint]) -> list[str]:
    names = [m.folders[0].resolve().name if m.name in ("", "..") else m.name for m in models]
    for k, name in enumerate(names):
        first = names.index(name)
        if first != k:
            raise SetupError(
                f"{models[first].source} and {models[k].source} would both become the expert "
                f"{name}; rename one of the folders, or link to it under another name"
            )
    return names


def _is_shared(sources: SourceModels, name: str) -> bool:
    """Whether the experts share a tensor. Heads, scalars and what the base lacks stay apart."""
    everyone = [model.tensors.get(name) for model in sources.models]
    return (
        sources.has_base(name)
        and name not in sources.heads
        and all(it and it.used and not it.tied and it.shape and all(it.shape) for it in everyone)
    )


class _Masks:
    """Keeps the masks on disk: every expert's come at once, but files are written in turn."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._shapes: dict[str, Sequence[int]] = {}
        self._offsets: dict[tuple[int, str], int] = {}

    def add(self, name: str, masks: Sequence[Tensor]) -> None:
        self._shapes[name] = masks[0].shape
        for k, mask in enumerate(masks):
            self._offsets[k, name] = self._file.tell()
            np.save(self._file, mask.numpy())

    def write(self, k: int, path: Path) -> None:
        def read(name: str) -> Tensor:
            self._file.seek(self._offsets[k, name])
            return torch.from_numpy(np.load(self._file))

        write_tensors(path, {n: (shape, torch.uint8) for n, shape in self._shapes.items()}, read)


def _write_shared(
    sources: SourceModels,
    names: Sequence[str],
    election: Election,
    masks: _Masks,
    files: SharedFiles,
) -> None:
    assert sources.base is not None
    stored = sources.base.tensors

    def unified(name: str) -> Tensor:
        base = stored[name].read()
        tensor, bits = election.elect([each.sub_(base) for each in sources.tensors(name)])
        masks.add(name, bits)
        return tensor

    layout = {name: (stored[name].shape, sources.dtype(name)) for name in names}
    write_tensors(files.base, layout, lambda name: stored[name].read())
    write_tensors(files.unified, layout, unified)


def _write_own(sources: SourceModels, model: Checkpoint, shared: set[str], folder: Path) -> None:
    own = {
        stored.key: stored
        for name, stored in model.tensors.items()
        if name not in shared and stored.used and not stored.tied
    }
    layout = {
        key: (it.shape, sources.out_dtype or it.dtype if it.dtype.is_floating_point else it.dtype)
        for key, it in own.items()
    }
    write_tensors(folder / OWN, layout, lambda key: own[key].read())
    model.config.save_pretrained(folder)
    donors = [each for each in (model, sources.base, *sources.models) if each]
    replace(sources.auxiliary, donors=donors).save(folder)


def _checksum(files: SharedFiles) -> str:
    both = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            both.update(hashlib.file_digest(file, "sha256").digest())
    return both.hexdigest()[:12]
