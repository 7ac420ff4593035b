"""Where rows come from: a file in any of the forms, or a caller's own objects."""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any, Self

from experts.core.parsing.fields import Fields
from foe_service.config.loader import Config
from foe_service.core.constants import QUOTINGS
from foe_service.core.errors import InputError, suggestion
from foe_service.core.files import JSON_FORMATS, check_format, read_json, suffix_of
from foe_service.core.inputs import listed
from foe_service.data.chats import Row, is_record
from foe_service.data.formats.labelled import flagged, from_label_studio, is_fasttext, read_fasttext
from foe_service.data.formats.logs import as_chat_completion
from foe_service.data.store_rows import stored_rows
from foe_service.data.tables.conversion import TABLES, read_table, with_flat_outputs
from foe_service.data.tables.layout import (
    COLUMNS,
    KEYS,
    PART,
    Layout,
    Named,
    find,
    listing,
    renaming,
    within,
)
from foe_service.store.address import Address, is_store

Numbered = Iterator[tuple[int, Any]]  # rows, each with its line

_GAPS = ("nan", "NaT", "<NA>")


@dataclass(frozen=True)
class TableFile:
    """A table that cannot be read from its path alone."""

    path: str | os.PathLike[str]
    header: Sequence[str] = ()  # the names of its columns, if it has no row of them
    quoting: str | None = None  # one of QUOTINGS

    def __post_init__(self) -> None:
        if isinstance(self.header, str) or self.quoting not in (None, *QUOTINGS):
            raise InputError(f"`header` should be a list of names, and `quoting` one of {QUOTINGS}")


@dataclass(frozen=True)
class Traffic:
    """One route's requests, in a store that holds several routes."""

    store: str | os.PathLike[str]
    route: str


Rows = str | os.PathLike[str] | TableFile | Traffic | Iterable[Mapping[str, Any]]
Columns = Mapping[str, str | Sequence[str]]  # from our key to the user's name, or the input's names


