"""CSV and TSV.

A spreadsheet runs a cell that starts with `=`, `+`, `-` or `@`. We write an apostrophe before such
a text, and take it off again only in files that we wrote: in others it is the user's own.
"""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

from foe_service.core.errors import InputError
from foe_service.core.files import read_text, suffix_of, write_bytes
from foe_service.data.tables.layout import Layout
from foe_service.data.tables.table import HEADER_WITHIN, Header, Line, Table, find_header

_SEP_LINE = re.compile(r'"?sep=(.)"?[,;\t]*\n', re.IGNORECASE)
_FORMULA = re.compile(r"'*(?!-\d+(\.\d+)?\Z)(\t|\s*[-=+@\uff0d\uff1d\uff0b\uff20])")


def read(path: Path, layout: Layout) -> Table:
    csv.field_size_limit(2**31 - 1)
    text, separators = read_text(path), _separator(path) + ",;\t|"
    if told := _SEP_LINE.match(text):
        text, separators = text[told.end() - 1 :], told[1]
    tops = {separator: _top(path, text, separator) for separator in separators}
    headers = {separator: find_header(top, layout) for separator, top in tops.items()}
    separator = max(headers, key=lambda separator: headers[separator][:2])
    header = headers[separator]
    grid = list(_lines(path, text, separator, _is_padded(tops[separator], header)))
    table = Table.within(grid, path, header, separator)
    if not table.collected:
        if separator == "\t" and header.width > 1:
            _check_no_rows_swallowed(table, text)
        return table
    rows = [(line, list(map(_unguarded, cells))) for line, cells in table.rows]
    return replace(table, names=list(map(_unguarded, table.names)), rows=rows)


def _check_no_rows_swallowed(table: Table, text: str) -> None:
    """Many TSV files quote nothing, and there a text that starts with a quote opens no cell."""
    tabs = [line.count("\t") for line in text.split("\n")]
    for line, cells in table.rows:
        breaks = sum(cell.count("\n") for cell in cells if cell)
        if breaks and tabs[line - 1] == tabs[line - 1 + breaks] == tabs[table.header_line - 1]:
            raise table.error(
                f"a quote opens here and closes on line {line + breaks}, though both look like "
                'whole rows; put a text that has quotes in quotes, and write its own as ""',
                line,
            )


def _separator(path: Path) -> str:
    return "\t" if suffix_of(path) == ".tsv" else ","


def _top(path: Path, text: str, separator: str) -> list[Line]:
    top: list[Line] = []
    with suppress(InputError):  # the wrong separator makes quotes look misplaced
        top.extend(islice(_lines(path, text, separator, padded=False), HEADER_WITHIN))
    return top


def _is_padded(top: Sequence[Line], header: Header) -> bool:
    """Whether a space follows each separator, as in `id, input, target`."""
    names = [name for name in top[header.position][1][1:] if name] if top else []
    return bool(names) and all(name.startswith(" ") for name in names)


def _lines(path: Path, text: str, separator: str, padded: bool) -> Iterator[Line]:
    reader = csv.reader(
        io.StringIO(text), delimiter=separator, skipinitialspace=padded, strict=True
    )
    line = 1
    try:
        for cells in reader:
            yield line, cells
            line = reader.line_num + 1
    except csv.Error:
        raise InputError(
            f"{path}:{line}: a quote that opens a cell in this row does not close at the cell's "
            'end; put the whole text in quotes, and write each quote inside it as ""'
        ) from None


def holds(value: Any) -> Any:
    """What a cell gives back for `value`: a text, in which line ends are all alike."""
    text = str(value)
    return None if not text.strip() or re.search("[\0\r]", text) else text


def write(path: Path, names: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    text = io.StringIO()
    writer = csv.writer(text, delimiter=_separator(path), lineterminator="\n")
    writer.writerows(map(_guarded, row) for row in chain([names], rows))
    write_bytes(path, [text.getvalue().encode("utf-8-sig")])  # Excel needs the mark


def _guarded(cell: Any) -> Any:
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def _unguarded(cell: Any) -> Any:
    return cell[1:] if cell and cell[0] == "'" and _FORMULA.match(cell) else cell
