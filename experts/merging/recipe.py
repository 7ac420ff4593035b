"""What to merge and how: the recipe, the interface of a method, and one run of it."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from experts.core.types import Input
from experts.merging.layers import before_layers, layer_of
from experts.merging.sources import Rule, SourceModels


class Example(NamedTuple):
    """An input that a method learns from."""

    input: Input
    target: str | None = None  # a classifier's label, spelt as in its config; else a text


@dataclass(frozen=True)
class Parameter:
    """One key of a method's `parameters`. Its values have the type of its default."""

    default: bool | int | float | str
    least: float = -math.inf
    most: float = math.inf
    choices: tuple[str, ...] = ()
    per_model: bool = False
    per_tensor: bool = False  # it takes gradients and filters


SEED = Parameter(0, least=0, most=2**32 - 1)


class Clause(NamedTuple):
    """One value or gradient of a parameter, and the tensors that it is for."""

    values: Sequence[Any]  # several make a gradient from the first layer to the last
    filter: str = ""  # holds for the tensors that have this in their names


@dataclass(frozen=True)
class Piece:
    """A model, or some of its layers."""

    model: str  # a folder or a hub name; `BASE+ADAPTER` puts an adapter on another base
    layers: range | None = None
    # The clauses of all scopes, the narrowest first. The first that holds wins.
    parameters: Mapping[str, Sequence[Clause]] = field(default_factory=dict)
    # For `upcycle`: texts that the routers should send to this model, and texts they should not.
    positive_prompts: Sequence[str] = ()
    negative_prompts: Sequence[str] = ()


@dataclass(frozen=True)
class Recipe:
    """The models to merge, and the method."""

    method: str
    models: Sequence[Sequence[Piece]]  # each is one piece, or one for each slice
    base: Sequence[Piece] = ()
    dtype: str | None = None
    tokenizer: str = "union"  # or the model to take it from
    pad_to_multiple_of: int = 1
    chat_template: str | None = None
    folder: Path = Path()  # the models' paths are relative to it


@dataclass(frozen=True)
class Method:
    """One `merge_method`: its function, its parameters and what it needs."""

    # Gives the rule to write; or None, having written a folder of its own kind in `job.folder`.
    run: Callable[["Job"], Rule | None]
    parameters: Mapping[str, Parameter] = field(default_factory=dict)
    # A required base is not one of the models, even if it is listed. A `first` base is the first.
    base: Literal["required", "optional", "first"] = "optional"
    examples: Literal["none", "optional", "inputs", "labelled"] = "none"
    models: int | None = None  # how many it takes, if only one number will do
    same_shapes: bool = True


@dataclass(frozen=True)
class Job:
    """One run of a method, with its models, examples and parameter values."""

    method: Method
    sources: SourceModels
    pieces: Sequence[Sequence[Piece]]  # of each model
    folder: Path  # a draft, which becomes the result if the method does not raise
    examples: Sequence[Sequence[Example]] = ()  # for each model: its own, or else the shared ones
    shared_examples: Sequence[Example] = ()  # the recipe's own, if it has any
    note: dict[str, Any] = field(default_factory=dict)  # findings for the folder's merge.json

    def value(self, key: str, name: str = "", model: int = 0) -> Any:
        """Look up a parameter. `name` and `model` matter if it is per tensor or per model."""
        piece, depth = self._place(name, self.pieces[model])
        for clause in piece.parameters.get(key, ()):
            values = clause.values
            if clause.filter in name and values:
                if len(values) == 1:
                    return values[0]
                return float(np.interp(depth, np.linspace(0, 1, len(values)), values))
        return self.method.parameters[key].default

    def values(self, key: str, name: str = "") -> list[Any]:
        """Look up a parameter for each model."""
        return [self.value(key, name, model) for model in range(len(self.pieces))]

    def with_method(self, method: Method, values: Mapping[str, Any]) -> Self:
        """Make the same job for another method, with its defaults except for `values`."""
        given = {key: [Clause([value])] for key, value in values.items()}
        pieces = [[replace(piece, parameters=given) for piece in own] for own in self.pieces]
        return replace(self, method=method, pieces=pieces, note={})

    def _place(self, name: str, pieces: Sequence[Piece]) -> tuple[Piece, float]:
        """Find the piece that a tensor is in, and its depth there.

        As in mergekit, a gradient runs anew through each slice, and is at its start outside them.
        """
        if name not in self.sources.depths:
            early = len(pieces) == 1 or not name or name in before_layers(self.sources.first)
            return pieces[0 if early else -1], 0.0
        layer = layer_of(name)
        for piece in pieces:
            count = len(piece.layers or ())
            if layer < count:
                return piece, layer / (count - 1) if count > 1 else 1.0
            layer -= count
        return pieces[0], self.sources.depths[name]
