"""The answers of an unfinished `collect`, appended as they arrive so that a kill loses none."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from filelock import FileLock, Timeout

from experts.core.types import Output
from foe_service.core.errors import InputError
from foe_service.core.files import json_line, read_json_lines, remove_drafts


@dataclass(frozen=True)
class Entry:
    """One expert's answer to one example."""

    example: str  # a digest of its id, input and settings
    expert: str  # or one of its samples, such as `large#2`
    fingerprint: str
    output: Output | None
    refreshed: bool


@dataclass
class Journal:
    """An open journal file."""

    path: Path
    file: IO[bytes]

    def entries(self) -> Iterator[Entry]:
        for line, data in read_json_lines(self.path):
            try:
                yield Entry(**data | {"output": data["output"] and Output(**data["output"])})
            except (TypeError, KeyError, ValueError) as error:
                raise InputError(f"{self.path}:{line}: not a line that `collect` wrote") from error

    def append(self, entries: Iterable[Entry]) -> None:
        lines = (
            vars(entry) | {"output": entry.output and entry.output.to_json()} for entry in entries
        )
        self.file.write(b"".join(map(json_line, lines)))
        self.file.flush()
        os.fsync(self.file.fileno())

    def clear(self) -> None:
        self.file.truncate(0)


@contextmanager
def open_journal(records: Path) -> Iterator[Journal]:
    """The journal beside `records`, for this process alone. It is removed if it ends empty."""
    path = records.with_name(records.name + ".journal")
    lock = FileLock(records.with_name(f".{records.name}.lock"), blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise InputError(
            f"{records}: another `foe collect` is writing to it; wait for it, or name another file"
        ) from None
    try:
        remove_drafts(records)
        with path.open("ab") as file:
            file.truncate(path.read_bytes().rfind(b"\n") + 1)  # a kill can tear the last line
            yield Journal(path, file)
    finally:
        if path.is_file() and not path.stat().st_size:
            path.unlink()
        Path(lock.lock_file).unlink(missing_ok=True)
        lock.release()
