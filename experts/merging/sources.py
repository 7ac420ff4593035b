"""The source models of a merge, arranged so that one name gives the same tensor of each.

The result has the first model's config, labels and tensor names. Nothing is cached: a tensor is
read each time it is asked for, and the caller may change it. The rows of classifiers' heads are
matched by label, since an equal shape proves nothing.
"""

import json
import logging
import re
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from typing import Any, Self

import torch
from torch import Tensor

from experts.core.errors import SetupError
from experts.core.parsing.labels import Labels
from experts.merging.checkpoint import Checkpoint, LazyTensor
from experts.merging.layers import depths, require_same_form
from experts.merging.vocabulary import AuxiliaryFiles, same_vocabulary_files, tokenizer_of

log = logging.getLogger(__name__)

# From a name, the base's tensor and the models' tensors to the merged one. There is no base tensor
# without a base, for a head that the base lacks, or for BatchNorm's statistics: average those.
Rule = Callable[[str, Tensor | None, Sequence[Tensor]], Tensor]

_STATISTIC = re.compile(r"\.running_(mean|var)$")


@dataclass(frozen=True)
class SourceModels:
    """The models to merge, with their tensors under the same names."""

    models: Sequence[Checkpoint]  # their `tensors` are under the first one's names
    base: Checkpoint | None
    auxiliary: AuxiliaryFiles
    out_dtype: torch.dtype | None = None

    @classmethod
    def of(
        cls,
        models: Sequence[Checkpoint],
        base: Checkpoint | None,
        auxiliary: AuxiliaryFiles,
        out_dtype: torch.dtype | None,
    ) -> Self:
        everyone = [*models, base] if base else models
        models = [_untied(models[0], everyone), *models[1:]]
        keys = {name: stored.key for name, stored in models[0].tensors.items()}

        def renamed(model: Checkpoint) -> Checkpoint:
            return replace(model, tensors={keys.get(n, n): s for n, s in model.tensors.items()})

        return cls(list(map(renamed, models)), base and renamed(base), auxiliary, out_dtype)

    @property
    def first(self) -> Checkpoint:
        return self.models[0]

    @cached_property
    def written(self) -> list[str]:
        """The names of all tensors in the result. An unused one is kept only if all have it."""
        return [
            name
            for name, stored in self.first.tensors.items()
            if not stored.tied and (stored.used or all(name in m.tensors for m in self.models))
        ]

    @cached_property
    def names(self) -> list[str]:
        """The names that a rule merges: all but the integer and boolean buffers."""
        return [name for name in self.written if self.first.tensors[name].dtype.is_floating_point]

    @cached_property
    def heads(self) -> set[str]:
        return set(filter(self.first.is_head, self.written))

    @cached_property
    def statistics(self) -> set[str]:
        return set(filter(_STATISTIC.search, self.names))

    @cached_property
    def parameter_names(self) -> dict[str, str]:
        """Map each name in a loaded model's `state_dict` to the tensor's name here."""
        return {p: name for name in self.names if (p := self.first.tensors[name].parameter)}

    @cached_property
    def depths(self) -> dict[str, float]:
        return depths(self.first)

    def dtype(self, name: str) -> torch.dtype:
        """Return the dtype to write. A mix of float16 and bfloat16 needs float32."""
        own = self.first.tensors[name].dtype
        if not own.is_floating_point:
            return own
        dtypes = (model.tensors[name].dtype for model in self.models if name in model.tensors)
        return self.out_dtype or reduce(torch.promote_types, dtypes)

    def tensors(self, name: str) -> Sequence[Tensor]:
        return _Tensors(self, name)

    def has_base(self, name: str) -> bool:
        if self.base is None or name not in self.base.tensors or name in self.statistics:
            return False
        return name not in self.heads or self.base.labels == self.first.labels

    def base_tensor(self, name: str) -> Tensor | None:
        return self.base.tensors[name].read() if self.base and self.has_base(name) else None

    def merged(self, rule: Rule, name: str) -> Tensor:
        base = self.base_tensor(name)
        if self.first.tensors[name].dtype.is_floating_point:
            return rule(name, base, self.tensors(name))
        return self.first.tensors[name].read() if base is None else base

    def load(self, merge: Rule | Mapping[str, Tensor]) -> Any:
        """Load a merge as a float32 model."""
        if callable(merge):
            merge = {name: self.merged(merge, name) for name in self.written}
        return self.first.load(merge)

    def require_one_head(self) -> None:
        """Refuse differing labels before a method's work, and not when it reads the heads."""
        for model in self.models:
            require_same_labels(self.first, model)

    def require_same_shapes(self) -> None:
        for model in filter(None, [*self.models[1:], self.base]):
            self._compare(model)

    def _compare(self, model: Checkpoint) -> None:
        first = self.first
        is_base = model is self.base
        fix = "only fine-tunes of one base can be merged this way"
        for name in dict.fromkeys([*self.written, *model.tensors]):
            has, other = (first, model) if name in first.tensors else (model, first)
            if has.is_head(name) and model.labels != first.labels:
                continue
            if name not in other.tensors:
                if has.tensors[name].used and not (is_base and is_added_by_fine_tuning(has, name)):
                    raise SetupError(f"{has.source} has {name}, and {other.source} has not; {fix}")
                continue
            ours, theirs = has.tensors[name].shape, other.tensors[name].shape
            if ours != theirs:
                raise SetupError(
                    f"{name} has the shape {list(ours)} in {has.source}, "
                    f"and {list(theirs)} in {other.source}; {fix}"
                )
        require_same_form(first, model)


