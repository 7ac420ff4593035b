"""Each method as a rule, from a study of the examples."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from experts.local.wemoe import out_by_in
from experts.merging.arithmetic import mean
from experts.merging.learned import regression
from experts.merging.learned.data import Study
from experts.merging.learned.tuning import Kept, Tuning, adamerge
from experts.merging.sources import Lineup, Rule

_EPSILON = 1e-6


def average(name: str, base: Tensor | None, tensors: Sequence[Tensor]) -> Tensor:
    return mean(name, tensors)


def average_of(members: Sequence[int]) -> Rule:
    return lambda name, base, tensors: mean(name, [tensors[k] for k in members])


def task_arithmetic(scale: float) -> Rule:
    def rule(name: str, base: Tensor | None, tensors: Sequence[Tensor]) -> Tensor:
        merged = mean(name, tensors)
        return merged if base is None else base.lerp(merged, scale * len(tensors))

    return rule


def fisher(information: Sequence[Mapping[str, Tensor]], normalize: bool) -> Rule:
    """Fisher merging (Matena and Raffel, 2022). If `normalize`, each model's has a norm of 1."""
    norms = (torch.nn.utils.get_total_norm(list(each.values())) for each in information)
    scales = [1 / (float(norm) + _EPSILON) if normalize else 1 for norm in norms]

    def rule(name: str, base: Tensor | None, tensors: Sequence[Tensor]) -> Tensor:
        if name not in information[0]:
            return mean(name, tensors)
        total, weights = torch.zeros((2, *information[0][name].shape))
        for tensor, own, scale in zip(tensors, information, scales, strict=True):
            weight = scale * (own[name] + _EPSILON)
            total += weight * tensor
            weights += weight
        return total / weights

    return rule


def regmean(study: Study, off_diagonal: float) -> Rule:
    return _by_layer(study, average, partial(regression.regmean, off_diagonal=off_diagonal))


def mats(study: Study, iterations: int, scale: float) -> Rule:
    start = task_arithmetic(scale)  # which is the average where there is no base
    return _by_layer(study, start, partial(regression.mats, iterations=iterations))


def _by_layer(study: Study, start: Rule, solve: Callable[..., Tensor]) -> Rule:
    """Linear layers' weights are solved for, and every other tensor stays as `start` makes it."""
    grams, lead = study.grams, study.lineup.lead

    def rule(name: str, base: Tensor | None, tensors: Sequence[Tensor]) -> Tensor:
        merged = start(name, base, tensors)
        if not all(name in each for each in grams):
            return merged
        layer = lead.skeleton.get_submodule(str(lead.tensors[name].parameter).rpartition(".")[0])
        first, *weights = (out_by_in(layer, each).to(study.device) for each in (merged, *tensors))
        solved = solve(first, weights, [each[name].to(study.device) for each in grams])
        return out_by_in(layer, solved).cpu().contiguous()

    return rule


def adamerging(study: Study, scale: float, layer_wise: bool, tuning: Tuning) -> tuple[Rule, Kept]:
    lineup, start = study.lineup, task_arithmetic(scale)
    model = study.load(start)
    names = {p: n for p, n in lineup.parameter_names.items() if p in dict(model.named_parameters())}
    vectors = {p: task_vectors(lineup, name) for p, name in names.items() if lineup.has_base(name)}
    _, kept = adamerge(model, vectors, scale, layer_wise, tuning)
    tuned = {names[p]: model.get_parameter(p).detach().cpu() for p in vectors}
    return lambda name, *given: tuned[name] if name in tuned else start(name, *given), kept


def task_vectors(lineup: Lineup, name: str) -> Tensor:
    """Stacked. A tensor that the base lacks has none, so they are 0."""
    stack, base = torch.stack(list(lineup.tensors(name))), lineup.base_tensor(name)
    return stack.zero_() if base is None else stack.sub_(base)
