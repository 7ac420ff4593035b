"""A recipe's `parameters`: each is a value, a gradient over depth, or a list of filters."""

import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from pydantic import Field, TypeAdapter, ValidationError

from experts.merging.methods import METHODS
from experts.merging.recipe import Clause, Parameter
from foe_service.config.yaml_reader import Place, YamlReader
from foe_service.core.errors import InputError, describe, shorten, suggestion


def read_parameters(
    document: YamlReader, method: str, scopes: Sequence[tuple[Place, Mapping[str, Any] | None]]
) -> dict[str, list[Clause]]:
    """For one model, from its own scope outward."""
    known, found = METHODS[method].parameters, dict[str, list[Clause]]()
    for i, (scope, given) in enumerate(scopes):
        for key, value in (given or {}).items():
            place = (*scope, "parameters", key)
            if key not in known:
                takes = f"it takes {', '.join(known) or 'none'}{suggestion(key, known)}"
                raise document.error(place, f"{method} has no parameter {key!r}: {takes}")
            if i == 0 and not known[key].per_model:
                message = f"`{key}` holds for all models; move it to the recipe's own `parameters`"
                raise document.error(place, message)
            found.setdefault(key, []).extend(_clauses(document, place, known[key], value))
    return found


def _clauses(document: YamlReader, place: Place, parameter: Parameter, given: Any) -> list[Clause]:
    if isinstance(given, list) and not parameter.per_tensor:
        raise _error(document, place, "should be one value, without a gradient or filters")
    if not (isinstance(given, list) and any(isinstance(item, dict) for item in given)):
        return [Clause(_values(document, place, parameter, given))]
    clauses = []
    for i, item in enumerate(given):
        item = item if isinstance(item, dict) else {"value": item}
        for key in sorted(item.keys() - {"filter", "value"}):
            message = f"unknown key {key!r}{suggestion(key, ['filter', 'value'])}"
            raise _error(document, (*place, i), message)
        text = item.get("filter") or ""
        if not isinstance(text, str):
            raise _error(document, (*place, i, "filter"), f"should be text, not {shorten(text)}")
        values = _values(document, (*place, i, "value"), parameter, item.get("value"))
        clauses.append(Clause(values, "" if text == "*" else text))
    return clauses


def _values(document: YamlReader, place: Place, parameter: Parameter, given: Any) -> list[Any]:
    kind: Any = type(parameter.default)
    if kind in (int, float):
        bounds = {"ge": parameter.least, "le": parameter.most}
        limits: dict[str, Any] = {key: kind(n) for key, n in bounds.items() if math.isfinite(n)}
        kind = Annotated[kind, Field(allow_inf_nan=False if kind is float else None, **limits)]
    if parameter.choices and given not in parameter.choices:
        message = f"should be one of {', '.join(parameter.choices)}, not {shorten(given)}"
        raise _error(document, place, message)
    items = given if isinstance(given, list) and given else [given]
    try:
        return list(map(TypeAdapter(kind).validate_python, items))
    except ValidationError as failure:
        raise document.error(place, describe({**failure.errors()[0], "loc": place})) from None


def _error(document: YamlReader, place: Place, message: str) -> InputError:
    return document.error(place, f"{'.'.join(map(str, place))}: {message}")
