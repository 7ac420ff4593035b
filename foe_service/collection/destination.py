"""The file that `collect` writes its records to."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from experts.core.samples import Sample
from foe_service.config.loader import Config
from foe_service.core.errors import InputError
from foe_service.core.files import check_format, suffix_of, write_json_array, write_json_lines
from foe_service.data.records import Record
from foe_service.data.sources import Source
from foe_service.data.tables.conversion import TABLES, open_table, write_table


def check_destination(path: Path, examples: Source, config: Config) -> None:
    check_format(path)
    if suffix_of(path) == ".xlsx":
        raise InputError(f"{path}: xlsx is read, not written; name a .csv, which Excel opens")
    if not path.exists():
        return
    if not path.is_file():
        raise InputError(f"{path}: is not a file; name one, such as records.jsonl")
    if (examples.columns or examples.header) and examples.path.resolve() == path.resolve():
        raise InputError(f"{path}: writing to it would rename its columns; name a new file")
    if suffix_of(path) in TABLES and path.stat().st_size:
        table = open_table(path, Source(path).layout(config))
        if table.titled or not table.collected:
            raise InputError(
                f"{path}: this table is not as `collect` writes one, and writing to it would lose "
                "its layout; name a new file, which can start from this one as its examples"
            )


def check_chats_survive(path: Path, rows: Sequence[Record]) -> None:
    """A target holds less than the message that it came from, so the original must stay."""
    if any(row.uncut for row in rows) and rows[0].path.resolve() == path.resolve():
        raise InputError(
            f"{path}: writing to it would take the answers out of its chats; name a new file"
        )


def write_records(path: Path, rows: Sequence[Record], config: Config) -> None:
    records = (_ordered(row).to_json(path.parent) for row in rows)
    if suffix_of(path) in TABLES:
        write_table(path, list(records), Source(path).layout(config))
    else:
        (write_json_array if suffix_of(path) == ".json" else write_json_lines)(path, records)


def _ordered(row: Record) -> Record:
    """Answers arrive in any order; the file should not show it."""
    outputs = dict(sorted((row.outputs or {}).items(), key=lambda pair: Sample.named(pair[0])))
    return replace(row, outputs=outputs, fingerprints=dict(sorted(row.fingerprints.items())))
