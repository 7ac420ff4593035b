"""Answers that are objects, as a JSON Schema describes them.

An output keeps its `fields` as the expert gave them. `Fields.usable` says which of those fit. In
what it returns, None means that the field is absent, and a field with no entry was not answered.
"""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self
from unicodedata import normalize

from experts.core.errors import SetupError
from experts.core.parsing.answers import json_in, number_in, spelt
from experts.core.parsing.broken_json import object_in
from experts.core.parsing.schemas import Schema, loose_form, options_of, types_of, validator_of
from experts.core.parsing.words import BOOLEANS
from experts.core.types import Output, as_json, as_name

if TYPE_CHECKING:
    from jsonschema.protocols import Validator

_KEYWORDS = {"type", "title", "description", "format", "enum", "value"}  # around an echoed value
_UNFIT = object()


def folded(text: str) -> str:
    return " ".join(normalize("NFKC", text).casefold().split())


def _spelling(name: str) -> str:
    """The form in which `Due Date` equals `due_date` and `dueDate`."""
    return "".join(filter(str.isalnum, folded(name)))


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(inner) for key, inner in value.items() if inner is not None}
    if isinstance(value, list):
        return list(map(_plain, value))
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return folded(value) if isinstance(value, str) else value


@dataclass(frozen=True)
class Field:
    """One property of the schema."""

    name: str
    validator: "Validator"
    required: bool
    default: Any  # what absence stands for, if anything
    types: set[str | None]
    options: list[Any]
    root: Schema  # that its references point into

    @classmethod
    def of(cls, name: str, own: Any, root: Schema, required: bool) -> Self:
        validator = validator_of(root).evolve(schema=own)
        default = own.get("default") if isinstance(own, dict) else None
        default = default if not required and validator.is_valid(default) else None
        kinds = types_of(own, root), options_of(own, root)
        return cls(name, validator, required, default, *kinds, root)

    @cached_property
    def members(self) -> "Fields | None":
        """Its own fields, if it is an object in which each can be decided by itself."""
        form = loose_form(self.validator.schema, self.root, "properties")
        return Fields(form, self.root) if form else None

    @cached_property
    def item(self) -> "Field | None":
        """What it lists, if each item can be decided by itself."""
        form = loose_form(self.validator.schema, self.root, "items")
        return Field.of(self.name, form["items"], self.root, required=True) if form else None

    @cached_property
    def is_nullable(self) -> bool:
        return self.validator.is_valid(None)

    @property
    def may_be_absent(self) -> bool:
        return not self.required or self.is_nullable

    @property
    def is_always_given(self) -> bool:
        return self.required or self.is_nullable or self.default is not None

    def fitted(self, value: Any, is_copied: bool = False) -> Any:
        """The value in a form that fits, None for none, or else `_UNFIT`."""
        is_framed = isinstance(value, dict) and "value" in value and value.keys() <= _KEYWORDS
        if is_framed and not self.validator.is_valid(value):
            return self.fitted(value["value"], is_copied)
        is_blank = value is None or (isinstance(value, str) and not value.strip())
        if is_blank and self.may_be_absent:
            return None if value is None and self.is_nullable else self.default
        return next(filter(self.validator.is_valid, self._readings(value, is_copied)), _UNFIT)

    def _readings(self, value: Any, is_copied: bool) -> Iterator[Any]:
        """Each says the same as the value. Nothing is rounded, and no date is interpreted."""
        is_whole = isinstance(value, float) and value.is_integer() and "integer" in self.types
        yield int(value) if is_whole else value
        if isinstance(value, int | float) and not isinstance(value, bool):
            yield as_name(value)
        if isinstance(value, dict) and self.members:
            yield from self.members.mended(value, is_copied)
        if isinstance(value, list) and self.item:
            items = [self.item.fitted(item, is_copied) for item in value]
            yield from [] if _UNFIT in items else [items]
        if not isinstance(value, str):
            return
        yield (text := value.strip())
        yield from (o for o in self.options if isinstance(o, str) and folded(o) == folded(text))
        if (number := number_in(text, is_copied)) is not None and abs(number) < 10**300:
            yield int(number) if number == int(number) else float(number)
        if text.casefold() in BOOLEANS:
            yield BOOLEANS[text.casefold()]
        if (inner := json_in(text)) is not None:
            yield inner

    def key(self, value: Any) -> str:
        """Equal for values that differ only in case, spacing, key order or `1.0` for `1`."""
        return spelt(value if isinstance(value, str) and self.options else _plain(value))


