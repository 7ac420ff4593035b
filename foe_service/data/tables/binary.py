"""The binary formats: Parquet, flat or nested, and Excel's xlsx."""

import base64
import datetime
import re
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

from foe_service.core.errors import InputError
from foe_service.core.files import replacing
from foe_service.data.tables.layout import Layout, Uncalculated, listing
from foe_service.data.tables.table import Line, Table, find_header, with_given_header


def read_parquet(path: Path) -> Table:
    """Read a Parquet file. A row's line is its number, from 1."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with path.open("rb") as file:
            table = pq.ParquetFile(file).read()
        columns = [column.to_pylist(maps_as_pydicts="strict") for column in table.columns]
    except (OSError, ValueError, KeyError, pa.ArrowException) as error:
        cause = getattr(error, "strerror", None) or f"not readable as Parquet: {error}"
        raise InputError(f"{path}: {cause}") from error
    rows = [(line, _plain(cells)) for line, cells in enumerate(zip(*columns, strict=True), 1)]
    return Table(path, table.column_names, rows)


def _plain(value: Any) -> Any:
    """Convert to JSON's types. A struct has every row's keys, so a null is an absent key."""
    if isinstance(value, dict):
        return {str(key): _plain(inner) for key, inner in value.items() if inner is not None}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, bytes):
        return {"base64": base64.b64encode(value).decode()}
    if isinstance(value, Decimal):
        return int(value) if value == int(value) else float(value)
    return value if isinstance(value, str | int | float | None) else str(value)


def through_parquet(value: Any) -> Any:
    """Return what a cell would give back for `value`, or None if it can't hold it."""
    if isinstance(value, list):
        return value if {type(item) for item in value} == {float} else None
    is_too_large = type(value) is int and abs(value) >= 2**63
    return None if isinstance(value, dict) or is_too_large else value


def write_parquet(path: Path, columns: Mapping[str, Sequence[Any]]) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    with replacing(path) as file:
        pq.write_table(pa.table(columns), file)


def read_xlsx(path: Path, layout: Layout) -> Table:
    """Read the one visible sheet that has columns of ours."""
    values, formulas = _load(path, data_only=True), _load(path, data_only=False)
    sheets = (sheet for sheet in values.worksheets if sheet.sheet_state == "visible")
    grids = {
        sheet.title: with_given_header(_grid(sheet, formulas[sheet.title]), layout)
        for sheet in sheets
    }
    headers = {title: find_header(grid, layout) for title, grid in grids.items()}
    plausible = [title for title, header in headers.items() if header.recognised]
    if len(plausible) > 1:
        raise InputError(
            f"{path}: the sheets {listing(plausible)} could each be the table; "
            "hide or delete all but one"
        )
    if not headers:
        return Table(path, [], [])
    title = max(headers, key=lambda title: headers[title][:2])
    return Table.within(grids[title], path, headers[title])


def _load(path: Path, data_only: bool) -> Any:
    from openpyxl import load_workbook

    try:
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):  # about styles
            return load_workbook(file, data_only=data_only)
    except Exception as error:  # openpyxl lets those of zip and XML through
        cause = getattr(error, "strerror", None) or "not an xlsx file, or damaged, or locked"
        raise InputError(f"{path}: {cause}") from error


def _grid(sheet: Any, formulas: Any) -> list[Line]:
    rows: dict[int, dict[int, Any]] = defaultdict(dict)
    # `iter_rows` would make a billion cells of a sheet that is formatted to its last corner.
    for (row, column), cell in sheet._cells.items():
        if cell.value is not None:
            rows[row][column] = _value(cell)
        elif cell.data_type != "str" and (typed := formulas.cell(row, column)).data_type == "f":
            rows[row][column] = Uncalculated(typed.value)
    for merged in sheet.merged_cells.ranges:  # a value that spans rows is that of each
        value = rows[merged.min_row].get(merged.min_col)
        for row in rows.keys() & range(merged.min_row, merged.max_row + 1):
            rows[row][merged.min_col] = value
    numbers = sorted(rows.keys() | {row + 1 for row in rows})  # with a blank row for each gap
    return [(n, [rows[n].get(i + 1) for i in range(max(rows[n], default=0))]) for n in numbers]


def _value(cell: Any) -> Any:
    from openpyxl.utils.escape import unescape

    value = cell.value
    if isinstance(value, str):
        return re.sub("\r\n?", "\n", unescape(value))
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        return str(value).removesuffix(" 00:00:00")
    if type(value) is int and re.fullmatch("00+", cell.number_format):
        return str(value).zfill(len(cell.number_format))  # 007 is stored as 7
    return value
