"""AdaMerging and WEMoE, which tune a merge without labels by minimising its entropy.

A model that always gives one answer has the least entropy of all. So the tuning is scored on
held-out rows as it goes, and ends at its best step, which may be where it began.
"""

import logging
import random
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from experts.core.errors import SetupError
from experts.local.loading import HAS_ROUTERS
from experts.local.wemoe import add_routers, mlp_parameters, save_routers
from experts.merging.learned.batches import Row, batches, log_probs, score
from experts.merging.learned.data import MergeData
from experts.merging.learned.methods import task_arithmetic
from experts.merging.recipe import Job
from experts.merging.sources import Rule, SourceModels
from experts.merging.writing import write_model

log = logging.getLogger(__name__)

_BATCH = 16  # from each set of examples
_CHECKS = 10


class Tuning(NamedTuple):
    """The rows and settings that a merge is tuned with."""

    fitting: Sequence[Sequence[Row]]
    held_out: Sequence[Sequence[Row]]
    steps: int
    learning_rate: float
    seed: int


class BestStep(NamedTuple):
    """The step of tuning whose result was kept, and its score."""

    step: int
    score: float
    score_at_start: float


def adamerging(job: Job) -> Rule:
    data, tuning = _tuning(job)
    rule, kept = adamerging_rule(data, job.value("lambda"), job.value("layer_wise"), tuning)
    _report(job, kept)
    return rule


def wemoe(job: Job) -> None:
    sources, first = job.sources, job.sources.first
    if (
        not first.labels
    ):  # a router reads the whole input, so it would see what is yet to be written
        raise SetupError(f"wemoe is for classifiers, and {first.source} is none")
    parameters = mlp_parameters(first.skeleton)
    if not parameters:
        raise SetupError(f"{first.source} has no transformer MLPs to route; try `adamerging`")
    names = {parameter: sources.parameter_names[parameter] for parameter in parameters}
    vectors = {parameter: task_vectors(sources, name) for parameter, name in names.items()}
    data, tuning = _tuning(job)
    start = task_arithmetic(job.value("lambda"))
    model = data.load(start)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(data.seed)
        routers = add_routers(model, vectors)
    _report(job, tune(model, list(routers.parameters()), tuning))
    stored = {parameter: vectors[parameter].to(sources.dtype(n)) for parameter, n in names.items()}
    save_routers(job.folder, routers, stored)
    config = deepcopy(first.config)
    setattr(config, HAS_ROUTERS, True)
    marked = replace(sources, models=[replace(first, config=config), *sources.models[1:]])
    write_model(marked, start, job.folder)


def _tuning(job: Job) -> tuple[MergeData, Tuning]:
    data = MergeData.of(job, job.value("held_out")).labelled()
    steps, rate = job.value("steps"), job.value("learning_rate")
    return data, Tuning(data.fitting, data.held_out, steps, rate, data.seed)


def _report(job: Job, kept: BestStep) -> None:
    job.note["kept"] = kept._asdict()
    if kept.step:
        log.info("Kept step %d: it scores %.4f on held-out rows, and the start %.4f", *kept)
    else:
        log.warning("Tuning only lowered the held-out score of %.4f, so it was undone", kept.score)


def adamerging_rule(
    data: MergeData, scale: float, layer_wise: bool, tuning: Tuning
) -> tuple[Rule, BestStep]:
    sources = data.sources
    start = task_arithmetic(scale)
    model = data.load(start)
    names = {
        p: n for p, n in sources.parameter_names.items() if p in dict(model.named_parameters())
    }
    vectors = {
        p: task_vectors(sources, name) for p, name in names.items() if sources.has_base(name)
    }
    _, kept = adamerge(model, vectors, scale, layer_wise, tuning)
    tuned = {names[p]: model.get_parameter(p).detach().cpu() for p in vectors}

    def rule(name: str, base: Tensor | None, tensors: Sequence[Tensor]) -> Tensor:
        return tuned[name] if name in tuned else start(name, base, tensors)

    return rule, kept


def task_vectors(sources: SourceModels, name: str) -> Tensor:
    """Stack the models' task vectors. They are 0 for a tensor that the base lacks."""
    stack = torch.stack(list(sources.tensors(name)))
    base = sources.base_tensor(name)
    return stack.zero_() if base is None else stack.sub_(base)


def tune(
    model: Any,
    parameters: list[Tensor],
    tuning: Tuning,
    apply: Callable[[], None] = lambda: None,
    pull_back: Callable[[], None] = lambda: None,
) -> BestStep:
    """Minimise the entropy of the model's predictions, and keep the best step.

    Where `parameters` are outside the model, `apply` brings them into its weights, and `pull_back`
    turns its gradients into theirs.
    """
    optimiser = torch.optim.Adam(parameters, tuning.learning_rate)
    draws = random.Random(tuning.seed)
    apply()
    first = score(model, tuning.held_out)
    kept = BestStep(0, first, first)
    best = [each.detach().clone() for each in parameters]
    between_checks = max(tuning.steps // _CHECKS, 10)
    for step in tqdm(range(1, tuning.steps + 1), "Tuning", unit="step", mininterval=5, leave=False):
        model.zero_grad()
        for rows in tuning.fitting:
            backward_entropy(model, draws.sample(rows, min(_BATCH, len(rows))))
        pull_back()
        optimiser.step()
        apply()
        if step % between_checks and step != tuning.steps:
            continue
        now = score(model, tuning.held_out)
        if now >= kept.score:
            kept = BestStep(step, now, first)
            best = [each.detach().clone() for each in parameters]
    for parameter, value in zip(parameters, best, strict=True):
        parameter.detach().copy_(value)
    apply()
    return kept


def backward_entropy(model: Any, rows: Sequence[Row]) -> None:
    """Add the gradient of the mean entropy of the predictions."""
    count = sum(len(row.targets) for row in rows)
    for batch in batches(model, rows):
        predicted = log_probs(model, batch)
        (-(predicted.exp() * predicted).sum() / count).backward()


def adamerge(
    model: Any, vectors: dict[str, Tensor], start: float, layer_wise: bool, tuning: Tuning
) -> tuple[Tensor, BestStep]:
    """AdaMerging (Yang et al., 2024). `model` has every coefficient at `start`, and is tuned.

    `vectors` holds stacked task vectors by parameter. The coefficients have a row for each of
    those, or one for them all, and a column for each model.
    """
    weights = [model.get_parameter(name).requires_grad_() for name in vectors]
    origins = [weight.detach().flatten().clone() for weight in weights]
    stacks = [stack.flatten(1).to(model.device) for stack in vectors.values()]
    shape = len(stacks) if layer_wise else 1, len(stacks[0])
    coefficients = stacks[0].new_full(shape, start)

    def apply() -> None:
        rows = coefficients.expand(len(stacks), -1)
        for weight, origin, stack, row in zip(weights, origins, stacks, rows, strict=True):
            weight.detach().copy_(torch.addmv(origin, stack.T, row - start).view_as(weight))

    def pull_back() -> None:
        slopes = [
            stack.new_zeros(len(stack)) if weight.grad is None else stack @ weight.grad.flatten()
            for weight, stack in zip(weights, stacks, strict=True)
        ]
        coefficients.grad = torch.stack(slopes).sum_to_size(shape)

    return coefficients, tune(model, [coefficients], tuning, apply, pull_back)
