"""The dense families that have a sparse twin in transformers, and the twin's config."""

from dataclasses import dataclass, fields
from typing import Any

import transformers

from experts.core.errors import SetupError
from experts.merging.sources import Lineup

PROJECTIONS = ("gate_proj", "up_proj", "down_proj")  # of a dense MLP
_IDLE_WIDTH = 64  # of Qwen2-MoE's shared expert, which it cannot do without
# How the shared weights are used. Where a fine-tune changed these, the base's go with its weights.
_OF_ATTENTION = {"rope_parameters", "max_position_embeddings", "rms_norm_eps", "layer_types"}
_OF_ATTENTION |= {"sliding_window", "use_sliding_window", "max_window_layers"}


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
