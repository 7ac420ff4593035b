"""Converting between a table's rows and records in their JSON form.

A table that we write reads back as exactly its records, because each value is tried against the
reader. One that a plain cell would change goes to `NAME:json`, and one whose column's name would be
misread goes to `:json`, which holds the rest of the record.
"""

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

from experts.core.inputs import is_image
from experts.core.types import READ_FROM_TEXT
from foe_service.core.errors import InputError
from foe_service.core.files import json_line, suffix_of
from foe_service.data.chats import parsed
from foe_service.data.tables import binary, delimited
from foe_service.data.tables.layout import (
    COLUMNS,
    FINGERPRINT,
    JSON,
    NO_HEADER,
    QUESTIONS,
    Cells,
    Column,
    Layout,
    Place,
    fold,
    kind_of,
    listing,
    name_of,
    within,
)
from foe_service.data.tables.table import Table

log = logging.getLogger(__name__)


TABLES = (".csv", ".tsv", ".parquet", ".xlsx")

_SURROGATE = re.compile("[\ud800-\udfff]")  # half of a pair can't be UTF-8


def open_table(path: Path, layout: Layout) -> Table:
    if suffix_of(path) == ".parquet":
        if layout.header:
            raise InputError(f"{path}: Parquet has its own names for columns; leave --header out")
        return binary.read_parquet(path)
    if suffix_of(path) == ".xlsx":
        return binary.read_xlsx(path, layout)
    return delimited.read(path, layout)


def read_table(path: Path, layout: Layout, targets: bool) -> Iterator[tuple[int, Any]]:
    table = open_table(path, layout)
    if not table.names:
        return
    table = _with_nested(table, chain(*layout.named.values()))
    columns = dict(enumerate(_columns(table, layout.knowing(table.names))))
    columns = {i: c for i, c in columns.items() if targets or c.place[:1] != ("target",)}
    numeric = [i for i, c in columns.items() if kind_of(c.place, layout) == "number"]
    cells = Cells(
        layout, table.separator, lambda: (row[i] for _, row in table.rows for i in numeric)
    )
    keys = [column.place[0] for column in columns.values() if column.place]
    for line, row in table.rows:
        record: dict[str, Any] = dict.fromkeys(keys)
        try:
            for i, column in columns.items():
                if row[i] is not None:
                    _enter(record, column, cells, row[i])
            _mark_failures(record, layout)
        except InputError as error:
            raise table.error(str(error), line) from None
        if record.keys() & {"outputs", "fingerprints"}:
            record["outputs"] = record.get("outputs") or {}
        yield line, record


def with_flat_outputs(row: Any, layout: Layout) -> Any:
    """Nest the keys of a JSON object that is a table's row, such as `tweets.label`."""
    if not isinstance(row, dict):
        return row
    keys = ("target",) if "outputs" in row else ("target", "outputs", "fingerprints")
    dotted = (layout.column(key) for key in row if "." in key)
    flat = {c.name: c for c in dotted if c.place[0] in keys}
    if not flat:
        return row
    record = {key: value for key, value in row.items() if key not in flat}
    if any(column.place[0] != "target" for column in flat.values()):
        record["outputs"] = {}
    for name, column in flat.items():
        _enter(record, column, Cells(layout), row[name])
    _mark_failures(record, layout)
    return record


def _with_nested(table: Table, wanted: Iterable[str]) -> Table:
    """Add a column for each name such as `doc.question` that leads into another's cells."""
    for name in wanted:
        first, *path = name.split(".")
        if path and first in table.names and name not in table.names:
            k = table.names.index(first)
            rows = [(line, [*row, within(parsed(row[k]), path)]) for line, row in table.rows]
            if any(row[-1] is not None for _, row in rows):
                table = replace(table, names=[*table.names, name], rows=rows)
    return table


def _columns(table: Table, layout: Layout) -> list[Column]:
    if len(set(table.names)) < len(table.names):
        name = max(table.names, key=table.names.count)
        raise table.error(f"the column {name!r} appears twice; rename or delete one. {NO_HEADER}")
    try:
        columns = layout.columns(table.names)
    except InputError as error:
        raise table.error(str(error)) from None
    places = [c.place for c in columns if c.ours or fold("".join(c.place)) in QUESTIONS]
    if not layout.only_labels and all(place and place[0] in COLUMNS[1:] for place in places):
        raise table.error(
            "no column holds the input or an expert's output; name the input's with "
            f"--input-column. There are {listing(table.names)}. {NO_HEADER}"
        )
    _check_distinct(table, columns)
    for column in columns:
        if not column.ours and (hint := layout.near_miss(column.name)):
            where = f"{table.path}:{table.header_line}"
            log.warning("%s: the column %r is no expert's output%s", where, column.name, hint)
    return columns


