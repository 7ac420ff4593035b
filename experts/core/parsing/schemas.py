"""JSON Schemas: which ones `extract` takes, and whether one allows all that another does."""

import json
from typing import TYPE_CHECKING, Any

from experts.core.errors import SetupError

if TYPE_CHECKING:
    from jsonschema.protocols import Validator

Schema = dict[str, Any]

FORMATS = ("date", "email", "ipv4", "ipv6", "uuid")  # checking others depends on what is installed
MAX_DEPTH = 12
_NOTES = {"$schema", "$id", "$comment", "title", "description", "examples", "default"}
_NOTES |= {"$defs", "definitions", "deprecated", "readOnly", "writeOnly"}
# At the top, any other keyword would tie fields together, and each is decided by itself.
_OF_THE_OBJECT = _NOTES | {"type", "properties", "required", "additionalProperties"}


def validator_of(schema: Schema) -> "Validator":
    """It never fetches a `$ref`."""
    from jsonschema import Draft202012Validator, FormatChecker
    from jsonschema.validators import validator_for
    from referencing import Registry

    kind = validator_for(schema, default=Draft202012Validator)
    return kind(schema, registry=Registry(), format_checker=FormatChecker(FORMATS))


def check_schema(schema: Schema) -> None:
    from jsonschema import SchemaError

    properties = schema.get("properties")
    if schema.get("type", "object") != "object" or not properties:
        raise SetupError("should describe an object, with its fields under `properties`")
    try:
        json.dumps(schema, allow_nan=False)
        validator_of(schema).check_schema(schema)
    except SchemaError as error:
        place = ".".join(map(str, error.absolute_path))
        raise SetupError(f"is not a JSON Schema: {place}: {error.message}") from None
    except (TypeError, ValueError, AttributeError) as error:
        raise SetupError(f"is not a JSON Schema: {error}") from None
    for key in sorted(schema.keys() - _OF_THE_OBJECT):
        raise SetupError(
            f"cannot have `{key}` beside `properties`, since each field is decided by itself"
        )
    for name in sorted({*schema.get("required", ())} - properties.keys()):
        raise SetupError(f"lists {name!r} under `required`, and not under `properties`")
    _check_references(schema, schema)


def _check_references(node: Any, root: Schema) -> None:
    if isinstance(node, dict) and isinstance(node.get("$ref"), str):
        _forms(node, root)
    for inner in node.values() if isinstance(node, dict) else node if type(node) is list else ():
        _check_references(inner, root)


def _referred(reference: str, root: Schema) -> Any:
    node: Any = root if reference.split("/")[0] == "#" else None
    for key in reference.split("/")[1:]:
        key = key.replace("~1", "/").replace("~0", "~")
        node = node.get(key) if isinstance(node, dict) else None
    if not isinstance(node, dict | bool):
        raise SetupError(f"has the `$ref` {reference!r}, which names no part of itself")
    return node


def _forms(node: Any, root: Schema, depth: int = 0) -> list[Schema]:
    """Its alternatives, each with at most one `type`, and without notes or references."""
    if depth > MAX_DEPTH:
        raise SetupError("has a `$ref` that leads back to itself")
    if not isinstance(node, dict):
        return [{}] if node else []
    own = {key: value for key, value in node.items() if key not in _NOTES}
    if "const" in own:
        own["enum"] = [own.pop("const")]
    if "$ref" in own:
        options = [_referred(own.pop("$ref"), root)]
    elif "anyOf" in own:
        options = own.pop("anyOf")
    elif isinstance(own.get("type"), list):
        options = [{"type": name} for name in own.pop("type")]
    else:
        return [own]
    return [form | own for option in options for form in _forms(option, root, depth + 1)]


def types_of(node: Any, root: Schema) -> set[str | None]:
    return {form.get("type") for form in _forms(node, root)}


def options_of(node: Any, root: Schema) -> list[Any]:
    """The values that its `enum` or `const` lists."""
    return [value for form in _forms(node, root) for value in form.get("enum", ())]


def loose_form(node: Any, root: Schema, key: str) -> Schema | None:
    """Return its one form but null, if that has `properties` or `items` which nothing ties."""
    forms = [form for form in _forms(node, root) if form.get("type") != "null"]
    allowed = _OF_THE_OBJECT if key == "properties" else {"type", "items", "minItems", "maxItems"}
    is_loose = len(forms) == 1 and forms[0].keys() <= allowed
    return forms[0] if is_loose and isinstance(forms[0].get(key), dict) else None


def disallowed(ours: Schema, theirs: Schema) -> str | None:
    """A field in which an object might fit `ours` and not `theirs`. In doubt, it names one."""

    def allows(wide: Any, narrow: Any, depth: int) -> bool:
        if depth > MAX_DEPTH:  # a recursive schema, which has matched so far
            return True
        options = _forms(wide, theirs)
        return all(any(covers(w, n, depth) for w in options) for n in _forms(narrow, ours))

    def covers(wide: Schema, narrow: Schema, depth: int) -> bool:
        if wide.get("type") == narrow.get("type") == "null":
            return True
        return all(holds(key, wide, narrow, depth + 1) for key in wide)

    def holds(key: str, wide: Schema, narrow: Schema, depth: int) -> bool:
        wanted, given = wide[key], narrow.get(key)
        match key:
            case "type" if given is None and wanted == "string" and "enum" in narrow:
                return all(isinstance(value, str) for value in narrow["enum"])
            case "type":
                return wanted == given or (wanted, given) == ("number", "integer")
            case "enum":
                return given is not None and all(value in wanted for value in given)
            case "items":
                return allows(wanted, narrow.get(key, True), depth)
            case "required":
                return {*wanted} <= {*(given or ())}
            case "properties":
                return all(allows(wanted[k], (given or {}).get(k, True), depth) for k in wanted)
            case "additionalProperties" if isinstance(wanted, bool):
                return wanted or narrow.get("properties", {}).keys() <= {
                    *wide.get("properties", ())
                }
        return wanted == given

    for key in sorted(theirs.keys() - _OF_THE_OBJECT):
        return key
    own, others = ours["properties"], theirs.get("properties", {})
    for name in {**own, **others}:
        is_missed = name in theirs.get("required", ()) and name not in ours.get("required", ())
        if is_missed or (name in own and not allows(others.get(name, False), own[name], 0)):
            return name
    return None
