"""The YAML that users write, read so that an error can name the file, the line and the key."""

import json
import os
import re
from collections import ChainMap
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ValidationError

from foe_service.core.errors import InputError, describe

Place = tuple[str | int, ...]
Model = TypeVar("Model", bound=BaseModel)

MAPPING = Path("<mapping>")  # in place of a file; paths in it are relative to the working directory

_VARIABLE = re.compile(r"\$\{(\w+)(?::-([^}]*))?\}")
_MAX_DEPTH, _MAX_SCHEMA_DEPTH = 10, 16
_TYPED = "extra_body"  # it is sent on as JSON, where `false` and `"false"` differ
_JSON_SCALAR = re.compile(r"(?i)true|false|null|-?(0|[1-9]\d*)(\.\d+)?(e[-+]?\d{1,2})?")


def error_at(path: Path, lines: Mapping[Place, int], place: Place, message: str) -> InputError:
    while place and place not in lines:
        place = place[:-1]
    return InputError(
        f"{path}:{lines.get(place, 1)}: {message}" if path != MAPPING else f"config: {message}"
    )


class YamlReader:
    """YAML in which scalars are text, so that the labels `no` and `007` stay as typed."""

    def __init__(self, path: Path, inner_keys: Iterable[str] = ()) -> None:
        self.path = path
        self.inner_keys = inner_keys  # beside a model's own, what a misspelt key may have meant
        self.lines: dict[Place, int] = {}

    def error(self, place: Place, message: str) -> InputError:
        return error_at(self.path, self.lines, place, message)

    def read(self, if_absent: str) -> Any:
        try:
            root = yaml.compose(self.path.read_bytes(), yaml.SafeLoader)
        except OSError as error:
            raise InputError(f"{self.path}: {error.strerror}; {if_absent}") from error
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            raise InputError(f"{self.path}:{line}: not valid YAML: {error.problem}") from error
        except yaml.YAMLError as error:
            raise InputError(f"{self.path}: not text in UTF-8; save it as UTF-8") from error
        return None if root is None else self._value(root, ())

    def validate(self, model: type[Model], data: dict[str, Any], place: Place) -> Model:
        try:
            # A setting left empty takes its default, but a misspelt one is still an error.
            given = {k: v for k, v in data.items() if v is not None or k not in model.model_fields}
            return model.model_validate(given, strict=False)
        except ValidationError as failure:
            # A misspelt key also makes the right one missing; the misspelling is the cause.
            error = min(failure.errors(), key=lambda error: error["type"] == "missing")
            error["loc"] = (*place, *error["loc"])
            known = [*model.model_fields, *self.inner_keys]
            raise self.error(error["loc"], describe(error, known)) from None

    def _value(self, node: yaml.Node, place: Place) -> Any:
        in_schema = place[:1] == ("schema",) and len(place) > 1
        if len(place) > (_MAX_SCHEMA_DEPTH if in_schema else _MAX_DEPTH):
            raise self.error(place, "nested too deeply")
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, place)
        if isinstance(node, yaml.SequenceNode):
            for i, item in enumerate(node.value):
                self.lines[*place, i] = item.start_mark.line + 1
            return [self._value(item, (*place, i)) for i, item in enumerate(node.value)]
        if in_schema and (place[-1] == "type" or place[-2] in ("type", "required")):
            return node.value or None  # names, even `null`
        if node.tag.endswith(":null") and not isinstance(place[-1:] and place[-1], int):
            return None
        text = _VARIABLE.sub(lambda match: self._variable(match, place), node.value)
        if (in_schema or _TYPED in place[1:-1]) and isinstance(node, yaml.ScalarNode):
            is_typed = node.style is None and _JSON_SCALAR.fullmatch(text)
            return json.loads(text.lower()) if is_typed else text
        return text or None

    def _mapping(self, node: yaml.MappingNode, place: Place) -> dict[str, Any]:
        own: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for key, value in node.value:
            name = str(key.value)
            self.lines[*place, name] = key.start_mark.line + 1
            if name in own:
                raise self.error((*place, name), f"the key {name!r} appears twice")
            entry = self._value(value, (*place, name))
            sources = entry if isinstance(entry, list) else [entry]
            if key.tag.endswith(":merge") and all(isinstance(source, dict) for source in sources):
                merged = dict(ChainMap(*sources))
            else:
                own[name] = entry
        return merged | own

    def _variable(self, match: re.Match[str], place: Place) -> str:
        name, default = match.groups()
        if name not in os.environ and default is None:
            raise self.error(place, f"the environment variable {name} is not set")
        return os.environ.get(name) or default or ""
