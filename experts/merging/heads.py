"""Classifiers' heads. Their rows are matched by label: an equal shape proves nothing."""

import logging
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from experts.core.errors import SetupError
from experts.core.parsing.labels import Labels
from experts.merging.checkpoint import Checkpoint, Stored

log = logging.getLogger(__name__)


def in_order_of(lead: Checkpoint, model: Checkpoint) -> Checkpoint:
    """The model with its head's rows in the lead's order, if the two have the same labels."""
    ours, theirs = lead.labels, list(map(Labels(lead.labels).find, model.labels))
    if model.labels == ours or len(theirs) != len(ours) or set(theirs) != set(ours):
        return model
    order = torch.tensor([theirs.index(label) for label in ours])
    axes = model.axes(lambda config: setattr(config, "num_labels", len(ours) + 1))
    reordered = {
        name: replace(model.tensors[name], read=partial(_take, model.tensors[name], axis, order))
        for name, axis in axes.items()
    }
    config = deepcopy(model.config)
    config.id2label, config.label2id = lead.config.id2label, lead.config.label2id
    return replace(model, config=config, tensors={**model.tensors, **reordered})


def _take(stored: Stored, axis: int, order: Tensor) -> Tensor:
    return stored.read().index_select(axis, order)


def with_head_of(classifiers: Sequence[Checkpoint], encoder: Checkpoint) -> Checkpoint:
    """An encoder as a classifier whose head is the mean of theirs, and so pulls it nowhere."""
    lead = classifiers[0]

    def mean(name: str) -> Tensor:
        total = torch.zeros(lead.tensors[name].shape)
        for model in classifiers:
            require_same_labels(lead, model)
            total += model.tensors[name].read()
        return total / len(classifiers)

    tensors = {name: s for name, s in encoder.tensors.items() if not encoder.is_head(name)}
    for name, stored in lead.tensors.items():
        if own := tensors.get(name):
            tensors[name] = replace(stored, shape=own.shape, dtype=own.dtype, read=own.read)
        elif comes_with_tuning(lead, name):
            tensors[name] = replace(stored, read=partial(mean, name))
    return replace(encoder, config=lead.config, tensors=tensors)


def comes_with_tuning(model: Checkpoint, name: str) -> bool:
    return model.is_head(name) or "pooler." in name


def warn_of_unnamed_labels(models: Sequence[Checkpoint]) -> None:
    if sum("LABEL_1" in model.labels for model in models) > 1:
        log.warning(
            "The labels have no names, so LABEL_0 is taken to mean the same in every model. "
            "If it doesn't, name them under `id2label` in each config.json"
        )


def require_same_labels(lead: Checkpoint, model: Checkpoint) -> None:
    if model.labels != lead.labels:
        raise SetupError(
            f"{lead.source} has {_listed(lead.labels)} and {model.source} has "
            f"{_listed(model.labels)}, so their heads cannot be merged. If the labels mean the "
            "same, give them the same names under `id2label` in config.json. If not, keep a head "
            "for each with `merge_method: emr`, or keep the first model's by giving the others' "
            "`weight` a `filter` for the head with `value: 0`"
        )


def _listed(labels: Sequence[str]) -> str:
    shown = ", ".join(labels[:6]) + (", …" if len(labels) > 6 else "")
    return f"the labels ({shown})" if labels else "no labels"
