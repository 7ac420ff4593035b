"""Reading a recipe, in the format of mergekit or of mergekit-moe."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from experts.merging.methods import METHODS
from experts.merging.recipe import Clause, Parameter, Piece, Recipe
from foe_service.config.yaml_reader import Place, YamlReader
from foe_service.core.errors import InputError, describe, shorten, suggestion

Dtype = Literal["float32", "bfloat16", "float16"]
Layer = Annotated[int, Field(ge=0, le=10_000)]


class _Keys(BaseModel):
    """A part of a recipe, which refuses unknown keys."""

    model_config = ConfigDict(extra="forbid")


class _Model(_Keys):
    """An entry of `models`."""

    model: str
    parameters: dict[str, Any] | None = None
    examples: Path | None = None


class _Source(_Model):
    """An entry of a slice's `sources`."""

    layer_range: tuple[Layer, Layer]


class _Slice(_Keys):
    """An entry of `slices`."""

    sources: Annotated[list[_Source], Field(min_length=1)]
    parameters: dict[str, Any] | None = None


class _Tokenizer(_Keys):
    """The `tokenizer` key."""

    source: str = "union"
    pad_to_multiple_of: Annotated[int, Field(ge=1, le=65_536)] = 1


class _Recipe(_Keys):
    """The top level of a recipe."""

    merge_method: str
    models: list[_Model] = []
    slices: list[_Slice] = []
    base_model: str | None = None
    parameters: dict[str, Any] | None = None
    dtype: Dtype | None = None
    out_dtype: Dtype | None = None
    tokenizer: _Tokenizer | None = None
    tokenizer_source: str | None = None
    chat_template: str | None = None
    examples: Path | None = None


class _Entry(NamedTuple):
    """A piece of a model, with its own examples."""

    piece: Piece
    examples: Path | None = None


@dataclass(frozen=True)
class RecipeFile:
    """A checked recipe, with the paths of its examples."""

    recipe: Recipe
    examples: Path | None
    own_examples: Sequence[Path | None]  # of each model
    document: YamlReader


def read_recipe(path: Path) -> RecipeFile:
    inner = [key for part in (_Source, _Slice, _Tokenizer, _Expert) for key in part.model_fields]
    document = YamlReader(path, inner)
    data = document.read(if_absent="name a recipe in YAML")
    if not isinstance(data, dict):
        raise document.error((), "expected the keys `merge_method` and `models`")
    if "experts" in data and "merge_method" not in data:
        recipe = _read_mixture(document, data, path.parent)
        return RecipeFile(recipe, None, [None] * len(recipe.models), document)
    keys = document.validate(_Recipe, data, ())
    _check(document, keys)
    slices = [
        _split_base(document, keys, place, entries)
        for place, entries in _slices(document, keys).items()
    ]
    if len({len(entries) for entries, _ in slices}) > 1:
        raise document.error(("slices",), "every slice needs the same number of `sources`")
    models = list(zip(*(entries for entries, _ in slices), strict=True))
    recipe = Recipe(
        method=keys.merge_method,
        models=[[entry.piece for entry in entries] for entries in models],
        base=[base for _, base in slices if base],
        dtype=keys.out_dtype or keys.dtype,
        tokenizer=_tokenizer_source(document, keys),
        pad_to_multiple_of=(keys.tokenizer or _Tokenizer()).pad_to_multiple_of,
        chat_template=keys.chat_template,
        folder=path.parent,
    )
    own = [next((_beside(path, e.examples) for e in each if e.examples), None) for each in models]
    return RecipeFile(recipe, keys.examples and _beside(path, keys.examples), own, document)


def _beside(recipe: Path, file: Path) -> Path:
    return recipe.parent / os.path.expanduser(file)  # noqa: PTH111 (Path raises for an unknown user)


def _check(document: YamlReader, keys: _Recipe) -> None:
    name = keys.merge_method
    if name not in METHODS:
        message = f"unknown merge_method {name!r}: the methods are {', '.join(METHODS)}"
        raise document.error(("merge_method",), message + suggestion(name, METHODS))
    if bool(keys.models) == bool(keys.slices):
        raise document.error(("slices",), "a recipe needs either `models` or `slices`")
    if METHODS[name].base == "required" and not keys.base_model:
        message = f"{name} needs a `base_model`: the model that the others were fine-tuned from"
        raise document.error(("merge_method",), message)
    if keys.tokenizer and keys.tokenizer_source:
        raise document.error(("tokenizer_source",), "give this or `tokenizer`, not both")
    template = keys.chat_template
    if template and template != "auto" and "{" not in template:
        message = f"`chat_template` should be `auto` or a Jinja template, not the name {template!r}"
        raise document.error(("chat_template",), message)


