"""Reading a gateway file, which puts several projects behind one list of keys and one limit."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

from experts.core.types import STRICT, Amount
from foe_service.config.loader import load_config
from foe_service.config.settings import NAME, Key, OverallLimit, read_keys, read_limit
from foe_service.config.yaml_reader import Place, YamlReader, error_at
from foe_service.core.errors import InputError, suggestion

KEYS = ("routes", "keys", "limit")


class RouteEntry(BaseModel):
    """Where a route's files are, and the flags of `foe serve` that it has its own value for."""

    model_config = STRICT | ConfigDict(frozen=True, use_attribute_docstrings=True)

    config: Path | None = None
    """The route's `foe.yaml`, which it must have."""
    bundle: Path | None = None
    """Its bundle. With none, the reference answers."""
    examples: Path | None = None
    """A file of inputs for the console to offer."""
    audit: Annotated[float, Field(ge=0, le=1)] | None = None
    """The share of its requests to audit, in place of `--audit`."""
    max_cost: Amount | None = None
    """A ceiling on what one input costs. The lower of this and `--max-cost` holds."""


@dataclass(frozen=True)
class GatewayFile:
    """A checked gateway file. The routes' own files have not been read."""

    path: Path
    lines: Mapping[Place, int]
    routes: Mapping[str, RouteEntry]
    keys: Mapping[str, Key]
    limit: OverallLimit | None

    def error(self, place: Place, message: str) -> InputError:
        return error_at(self.path, self.lines, place, message)


def is_gateway_file(path: Path) -> bool:
    data = YamlReader(path).read(if_absent="name the config with -c")
    return isinstance(data, dict) and "routes" in data


def load_gateway_file(path: Path) -> GatewayFile:
    document = YamlReader(path)
    data = document.read(if_absent="name the gateway file with -c")
    listed = data.get("routes") if isinstance(data, dict) else None
    if not isinstance(listed, dict) or not listed:
        message = "`routes` should map names to projects, such as tickets: {config: foe.yaml}"
        raise document.error(("routes",), message)
    for key in (key for key in data if key not in KEYS):
        hint = suggestion(key, KEYS) or "; a project's settings go in its route's own config"
        raise document.error((key,), f"unknown key {key!r}{hint}")
    routes = {name: _entry(document, name, entry) for name, entry in listed.items()}
    keys, limit = read_keys(document, data.get("keys")), read_limit(document, data.get("limit"))
    return GatewayFile(path, document.lines, routes, keys, limit)


def has_named_keys(path: Path | None) -> bool:
    """Return whether a gateway file or a project's config lists any."""
    load = load_gateway_file if path and is_gateway_file(path) else load_config
    return bool(path and load(path).keys)


def config_of_route(path: Path, name: str) -> Path:
    """Return a route's own config, given either that or a gateway file."""
    if not is_gateway_file(path):
        return path
    routes = load_gateway_file(path).routes
    if name not in routes:
        raise InputError(f"{path}: no route is called {name!r}{suggestion(name, routes)}")
    return routes[name].config or path


def _entry(document: YamlReader, name: str, given: Any) -> RouteEntry:
    place = "routes", name
    if not re.fullmatch(NAME, name):
        raise document.error(place, "a route's name is up to 64 letters, digits, . @ - or _")
    if not isinstance(given, dict):
        raise document.error(place, f"{name} should have the form {{config: {name}/foe.yaml}}")
    entry = document.validate(RouteEntry, given, place)
    if entry.config is None:
        raise document.error(place, f"{name} needs a `config`, which is the path of its foe.yaml")
    paths = {key: document.path.parent / value for key, value in entry if isinstance(value, Path)}
    return entry.model_copy(update=paths)
