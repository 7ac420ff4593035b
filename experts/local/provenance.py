"""Where a model's weights are, and the note that `foe merge` leaves beside them."""

import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from experts.local.merge_files import files_shared_by, is_packed

NOTE = "merge.json"


def write_note(folder: Path, method: str, seconds: float, **more: object) -> None:
    note = {"merge_method": method, "seconds": round(seconds, 2), **more}
    (folder / NOTE).write_text(json.dumps(note, indent=2) + "\n")


def merge_seconds(weight_files: Iterable[Path]) -> float | None:
    """How long these weights took to merge. None for no merge, and for one expert of a pack."""
    match list({path.with_name(NOTE) for path in weight_files}):
        case [note] if note.is_file():
            return float(json.loads(note.read_bytes())["seconds"])
    return None


def weight_files(model: str, folder: Path) -> set[Path]:
    """Those that it needs on this machine. A hub model has none until it is in the cache."""
    from huggingface_hub import try_to_load_from_cache

    local = (folder / Path(model).expanduser()).resolve()
    files: list[Path] = []
    with suppress(ValueError):  # a bad name or a damaged pack, which starting it explains
        if not local.is_dir():
            if not isinstance(config := try_to_load_from_cache(model, "config.json"), str):
                return set()
            local = Path(config).parent
        files += local.glob("*.safetensors")
        files += files_shared_by(local) if is_packed(local) else ()
    return {path for path in files if path.is_file()}
