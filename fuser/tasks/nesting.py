"""The parts that an object is decided in, where its fields hold objects or lists of objects.

Such a field has a part for each of its *leaves*, such as the amount of the second line. The rest is
its *shape*, which is one part: how many lines there are, and any leaves that training hardly saw.
Lines are matched by their place. A list of plain values is chosen whole, as is an object whose
keywords tie its values together.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from experts.core.parsing.fields import Field, Fields
from fuser.arrays import Floats

Path = tuple[str | int, ...]  # from the name of a field, through keys and places in lists

MAX_LEAVES = 100


class Part(NamedTuple):
    """A field or its shape, or else a leaf."""

    path: Path
    field: Field
    top: int  # the number of the part that is its field's shape, which may be its own


def common_leaves(fields: Fields, targets: Iterable[Mapping[str, Any]]) -> list[Path]:
    counts = Counter(
        path
        for target in targets
        for field in fields.each
        for path in _leaves(field, target.get(field.name), (field.name,))
    )
    return [path for path, _ in counts.most_common(MAX_LEAVES)]


def _leaves(field: Field, value: Any, path: Path) -> Iterator[Path]:
    if field.item and isinstance(value, list):
        for place, item in enumerate(value):
            yield from _leaves(field.item, item, (*path, place))
    elif field.members and isinstance(value, dict):
        for member in field.members.each:
            if member.members or (member.item and member.item.members):
                yield from _leaves(member, value.get(member.name), (*path, member.name))
            else:
                yield (*path, member.name)


class Nesting:
    """Takes objects apart, and puts one together. Each field's leaves follow it in `each`."""

    def __init__(self, fields: Fields, leaves: Sequence[Path]) -> None:
        self.fields = fields
        self.each: list[Part] = []
        for field in fields.each:
            paths = [(field.name,), *(path for path in leaves if path[0] == field.name)]
            top = len(self.each)
            self.each += [Part(path, _field_at(field, path[1:]), top) for path in paths]

    @cached_property
    def kinds(self) -> Floats:
        """[parts, kinds]: 1 for its kind. Leaves that differ only in their line are of one kind."""
        names = [tuple(key for key in part.path if isinstance(key, str)) for part in self.each]
        return np.array([[float(name == kind) for kind in dict.fromkeys(names)] for name in names])

    def split(self, values: Mapping[str, Any]) -> dict[int, Any]:
        """Return the value of each part that these fields have a say on. None is for absent."""
        split: dict[int, Any] = {}
        for number, (path, _, top) in enumerate(self.each):
            if number == top and path[0] in values:
                split[number] = deepcopy(values[str(path[0])])
            elif number != top and (holder := _holder(split.get(top), path)) is not None:
                split[number], holder[path[-1]] = holder.get(path[-1]), None
        return split

    def join(self, split: Mapping[int, Any]) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for number, (path, field, top) in enumerate(self.each):
            name, value = str(path[0]), split.get(number)
            if number == top:
                values[name] = deepcopy(value)
            elif (holder := _holder(values[name], path)) is not None:
                holder[path[-1]] = value
                if value is None and not field.is_nullable:
                    del holder[path[-1]]
        return self.fields.answer(values)


def _field_at(field: Field, path: Path) -> Field:
    for key in path:
        inner = field.members.find(key) if field.members and isinstance(key, str) else field.item
        assert inner is not None
        field = inner
    return field


def _holder(value: Any, path: Path) -> dict[Any, Any] | None:
    """Find the object within a field's value that has a place for this leaf."""
    for key in path[1:-1]:
        value = dict(enumerate(value)) if isinstance(value, list) else value
        value = value.get(key) if isinstance(value, dict) else None
    return value if isinstance(value, dict) else None