def _check_distinct(table: Table, columns: Sequence[Column]) -> None:
    names: dict[tuple[Place, bool], str] = {}
    for name, place, json in columns:
        if not table.collected:
            place = (*place[:3], *map(fold, place[3:]))  # the labels of `probs`
        first = names.setdefault((place, json), name)
        if first != name:
            raise table.error(f"the columns {first!r} and {name!r} mean the same; delete one")


def _enter(record: dict[str, Any], column: Column, cells: Cells, cell: Any) -> None:
    try:
        value = cells.read(column, cell)
        if value is not None:
            _merge(record, _nest(column.place, value))
    except InputError as error:
        raise InputError(f"column {column.name!r}: {error}") from None


def _nest(place: Place, value: Any) -> Any:
    return {place[0]: _nest(place[1:], value)} if place else value


def _merge(whole: Any, part: Any) -> None:
    if not isinstance(whole, dict) or not isinstance(part, dict):
        raise InputError("another column gives this value too; empty one of the cells")
    for key, value in part.items():
        if whole.get(key) is None:
            whole[key] = value
        else:
            _merge(whole[key], value)


def _mark_failures(record: dict[str, Any], layout: Layout) -> None:
    outputs = record.get("outputs")
    if not isinstance(outputs, dict):
        return
    for name, output in list(outputs.items()):
        if not isinstance(output, dict):
            continue
        if output.pop("failed", False):
            if output.keys() & {"probs", "text", *READ_FROM_TEXT}:
                raise InputError(f"{name} has both failed and answered; empty one of the cells")
            outputs[name] = None
        elif output.get("probs") == {} and layout.task.answer != "labels":
            del output["probs"]
        if outputs[name] == {}:
            del outputs[name]


def write_table(path: Path, records: Sequence[dict[str, Any]], layout: Layout) -> None:
    if suffix_of(path) == ".parquet":
        binary.write_parquet(path, _to_columns(records, layout, binary.through_parquet, typed=True))
    else:
        columns = _to_columns(records, layout, delimited.through_csv, typed=False)
        delimited.write(path, list(columns), zip(*columns.values(), strict=True))


def _to_columns(
    records: Sequence[dict[str, Any]], layout: Layout, through: Callable[[Any], Any], typed: bool
) -> dict[str, list[Any]]:
    asked = {n for r in records for key in ("outputs", "fingerprints") for n in r.get(key, ())}
    # Each expert has this column, even if empty: it shows who is one, and that we wrote the file.
    marks = [name + FINGERPRINT for name in sorted({*layout.experts, *asked}) if _is_tidy(name)]
    layout, cells = layout.knowing(marks), Cells(layout)
    column_of = cache(lambda place: _column(place, layout))
    columns: dict[str, list[Any]] = defaultdict(lambda: [None] * len(records))
    types: dict[str, type] = {}
    for row, record in enumerate(records):
        rest: dict[str, Any] = {}
        for place, value in _leaves(record):
            column = column_of(place)
            if column is None:
                _merge(rest, _nest(place, value))
            elif value is None or (
                _survives(value, column, cells, through)
                and (not typed or types.setdefault(column.name, type(value)) is type(value))
            ):
                columns[column.name][row] = value
            else:
                columns[column.name + JSON][row] = _json(value)
        if rest:
            columns[JSON][row] = _json(rest)
    for name, values in list(columns.items()):
        if name + JSON in columns and all(value is None for value in values):
            del columns[name]  # the other column shows that the key is there
    groups: dict[Place, list[str]] = defaultdict(list)  # an expert's columns stand together
    for name in columns:
        groups[layout.column(name).place[:2]].append(name)
    names = [name for group in groups.values() for name in group if name not in marks]
    return {name: columns[name] for name in [*names, *marks]}


def _leaves(record: dict[str, Any]) -> Iterator[tuple[Place, Any]]:
    for key, value in record.items():
        if key == "outputs":
            for name, output in value.items():
                for field, said in (output or {"failed": True}).items():
                    yield from _spread((key, name, field), said, field == "probs")
        else:
            apart = key == "fingerprints" or (key == "input" and is_image(value))
            yield from _spread((key,), value, apart)


def _spread(place: Place, value: Any, apart: bool) -> list[tuple[Place, Any]]:
    return [((*place, key), inner) for key, inner in value.items()] if apart else [(place, value)]


def _column(place: Place, layout: Layout) -> Column | None:
    name = name_of(place)
    column = Column(name, place, json=False)
    if not _is_tidy(name) or (name.endswith(FINGERPRINT) and place[0] != "fingerprints"):
        return None
    return column if layout.column(name) == column else None


def _is_tidy(name: str) -> bool:
    return name.isprintable() and name == name.strip() != ""


def _survives(value: Any, column: Column, cells: Cells, through: Callable[[Any], Any]) -> bool:
    cell = through(value)
    if cell is None or (isinstance(value, str) and _SURROGATE.search(value)):
        return False
    try:
        return bool(cells.read(column, cell) == value)
    except InputError:
        return False


def _json(value: Any) -> str:
    return json_line(value).decode().rstrip("\n")
