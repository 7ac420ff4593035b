"""`upcycle`: each model's MLPs become an expert of one sparse model (Komatsuzaki et al., 2023).

The files have the tensor names of the sparse family's own releases, with an MLP for each expert.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, fields
from functools import partial
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from experts.core.errors import SetupError
from experts.merging.checkpoint import WEIGHTS
from experts.merging.recipe import SEED, Job, Method, Parameter
from experts.merging.routers import (
    PROJECTIONS,
    DenseWeights,
    fitted_routers,
    has_prompts,
    random_routers,
    read_prompts,
)
from experts.merging.sources import SourceModels
from experts.merging.vocabulary import AuxiliaryFiles, tokenizer_of
from experts.merging.writing import write_tensors

_SHARED_EXPERT_WIDTH = 64  # of Qwen2-MoE's shared expert, which it cannot do without
# How the shared weights are used. Where a fine-tune changed these, the base's go with its weights.
_ATTENTION_KEYS = {"rope_parameters", "max_position_embeddings", "rms_norm_eps", "layer_types"}
_ATTENTION_KEYS |= {"sliding_window", "use_sliding_window", "max_window_layers"}

_IN_MLP = re.compile(r"layers\.\d+\.mlp\.")


@dataclass(frozen=True)
class SparseFamily:
    """A sparse family, and what its files call the parts of a layer's mixture."""

    name: str  # as its classes begin
    block: str = "mlp"
    projections: tuple[str, ...] = PROJECTIONS
    has_shared_expert: bool = False


_MIXTRAL = SparseFamily("Mixtral", "block_sparse_moe", ("w1", "w3", "w2"))
_SPARSE_FAMILIES = {
    "llama": _MIXTRAL,
    "mistral": _MIXTRAL,
    "qwen2": SparseFamily("Qwen2Moe", has_shared_expert=True),
    "qwen3": SparseFamily("Qwen3Moe"),
}


def sparse_family_of(sources: SourceModels) -> SparseFamily:
    first = sources.first
    model_type = first.config.model_type
    if model_type not in _SPARSE_FAMILIES:
        raise SetupError(
            f"{first.source} is of the family `{model_type}`, and upcycle takes only those with a "
            f"sparse twin in transformers: {', '.join(_SPARSE_FAMILIES)}"
        )
    for model in sources.models:
        if model.config.hidden_act != first.config.hidden_act:
            raise SetupError(
                f"`hidden_act` is {first.config.hidden_act} in {first.source}, and "
                f"{model.config.hidden_act} in {model.source}; a mixture has one for all experts"
            )
    return _SPARSE_FAMILIES[model_type]


def dense_config(sources: SourceModels) -> Any:
    """Return the first model's config, with the base's settings for attention."""
    first = sources.first.config
    base = (sources.base or sources.first).config.to_dict()
    return type(first)(
        **first.to_dict() | {key: base[key] for key in _ATTENTION_KEYS if key in base}
    )


def sparse_config(family: SparseFamily, sources: SourceModels, experts_per_token: int) -> Any:
    """Build the mixture's config.

    The chosen experts' weights sum to 1, so equal experts compute what the dense model does.
    """
    dense = dense_config(sources)
    kind = getattr(transformers, f"{family.name}Config")
    known = {field.name for field in fields(kind)} | {"head_dim"}
    _require_fit(dense, known, f"{sources.first.source} cannot become a {family.name}")
    dense_name = type(dense).__name__.removesuffix("Config")
    head = type(sources.first.skeleton).__name__.removeprefix(dense_name)
    settings = dense.to_dict() | {
        "architectures": [family.name + head],
        "num_experts": len(sources.models),
        "num_local_experts": len(sources.models),
        "num_experts_per_tok": experts_per_token,
        "norm_topk_prob": True,
        "moe_intermediate_size": dense.intermediate_size,
        "shared_expert_intermediate_size": _SHARED_EXPERT_WIDTH,
    }
    if "sliding_attention" not in settings.get("layer_types", ()):
        settings["use_sliding_window"] = False  # or Qwen3-MoE would give every layer the window
    return kind(**{key: value for key, value in settings.items() if key in known})


def _require_fit(dense: Any, known: set[str], refusal: str) -> None:
    for key in ("attention_bias", "mlp_bias"):
        if getattr(dense, key, False) and key not in known:
            raise SetupError(f"{refusal}, which has no `{key}`")
    if len(set(getattr(dense, "layer_types", ()))) > 1 and "layer_types" not in known:
        raise SetupError(f"{refusal}, whose layers all have a sliding window or all lack it")


class _Planned(NamedTuple):
    """A tensor of the result, which is made when its turn comes."""

    shape: tuple[int, ...]
    make: Callable[[], Tensor | Iterable[Tensor]]


def upcycle(job: Job) -> None:
    sources = job.sources
    per_token = job.value("experts_per_token")
    family, weights = sparse_family_of(sources), DenseWeights(sources)
    if len(sources.models) < max(per_token, 2):
        raise SetupError(
            f"upcycle needs at least 2 models, and as many as `experts_per_token` ({per_token}); "
            f"here are {len(sources.models)}. List a model again for a copy of it"
        )
    config = sparse_config(family, sources, per_token)
    config.dtype = sources.dtype(f"{weights.prefix}embed_tokens.weight")
    donors = sources.auxiliary.donors
    tokenizer = sources.auxiliary.changed_tokenizer or tokenizer_of(donors)
    plan = {
        name: _Planned(sources.first.tensors[name].shape, partial(weights.shared_blocks, name))
        for name in sources.names
        if sources.first.tensors[name].used and not _IN_MLP.search(name)
    }
    for layer, router in enumerate(_routers(job, weights, tokenizer)):
        for name, tensor in _mixture(family, config, weights, layer, router):
            plan[f"{weights.prefix}layers.{layer}.{family.block}.{name}.weight"] = tensor
    layout = {name: (tensor.shape, config.dtype) for name, tensor in plan.items()}
    write_tensors(job.folder / WEIGHTS, layout, lambda name: plan[name].make())
    # As it was loaded: transformers may read the same files otherwise for another family.
    AuxiliaryFiles(donors, tokenizer).save(job.folder)
    config.save_pretrained(job.folder)


def _routers(job: Job, weights: DenseWeights, tokenizer: Any) -> Tensor:
    config = dense_config(job.sources)
    job.note["gate_mode"] = job.value("gate_mode")
    if job.value("gate_mode") == "random":
        if has_prompts(job):
            raise SetupError("`gate_mode: random` reads no prompts; remove it, or remove them")
        return random_routers(config, len(job.sources.models), job.value("seed"))
    prompts = read_prompts(job, tokenizer or job.sources.auxiliary.tokenizer())
    routers, share = fitted_routers(weights, config, prompts, job.value("experts_per_token"))
    job.note["routed_to_own"] = round(share, 3)
    return routers


def _mixture(
    family: SparseFamily, config: Any, weights: DenseWeights, layer: int, router: Tensor
) -> Iterator[tuple[str, _Planned]]:
    yield "gate", _Planned(tuple(router.shape), router.clone)
    for expert in range(len(router)):
        for dense, sparse in zip(PROJECTIONS, family.projections, strict=True):
            stored = weights.own(expert, layer, dense)
            yield f"experts.{expert}.{sparse}", _Planned(stored.shape, stored.read)
    if family.has_shared_expert:  # all zeros, so it adds nothing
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
        "seed": SEED,
    },
    examples="optional",
)
