"""What a table's columns mean, and how to read their cells.

A column's name gives a place in a record, such as `outputs > tweets > label`. The place says
whether a cell is a number, a name, a boolean or a text.
"""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple, Self
from unicodedata import normalize

from experts.core.calls import Call
from experts.core.chat import Usage
from experts.core.parsing.fields import Fields
from experts.core.parsing.labels import listed
from experts.core.tasks import TaskKind
from experts.core.types import Output, as_name
from foe_service.core.errors import InputError, shorten, suggestion
from foe_service.core.files import parse_json
from foe_service.data.targets import target_number

Place = tuple[str, ...]
Named = Mapping[str, tuple[str, ...]]  # from our key to the user's names for it

COLUMNS = ("input", "target", "id", "domain")
KEYS = ("id", "input", "target", "domain", "outputs", "fingerprints")
QUESTIONS = ("messages", "conversations", "instruction")  # they may stand in for `input`
JSON = ":json"  # ends the name of a column whose cells hold JSON; alone, it is the whole record
FINGERPRINT = ".fingerprint"
PART = "\0input "  # before the name of each column of an input or a target that has several
NO_HEADER = "If the file has no header row, name its columns in order, as in --header target,input"

_FIELDS = (*Output.__dataclass_fields__, "failed")

_KINDS = {
    **dict.fromkeys(("value", "score", "confidence", "cost", "latency_ms"), "number"),
    **dict.fromkeys(Usage._fields[1:], "number"),
    **dict.fromkeys(("failed", "truncated", "input_truncated", "derived", "filtered"), "boolean"),
    "agrees": "boolean",
    **dict.fromkeys(("probs", "embedding", "message"), "json"),
    **dict.fromkeys(("text", "reasoning", "refusal"), "text"),
    "label": "label",
    "labels": "labels",
    "fields": "fields",
}
_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_ERROR = re.compile(r"#(N/A|NAME\?|(DIV/0|VALUE|REF|NUM|NULL|SPILL|CALC)!)")
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")
_MARKS = re.compile(r"(,\d+|\.\d{3})\D*\Z|,\d{3}\.\d+\D*\Z")
_AMBIGUOUS = re.compile(r"[-+]?[1-9]\d{0,2}([.,])\d{3}")  # a fraction, or thousands


def fold(name: str) -> str:
    """Normalise a name, so that ` Review  Text` equals `review_text`."""
    parts = normalize("NFKC", name).casefold().split(".")
    return ".".join("_".join(part.split()) for part in parts)


def find(name: str, among: Collection[str]) -> str | None:
    if name in among:
        return name
    matches = [other for other in among if fold(other) == fold(name)]
    return matches[0] if len(matches) == 1 else None


def within(value: Any, path: Iterable[str]) -> Any:
    """Follow keys, and places in lists, into a nested value. Return None if they lead nowhere."""
    for key in path:
        if isinstance(value, list):
            value = {str(place): item for place, item in enumerate(value)}
        value = value.get(key) if isinstance(value, dict) else None
    return value


def listing(names: Iterable[str]) -> str:
    shown = list(map(shorten, names))
    return ", ".join(shown[:20]) + (", …" if len(shown) > 20 else "")


def renaming(columns: Named, names: Collection[str]) -> dict[str, str]:
    """Map the user's names to our keys. A column that already had such a name is renamed."""
    renamed: dict[str, str] = {}
    for key, wanted in ((key, name) for key, own in columns.items() for name in own):
        name = find(wanted, names)
        if name is None:
            raise InputError(
                f"there is no column {wanted!r} for --{key}-column; there are {listing(names)}. "
                + NO_HEADER
            )
        if name in renamed:
            first = "input" if renamed[name].startswith(PART) else renamed[name]
            raise InputError(f"--{first}-column and --{key}-column both name {name!r}")
        renamed[name] = PART + wanted if len(columns[key]) > 1 else key
    for name in names:
        if name not in renamed and fold(name) in columns:
            renamed[name] = f"original_{name}"
            if renamed[name] in names:
                raise InputError(f"the column {name!r} is in the way of --{fold(name)}-column")
    return renamed


class Column(NamedTuple):
    """A column, and where its values go in a record."""

    name: str
    place: Place
    json: bool

    @property
    def ours(self) -> bool:
        return not self.place or self.place[0] in KEYS or self.place[0].startswith(PART)


