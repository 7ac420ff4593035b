"""Fitted dataclasses as a JSON tree plus named arrays, and back. No code is ever loaded."""

from collections.abc import Iterable, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np

from fuser.arrays import Array


def pack(root: Any) -> tuple[Any, dict[str, Array]]:
    arrays: dict[str, Array] = {}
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
        parts = {f.name: walk(getattr(value, f.name), f"{place}.{f.name}") for f in fields(value)}
        return {"type": type(value).__name__} | parts

    return walk(root, "bundle"), arrays


def unpack(tree: Any, arrays: Mapping[str, Array], allowed: Iterable[type]) -> Any:
    types = {kind.__name__: kind for kind in allowed}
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
        parts = {key: walk(part, f"{place}.{key}") for key, part in node.items() if key != "type"}
        built[place] = types[node["type"]](**parts)
        return built[place]

    return walk(tree, "bundle")
