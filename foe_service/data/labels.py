"""The spreadsheet of rows to label: which rows it names, and which are a fair sample.

Every row has a fixed place in one random order, which comes from its key. Rows picked at random are
the first in that order that have no label yet. So all the rows up to the last of them are a random
sample, whatever was picked in doubt in any round, and quality is reported on those alone.
"""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from experts.core.inputs import is_image, text_of
from experts.core.types import as_name
from foe_service.config.loader import Config
from foe_service.core.errors import InputError
from foe_service.core.files import json_line, suffix_of
from foe_service.core.inputs import digest
from foe_service.data.records import Record
from foe_service.data.sources import Source
from foe_service.data.tables import delimited
from foe_service.data.tables.layout import fold
from foe_service.data.targets import read_target
from foe_service.data.traffic import served_at

log = logging.getLogger(__name__)

AT_RANDOM, IN_DOUBT, BY_THE_USER = "at random", "in doubt", "by the user"
MAX_CELL = 32_000  # characters, which is about all that a spreadsheet's cell holds


def key_of(row: Record) -> str:
    """Unlike an id such as 007, it comes back from a spreadsheet as it went in."""
    name: Any = row.input if row.id is None else row.id
    if name is None:
        name = {expert: output and output.answer for expert, output in (row.outputs or {}).items()}
    return f"row-{digest(name).hex()[:14]}"


def check_sheet(path: Path) -> None:
    if suffix_of(path) not in (".csv", ".tsv"):
        raise InputError(f"{path}: name a .csv or a .tsv, which a spreadsheet opens")
    if path.exists():
        raise InputError(f"{path}: exists, and may hold labels; name a new file")


def write_sheet(path: Path, picked: Iterable[tuple[Record, str]]) -> None:
    lines = ([row.id, input_cell(row, path.parent), None, how, key_of(row)] for row, how in picked)
    path.parent.mkdir(parents=True, exist_ok=True)
    delimited.write(path, ["id", "input", "target", "picked", "row"], lines)


def input_cell(row: Record, folder: Path) -> str:
    item = row.input_from(folder)
    if is_image(item):
        return as_cell(item["image"])
    if isinstance(item, list) and item and isinstance(item[0], dict):
        return as_cell("\n".join(f"{m['role']}: {text_of([m])}" for m in item))
    return as_cell(item or "")


def as_cell(value: Any) -> str:
    text = value if isinstance(value, str) else json_line(value).decode().strip()
    text = text.encode(errors="backslashreplace").decode().replace("\0", " ")
    return text if len(text) <= MAX_CELL else f"{text[:MAX_CELL]}… (the rest is in the records)"


def with_labels(
    records: Sequence[Record], sheets: Iterable[Source], config: Config
) -> list[Record]:
    """A sheet's rows are found by their `row`, or else by their `id`."""
    rows, places = list(records), dict[str, list[int]]()
    for place, record in enumerate(records):
        for name in filter(None, [key_of(record), record.id and f"id {record.id}"]):
            places.setdefault(name, []).append(place)
    is_traffic = any(map(served_at, records))  # whose older rows may have been deleted
    for sheet in sheets:
        filled = blank = gone = 0
        for line, cells in replace(sheet, only_labels=True).rows(config, targets=True):
            try:
                found, target, how = _entry(cells, places, config, is_traffic)
                for place in found if target is not None else ():
                    if rows[place].target not in (None, target):
                        raise InputError(f"this row has the target {rows[place].target!r} already")
                    extra = rows[place].extra | {"picked": how}
                    rows[place] = replace(rows[place], target=target, correction=None, extra=extra)
            except InputError as error:
                raise InputError(f"{sheet.path}:{line}: {error}") from None
            filled, blank = filled + (target is not None), blank + (target is None)
            gone += not found
        if gone:
            log.warning(
                "%s: %d rows are not among the stored requests that count", sheet.path, gone
            )
        if not filled:
            raise InputError(f"{sheet.path}: no row has a `target`; fill that column in")
        if blank:
            log.warning("%s: %d rows have no `target` yet, and stay unlabelled", sheet.path, blank)
    return rows


def _entry(
    cells: Any, places: dict[str, list[int]], config: Config, may_be_gone: bool
) -> tuple[list[int], Any, str]:
    """The records that a line names, their target, and how they were picked."""
    cells = {fold(key): cell for key, cell in cells.items()} if isinstance(cells, dict) else {}
    if "right" in cells and "answer_1" in cells:
        raise InputError("this is a review's sheet; `foe review` stores it, and training finds it")
    if cells.get("row") is None and cells.get("id") is None:
        raise InputError("this row has no `row` and no `id` to find its record by")
    name = str(cells.get("row") or "").strip().lower()
    is_ours, how = name.startswith("row-"), fold(str(cells.get("picked") or "")).replace("_", " ")
    if how not in (AT_RANDOM, IN_DOUBT) and (is_ours or how):
        raise InputError(
            f"`picked` should be {AT_RANDOM!r} or {IN_DOUBT!r}, as `foe label` wrote it: "
            "it says which rows quality is measured on"
        )
    name = name if is_ours else f"id {as_name(cells.get('id'))}"
    if name not in places and not may_be_gone:
        raise InputError(f"the records have no {name}; is this sheet from other records?")
    target = as_name(cells.get("target"))
    is_blank = target is None or (isinstance(target, str) and not target.strip())
    target = None if is_blank else read_target(target, config.plain_parser)
    return places.get(name, []), target, how or BY_THE_USER


def fair_sample(labelled: Sequence[Record]) -> list[bool]:
    """Return whether each was labelled whatever its difficulty."""
    last = max((key_of(r) for r in labelled if r.extra.get("picked") == AT_RANDOM), default="")
    return [row.extra.get("picked") != IN_DOUBT or key_of(row) <= last for row in labelled]
