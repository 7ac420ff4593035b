"""JSON Lines in and out, plain or gzipped, and writes that a crash cannot leave half done."""

import glob
import gzip
import json
import os
import shutil
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from foe_service.errors import InputError

_OTHER_FORMATS = {".csv", ".tsv", ".parquet", ".xls", ".xlsx", ".zip", ".bz2", ".xz", ".zst"}


def check_format(path: Path) -> None:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in _OTHER_FORMATS:
        raise InputError(
            f"{path}: {suffix} files are not supported; use JSON Lines (.jsonl or .jsonl.gz), "
            "with one object a line"
        )


def _is_gzip(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def read_json_lines(path: Path) -> Iterator[tuple[int, Any]]:
    """Each value with its line number. Blank lines are skipped."""
    check_format(path)
    number = 0
    try:
        with (gzip.open if _is_gzip(path) else open)(path, "rb") as lines:
            for number, line in enumerate(lines, 1):
                if text := line.decode("utf-8-sig").strip():
                    yield number, json.loads(text, object_pairs_hook=_without_repeats)
    except UnicodeDecodeError as error:
        raise InputError(f"{path}:{number}: not text in UTF-8; save it as UTF-8") from error
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        if error.doc.startswith("["):
            cause = "this looks like a JSON array; `jq -c '.[]'` converts one"
        raise InputError(f"{path}:{number}: not one JSON object a line: {cause}") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}:{number}: {error}") from error
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path}:{number + 1}: the gzip data is cut off or damaged") from error
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"the key {max(keys, key=keys.count)!r} appears twice")
    return result


def json_line(value: Any) -> bytes:
    # Half of a surrogate pair can't be UTF-8; its escape is the JSON for it.
    return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"


def write_json_lines(path: Path, values: Iterable[Any]) -> None:
    with replacing(path) as file:
        if _is_gzip(path):
            with gzip.GzipFile("", "wb", fileobj=file, mtime=0) as packed:
                packed.writelines(map(json_line, values))
        else:
            file.writelines(map(json_line, values))


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` once it is whole and on disk."""
    path = path.resolve()  # a link stays a link
    draft = path.with_name(f".{path.name}.partial-{os.getpid()}")
    try:
        with draft.open("wb") as file:
            if path.exists():
                shutil.copymode(path, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def remove_drafts(path: Path) -> None:
    """Clear away what killed writers of `path` left. Only its one writer may call this."""
    path = path.resolve()
    for draft in path.parent.glob(f".{glob.escape(path.name)}.partial-*"):
        draft.unlink()
