"""Excel's xlsx."""

import datetime
import re
import warnings
from collections import defaultdict
from pathlib import Path
from typing import Any

from foe_service.core.errors import InputError
from foe_service.data.tables.cells import Uncalculated
from foe_service.data.tables.layout import Layout, listing
from foe_service.data.tables.table import Line, Table, find_header, headed


def read(path: Path, layout: Layout) -> Table:
    """The one visible sheet that has columns of ours."""
    values, formulas = _load(path, data_only=True), _load(path, data_only=False)
    sheets = (sheet for sheet in values.worksheets if sheet.sheet_state == "visible")
    grids = {sheet.title: headed(_grid(sheet, formulas[sheet.title]), layout) for sheet in sheets}
    headers = {title: find_header(grid, layout) for title, grid in grids.items()}
    if len(plausible := [title for title, header in headers.items() if header.recognised]) > 1:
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
