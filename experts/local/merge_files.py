"""The files that `foe merge` writes beside weights. This module doesn't import torch.

Every merge has a `merge.json`. `merge_method: emr` writes a folder called a pack:

    base-<checksum>.safetensors       shared by its experts
    unified-<checksum>.safetensors    likewise
    <expert>/emr.json                 the checksum and its scale, beside its config and tokenizer
    <expert>/masks.safetensors        a bit for each shared weight
    <expert>/own.safetensors          what it doesn't share, such as its head

No file of a pack has a name that transformers would load. The checksum keeps an expert that was
moved into another pack from running on the wrong weights.
"""

import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

from pydantic import BaseModel, Field, FiniteFloat

MARKER = "emr.json"
MASKS = "masks.safetensors"
OWN = "own.safetensors"
NOTE = "merge.json"


class Marker(BaseModel):
    """The contents of an expert's `emr.json`."""

    format: Literal[1] = 1
    checksum: Annotated[str, Field(pattern="^[0-9a-f]+$")]
    scale: FiniteFloat


class SharedFiles(NamedTuple):
    """The paths of a pack's two shared files."""

    base: Path
    unified: Path


def is_packed(source: str | Path) -> bool:
    return Path(source, MARKER).is_file()


def experts_in(pack: Path) -> list[str]:
    return sorted(marker.parent.name for marker in pack.glob(f"*/{MARKER}"))


def read_marker(expert: Path) -> Marker:
    try:
        return Marker.model_validate_json((expert / MARKER).read_bytes())
    except ValueError:
        raise ValueError(f"its {MARKER} is damaged, or from a later version; merge again") from None


def shared_files(pack: Path, checksum: str) -> SharedFiles:
    return SharedFiles(*(pack / f"{name}-{checksum}.safetensors" for name in SharedFiles._fields))


def files_shared_by(expert: Path) -> SharedFiles:
    return shared_files(expert.resolve().parent, read_marker(expert).checksum)


def write_note(folder: Path, method: str, seconds: float, **more: object) -> None:
    note = {"merge_method": method, "seconds": round(seconds, 2), **more}
    (folder / NOTE).write_text(json.dumps(note, indent=2) + "\n")


def merge_seconds(weight_files: Iterable[Path]) -> float | None:
    """Return how long these weights took to merge, or None if they aren't one whole merge."""
    match list({path.with_name(NOTE) for path in weight_files}):
        case [note] if note.is_file():
            return float(json.loads(note.read_bytes())["seconds"])
    return None


def weight_files(model: str, folder: Path) -> set[Path]:
    """List a model's weight files on this machine. A hub model has none until it is cached."""
    from huggingface_hub import try_to_load_from_cache

    local = (folder / Path(model).expanduser()).resolve()
    files: list[Path] = []
    with suppress(ValueError):  # a bad name or a damaged pack, which starting it explains
        if not local.is_dir():
            config = try_to_load_from_cache(model, "config.json")
            if not isinstance(config, str):
                return set()
            local = Path(config).parent
        files += local.glob("*.safetensors")
        if is_packed(local):
            files += files_shared_by(local)
    return {path for path in files if path.is_file()}