@dataclass(frozen=True)
class _Tensors(Sequence[Tensor]):
    """Reads a tensor when it is indexed, so that a loop holds one however many models there are."""

    sources: SourceModels
    name: str

    def __len__(self) -> int:
        return len(self.sources.models)

    def __getitem__(self, k: Any) -> Any:
        if isinstance(k, slice):
            return [self[i] for i in range(len(self))[k]]
        model = self.sources.models[k]
        if self.name in self.sources.heads:
            require_same_labels(self.sources.first, model)
        return model.tensors[self.name].read()


def _untied(first: Checkpoint, everyone: Sequence[Checkpoint]) -> Checkpoint:
    """Untie the first model's tensors if any model has separate ones in their place."""
    copies = [name for name, stored in first.tensors.items() if stored.tied]
    if all(m.tensors[name].tied for m in everyone for name in copies if name in m.tensors):
        return first
    return first.untied()


def in_order_of(first: Checkpoint, model: Checkpoint) -> Checkpoint:
    """Put the rows of a model's head in the first model's order, if the labels are the same."""
    ours = first.labels
    theirs = list(map(Labels(first.labels).find, model.labels))
    if model.labels == ours or len(theirs) != len(ours) or set(theirs) != set(ours):
        return model
    order = torch.tensor([theirs.index(label) for label in ours])
    axes = model.axes(lambda config: setattr(config, "num_labels", len(ours) + 1))
    reordered = {
        name: replace(model.tensors[name], read=partial(_take, model.tensors[name], axis, order))
        for name, axis in axes.items()
    }
    config = deepcopy(model.config)
    config.id2label, config.label2id = first.config.id2label, first.config.label2id
    return replace(model, config=config, tensors={**model.tensors, **reordered})


def _take(stored: LazyTensor, axis: int, order: Tensor) -> Tensor:
    return stored.read().index_select(axis, order)


def with_head_of(classifiers: Sequence[Checkpoint], encoder: Checkpoint) -> Checkpoint:
    """Give an encoder the mean of the classifiers' heads, which doesn't move the merged head."""
    first = classifiers[0]

    def mean(name: str) -> Tensor:
        total = torch.zeros(first.tensors[name].shape)
        for model in classifiers:
            require_same_labels(first, model)
            total += model.tensors[name].read()
        return total / len(classifiers)

    tensors = {name: s for name, s in encoder.tensors.items() if not encoder.is_head(name)}
    for name, stored in first.tensors.items():
        if own := tensors.get(name):
            tensors[name] = replace(stored, shape=own.shape, dtype=own.dtype, read=own.read)
        elif is_added_by_fine_tuning(first, name):
            tensors[name] = replace(stored, read=partial(mean, name))
    return replace(encoder, config=first.config, tensors=tensors)


def is_added_by_fine_tuning(model: Checkpoint, name: str) -> bool:
    return model.is_head(name) or "pooler." in name


def warn_of_unnamed_labels(models: Sequence[Checkpoint]) -> None:
    if sum("LABEL_1" in model.labels for model in models) > 1:
        log.warning(
            "The labels have no names, so LABEL_0 is taken to mean the same in every model. "
            "If it doesn't, name them under `id2label` in each config.json"
        )


def require_same_labels(first: Checkpoint, model: Checkpoint) -> None:
    if model.labels != first.labels:
        raise SetupError(
            f"{first.source} has {_listed(first.labels)} and {model.source} has "
            f"{_listed(model.labels)}, so their heads cannot be merged. If the labels mean the "
            "same, give them the same names under `id2label` in config.json. If not, keep a head "
            "for each with `merge_method: emr`, or keep the first model's by giving the others' "
            "`weight` a `filter` for the head with `value: 0`"
        )


def _listed(labels: Sequence[str]) -> str:
    shown = ", ".join(labels[:6]) + (", …" if len(labels) > 6 else "")
    return f"the labels ({shown})" if labels else "no labels"


def require_own_heads(sources: SourceModels, method: str) -> None:
    """Refuse a model that was given the others' head because it has none."""
    for model in sources.models:
        if len(model.folders) > 1:  # an adapter, which may bring a head to its base
            continue
        saved = json.loads((model.folders[0] / "config.json").read_bytes()).get("architectures")
        if saved != model.config.architectures:
            raise SetupError(
                f"{model.source} is no classifier, and {method} cannot put it among classifiers; "
                "fine-tune it with a head, or leave it out"
            )


def require_same_tokens(sources: SourceModels, method: str) -> None:
    """Refuse a model that was given rows for tokens that it lacks."""
    if same_vocabulary_files(sources.auxiliary.donors) or not tokenizer_of(sources.models):
        return
    tokens = sources.auxiliary.tokenizer().get_vocab()
    for model in sources.models:
        own = tokenizer_of([model])
        odd = own and own.get_vocab().items() ^ tokens.items()
        if odd:
            raise SetupError(
                f"{method} needs one vocabulary, and that of {model.source} differs at the token "
                f"{min(odd)[0]!r}; merge only models that share a tokenizer"
            )
