"""A model as a stack of layers: how deep a tensor lies, and new stacks cut from old ones."""

import re
from collections import defaultdict
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from itertools import takewhile

from experts.core.errors import SetupError
from experts.merging.checkpoint import Checkpoint

_LAYER = re.compile(r"(?P<stack>.*?(?:^|\.))(?P<index>\d+)(?=\.)")


def stacks(model: Checkpoint) -> dict[str, dict[str, int]]:
    """Map each numbered list of layers to its tensors, each with its layer's index."""
    found: dict[str, dict[str, int]] = defaultdict(dict)
    for name, stored in model.tensors.items():
        if stored.used and not model.is_head(name) and (match := _LAYER.match(name)):
            found[match["stack"]][name] = int(match["index"])
    return found


def depths(model: Checkpoint) -> dict[str, float]:
    """Give each tensor in a layer its depth, from 0 in the first layer to 1 in the last."""
    found: dict[str, float] = {}
    for layers in stacks(model).values():
        last = max(layers.values())
        found |= {name: index / last if last else 1.0 for name, index in layers.items()}
    return found


def before_layers(model: Checkpoint) -> list[str]:
    inside = depths(model)
    return list(takewhile(lambda name: name not in inside, model.tensors))


def layer_of(name: str) -> int:
    return int(_LAYER.findall(name)[0][1])


def require_same_form(first: Checkpoint, other: Checkpoint) -> None:
    """Refuse models that differ in ways that their tensors' shapes don't show."""
    for key in ("model_type", "num_attention_heads"):
        ours, theirs = getattr(first.config, key, ()), getattr(other.config, key, ())
        if ours != theirs:
            raise SetupError(
                f"`{key}` is {ours} in {first.source}, and {theirs} in {other.source}; "
                "only fine-tunes of one base can be merged this way"
            )


def restack(pieces: Sequence[tuple[Checkpoint, range]]) -> Checkpoint:
    """Stack layers of several models into one model.

    What precedes the layers comes from the first piece, and what follows from the last.
    """
    layers = [(model, i, names) for model, span in pieces for i, names in _layers(model, span)]
    first, last = pieces[0][0], pieces[-1][0]
    tensors = {name: first.tensors[name] for name in before_layers(first)}
    for new, (model, _, names) in enumerate(layers):
        for name in names:
            stored = model.tensors[name]
            parameter = stored.parameter and _renumbered(stored.parameter, new)
            moved = replace(stored, key=_renumbered(stored.key, new), parameter=parameter)
            tensors[_renumbered(name, new)] = moved
    earlier = {*before_layers(last), *depths(last)}
    tensors |= {name: s for name, s in last.tensors.items() if s.used and name not in earlier}

    config = deepcopy((last if last.labels else first).config)
    text = config.get_text_config()
    count = text.num_hidden_layers
    for key, value in list(vars(text).items()):  # such as `layer_types`
        if isinstance(value, list) and len(value) == count and key.endswith(("_types", "_layers")):
            setattr(text, key, [getattr(m.config.get_text_config(), key)[i] for m, i, _ in layers])
    text.num_hidden_layers = len(layers)
    stacked = replace(first, config=config, tensors=tensors)
    if first is not last and any(stored.tied for stored in first.tensors.values()):
        stacked = stacked.untied()
    _require_fit(stacked)
    for model, _ in pieces:
        require_same_form(first, model)
    return stacked


def _layers(model: Checkpoint, span: range) -> list[tuple[int, list[str]]]:
    found = stacks(model)
    if len(found) != 1 or not hasattr(model.config.get_text_config(), "num_hidden_layers"):
        raise SetupError(
            f"`slices` needs one stack of like layers, and {model.source} has "
            f"{', '.join(stack + 'N' for stack in found) or 'none'}; list it under `models`"
        )
    (layers,) = found.values()
    count = max(layers.values()) + 1
    if span.stop > count:
        raise SetupError(
            f"the `layer_range` [{span.start}, {span.stop}] goes past the {count} layers "
            f"of {model.source}"
        )
    return [(i, [name for name, index in layers.items() if index == i]) for i in span]


def _renumbered(name: str, layer: int) -> str:
    return _LAYER.sub(rf"\g<stack>{layer}", name, count=1)


def _require_fit(model: Checkpoint) -> None:
    """Check the new stack's shapes: pieces may differ in width, and layers by position."""
    wanted = {name: tuple(tensor.shape) for name, tensor in model.architecture.state.items()}
    given = {s.parameter: s.shape for s in model.tensors.values() if s.parameter}
    fused = any(stored.used and not stored.parameter for stored in model.tensors.values())
    for name in given if fused else given | wanted:
        if given.get(name) != wanted.get(name):
            raise SetupError(
                f"the slices do not fit together: for {name} they give the shape "
                f"{given.get(name)}, and the model needs {wanted.get(name)}"
            )
