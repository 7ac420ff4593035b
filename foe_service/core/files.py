"""Text and JSON in and out, plain or gzipped, and writes that a crash cannot leave half done."""

import glob
import gzip
import json
import os
import re
import shutil
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import IO, Any

from foe_service.core.errors import InputError

_OTHER_FORMATS = {
    *(".xls", ".xlsb", ".xlsm", ".ods", ".numbers", ".feather", ".arrow", ".orc", ".avro", ".pq"),
    *(".tab", ".psv", ".pkl", ".h5", ".db", ".sqlite", ".zip", ".bz2", ".xz", ".zst"),
}
JSON_FORMATS = (".json", ".jsonl", ".ndjson")
_FILLED = re.compile(r"\S")


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def check_format(path: Path) -> None:
    """A name that promises no other format is taken for JSON."""
    suffix = suffix_of(path)
    if packed := _is_gzip(path) and suffix in (".parquet", ".xlsx"):
        suffix += ".gz"
    if packed or suffix in _OTHER_FORMATS:
        raise InputError(
            f"{path}: {suffix} files are not supported; use JSON Lines (.jsonl), .json, .csv, "
            ".tsv or .parquet, or .xlsx for reading"
        )


def _is_gzip(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    number = 0
    try:
        with (gzip.open if _is_gzip(path) else open)(path, "rb") as file:
            for chunk in file:
                for line in chunk.splitlines():
                    number += 1
                    yield number, line.decode()
    except UnicodeDecodeError as error:
        raise InputError(f"{path}:{number}: not text in UTF-8; save it as UTF-8") from error
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path}:{number + 1}: the gzip data is cut off or damaged") from error
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error


def read_text(path: Path) -> str:
    """With every kind of line end as a line feed."""
    return "".join(f"{line}\n" for _, line in _lines(path)).removeprefix("\ufeff")


def read_json(path: Path) -> Iterator[tuple[int, Any]]:
    """The values of JSON Lines or of one JSON array, each with its line."""
    lines = filled_lines(path)
    if first := next(lines, None):
        if not first[1].lstrip().startswith(("[", "{")) and suffix_of(path) not in JSON_FORMATS:
            raise InputError(
                f"{path}:{first[0]}: not JSON. If it is a table, end its name in .csv or .tsv. If "
                "it has no header row, name its columns in order, as in --header target,input"
            )
        read = _array_items if first[1].lstrip().startswith("[") else _line_values
        yield from read(path, chain([first], lines))


def read_json_lines(path: Path) -> Iterator[tuple[int, Any]]:
    """Each value with its line number. Cell lines are skipped."""
    return _line_values(path, filled_lines(path))


def filled_lines(path: Path) -> Iterator[tuple[int, str]]:
    lines = ((number, line.removeprefix("\ufeff")) for number, line in _lines(path))
    return ((number, line) for number, line in lines if line.strip())


def _line_values(path: Path, lines: Iterable[tuple[int, str]]) -> Iterator[tuple[int, Any]]:
    for number, line in lines:
        try:
            yield number, parse_json(line.strip(), "not one JSON object a line")
        except InputError as error:
            raise InputError(f"{path}:{number}: {error}") from error


def _array_items(path: Path, lines: Iterable[tuple[int, str]]) -> Iterator[tuple[int, Any]]:
    numbers, texts = zip(*lines, strict=True)
    text = "\n".join(texts)
    index, counted = 0, 0
    try:
        json.loads(text)  # valid as a whole, so that the walk below only has to find the lines
        at = _after_space(text, text.index("[") + 1)
        while text[at] != "]":
            index, counted = index + text.count("\n", counted, at), at
            value, at = _DECODER.raw_decode(text, at)
            yield numbers[index], value
            at = _after_space(text, at)
            at = _after_space(text, at + (text[at] == ","))
    except json.JSONDecodeError as error:
        line = numbers[error.lineno - 1]
        raise InputError(f"{path}:{line}: not one JSON array: {_cause(error)}") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}:{numbers[index]}: {error}") from error


def _after_space(text: str, at: int) -> int:
    return found.start() if (found := _FILLED.search(text, at)) else at


def parse_json(text: str, complaint: str = "not JSON") -> Any:
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        raise InputError(f"{complaint}: {_cause(error)}") from error
    except (ValueError, RecursionError) as error:
        raise InputError(str(error)) from error


def _cause(error: json.JSONDecodeError) -> str:
    return f"{error.msg.removesuffix(' at')} at column {error.colno}"


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"the key {max(keys, key=keys.count)!r} appears twice")
    return result


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats)


def json_line(value: Any) -> bytes:
    # Half of a surrogate pair can't be UTF-8; its escape is the JSON for it.
    return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"


def write_json_lines(path: Path, values: Iterable[Any]) -> None:
    write_bytes(path, map(json_line, values))


def write_json_array(path: Path, values: Iterable[Any]) -> None:
    items = b",\n".join(json_line(value)[:-1] for value in values)
    write_bytes(path, [b"[\n", items, b"\n]\n"])


def write_bytes(path: Path, chunks: Iterable[bytes]) -> None:
    with replacing(path) as file:
        if _is_gzip(path):
            with gzip.GzipFile("", "wb", fileobj=file, mtime=0) as packed:
                packed.writelines(chunks)
        else:
            file.writelines(chunks)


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


@contextmanager
def private(path: Path, is_so: bool = True) -> Iterator[None]:
    """Let only their owner read this file, and those that are made meanwhile."""
    if not is_so:
        yield
        return
    if path.is_file():
        path.chmod(path.stat().st_mode & 0o700)
    before = os.umask(0o077)
    try:
        yield
    finally:
        os.umask(before)


def remove_drafts(path: Path) -> None:
    """Clear away what killed writers of `path` left. Only its one writer may call this."""
    path = path.resolve()
    for draft in path.parent.glob(f".{glob.escape(path.name)}.partial-*"):
        draft.unlink()
