"""A router for each layer: random, or fitted to the states that prompts reach there.

The prompts go through the mixture itself, one layer at a time, so a router is fitted to what it
will read, and no more than a layer's attention or one expert's MLP is in memory.

mergekit takes each expert's mean state as its row. Those means are mostly what all text shares,
so here the rows are a ridge regression from a token's state to whose prompt it is in.
"""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.functional import linear
from tqdm import tqdm
from transformers.activations import ACT2FN

from experts.merging.prompts import Prompts
from experts.merging.twins import PROJECTIONS
from experts.merging.weights import Weights

RIDGE = 1.0  # as a share of the mean square of a state's entries
SHARPNESS = 5.0  # the logit of a token that is surely an expert's own
_TOKENS_AT_ONCE = 256


def random_routers(config: Any, experts: int, seed: int) -> Tensor:
    """[layers, experts, width], as transformers would start them."""
    shape = (config.num_hidden_layers, experts, config.hidden_size)
    drawn = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    return drawn * config.initializer_range


@torch.no_grad()
def fitted_routers(
    weights: Weights, config: Any, prompts: Sequence[Prompts], experts_per_token: int
) -> tuple[Tensor, float]:
    """[layers, experts, width], and the share of wanted tokens whose first choice is their own."""
    rows = [row for each in prompts for row in each.rows]
    states = weights.embed(torch.tensor([token for row in rows for token in row]))
    sizes, routers, shares = [sum(map(len, each.rows)) for each in prompts], [], []
    for layer in tqdm(range(config.num_hidden_layers), "Routing", disable=None, leave=False):
        inputs = _attend(weights, config, layer, states.split(list(map(len, rows))))
        routers.append(router := _fit(prompts, inputs.split(sizes)))
        logits = linear(inputs, router)
        firsts = zip(prompts, logits.argmax(1).split(sizes), strict=True)
        shares += [(first == each.expert).float().mean() for each, first in firsts if each.wanted]
        best, chosen = logits.topk(experts_per_token)
        gates = torch.zeros_like(logits).scatter_(1, chosen, best.softmax(1))
        for expert, own in enumerate(gates.T):
            _add_expert(weights, expert, layer, inputs, own, states)
    return torch.stack(routers), float(torch.stack(shares).mean())


def _fit(prompts: Sequence[Prompts], inputs: Sequence[Tensor]) -> Tensor:
    """Each set of prompts counts alike, whatever its length."""
    experts, width = sum(each.wanted for each in prompts), inputs[0].shape[1]
    gram, means = torch.zeros(width, width), torch.zeros(experts, width)
    for each, own in zip(prompts, inputs, strict=True):
        gram.addmm_(own.T, own, alpha=1 / len(own))
        means[each.expert] += own.mean(0) * (1 if each.wanted else -1)
    gram.diagonal().add_(RIDGE * gram.diagonal().mean() + 1e-12)
    # A softmax ignores what the rows share, and half precision would round the rest away.
    return SHARPNESS * torch.linalg.solve(gram, (means - means.mean(0)).T).T


class _Nothing(torch.nn.Module):
    """In place of an MLP, so that a layer stops after its attention."""

    def forward(self, states: Tensor) -> Tensor:
        return torch.zeros_like(states)


def _attend(weights: Weights, config: Any, layer: int, rows: Sequence[Tensor]) -> Tensor:
    """Add the layer's attention to each prompt's states, and give what its router reads."""
    config = deepcopy(config)
    config.num_hidden_layers = 1
    if hasattr(config, "layer_types"):
        config.layer_types = [config.layer_types[layer]]
    with torch.device("meta"):
        model = transformers.MODEL_MAPPING[type(config)](config).eval()
    model.rotary_emb, model.norm = type(model.rotary_emb)(config), torch.nn.Identity()
    (block,), start = model.layers, f"{weights.prefix}layers.{layer}."
    block.mlp = _Nothing()
    block.load_state_dict({n: weights.shared(start + n) for n in block.state_dict()}, assign=True)
    inputs = torch.empty(sum(map(len, rows)), config.hidden_size)
    for row, read in zip(rows, inputs.split(list(map(len, rows))), strict=True):
        row.copy_(model(inputs_embeds=row[None], use_cache=False).last_hidden_state[0])
        read.copy_(block.post_attention_layernorm(row))
    return inputs


def _add_expert(
    weights: Weights, expert: int, layer: int, inputs: Tensor, gates: Tensor, states: Tensor
) -> None:
    gate, up, down = (weights.own(expert, layer, name).read() for name in PROJECTIONS)
    activation = ACT2FN[weights.lineup.lead.config.hidden_act]
    for tokens in gates.nonzero()[:, 0].split(_TOKENS_AT_ONCE):
        inner = activation(linear(inputs[tokens], gate)) * linear(inputs[tokens], up)
        states[tokens] += gates[tokens, None] * linear(inner, down)
