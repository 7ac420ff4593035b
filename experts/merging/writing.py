"""Writing a model one tensor at a time. safetensors' own writer needs them all in memory."""

import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import BinaryIO

import torch
from torch import Tensor
from tqdm import tqdm

from experts.core.errors import SetupError
from experts.merging.checkpoint import DTYPES, WEIGHTS
from experts.merging.sources import Lineup, Rule

Layout = Mapping[str, tuple[Sequence[int], torch.dtype]]

_CODES = {dtype: code for code, dtype in DTYPES.items()}


def write_model(lineup: Lineup, rule: Rule, folder: Path) -> None:
    """An ordinary transformers folder."""
    lineup.companions.save(folder)
    # The heads go first, so that labels that differ are found at once.
    names = sorted(lineup.written, key=lambda name: name not in lineup.heads)
    layout = {name: (lineup.lead.tensors[name].shape, lineup.dtype(name)) for name in names}
    write_tensors(folder / WEIGHTS, layout, partial(lineup.merged, rule))
    config = deepcopy(lineup.lead.config)
    config.dtype = lineup.dtype(max(lineup.names, key=lambda name: math.prod(layout[name][0])))
    for key in config.sub_configs:
        if part := getattr(config, key, None):
            part.dtype = config.dtype
    # transformers marks every T5 as tied, but other programs go by what the file says.
    original = json.loads((lineup.lead.folders[-1] / "config.json").read_bytes())
    if original.get("tie_word_embeddings") is False:
        config.tie_word_embeddings = False
    config.save_pretrained(folder)


def write_tensors(
    path: Path, layout: Layout, make: Callable[[str], Tensor | Iterable[Tensor]]
) -> None:
    """A safetensors file. Each tensor is made, cast to its dtype, checked and let go in turn.

    `make` may give a tensor in blocks of rows.
    """
    names = sorted(layout, key=lambda name: -layout[name][1].itemsize)  # keeps each one aligned
    entries, end = dict[str, object](__metadata__={"format": "pt"}), 0
    for name in names:
        shape, dtype = layout[name]
        start, end = end, end + math.prod(shape) * dtype.itemsize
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
    """From its extremes, which NaN takes over: `isfinite` would allocate twice the tensor."""
    if not tensor.is_floating_point() or not tensor.numel():
        return True
    return all(map(math.isfinite, tensor.detach().aminmax()))
