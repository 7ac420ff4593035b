"""Fitted dataclasses as a JSON tree plus named arrays, and back. No code is ever loaded."""

from collections.abc import Mapping
from dataclasses import is_dataclass
from typing import Any, NamedTuple

import numpy as np

from fuser.arrays import Array

Arrays = dict[str, Array]


class Stored(NamedTuple):
    """A dataclass, and the attribute that each of its stored fields fills."""

    kind: type
    attributes: dict[str, str]


class UnknownNameError(Exception):
    """The tree names a class or a field that the table lacks."""


def stored(kind: type, fields: str, /, **renamed: str) -> Stored:
    return Stored(kind, {name: renamed.get(name, name) for name in fields.split()})


def pack(root: Any, table: Mapping[str, Stored]) -> tuple[Any, Arrays]:
    names = {entry.kind: name for name, entry in table.items()}
    arrays: Arrays = {}
    places: dict[int, str] = {}  # an object that is shared is stored once

    def walk(value: Any, place: str) -> Any:
        if isinstance(value, tuple):
            return [walk(item, f"{place}.{i}") for i, item in enumerate(value)]
        if isinstance(value, dict):
            return {"plain": value}
        if not is_dataclass(value) and not isinstance(value, np.ndarray):
            return value
        if places.setdefault(id(value), place) != place:
            return {"same as": places[id(value)]}
        if isinstance(value, np.ndarray):
            arrays[place] = value
            return {"array": place}
        fields = table[name := names[type(value)]].attributes.items()
        return {"type": name} | {
            key: walk(getattr(value, a), f"{place}.{key}") for key, a in fields
        }

    return walk(root, "bundle"), arrays


def unpack(tree: Any, arrays: Arrays, table: Mapping[str, Stored]) -> Any:
    built: dict[str, Any] = dict(arrays)

    def walk(node: Any, place: str) -> Any:
        if isinstance(node, list):
            return tuple(walk(item, f"{place}.{i}") for i, item in enumerate(node))
        if not isinstance(node, dict):
            return node
        if "plain" in node:
            return node["plain"]
        if "type" not in node:
            return built[node.get("array") or node["same as"]]
        if node["type"] not in table:
            raise UnknownNameError(node["type"])
        kind, attributes = table[node["type"]]
        for key in node.keys() - attributes.keys() - {"type"}:
            raise UnknownNameError(f"{node['type']}.{key}")
        built[place] = kind(**{a: walk(node[k], f"{place}.{k}") for k, a in attributes.items()})
        return built[place]

    return walk(tree, "bundle")
