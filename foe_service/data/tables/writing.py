"""From records in their JSON form to a table that reads back as exactly those records.

Each value is tried against the reader. One that a plain cell would change goes to `NAME:json`, and
one whose column's name would be misread goes to `:json`, which holds the rest of the record.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from experts.core.inputs import is_image
from foe_service.core.errors import InputError
from foe_service.core.files import json_line, suffix_of
from foe_service.data.tables import delimited, parquet
from foe_service.data.tables.cells import Cells
from foe_service.data.tables.conversion import merge, nest
from foe_service.data.tables.layout import FINGERPRINT, JSON, Column, Layout, Place, name_of

_SURROGATE = re.compile("[\ud800-\udfff]")  # half of a pair can't be UTF-8


def write_table(path: Path, records: Sequence[dict[str, Any]], layout: Layout) -> None:
    if suffix_of(path) == ".parquet":
        parquet.write(path, _columns(records, layout, parquet.holds, typed=True))
    else:
        columns = _columns(records, layout, delimited.holds, typed=False)
        delimited.write(path, list(columns), zip(*columns.values(), strict=True))


def _columns(
    records: Sequence[dict[str, Any]], layout: Layout, holds: Callable[[Any], Any], typed: bool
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
            if (column := column_of(place)) is None:
                merge(rest, nest(place, value))
            elif value is None or (
                _survives(value, column, cells, holds)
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
            yield from _spread(
                (key,), value, key == "fingerprints" or (key == "input" and is_image(value))
            )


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


def _survives(value: Any, column: Column, cells: Cells, holds: Callable[[Any], Any]) -> bool:
    if (isinstance(value, str) and _SURROGATE.search(value)) or (cell := holds(value)) is None:
        return False
    try:
        return bool(cells.read(column, cell) == value)
    except InputError:
        return False


def _json(value: Any) -> str:
    return json_line(value).decode().rstrip("\n")
