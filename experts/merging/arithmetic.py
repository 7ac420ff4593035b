"""The methods that need no data. Each reads one model's tensor at a time, and adds it in place.

Model soups (Wortsman et al. 2022), task arithmetic (Ilharco et al. 2023), TIES (Yadav et al. 2023),
DARE (Yu et al. 2024) and ExPO (Zheng et al. 2024). As in mergekit, TIES trims each tensor by
itself, and DARE restores a tensor's L1 norm where the paper divides by the density. DARE's draws
are seeded, so it keeps the same entries in every run.
"""

import math
import zlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from experts.core.errors import SetupError
from experts.merging.recipe import Job
from experts.merging.sources import Rule

# Zeroes all of a task vector but a share of it, in place. It is given the share and a seed.
Sparsifier = Callable[[Tensor, float, Sequence[int]], None]

_PARALLEL = 0.9995
_EPSILON = 1e-8


def weighted_sum(tensors: Sequence[Tensor], weights: Sequence[float]) -> Tensor:
    """Sum the tensors. One of weight 0 isn't read, so a head with other labels can be left out."""
    first, *others = [k for k, weight in enumerate(weights) if weight] or [0]
    total = tensors[first].mul(weights[first])
    for k in others:
        total.add_(tensors[k], alpha=weights[k])
    return total


def mean(name: str, tensors: Sequence[Tensor], weights: Sequence[float] | None = None) -> Tensor:
    weights = weights or [1.0] * len(tensors)
    total = sum(weights)
    if abs(total) < _EPSILON:
        raise SetupError(f"the weights for {name} sum to 0, so there is no mean; change `weight`")
    return weighted_sum(tensors, [weight / total for weight in weights])


def linear(job: Job) -> Rule:
    def rule(name: str, base: Tensor | None, tensors: Sequence[Tensor]) -> Tensor:
        weights = job.values("weight", name)
        if name in job.sources.statistics:
            return _without_base(name, tensors, weights)
        if job.value("normalize", name):
            return mean(name, tensors, weights)
        return weighted_sum(tensors, weights)

    return rule


def slerp(job: Job) -> Rule:
    def rule(name: str, base: Tensor | None, tensors: Sequence[Tensor]) -> Tensor:
        t = job.value("t", name)
        a, b = tensors
        if name in job.sources.statistics:
            return a.lerp_(b, min(max(t, 0), 1))
        length_a, length_b = (math.sqrt(_dot(x, x)) for x in (a, b))
        short = min(length_a, length_b) < _EPSILON
        cosine = 1.0 if short else _dot(a, b) / (length_a * length_b)
        if abs(cosine) > _PARALLEL:
            return a.lerp_(b, t)
        angle = math.acos(cosine)
        from_a, from_b = (math.sin(part * angle) / math.sin(angle) for part in (1 - t, t))
        return a.mul_(from_a).add_(b, alpha=from_b)

    return rule


def _chunks(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Split tensors into chunks, so that masks cost no memory and float32 sums lose no digits."""
    return zip(*(tensor.flatten().split(2**17) for tensor in tensors), strict=True)


def _dot(a: Tensor, b: Tensor) -> float:
    return sum(float(x @ y) for x, y in _chunks(a, b))


def _l1_norm(vector: Tensor) -> float:
    return sum(float(part.abs().sum()) for (part,) in _chunks(vector))


def passthrough(job: Job) -> Rule:
    return lambda name, base, tensors: tensors[0].mul_(job.value("scale", name))


def expo(job: Job) -> Rule:
    def rule(name: str, base: Tensor | None, tensors: Sequence[Tensor]) -> Tensor:
        aligned = mean(name, tensors, job.values("weight", name))
        return aligned if base is None else aligned.lerp_(base, -job.value("alpha", name))

    return rule


def task_vectors(job: Job, sparsify: Sparsifier | None = None, elect: bool = False) -> Rule:
    """Add `lambda` times the weighted sum of the task vectors to the base."""

    def task_vector(name: str, base: Tensor, tensors: Sequence[Tensor], k: int) -> Tensor:
        vector = tensors[k].sub_(base).contiguous()
        if sparsify and (density := job.value("density", name, k)) < 1:
            before = _l1_norm(vector)
            if not math.isfinite(before):
                return vector  # sparsifying could hide that from the writer
            sparsify(vector, density, (k, zlib.crc32(name.encode())))
            if job.value("rescale", name) and (after := _l1_norm(vector)):
                vector *= before / after
        return vector.mul_(job.value("weight", name, k))

    def rule(name: str, base: Tensor | None, tensors: Sequence[Tensor]) -> Tensor:
        weights = {k: w for k, w in enumerate(job.values("weight", name)) if w}
        if base is None:
            return _without_base(name, tensors, job.values("weight", name))
        vector_of = partial(task_vector, name, base, tensors)
        total = torch.zeros(base.shape)
        for k in weights:
            total += vector_of(k)
        if elect:
            _keep_agreeing(total, vector_of, weights, job.value("normalize", name))
        elif job.value("normalize", name) and abs(sum(weights.values())) > _EPSILON:
            total /= sum(weights.values())
        return base.add_(total, alpha=job.value("lambda", name))

    return rule


def _without_base(name: str, tensors: Sequence[Tensor], weights: Sequence[float]) -> Tensor:
    """Average, ignoring negative weights, which would flip a head or a variance."""
    shares = [max(weight, 0.0) for weight in weights]
    return mean(name, tensors, shares if any(shares) else None)


def _keep_agreeing(
    total: Tensor, vector_of: Callable[[int], Tensor], weights: dict[int, float], normalize: bool
) -> None:
    """Make `total` the sum of only the entries that have its sign. A tie counts as positive.

    The vectors are made a second time, since keeping them would take a tensor for each model.
    """
    negative = total < 0
    voters = torch.zeros_like(total)
    total.mul_(0)  # what is not finite stays so
    for k, weight in weights.items():
        for entries, sign, sums, votes in _chunks(vector_of(k), negative, total, voters):
            sums += entries.mul_((entries < 0) == sign)
            votes.add_(entries.ne_(0), alpha=weight)
        del entries  # a view keeps its whole vector alive
    if normalize:
        total /= voters.masked_fill_(voters == 0, 1)


def keep_largest(vector: Tensor, density: float, seed: Sequence[int]) -> None:
    dropped = vector.numel() - int(density * vector.numel())
    if not dropped:
        return
    sizes = np.abs(vector.view(-1).numpy())
    sizes.partition(dropped - 1)
    limit = sizes[dropped - 1]
    if not limit:
        return
    # Half-precision weights have many changes of one size; only some of those may stay.
    ties_to_drop = int(np.count_nonzero(sizes[:dropped] == limit))
    for (part,) in _chunks(vector):
        entries = part.numpy()
        sizes = np.abs(entries)
        ties = np.flatnonzero(sizes == limit)[:ties_to_drop]
        entries *= sizes >= limit
        entries[ties] = 0
        ties_to_drop -= len(ties)


def keep_at_random(vector: Tensor, density: float, seed: Sequence[int]) -> None:
    draws = np.random.default_rng(seed).random(vector.numel(), dtype=np.float32)
    vector.view(-1).mul_(torch.from_numpy(draws).lt_(density))