@dataclass(frozen=True)
class Source:
    """A file or a list of rows, and what the user has said about reading it."""

    path: Path  # named in errors; images are relative to it
    columns: Named = field(default_factory=dict)
    given: Sequence[Any] | None = None
    header: Sequence[str] = ()
    quoting: str | None = None
    system_column: str | None = None  # of a system prompt; empty to say that there is none
    logged_as: str | None = None  # the expert that wrote each chat's last message
    logged_models: Sequence[str] = ()  # if given, it wrote only those of rows with such a `model`
    reads_answers: bool = True  # if not, a chat is all question
    store: Address | None = None  # in place of a file; `path` then only names it
    route: str | None = None  # of that store, where it has several
    audited_only: bool = False  # of a store's requests
    only_labels: bool = False  # a sheet from `foe label`

    @classmethod
    def of(cls, rows: Rows, columns: Columns | None = None) -> Self:
        named = {k: (v,) if isinstance(v, str) else tuple(v) for k, v in (columns or {}).items()}
        if system := named.pop("system", None):
            return replace(cls.of(rows, named), system_column=system[0])
        for key, names in named.items():
            if key not in COLUMNS:
                raise InputError(f"`columns` has the unknown key {key!r}{suggestion(key, COLUMNS)}")
            if len(names) != 1 and (key not in ("input", "target") or not names):
                raise InputError(f"--{key}-column should name one column, not {len(names)}")
            if key == "input" and len(names) > 1 and "image" in names:
                raise InputError("an input in several columns holds only texts, and no `image`")
        if isinstance(rows, Traffic):
            if not is_store(rows.store):
                raise InputError(f"{rows.store}: is no store, and only a store has routes")
            return replace(cls.of_store(Address.of(rows.store), rows.route), columns=named)
        location = rows.path if isinstance(rows, TableFile) else rows
        if isinstance(location, str | os.PathLike) and is_store(location):
            return replace(cls.of_store(Address.of(location)), columns=named)
        if isinstance(rows, TableFile):
            return cls(Path(rows.path), named, header=rows.header, quoting=rows.quoting)
        if isinstance(rows, str | os.PathLike):
            return cls(Path(rows), named)
        return cls(Path("rows"), named, listed(rows))

    @classmethod
    def of_store(cls, address: Address, route: str | None = None) -> Self:
        return cls(Path(address.name), store=address, route=route, reads_answers=False)

    def layout(self, config: Config) -> Layout:
        fields = parts if isinstance(parts := config.plain_parser.parts, Fields) else None
        table = self.columns, self.header, self.quoting
        return Layout(config.settings.kind, config.calls, *table, fields, self.only_labels)

    def rows(self, config: Config, targets: bool) -> Numbered:
        """Each row with its line, in the form of JSON and under our keys."""
        rows = self._read(config, targets)
        if self.system_column and not self.store:
            return self._having_system_column(self.system_column, rows)
        return rows

    def _read(self, config: Config, targets: bool) -> Numbered:
        if self.given is not None:
            rows = self._renamed(self._mapped(enumerate(map(_without_gaps, self.given), 1)))
            return self._nested(((line, _storable(row)) for line, row in rows), config)
        if self.store:
            return self._renamed(stored_rows(self.store, self.route, self.audited_only))
        check_format(self.path)
        if suffix_of(self.path) not in (*TABLES, *JSON_FORMATS) and is_fasttext(self.path):
            return read_fasttext(self.path)
        if suffix_of(self.path) in TABLES or self.header or self.quoting:
            if suffix_of(self.path) in JSON_FORMATS:
                raise InputError(f"{self.path}: --header and --quoting are for tables, not JSON")
            rows = read_table(self.path, self.layout(config), targets)
            return self._each(rows, lambda row: self._with_parts(row, config))
        return self._nested(self._renamed(self._mapped(read_json(self.path))), config)

    def _having_system_column(self, column: str, rows: Numbered) -> Numbered:
        """Hold the rows back until one has the column, so that a misspelt name costs nothing.

        Records need none, since their questions are settled.
        """
        ahead, names, first = [], dict[str, None](), None
        for line, row in rows:
            ahead.append((line, row))
            own = _keys(row)
            if own and not is_record(row):
                first = first or line
                with suppress(InputError):  # reading the row will say what is wrong with it
                    own += _keys(as_chat_completion(row))  # a logged request may hold the column
            if find(column, set(own)):
                break
            names |= dict.fromkeys(name for name in own if not name.startswith(PART))
        else:
            if first:
                raise InputError(
                    f"{self.path}:{first}: there is no column {column!r} for --system-column; "
                    f"there are {listing(names)}. If there is no system prompt, pass ''"
                )
        yield from chain(ahead, rows)

    def _each(self, rows: Numbered, change: Callable[[Row], Row]) -> Numbered:
        for line, row in rows:
            try:
                yield line, change(row) if isinstance(row, dict) else row
            except InputError as error:
                raise InputError(f"{self.path}:{line}: {error}") from None

    def _mapped(self, rows: Numbered) -> Numbered:
        """Bring to the top of each row the keys that a flag may name."""

        def mapped(row: Row) -> Row:
            row = row if is_record(row) else from_label_studio(row)
            names = (name for name in chain(*self.columns.values()) if name not in row)
            found = {name: within(row, name.split(".")) for name in names if "." in name}
            return row | {name: value for name, value in found.items() if value is not None}

        return self._each(rows, mapped)

    def _nested(self, rows: Numbered, config: Config) -> Numbered:
        layout = self.layout(config)
        return self._each(rows, lambda r: with_flat_outputs(self._with_parts(r, config), layout))

    def _with_parts(self, row: Row, config: Config) -> Row:
        """Join the input's several columns, in the order of their naming, and the target's."""
        if len(labels := self.columns.get("target", ())) > 1:
            target = flagged({name: row.pop(PART + name, None) for name in labels})
            row = row | {"target": target}
        if len(names := self.columns.get("input", ())) < 2:
            return row
        parts = {name: row.pop(PART + name, None) for name in names}
        letters = config.settings.labels if config.settings.kind.option_letters else ()
        given = {name: _as_text(part, letters) for name, part in parts.items() if part is not None}
        # A pair stays a pair, and a question may have fewer options than there are columns.
        whole = given if len(given) > 1 else dict.fromkeys(names, "") | given
        return row | {"input": whole if given else None}

    def _renamed(self, rows: Numbered) -> Numbered:
        if not self.columns:
            yield from rows
            return
        # A row may lack a key, so a column is absent only if no row has it.
        ahead, names = [], dict[str, None]()
        for line, row in rows:
            ahead.append((line, row))
            names |= dict.fromkeys(_keys(row))
            if all(find(name, names) for name in chain(*self.columns.values())):
                break
        renamed: dict[str, str] = {}
        for line, row in chain(ahead, rows):
            if (keys := _keys(row)) and not (renamed and names.keys() >= set(keys)):
                names |= dict.fromkeys(keys)
                try:
                    renamed = renaming(self.columns, names)
                except InputError as error:
                    raise InputError(f"{self.path}:{line}: {error}") from None
            yield line, {renamed.get(key, key): row[key] for key in row} if keys else row


def _as_text(part: Any, letters: Sequence[str]) -> str:
    """In multiple choice, a list is the options."""
    if isinstance(part, list) and 0 < len(part) <= len(letters):
        pairs = zip(letters, part, strict=False)
        return "\n".join(f"{letter}. {_as_text(option, ())}" for letter, option in pairs)
    return part if isinstance(part, str) else json.dumps(part, ensure_ascii=False)


def _without_gaps(row: Any) -> Any:
    """pandas marks an empty cell with one of three things that are not None."""
    if not isinstance(row, dict):
        return row
    return {
        str(key): None if not isinstance(v, str | list | dict) and str(v) in _GAPS else v
        for key, v in row.items()
    }


def _storable(row: Any) -> Any:
    """The user's own values as JSON can hold them: a date becomes text."""
    if not isinstance(row, dict):
        return row
    own = {key: value for key, value in row.items() if key not in KEYS}
    return row | json.loads(json.dumps(own, default=str), parse_constant=lambda _: None)


def _keys(row: Any) -> list[str]:
    return list(map(str, row)) if isinstance(row, dict) else []
