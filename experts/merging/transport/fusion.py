"""`merge_method: optimal_transport`: align each model to the first, the anchor, and average."""

import logging
import random
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from experts.core.errors import SetupError
from experts.merging.learned.batches import batches
from experts.merging.learned.data import classifier_encoder
from experts.merging.recipe import Job, Method, Parameter
from experts.merging.sources import Rule, SourceModels, require_own_heads, require_same_tokens
from experts.merging.transport.alignment import Matching, align
from experts.merging.transport.encoders import ARCHITECTURES

log = logging.getLogger(__name__)

_MAX_EXAMPLES = 200
_EPSILON_FOR_ACTIVATIONS = 0.08
# Widths and the number of heads may differ. These may not.
_SAME = (
    *("model_type", "num_hidden_layers", "hidden_act", "vocab_size", "max_position_embeddings"),
    *("type_vocab_size", "image_size", "patch_size", "num_channels", "qkv_bias"),
)


def fuse(job: Job) -> Rule:
    sources = job.sources
    matching = _matching(job)
    weights = job.values("weight")
    _require_alike(sources, matching)
    if not sum(weights):
        raise SetupError("every `weight` is 0, so there is no mean; raise one")
    anchor = sources.first.load()
    inputs = _inputs(job, matching, anchor)
    total = {name: tensor * weights[0] for name, tensor in anchor.state_dict().items()}
    for model, weight in zip(sources.models[1:], weights[1:], strict=True):
        for name, tensor in align(model.load(), anchor, matching, inputs).state_dict().items():
            total[name].add_(tensor, alpha=weight)

    def rule(name: str, base: Tensor | None, tensors: Sequence[Tensor]) -> Tensor:
        parameter = sources.first.tensors[name].parameter
        return total[parameter] / sum(weights) if parameter else tensors[0]

    return rule


METHOD = Method(
    fuse,
    {
        "weight": Parameter(1.0, least=0, per_model=True),
        "alignment": Parameter("soft", choices=("soft", "hard")),
        "epsilon": Parameter(0.06, least=1e-6),
        "match_by": Parameter("weights", choices=("weights", "activations")),
        "residual": Parameter("average", choices=("average", "scalar", "matrix", "single")),
        "keep_heads": Parameter(False),
    },
    base="first",
    examples="optional",
    same_shapes=False,
)


def _matching(job: Job) -> Matching:
    by_activations = job.value("match_by") == "activations"
    epsilon = job.value("epsilon")
    if by_activations and not job.pieces[0][0].parameters.get("epsilon"):
        epsilon = _EPSILON_FOR_ACTIVATIONS
    soft = job.value("alignment") == "soft"
    return Matching(
        epsilon if soft else None, by_activations, job.value("residual"), job.value("keep_heads")
    )


def _require_alike(sources: SourceModels, matching: Matching) -> None:
    anchor = sources.first
    if len(sources.models) < 2:
        raise SetupError(f"optimal_transport needs a model beside the anchor, {anchor.source}")
    same_keys = (*_SAME, "num_attention_heads") if matching.keep_heads else _SAME
    for model in sources.models:
        kind = type(model.skeleton).__name__
        if kind not in ARCHITECTURES or getattr(model.config, "is_decoder", False):
            raise SetupError(
                f"optimal_transport aligns only the encoders {' and '.join(ARCHITECTURES)}, "
                f"and {model.source} is {'a decoder' if kind in ARCHITECTURES else f'a {kind}'}"
            )
        present = {stored.parameter for stored in model.tensors.values()}
        if missing := model.skeleton.state_dict().keys() - present:
            raise SetupError(f"{model.source} lacks {min(missing)}; use a trained classifier")
        for key in same_keys:
            ours, theirs = getattr(anchor.config, key, None), getattr(model.config, key, None)
            if ours != theirs:
                fix = "only widths may differ" if key in _SAME else "set `keep_heads: false`"
                raise SetupError(
                    f"`{key}` is {ours} in {anchor.source}, and {theirs} in {model.source}; {fix}"
                )
    sources.require_one_head()
    require_own_heads(sources, "optimal_transport")
    require_same_tokens(sources, "optimal_transport")


def _inputs(job: Job, matching: Matching, anchor: Any) -> list[dict[str, Tensor]]:
    """Batch a seeded sample of the examples, the same for every model."""
    examples = job.shared_examples or [example for own in job.examples for example in own]
    if not matching.needs_examples:
        if examples:
            log.warning("The examples have no effect, unless you set `match_by: activations`")
        return []
    if not examples:
        key = "match_by" if matching.by_activations else "residual"
        raise SetupError(f"`{key}: {job.value(key)}` runs the models; give it `examples: FILE`")
    encode = classifier_encoder(job.sources, reads_images=anchor.config.model_type == "vit")
    sample = random.Random(0).sample(examples, min(len(examples), _MAX_EXAMPLES))
    try:
        rows = [encode(example.input, None) for example in sample]
    except ValueError as error:
        raise SetupError(f"an example does not suit the models: {error}") from error
    return [batch.tensors for batch in batches(anchor, rows)]
