"""The files of a pack: the folder that `merge_method: emr` writes.

    base-<checksum>.safetensors       shared by its experts
    unified-<checksum>.safetensors    likewise
    <expert>/emr.json                 the checksum and its scale, beside its config and tokenizer
    <expert>/masks.safetensors        a bit for each shared weight
    <expert>/own.safetensors          what it shares with nobody, such as its head

No file has a name that transformers would load. The checksum keeps an expert that was moved into
another pack from running on the wrong weights.
"""

from pathlib import Path
from typing import Annotated, Literal, NamedTuple

from pydantic import BaseModel, Field, FiniteFloat

MARKER = "emr.json"
MASKS = "masks.safetensors"
OWN = "own.safetensors"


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
