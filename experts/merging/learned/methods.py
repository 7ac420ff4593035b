"""The methods that use examples without tuning: greedy soup, Fisher merging, RegMean and MaTS.

RegMean (Jin et al., 2023) and MaTS (Tam et al., 2024) both seek, for each linear layer, the weights
whose outputs stay closest to each model's own on that model's inputs. All that they need of the
inputs is their Gram matrix. Their weights are out×in.
"""

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from experts.local.wemoe import out_by_in
from experts.merging.arithmetic import mean
from experts.merging.learned.data import MergeData
from experts.merging.recipe import Job
from experts.merging.sources import Rule

log = logging.getLogger(__name__)


_EPSILON = 1e-6
_RIDGE = 1e-5  # of the mean of the diagonal: just above the rounding in a float32 Gram matrix
_SOLVED = 1e-20  # of the squared norm of the right-hand side


def greedy_soup(job: Job) -> Rule:
    data = MergeData.of(job)
    models = job.sources.models

    def score(members: list[int]) -> float:
        found = data.score(average_of(members), data.fitting)
        log.info("%.4f  %s", found, " + ".join(models[k].name for k in members))
        return found

    members = choose_soup(len(models), score)
    job.note["soup"] = [models[k].name for k in members]
    log.info("Kept %s", " + ".join(job.note["soup"]))
    return average_of(members)


def fisher(job: Job) -> Rule:
    information = MergeData.of(job).fisher_information(job.value("empirical"))
    return fisher_rule(information, job.value("normalize"))


def regmean(job: Job) -> Rule:
    return regmean_rule(MergeData.of(job), job.value("off_diagonal"))


def mats(job: Job) -> Rule:
    return mats_rule(MergeData.of(job), job.value("iterations"), job.value("lambda"))


def choose_soup(count: int, score: Callable[[list[int]], float]) -> list[int]:
    """Choose the models whose average scores best, greedily (Wortsman et al., 2022).

    `score` judges the uniform average of the models that it is given.
    """
    alone = [score([k]) for k in range(count)]
    first, *others = sorted(range(count), key=lambda k: -alone[k])
    soup, best = [first], alone[first]
    for k in others:
        enlarged = score([*soup, k])
        if enlarged > best:
            soup, best = [*soup, k], enlarged
    return soup


def average(name: str, base: Tensor | None, tensors: Sequence[Tensor]) -> Tensor:
    return mean(name, tensors)


def average_of(members: Sequence[int]) -> Rule:
    return lambda name, base, tensors: mean(name, [tensors[k] for k in members])


def task_arithmetic(scale: float) -> Rule:
    def rule(name: str, base: Tensor | None, tensors: Sequence[Tensor]) -> Tensor:
        merged = mean(name, tensors)
        return merged if base is None else base.lerp(merged, scale * len(tensors))

    return rule


def fisher_rule(information: Sequence[Mapping[str, Tensor]], normalize: bool) -> Rule:
    """Weigh each entry by its Fisher information (Matena and Raffel, 2022).

    If `normalize`, each model's information has a norm of 1.
    """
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


def regmean_rule(data: MergeData, off_diagonal: float) -> Rule:
    return _by_layer(data, average, partial(solve_regmean, off_diagonal=off_diagonal))


def mats_rule(data: MergeData, iterations: int, scale: float) -> Rule:
    start = task_arithmetic(scale)  # which is the average where there is no base
    return _by_layer(data, start, partial(solve_mats, iterations=iterations))


def _by_layer(data: MergeData, start: Rule, solve: Callable[..., Tensor]) -> Rule:
    """Solve for the linear layers' weights, and leave other tensors as `start` makes them."""
    grams, first = data.grams, data.sources.first

    def rule(name: str, base: Tensor | None, tensors: Sequence[Tensor]) -> Tensor:
        merged = start(name, base, tensors)
        if not all(name in each for each in grams):
            return merged
        layer = first.skeleton.get_submodule(str(first.tensors[name].parameter).rpartition(".")[0])
        initial, *weights = (out_by_in(layer, each).to(data.device) for each in (merged, *tensors))
        solved = solve(initial, weights, [each[name].to(data.device) for each in grams])
        return out_by_in(layer, solved).cpu().contiguous()

    return rule


def solve_regmean(
    average: Tensor, weights: Sequence[Tensor], grams: Sequence[Tensor], off_diagonal: float
) -> Tensor:
    """Solve for the step away from the average, which inputs that are always 0 then keep."""
    average = average.double()
    shrunk = [
        torch.lerp(gram.diag().diag().double(), gram.double(), off_diagonal) for gram in grams
    ]
    system, residual = _normal_equations(average, weights, shrunk)
    system.diagonal().add_(_RIDGE * float(system.diagonal().mean()) or 1.0)
    return (average + torch.linalg.solve(system, residual, left=False)).float()


def solve_mats(
    start: Tensor, weights: Sequence[Tensor], grams: Sequence[Tensor], iterations: int
) -> Tensor:
    """Solve by conjugate gradients. What the inputs never excite stays as it is in `start`."""
    merged = start.double()
    system, residual = _normal_equations(merged, weights, grams)
    solved = _SOLVED * (residual + merged @ system).square().sum()
    direction = residual
    error = residual.square().sum()
    for _ in range(iterations):
        pushed = direction @ system
        curvature = (direction * pushed).sum()
        if error <= solved or curvature <= 0:  # rounding can take a singular system below 0
            break
        merged = merged + error / curvature * direction
        residual = residual - error / curvature * pushed
        error, before = residual.square().sum(), error
        direction = residual + error / before * direction
    return merged.float()


def _normal_equations(
    start: Tensor, weights: Sequence[Tensor], grams: Sequence[Tensor]
) -> tuple[Tensor, Tensor]:
    """Return ΣG, and ΣW·G − start·ΣG."""
    system = torch.zeros_like(grams[0], dtype=torch.float64)
    residual = torch.zeros_like(start)
    for weight, gram in zip(weights, map(Tensor.double, grams), strict=True):
        system += gram
        residual += (weight - start) @ gram
    return system, residual
