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
from experts.merging.learned.data import Study
from experts.merging.learned.methods import task_arithmetic
from experts.merging.recipe import Job
from experts.merging.sources import Lineup, Rule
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


class Kept(NamedTuple):
    """The step of tuning whose result was kept, and its score."""

    step: int
    score: float
    score_at_start: float


def adamerging(job: Job) -> Rule:
    study, tuning = _tuning(job)
    rule, kept = adamerging_rule(study, job.value("lambda"), job.value("layer_wise"), tuning)
    _report(job, kept)
    return rule


def wemoe(job: Job) -> None:
    lineup, lead = job.lineup, job.lineup.lead
    if not lead.labels:  # a router reads the whole input, so it would see what is yet to be written
        raise SetupError(f"wemoe is for classifiers, and {lead.source} is none")
    if not (parameters := mlp_parameters(lead.skeleton)):
        raise SetupError(f"{lead.source} has no transformer MLPs to route; try `adamerging`")
    names = {parameter: lineup.parameter_names[parameter] for parameter in parameters}
    vectors = {parameter: task_vectors(lineup, name) for parameter, name in names.items()}
    study, tuning = _tuning(job)
    model = study.load(start := task_arithmetic(job.value("lambda")))
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(study.seed)
        routers = add_routers(model, vectors)
    _report(job, tune(model, list(routers.parameters()), tuning))
    stored = {parameter: vectors[parameter].to(lineup.dtype(n)) for parameter, n in names.items()}
    save_routers(job.folder, routers, stored)
    setattr(config := deepcopy(lead.config), HAS_ROUTERS, True)
    marked = replace(lineup, models=[replace(lead, config=config), *lineup.models[1:]])
    write_model(marked, start, job.folder)


def _tuning(job: Job) -> tuple[Study, Tuning]:
    study = Study.of(job, job.value("held_out")).labelled()
    steps, rate = job.value("steps"), job.value("learning_rate")
    return study, Tuning(study.fitting, study.held_out, steps, rate, study.seed)


def _report(job: Job, kept: Kept) -> None:
    job.note["kept"] = kept._asdict()
    if kept.step:
        log.info("Kept step %d: it scores %.4f on held-out rows, and the start %.4f", *kept)
    else:
        log.warning("Tuning only lowered the held-out score of %.4f, so it was undone", kept.score)


def adamerging_rule(
    study: Study, scale: float, layer_wise: bool, tuning: Tuning
) -> tuple[Rule, Kept]:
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


def tune(
    model: Any,
    parameters: list[Tensor],
    tuning: Tuning,
    apply: Callable[[], None] = lambda: None,
    pull_back: Callable[[], None] = lambda: None,
) -> Kept:
    """Where `parameters` are outside the model, `apply` brings them into its weights, and
    `pull_back` turns its gradients into theirs."""
    optimiser = torch.optim.Adam(parameters, tuning.learning_rate)
    draws = random.Random(tuning.seed)
    apply()
    first = score(model, tuning.held_out)
    kept, best = Kept(0, first, first), [each.detach().clone() for each in parameters]
    between_checks = max(tuning.steps // _CHECKS, 10)
    for step in tqdm(range(1, tuning.steps + 1), "Tuning", unit="step", mininterval=5, leave=False):
        model.zero_grad()
        for rows in tuning.fitting:
            backward_entropy(model, draws.sample(rows, min(_BATCH, len(rows))))
        pull_back()
        optimiser.step()
        apply()
        is_checked = step % between_checks == 0 or step == tuning.steps
        if is_checked and (now := score(model, tuning.held_out)) >= kept.score:
            kept, best = Kept(step, now, first), [each.detach().clone() for each in parameters]
    for parameter, value in zip(parameters, best, strict=True):
        parameter.detach().copy_(value)
    apply()
    return kept


def backward_entropy(model: Any, rows: Sequence[Row]) -> None:
    """Adds the gradient of the mean entropy of the predictions."""
    count = sum(len(row.targets) for row in rows)
    for batch in batches(model, rows):
        predicted = log_probs(model, batch)
        (-(predicted.exp() * predicted).sum() / count).backward()


def adamerge(
    model: Any, vectors: dict[str, Tensor], start: float, layer_wise: bool, tuning: Tuning
) -> tuple[Tensor, Kept]:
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
