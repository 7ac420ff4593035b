"""Finding the table in a grid of cells, among titles, blank rows and unnamed columns."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple, Self

from foe_service.core.errors import InputError
from foe_service.data.tables.layout import FINGERPRINT, Layout, fold

Line = tuple[int, Sequence[Any]]  # its number in the file, and its cells

HEADER_WITHIN = 30  # lines
_SUMMARIES = ("total", "totals", "grand_total", "sum", "average", "mean")


class Header(NamedTuple):
    """A row that may be the header. The more names it has that we recognise, the likelier."""

    recognised: int
    width: int
    position: int


def is_blank(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


def with_given_header(grid: Iterable[Line], layout: Layout) -> list[Line]:
    """Put the header that the user gave, if any, before the grid as line 0."""
    return [(0, layout.header), *grid] if layout.header else list(grid)


def find_header(grid: Sequence[Line], layout: Layout) -> Header:
    """Find the header row. What is above it is narrower, or is set off by a blank row."""
    if layout.header:
        fitting = sum(len(cells) == len(layout.header) for _, cells in grid[1:HEADER_WITHIN])
        return Header(fitting, len(layout.header), 0)
    best = Header(0, 0, 0)
    widest = 0
    set_off = True
    for position, (_, cells) in enumerate(grid[:HEADER_WITHIN]):
        names = [str(cell) for cell in cells if not is_blank(cell)]
        if set_off or len(names) > widest:
            recognised = sum(layout.recognises(name) for name in names if len(name) < 300)
            if recognised > best.recognised or (not best.recognised and len(names) > best.width):
                best = Header(recognised, len(names), position)
        widest = max(widest, len(names))
        set_off = not names
    return best


@dataclass(frozen=True)
class Table:
    """Named columns, and rows with their line numbers."""

    path: Path
    names: Sequence[str]
    rows: Sequence[Line]  # an empty cell is None
    header_line: int = 1
    titled: bool = False
    separator: str = ""

    @classmethod
    def within(cls, grid: Sequence[Line], path: Path, header: Header, separator: str = "") -> Self:
        if not header.width:
            return cls(path, [], [])
        line, titles = grid[header.position]
        body = _filled(grid[header.position + 1 :])
        if separator and (header.recognised or not line):
            _check_widths(path, len(titles), body, given=not line)
        names = {
            i: f"column {i + 1}" if is_blank(title) else str(title).strip()
            for i, (title, *cells) in enumerate(zip_longest(titles, *(row for _, row in body)))
            if not is_blank(title) or not all(map(is_blank, cells))
        }
        rows = [
            (number, [None if i >= len(row) or is_blank(row[i]) else row[i] for i in names])
            for number, row in body
        ]
        titled = bool(_filled(grid[: header.position]))
        table = cls(path, list(names.values()), rows, line, titled, separator)
        table._check_rows()
        return table

    @property
    def collected(self) -> bool:
        """Whether `collect` wrote it."""
        return any(name.endswith(FINGERPRINT) for name in self.names)

    def error(self, message: str, line: int | None = None) -> InputError:
        return InputError(f"{self.path}:{line or self.header_line or 1}: {message}")

    def _check_rows(self) -> None:
        for line, cells in self.rows:
            pairs = zip(cells, self.names, strict=True)
            if len(cells) > 1 and all(str(cell).strip("\ufeff ") == name for cell, name in pairs):
                raise self.error("this row repeats the header; delete it", line)
        if self.collected:
            return
        for line, cells in self.rows[-3:]:  # notes may follow it
            first, *others = (str(cell) for cell in cells if cell is not None)
            numeric = others and not any(other.strip("0123456789.,-+eE ") for other in others)
            if numeric and fold(first).rstrip(":") in _SUMMARIES:
                raise self.error("this looks like a row of totals; delete it, or move it up", line)


def _filled(lines: Iterable[Line]) -> list[Line]:
    return [(number, cells) for number, cells in lines if not all(map(is_blank, cells))]


def _check_widths(path: Path, width: int, body: Sequence[Line], given: bool) -> None:
    """Refuse a row with a cell too many or too few, unless every row ends in a separator."""
    if len(body) > 1 and all(len(row) == width + 1 and is_blank(row[-1]) for _, row in body):
        return
    for line, row in body:
        if len(row) != width:
            fix = "put quotes around a text that holds the separator or a line break"
            if any(str(cell).startswith("'") for cell in row):
                fix = f"pass --quoting single if such quotes enclose its texts, or {fix}"
            header = f"the header has {width} cells"
            if given:
                header, fix = f"--header names {width} columns", f"name every column, or {fix}"
            raise InputError(f"{path}:{line}: {header}, and this row has {len(row)}; {fix}")
