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
    Weights,
    fitted_routers,
    has_prompts,
    random_routers,
    read_prompts,
)
from experts.merging.sources import Lineup
from experts.merging.vocabulary import Companions, tokenizer_of
from experts.merging.writing import write_tensors

_IDLE_WIDTH = 64  # of Qwen2-MoE's shared expert, which it cannot do without
# How the shared weights are used. Where a fine-tune changed these, the base's go with its weights.
_OF_ATTENTION = {"rope_parameters", "max_position_embeddings", "rms_norm_eps", "layer_types"}
_OF_ATTENTION |= {"sliding_window", "use_sliding_window", "max_window_layers"}

_IN_MLP = re.compile(r"layers\.\d+\.mlp\.")


@dataclass(frozen=True)
class Twin:
    """A sparse family, and what its files call the parts of a layer's mixture."""

    name: str  # as its classes begin
    block: str = "mlp"
    projections: tuple[str, ...] = PROJECTIONS
    has_shared_expert: bool = False


_MIXTRAL = Twin("Mixtral", "block_sparse_moe", ("w1", "w3", "w2"))
_TWINS = {
    "llama": _MIXTRAL,
    "mistral": _MIXTRAL,
    "qwen2": Twin("Qwen2Moe", has_shared_expert=True),
    "qwen3": Twin("Qwen3Moe"),
}


def twin_of(lineup: Lineup) -> Twin:
    lead = lineup.lead
    if (family := lead.config.model_type) not in _TWINS:
        raise SetupError(
            f"{lead.source} is of the family `{family}`, and upcycle takes only those with a "
            f"sparse twin in transformers: {', '.join(_TWINS)}"
        )
    for model in lineup.models:
        if model.config.hidden_act != lead.config.hidden_act:
            raise SetupError(
                f"`hidden_act` is {lead.config.hidden_act} in {lead.source}, and "
                f"{model.config.hidden_act} in {model.source}; a mixture has one for all experts"
            )
    return _TWINS[family]


def dense_config(lineup: Lineup) -> Any:
    """The first model's, with the base's settings for attention."""
    lead = lineup.lead.config
    base = (lineup.base or lineup.lead).config.to_dict()
    return type(lead)(**lead.to_dict() | {key: base[key] for key in _OF_ATTENTION if key in base})


def sparse_config(twin: Twin, lineup: Lineup, experts_per_token: int) -> Any:
    """The chosen experts' weights sum to 1, so equal experts compute what the dense model does."""
    dense, kind = dense_config(lineup), getattr(transformers, f"{twin.name}Config")
    known = {field.name for field in fields(kind)} | {"head_dim"}
    _require_fit(dense, known, f"{lineup.lead.source} cannot become a {twin.name}")
    head = type(lineup.lead.skeleton).__name__.removeprefix(type(dense).__name__[: -len("Config")])
    settings = dense.to_dict() | {
        "architectures": [twin.name + head],
        "num_experts": len(lineup.models),
        "num_local_experts": len(lineup.models),
        "num_experts_per_tok": experts_per_token,
        "norm_topk_prob": True,
        "moe_intermediate_size": dense.intermediate_size,
        "shared_expert_intermediate_size": _IDLE_WIDTH,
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
        "seed": SEED,
    },
    examples="optional",
)
