"""Writing a merge: one tensor at a time, into a folder that appears whole or not at all.

safetensors' own writer needs every tensor in memory.
"""

import json
import math
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import BinaryIO

import torch
from filelock import FileLock, Timeout
from torch import Tensor
from tqdm import tqdm

from experts.core.errors import SetupError
from experts.local.merge_files import NOTE
from experts.merging.checkpoint import DTYPES, WEIGHTS
from experts.merging.sources import Rule, SourceModels

Layout = Mapping[str, tuple[Sequence[int], torch.dtype]]

_CODES = {dtype: code for code, dtype in DTYPES.items()}


def write_model(sources: SourceModels, rule: Rule, folder: Path) -> None:
    """Write the merge as an ordinary transformers folder."""
    sources.auxiliary.save(folder)
    # The heads go first, so that labels that differ are found at once.
    names = sorted(sources.written, key=lambda name: name not in sources.heads)
    layout = {name: (sources.first.tensors[name].shape, sources.dtype(name)) for name in names}
    write_tensors(folder / WEIGHTS, layout, partial(sources.merged, rule))
    config = deepcopy(sources.first.config)
    largest = max(sources.names, key=lambda name: math.prod(layout[name][0]))
    config.dtype = sources.dtype(largest)
    for key in config.sub_configs:
        if part := getattr(config, key, None):
            part.dtype = config.dtype
    # transformers marks every T5 as tied, but other programs go by what the file says.
    original = json.loads((sources.first.folders[-1] / "config.json").read_bytes())
    if original.get("tie_word_embeddings") is False:
        config.tie_word_embeddings = False
    config.save_pretrained(folder)


def write_tensors(
    path: Path, layout: Layout, make: Callable[[str], Tensor | Iterable[Tensor]]
) -> None:
    """Write a safetensors file. Each tensor is made, cast, checked and freed in turn.

    `make` may give a tensor in blocks of rows.
    """
    names = sorted(layout, key=lambda name: -layout[name][1].itemsize)  # keeps each one aligned
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name in names:
        shape, dtype = layout[name]
        start = end
        end = end + math.prod(shape) * dtype.itemsize
        entries[name] = {"dtype": _CODES[dtype], "shape": list(shape), "data_offsets": [start, end]}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for name in tqdm(names, "Merging", unit="tensor", disable=None, leave=False):
            _write(file, name, make(name), *layout[name])


def _write(
    file: BinaryIO,
    name: str,
    made: Tensor | Iterable[Tensor],
    shape: Sequence[int],
    dtype: torch.dtype,
) -> None:
    shapes = []
    for block in [made] if isinstance(made, Tensor) else made:
        file.write(_bytes(name, block, dtype))
        shapes.append(tuple(block.shape))
    whole = (sum(each[0] for each in shapes), *shapes[0][1:]) if shapes[0] else ()
    assert whole == tuple(shape), f"{name} is {whole}, not {shape}"


def _bytes(name: str, tensor: Tensor, dtype: torch.dtype) -> memoryview:
    cast = tensor.detach().to("cpu", dtype)
    if not _is_finite(cast):
        if _is_finite(tensor):
            raise SetupError(f"{name} is too large for {dtype}; set `out_dtype: float32`")
        raise SetupError(
            f"{name} would hold NaN or infinity; see whether one of the models does, "
            "or a parameter is far too large"
        )
    return cast.reshape(-1).contiguous().view(torch.uint8).numpy().data


def _is_finite(tensor: Tensor) -> bool:
    """Check the extremes, which any NaN reaches. `isfinite` would allocate twice the tensor."""
    if not tensor.is_floating_point() or not tensor.numel():
        return True
    return all(map(math.isfinite, tensor.detach().aminmax()))


def files_in(folder: Path) -> list[str]:
    paths = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return sorted(path.relative_to(folder).as_posix() for path in paths)


def require_replaceable(folder: Path, inputs: Iterable[Path] = ()) -> None:
    """Refuse a folder that holds anything but an unchanged older merge."""
    if any(path.resolve().is_relative_to(folder.resolve()) for path in inputs):
        raise SetupError(f"{folder} holds an input of this merge; name another folder with -o")
    if folder.exists() and not folder.is_dir():
        raise SetupError(f"{folder} is a file; name a folder with -o")
    if folder.resolve().is_mount() or folder.resolve() == Path.cwd():
        raise SetupError(f"{folder} cannot be swapped for the result; name a folder inside it")
    merged = []
    with suppress(OSError, ValueError, LookupError, TypeError):
        merged = [NOTE, *json.loads((folder / NOTE).read_bytes())["files"]]
    for file in files_in(folder):
        if file not in merged:
            raise SetupError(
                f"{folder} holds {file}, which no merge wrote; name a new or empty folder with -o"
            )
        if (folder / file).lstat().st_mtime_ns > (folder / NOTE).stat().st_mtime_ns:
            raise SetupError(
                f"{folder / file} has changed since it was merged; name another folder with -o"
            )


@contextmanager
def atomic_folder(folder: Path) -> Iterator[Path]:
    """Yield an empty folder, which replaces `folder` if the block succeeds.

    The work is in one hidden folder beside it, which the next run clears if this one is killed.
    """
    folder = folder.resolve()  # a link stays a link
    work = folder.with_name(f".{folder.name}.partial")
    draft, old = work / "draft", work / "old"
    work.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(work / "lock").acquire(blocking=False)
    except Timeout:
        raise SetupError(f"another merge is writing {folder}") from None
    with lock:
        try:
            for left in (draft, old):
                shutil.rmtree(left, ignore_errors=True)
            draft.mkdir()
            yield draft
            for name in files_in(draft):
                with (draft / name).open("rb") as file:
                    os.fsync(file.fileno())
            require_replaceable(folder)  # files may have come while the merge ran
            if folder.exists():
                folder.rename(old)
            draft.rename(folder)
        finally:
            if old.exists() and not folder.exists():
                old.rename(folder)
            shutil.rmtree(work, ignore_errors=True)