@dataclass(frozen=True)
class Layout:
    """Tells what each column's name means, and holds what the user has said of the table."""

    task: TaskKind
    experts: Collection[str]  # with their samples
    named: Named
    header: Sequence[str] = ()  # in place of a row of names
    quoting: str | None = None
    fields: Fields | None = None  # for `extract`
    only_labels: bool = False  # of rows that are elsewhere, so it needs no input

    def knowing(self, names: Iterable[str]) -> Self:
        """Add the experts that `collect` once asked, though the config may have dropped them."""
        asked = (name.removesuffix(FINGERPRINT) for name in names if name.endswith(FINGERPRINT))
        return replace(self, experts={*self.experts, *asked})

    def recognises(self, name: str) -> bool:
        known = map(fold, chain(QUESTIONS, *self.named.values()))
        return fold(name) in known or self.column(name).ours

    def columns(self, names: Collection[str]) -> list[Column]:
        stems = {name: name.removesuffix(JSON).removesuffix(".image") for name in names}
        stems |= {name: name for name in names if name in chain(*self.named.values())}
        renamed = renaming(self.named, dict.fromkeys(stems.values()))
        return [
            self.column(renamed.get(stem, stem) + name[len(stem) :])._replace(name=name)
            for name, stem in stems.items()
        ]

    def column(self, name: str) -> Column:
        stem = name.strip().removesuffix(JSON)
        return Column(name, self._place(stem) if stem else (), stem != name.strip())

    def _place(self, name: str) -> Place:
        if name.startswith(PART):
            return (name,)
        if fold(name) in (*KEYS, "input.image"):
            return tuple(fold(name).split("."))
        first, _, rest = name.partition(".")
        if fold(first) == "target" and self.fields:
            return ("target", rest.strip())
        if fold(first) == "fingerprints":  # as pandas flattens a record
            return ("fingerprints", rest)
        place = self._output(name)
        if not place and fold(first) == "outputs":
            place = self._output(rest)
        return place or (name,)

    def _output(self, name: str) -> Place | None:
        parts = name.split(".")
        for cut in range(len(parts), 0, -1):  # names may hold dots, and the longest wins
            expert = self._expert(".".join(parts[:cut]))
            if expert is None:
                continue
            if cut == len(parts):
                return ("outputs", expert, self.task.field)
            field = fold(parts[cut])
            label = parts[cut + 1 :]
            if self.fields and field not in _FIELDS and self.fields.find(".".join(parts[cut:])):
                field, label = "fields", parts[cut:]
            if label and (field == "probs" or (field == "fields" and self.fields)):
                return ("outputs", expert, field, ".".join(label).strip())
            if field == "fingerprint" and not label:
                return ("fingerprints", expert)
            if field in _FIELDS and not label:
                return ("outputs", expert, field)
        return None

    def _expert(self, name: str) -> str | None:
        """Find the expert or sample of this name. Samples beyond those configured count too."""
        found = self._known(name)
        if found is not None:
            return found
        sample = Call.named(name.strip())
        expert = self._known(sample.expert) if sample.sample > 1 else None
        return expert and Call(expert, sample.sample).name

    def _known(self, name: str) -> str | None:
        return name if name in self.experts else self._folded.get(fold(name))

    @cached_property
    def _folded(self) -> dict[str, str]:
        found = {fold(name): find(fold(name), self.experts) for name in self.experts}
        return {folded: name for folded, name in found.items() if name is not None}

    def near_miss(self, name: str) -> str:
        """Return a hint if this column looks like a misspelt output."""
        known = [f"{expert}.{field}" for expert in self.experts for field in ("", *_FIELDS)]
        stem = fold(name).split(".probs.")[0] + ".probs" * (".probs." in fold(name))
        return suggestion(stem, (other.removesuffix(".") for other in known), cutoff=0.85)


def name_of(place: Place) -> str:
    if place[0] == "fingerprints":
        return place[1] + FINGERPRINT
    return ".".join(place[1:] if place[0] == "outputs" else place)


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
        text = cell.strip()
        if _ERROR.fullmatch(text):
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
        if kind != "boolean":
            return as_name(cell)
        word = str(as_name(cell)).lower().removesuffix(".0")
        if word not in _BOOLEANS:
            raise InputError(f"should be true, false or empty, not {shorten(cell)}")
        return _BOOLEANS[word]

    def _number(self, text: str) -> float:
        if not _NUMBER.fullmatch(text):
            raise InputError(
                f"{shorten(text)} is not a plain number; write it without units or thousands "
                "separators, and leave the cell empty if there is none"
            )
        ambiguous = _AMBIGUOUS.fullmatch(text)
        if ambiguous and self._decimal_marks != {ambiguous[1]}:
            whole = text.replace(ambiguous[1], "")
            raise InputError(f"{text} could be a fraction or {whole}; write {text}0 or {whole}")
        return float(text.replace(",", "."))

    @cached_property
    def _decimal_marks(self) -> set[str]:
        """The decimal marks of the unambiguous numbers. Semicolons hint at commas."""
        texts = (cell.strip() for cell in self.numbers() if isinstance(cell, str))
        sure = (text for text in filter(_NUMBER.fullmatch, texts) if not _AMBIGUOUS.fullmatch(text))
        marks = {mark for text in sure for mark in ".," if mark in text}
        return marks or (set() if self.separator == ";" else {"."})
