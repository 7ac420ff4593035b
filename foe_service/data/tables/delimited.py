"""CSV and TSV.

A spreadsheet runs a cell that starts with `=`, `+`, `-` or `@`. We write an apostrophe before such
a text, and take it off again only in files that we wrote: in others it is the user's own.
"""

import csv
import io
import logging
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
from foe_service.data.tables.table import (
    HEADER_WITHIN,
    Header,
    Line,
    Table,
    find_header,
    with_given_header,
)

log = logging.getLogger(__name__)

_SEP_LINE = re.compile(r'"?sep=(.)"?[,;\t]*\n', re.IGNORECASE)
_OPENING = re.compile(r'(?<![^\t\n])"')
_BARE_QUOTE = re.compile(r'(?<![^\t\n])[^\t\n"]+"')  # in a cell that no quote opens
_FORMULA = re.compile(r"'*(?!-\d+(\.\d+)?\Z)(\t|\s*[-=+@\uff0d\uff1d\uff0b\uff20])")


def read(path: Path, layout: Layout) -> Table:
    csv.field_size_limit(2**31 - 1)
    text = read_text(path)
    separators = _separators(path, layout)
    if declared := _SEP_LINE.match(text):
        text = text[declared.end() - 1 :]
        separators = declared[1]
    tops = {separator: _top(path, text, separator, layout) for separator in separators}
    headers = {separator: find_header(top, layout) for separator, top in tops.items()}
    separator = max(headers, key=lambda separator: _fit(headers[separator]))
    header = headers[separator]

    def parse(quoting: str) -> Table:
        lines = _lines(path, text, separator, _is_padded(tops[separator], header), quoting)
        return Table.within(with_given_header(lines, layout), path, header, separator)

    quoting_is_unknown = separator == "\t" and not layout.quoting
    try:
        table = parse(layout.quoting or "csv")
    except InputError:
        if not quoting_is_unknown or not _has_a_row_a_line(text):
            raise
        table = parse("none")
        if table.collected:
            raise
        log.warning(
            "%s: its quotes are read as text, since they do not enclose cells; "
            "if they should, --quoting csv shows where they fail to",
            path,
        )
        return table
    if table.collected:
        rows = [(line, list(map(_unescaped, cells))) for line, cells in table.rows]
        return replace(table, names=list(map(_unescaped, table.names)), rows=rows)
    if not quoting_is_unknown:
        return table
    if header.width > 1 or layout.header:
        _check_no_rows_swallowed(table, text)
    if _BARE_QUOTE.search(text) and _OPENING.search(text) and _has_a_row_a_line(text):
        log.warning(
            "%s: quotes around a cell are taken off, though other cells have bare ones; pass "
            "--quoting none if the file quotes nothing, and --quoting csv if it does",
            path,
        )
    return table


def _fit(header: Header) -> tuple[int, ...]:
    """Rank a separator by its header. With no known name, a wide row further down is mere text."""
    if header.recognised:
        return header.recognised, header.width
    return 0, header.width > 1, -header.position, header.width


def _has_a_row_a_line(text: str) -> bool:
    """Whether each line is one whole row, whatever its quotes, as in many published TSV files."""
    return len({line.count("\t") for line in text.split("\n") if line.strip()}) == 1


def _check_no_rows_swallowed(table: Table, text: str) -> None:
    """Refuse a quoted cell that spans lines which look like whole rows."""
    tabs = [line.count("\t") for line in text.split("\n")]
    for line, cells in table.rows:
        breaks = sum(cell.count("\n") for cell in cells if cell)
        if breaks and tabs[line - 1] == tabs[line - 1 + breaks] == len(table.names) - 1:
            raise table.error(
                f"a quote opens here and closes on line {line + breaks}, though both look like "
                "whole rows; pass --quoting none if they are, and --quoting csv if not",
                line,
            )


def _separator(path: Path) -> str:
    return "," if suffix_of(path) == ".csv" else "\t"


def _separators(path: Path, layout: Layout) -> str:
    """List the separators to try. Without a header row, a wrong one could fit by chance."""
    if len(layout.header) == 1 or (layout.header and suffix_of(path) == ".tsv"):
        return _separator(path)
    return _separator(path) + ",;\t|"


def _top(path: Path, text: str, separator: str, layout: Layout) -> list[Line]:
    top = with_given_header([], layout)
    quoting = layout.quoting or ("none" if layout.header and separator == "\t" else "csv")
    with suppress(InputError):  # the wrong separator makes quotes look misplaced
        top.extend(islice(_lines(path, text, separator, False, quoting), HEADER_WITHIN))
    return top


def _is_padded(top: Sequence[Line], header: Header) -> bool:
    """Whether a space follows each separator, as in `id, input, target`."""
    names = [name for name in top[header.position][1][1:] if name] if top else []
    return bool(names) and all(name.startswith(" ") for name in names)


def _lines(path: Path, text: str, separator: str, padded: bool, quoting: str) -> Iterator[Line]:
    reader = csv.reader(
        io.StringIO(text),
        delimiter=separator,
        skipinitialspace=padded,
        quoting=csv.QUOTE_NONE if quoting == "none" else csv.QUOTE_MINIMAL,
        quotechar="'" if quoting == "single" else '"',
        strict=True,
    )
    line = 1
    try:
        for cells in reader:
            yield line, cells
            line = reader.line_num + 1
    except csv.Error:
        raise InputError(
            f"{path}:{line}: a quote that opens a cell in this row does not close at the cell's "
            'end; put the whole text in quotes, and write each quote inside it as "", or pass '
            "--quoting none if the file quotes nothing"
        ) from None


def through_csv(value: Any) -> Any:
    """Return what a cell would give back for `value`, or None if it can't hold it."""
    text = str(value)
    return None if not text.strip() or re.search("[\0\r]", text) else text


def write(path: Path, names: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    text = io.StringIO()
    writer = csv.writer(text, delimiter=_separator(path), lineterminator="\n")
    writer.writerows(map(_escaped, row) for row in chain([names], rows))
    write_bytes(path, [text.getvalue().encode("utf-8-sig")])  # Excel needs the mark


def _escaped(cell: Any) -> Any:
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def _unescaped(cell: Any) -> Any:
    return cell[1:] if cell and cell[0] == "'" and _FORMULA.match(cell) else cell
