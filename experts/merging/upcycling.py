"""`upcycle`: each model's MLPs become an expert of one sparse model (Komatsuzaki et al., 2023).

The files have the tensor names of the sparse family's own releases, with an MLP for each expert.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from experts.core.errors import SetupError
from experts.merging.checkpoint import WEIGHTS
from experts.merging.companions import Companions, tokenizer_of
from experts.merging.job import Job, Method
from experts.merging.prompts import has_prompts, read_prompts
from experts.merging.recipe import Parameter
from experts.merging.routers import fitted_routers, random_routers
from experts.merging.twins import PROJECTIONS, Twin, dense_config, sparse_config, twin_of
from experts.merging.weights import Weights
from experts.merging.writing import write_tensors

_IN_MLP = re.compile(r"layers\.\d+\.mlp\.")


class _Planned(NamedTuple):
    """A tensor of the result, which is made when its turn comes."""

    shape: tuple[int, ...]
    make: Callable[[], Tensor | Iterable[Tensor]]


def upcycle(job: Job) -> None:
    lineup, per_token = job.lineup, job.value("experts_per_token")
    twin, weights = twin_of(lineup), Weights(lineup)
    if len(lineup.models) < max(per_token, 2):
        raise SetupError(
            f"upcycle needs at least 2 models, and as many as `experts_per_token` ({per_token}); "
            f"here are {len(lineup.models)}. List a model again for a copy of it"
        )
    config = sparse_config(twin, lineup, per_token)
    config.dtype = lineup.dtype(f"{weights.prefix}embed_tokens.weight")
    donors = lineup.companions.donors
    tokenizer = lineup.companions.changed_tokenizer or tokenizer_of(donors)
    plan = {
        name: _Planned(lineup.lead.tensors[name].shape, partial(weights.shared_blocks, name))
        for name in lineup.names
        if lineup.lead.tensors[name].used and not _IN_MLP.search(name)
    }
    for layer, router in enumerate(_routers(job, weights, tokenizer)):
        for name, tensor in _mixture(twin, config, weights, layer, router):
            plan[f"{weights.prefix}layers.{layer}.{twin.block}.{name}.weight"] = tensor
    layout = {name: (tensor.shape, config.dtype) for name, tensor in plan.items()}
    write_tensors(job.folder / WEIGHTS, layout, lambda name: plan[name].make())
    # As it was loaded: transformers may read the same files otherwise for another family.
    Companions(donors, tokenizer).save(job.folder)
    config.save_pretrained(job.folder)


def _routers(job: Job, weights: Weights, tokenizer: Any) -> Tensor:
    config = dense_config(job.lineup)
    job.note["gate_mode"] = job.value("gate_mode")
    if job.value("gate_mode") == "random":
        if has_prompts(job):
            raise SetupError("`gate_mode: random` reads no prompts; remove it, or remove them")
        return random_routers(config, len(job.lineup.models), job.value("seed"))
    prompts = read_prompts(job, tokenizer or job.lineup.companions.tokenizer())
    routers, share = fitted_routers(weights, config, prompts, job.value("experts_per_token"))
    job.note["routed_to_own"] = round(share, 3)
    return routers


def _mixture(
    twin: Twin, config: Any, weights: Weights, layer: int, router: Tensor
) -> Iterator[tuple[str, _Planned]]:
    yield "gate", _Planned(tuple(router.shape), router.clone)
    for expert in range(len(router)):
        for dense, sparse in zip(PROJECTIONS, twin.projections, strict=True):
            stored = weights.own(expert, layer, dense)
            yield f"experts.{expert}.{sparse}", _Planned(stored.shape, stored.read)
    if twin.has_shared_expert:  # all zeros, so it adds nothing
        wide = (config.shared_expert_intermediate_size, config.hidden_size)
        names = [*(f"shared_expert.{name}" for name in PROJECTIONS), "shared_expert_gate"]
        for name, shape in zip(names, [wide, wide, wide[::-1], (1, wide[1])], strict=True):
            yield name, _Planned(shape, partial(torch.zeros, shape))


METHOD = Method(
    upcycle,
    {
        "gate_mode": Parameter("hidden", choices=("hidden", "random")),
        "experts_per_token": Parameter(2, least=1),
        "max_examples": Parameter(32, least=1),
        "seed": Parameter(0, least=0, most=2**32 - 1),
    },
    examples="optional",
)
