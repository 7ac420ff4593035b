"""Reading a cell as its place in a record needs it: as a number, a name, a truth or a text."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from experts.core.parsing.labels import listed
from experts.core.types import as_name
from foe_service.core.errors import InputError, shorten
from foe_service.core.files import parse_json
from foe_service.data.tables.layout import PART, Column, Layout, Place
from foe_service.data.targets import target_number

_KINDS = {
    **dict.fromkeys(("value", "score", "confidence", "cost", "latency_ms"), "number"),
    **dict.fromkeys(("input_tokens", "output_tokens", "cached_input_tokens"), "number"),
    **dict.fromkeys(("failed", "truncated", "input_truncated", "derived", "filtered"), "truth"),
    "agrees": "truth",
    **dict.fromkeys(("probs", "embedding", "message"), "json"),
    **dict.fromkeys(("text", "reasoning", "refusal"), "text"),
    "label": "label",
    "labels": "labels",
    "fields": "fields",
}
_TRUTHS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_ERROR = re.compile(r"#(N/A|NAME\?|(DIV/0|VALUE|REF|NUM|NULL|SPILL|CALC)!)")
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")
_MARKS = re.compile(r"(,\d+|\.\d{3})\D*\Z|,\d{3}\.\d+\D*\Z")
_EITHER = re.compile(r"[-+]?[1-9]\d{0,2}([.,])\d{3}")  # a fraction, or thousands


class Uncalculated(str):
    """A formula that was saved without its result."""


def kind_of(place: Place, layout: Layout) -> str:
    match place:
        case ("outputs", _, "fields", name) | ("target", name):
            return "number" if layout.fields and layout.fields.is_number(name) else "fields"
        case ("outputs", _, "probs", _):
            return "number"
        case ("outputs", _, field):
            return _KINDS.get(field, "name")
        case ("outputs",) | ("fingerprints",):
            return "json"
        case ("target",):
            return layout.task.answer
    return "text" if place == ("input",) or (place and place[0].startswith(PART)) else "name"


@dataclass
class Cells:
    """Reads the cells of one table."""

    layout: Layout
    separator: str = ""
    numbers: Callable[[], Iterable[Any]] = tuple  # all of the file's, to tell its decimal mark

    def read(self, column: Column, cell: Any) -> Any:
        if not column.ours and not column.json:
            return cell
        kind = "json" if column.json else kind_of(column.place, self.layout)
        if kind == "labels" and isinstance(cell, int | float):  # a list of one
            return [as_name(cell)]
        if not isinstance(cell, str):
            return cell if kind in ("number", "json", "fields") else self._typed(kind, cell)
        if isinstance(cell, Uncalculated):
            raise InputError("its formula has no saved result; open the file in Excel and save it")
        if _ERROR.fullmatch(text := cell.strip()):
            raise InputError(f"{text} is a spreadsheet's error; mend the cell, or empty it")
        if kind == "text":
            return cell
        if not text:
            return None
        if kind == "fields":  # the schema tells how to read it
            return text
        if kind == "json":
            return parse_json(text)
        if kind == "labels" and column.place != ("target",):  # a target has a reader of its own
            return parse_json(text) if text.startswith("[") else listed(text)
        if kind == "label" and self.separator == ";" and re.fullmatch(r"-?\d+,0", text):
            return text.replace(",", ".")
        # Only the table can tell what a comma means, or a point before three digits.
        is_answer = kind == "number" and column.place[0] == "target" and not _MARKS.search(text)
        if is_answer and (number := target_number(text)) is not None:
            return number
        return self._number(text) if kind == "number" else self._typed(kind, text)

    def _typed(self, kind: str, cell: Any) -> Any:
        if kind != "truth":
            return as_name(cell)
        if (truth := _TRUTHS.get(str(as_name(cell)).lower().removesuffix(".0"))) is None:
            raise InputError(f"should be true, false or empty, not {shorten(cell)}")
        return truth

    def _number(self, text: str) -> float:
        if not _NUMBER.fullmatch(text):
            raise InputError(
                f"{shorten(text)} is not a plain number; write it without units or thousands "
                "separators, and leave the cell empty if there is none"
            )
        if (either := _EITHER.fullmatch(text)) and self._decimal_marks != {either[1]}:
            raise InputError(
                f"{text} could be a fraction or {text.replace(either[1], '')}; "
                f"write {text}0 or {text.replace(either[1], '')}"
            )
        return float(text.replace(",", "."))

    @cached_property
    def _decimal_marks(self) -> set[str]:
        """Those of the numbers that can be read in one way only. Semicolons hint at commas."""
        texts = (cell.strip() for cell in self.numbers() if isinstance(cell, str))
        sure = (text for text in texts if _NUMBER.fullmatch(text) and not _EITHER.fullmatch(text))
        marks = {mark for text in sure for mark in ".," if mark in text}
        return marks or (set() if self.separator == ";" else {"."})