def _slices(document: YamlReader, keys: _Recipe) -> Mapping[Place, list[_Entry]]:
    """Read each slice's entries. `models` counts as one slice of whole models."""

    def entry(place: Place, model: _Model, *scopes: tuple[Place, Any]) -> _Entry:
        layers = range(*model.layer_range) if isinstance(model, _Source) else None
        if layers is not None and not layers:
            message = "`layer_range` is [first, end), and this one holds no layer"
            raise document.error((*place, "layer_range"), message)
        outward = [(place, model.parameters), *scopes, ((), keys.parameters)]
        parameters = _read_parameters(document, keys.merge_method, outward)
        return _Entry(Piece(model.model, layers, parameters), model.examples)

    if keys.models:
        return {("models",): [entry(("models", k), model) for k, model in enumerate(keys.models)]}
    return {
        ("slices", i): [
            entry(("slices", i, "sources", k), source, (("slices", i), part.parameters))
            for k, source in enumerate(part.sources)
        ]
        for i, part in enumerate(keys.slices)
    }


def _split_base(
    document: YamlReader, keys: _Recipe, place: Place, entries: list[_Entry]
) -> tuple[list[_Entry], Piece | None]:
    """Split a slice's entries into the models to merge and the base."""
    name, method, base = keys.merge_method, METHODS[keys.merge_method], None
    if len({len(entry.piece.layers or ()) for entry in entries}) > 1:
        raise document.error(place, "the sources of a slice need the same number of layers")
    if keys.base_model:
        listed = [e for e in entries if Path(e.piece.model) == Path(keys.base_model)]
        others = [e for e in entries if e not in listed]
        first = entries[0].piece
        own = [(place, keys.slices[int(place[1])].parameters)] if keys.slices else []
        shared = _read_parameters(document, name, [((), None), *own, ((), keys.parameters)])
        base = listed[0].piece if listed else Piece(keys.base_model, first.layers, shared)
        if method.base != "optional":
            entries = [_Entry(base), *others] if method.base == "first" else others
        elif name == "linear" and not listed and "weight" in (keys.parameters or ()):
            message = "mergekit would average this base too; list it under `models`, or remove it"
            raise document.error(("base_model",), message)
    if not entries:
        raise document.error(place, f"{name} needs a model beside the base")
    if method.models not in (None, len(entries)):
        wanted = f"{method.models} models" if method.models != 1 else "one model at a time"
        raise document.error(place, f"{name} takes {wanted}, and here are {len(entries)}")
    return entries, base


def _tokenizer_source(document: YamlReader, keys: _Recipe) -> str:
    source = keys.tokenizer_source or (keys.tokenizer or _Tokenizer()).source
    models = [m.model for m in [*keys.models, *(s for part in keys.slices for s in part.sources)]]
    if source == "union":
        return source
    wanted = (keys.base_model or models[0]) if source == "base" else source.removeprefix("model:")
    for model in filter(None, [*models, keys.base_model]):
        if Path(model) == Path(wanted):
            return model
    raise document.error(
        ("tokenizer", "source") if keys.tokenizer else ("tokenizer_source",),
        f"the tokenizer's source should be `union`, `base` or one of the models, not {source!r}",
    )


class _Expert(_Keys):
    """An entry of mergekit-moe's `experts`."""

    source_model: str
    positive_prompts: list[str] | None = None
    negative_prompts: list[str] | None = None


class _Mixture(_Keys):
    """The top level of a config of mergekit-moe."""

    base_model: str
    experts: Annotated[list[_Expert], Field(min_length=2)]
    gate_mode: Literal["hidden", "random"] = "hidden"
    experts_per_token: Annotated[int, Field(ge=1)] = 2
    dtype: Dtype | None = None


def _read_mixture(document: YamlReader, data: dict[str, Any], folder: Path) -> Recipe:
    """Read a config of mergekit-moe as a recipe for `upcycle`."""
    keys = document.validate(_Mixture, data, ())
    parameters = {key: [Clause([getattr(keys, key)])] for key in ("gate_mode", "experts_per_token")}
    models = [
        Piece(e.source_model, None, parameters, e.positive_prompts or (), e.negative_prompts or ())
        for e in keys.experts
    ]
    base = Piece(keys.base_model)
    return Recipe("upcycle", [[model] for model in models], [base], keys.dtype, folder=folder)


def _read_parameters(
    document: YamlReader, method: str, scopes: Sequence[tuple[Place, Mapping[str, Any] | None]]
) -> dict[str, list[Clause]]:
    """Read one model's parameters, from its own scope outward."""
    known = METHODS[method].parameters
    found = dict[str, list[Clause]]()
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
    """Read one parameter: a value, a gradient over depth, or a list of filters."""
    if isinstance(given, list) and not parameter.per_tensor:
        raise _error(document, place, "should be one value, without a gradient or filters")
    if not (isinstance(given, list) and any(isinstance(item, dict) for item in given)):
        return [Clause(_values(document, place, parameter, given))]
    clauses = []
    for i, item in enumerate(given):
        item = item if isinstance(item, dict) else {"value": item}
        if unknown := item.keys() - {"filter", "value"}:
            key = min(unknown)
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