class Fields:
    """The `Parts` of `extract`. An answer has its fields in the schema's order."""

    def __init__(self, schema: Schema, root: Schema | None = None) -> None:
        self.schema, required = schema, schema.get("required", ())
        self.each = [
            Field.of(name, own, root or schema, name in required)
            for name, own in schema["properties"].items()
        ]
        self._by_name = {_spelling(field.name): field for field in self.each}
        self._by_name |= {field.name: field for field in self.each}

    def find(self, name: str) -> Field | None:
        return self._by_name.get(name) or self._by_name.get(_spelling(name))

    def is_number(self, name: str) -> bool:
        field = self.find(name)
        return field is not None and field.types - {"null"} in ({"number"}, {"integer"})

    @property
    def of_answers(self) -> Schema:
        """The schema, in which every field that an answer always has is `required`."""
        return self.schema | {"required": [f.name for f in self.each if f.is_always_given]}

    def prepare(self, said: Any) -> Any:
        if isinstance(said, Mapping) and isinstance(said.get("fields"), str):
            return {**said, "text": said.get("text") or said["fields"], "fields": None}
        if not isinstance(said, Mapping):
            return said
        is_output = said.keys() <= Output.__dataclass_fields__.keys() and "text" in said
        is_bare = not said or any(self.find(str(key)) for key in said)
        return {"fields": said} if is_bare and not is_output and "fields" not in said else said

    def read(self, output: Output, text: str | None) -> Output | None:
        if (said := output.fields) is None and text is None:
            return None
        derived = said is None or output.derived
        said = object_in(text or "", self._is_key) if said is None else said
        usable = {} if said is None else self._usable(said, output)
        # Absences alone are an answer only where every field may be absent.
        is_empty = all(value is None for value in usable.values())
        if not usable or (is_empty and len(usable) < len(self.each)):
            text = output.text or output.label or ("" if said is None else spelt(said))
            return replace(output, fields=None, text=text, label=None, probs=None, value=None)
        text = output.label if derived and output.text is None else output.text
        unread: dict[str, Any] = {"label": None, "probs": None, "value": None}
        return replace(output, fields=said, text=text, derived=derived or None, **unread)

    def usable(self, output: Output) -> dict[str, Any]:
        """By field: a value that fits, or None where the output says that there is none."""
        return {} if output.fields is None else self._usable(output.fields, output)

    def _usable(self, said: Mapping[str, Any], output: Output) -> dict[str, Any]:
        is_blank, said = not said, self._unframed(said)
        given = {field.name: said[key] for key in said if (field := self.find(key))}
        given |= {field.name: said[field.name] for field in self.each if field.name in said}
        if not given and not is_blank:
            return {}
        usable = {}
        for field in self.each:
            if field.name in given:
                if (value := field.fitted(given[field.name], is_copied=True)) is not _UNFIT:
                    usable[field.name] = value
            elif field.may_be_absent and not output.truncated:
                usable[field.name] = field.default
        return usable

    def mended(self, said: dict[str, Any], is_copied: bool) -> Iterator[dict[str, Any]]:
        """Yield a nested object with each field in a form that fits, if each has one."""
        mended = {}
        for key, value in said.items():
            if (field := self.find(key)) is None:
                mended[key] = value
            elif (value := field.fitted(value, is_copied)) is _UNFIT:
                return
            elif value is not None or field.is_nullable:
                mended[field.name] = value
        yield mended

    def _is_key(self, name: str) -> bool:
        return name == "properties" or self.find(name) is not None

    def _unframed(self, said: Mapping[str, Any]) -> Mapping[str, Any]:
        """Take off what a model has copied from the schema, such as its `title`."""
        inner = said.get("properties")
        is_frame = said.get("type") == "object" or not self.find("properties")
        if not (is_frame and isinstance(inner, dict) and any(map(self.find, inner))):
            inner = {}
        if not inner and (said.get("type") != "object" or self.find("type")):
            return said
        own = {key: value for key, value in said.items() if self.schema.get(key, _UNFIT) != value}
        if not inner or inner == self.schema["properties"]:
            return own
        return inner

    def target(self, given: Any) -> dict[str, Any]:
        said = json_in(given) if isinstance(given, str) else as_json(given)
        if not isinstance(said, dict):
            raise SetupError(f"expected an object with the schema's fields, not {given!r:.80}")
        values = {}
        for key, value in said.items():
            if (field := self.find(key)) is None:
                known = ", ".join(field.name for field in self.each)
                raise SetupError(f"{key!r:.80} is not one of the schema's fields ({known})")
            if field.name in values:
                raise SetupError(f"the field {field.name!r} is given twice")
            values[field.name] = field.fitted(value)
            if values[field.name] is _UNFIT:
                why = next(field.validator.iter_errors(value)).message
                raise SetupError(f"the field {field.name!r} does not fit the schema: {why:.200}")
        for field in self.each:
            if field.name not in values and not field.may_be_absent:
                raise SetupError(
                    f"the field {field.name!r} is missing; if it may be, take it out of `required`"
                )
        return self.answer(values)

    def lacking(self, values: Mapping[str, Any]) -> list[str]:
        """The fields without which these values make no answer."""
        return [f.name for f in self.each if f.name not in values and not f.may_be_absent]

    def answer(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """An absent field is null if it may be, and is left out otherwise."""
        each = ((field, values.get(field.name, field.default)) for field in self.each)
        return {f.name: value for f, value in each if value is not None or f.is_nullable}

    def whole(self, output: Output) -> dict[str, Any] | None:
        usable = self.usable(output)
        return None if not usable or self.lacking(usable) else self.answer(usable)

    def likeness(self, one: dict[str, Any], other: dict[str, Any]) -> float:
        """The share of fields that are equal."""
        same = [f.key(one.get(f.name)) == f.key(other.get(f.name)) for f in self.each]
        return sum(same) / len(same)

    def shortfall(self, outputs: list[Output]) -> str | None:
        lacking = self.lacking({k: v for o in outputs for k, v in self.usable(o).items()})
        names = ", ".join(map(json.dumps, lacking))
        return f"no value that fits the schema was given for {names}" if lacking else None
