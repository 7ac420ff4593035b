"""A folder that appears whole or not at all, and takes the place of nothing but an older merge."""

import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from experts.core.errors import SetupError
from experts.local.provenance import NOTE


def files_in(folder: Path) -> list[str]:
    paths = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return sorted(path.relative_to(folder).as_posix() for path in paths)


def require_free(folder: Path, inputs: Iterable[Path] = ()) -> None:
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
def drafting(folder: Path) -> Iterator[Path]:
    """All work is in one hidden folder beside it, which the next run clears if this is killed."""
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
            require_free(folder)  # files may have come while the merge ran
            if folder.exists():
                folder.rename(old)
            draft.rename(folder)
        finally:
            if old.exists() and not folder.exists():
                old.rename(folder)
            shutil.rmtree(work, ignore_errors=True)
