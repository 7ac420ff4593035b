"""The routers of an upcycled model: random, or fitted to the hidden states of prompts.

The prompts go through the mixture itself, one layer at a time, so a router is fitted to what it
will read, and no more than a layer's attention or one expert's MLP is in memory.

mergekit takes each expert's mean state as its row. Those means are mostly what all text shares,
so here the rows are a ridge regression from a token's state to whose prompt it is in.
"""

import random
from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor
from torch.nn.functional import linear
from tqdm import tqdm
from transformers.activations import ACT2FN

from experts.core.errors import SetupError
from experts.core.types import Input
from experts.local.classifiers.classifier import TextEncoder
from experts.local.language_model import LanguageModel, Tokens
from experts.local.loading import positions
from experts.merging.checkpoint import Stored
from experts.merging.recipe import Example, Job
from experts.merging.sources import Lineup, require_same_labels

PROJECTIONS = ("gate_proj", "up_proj", "down_proj")  # of a dense MLP
_BLOCK = 2**18  # numbers. Embeddings are often larger than a whole layer

MAX_TOKENS = 512  # of one prompt, since the states of all tokens are in memory together

RIDGE = 1.0  # as a share of the mean square of a state's entries
SHARPNESS = 5.0  # the logit of a token that is surely an expert's own
_TOKENS_AT_ONCE = 256


@dataclass(frozen=True)
class Weights:
    """Nothing is kept: a tensor is read each time it is asked for."""

    lineup: Lineup

    @property
    def prefix(self) -> str:
        """Of the names of all tensors but the head's."""
        name = next(name for name in self.lineup.names if "embed_tokens." in name)
        return name.partition("embed_tokens.")[0]

    def own(self, expert: int, layer: int, projection: str) -> Stored:
        name = f"{self.prefix}layers.{layer}.mlp.{projection}.weight"
        return self.lineup.models[expert].tensors[name]

    def shared(self, name: str) -> Tensor:
        return torch.cat(list(self.shared_blocks(name)))

    def shared_blocks(self, name: str) -> Iterator[Tensor]:
        """The base's tensor, or else the models' mean, some rows at a time."""
        lineup = self.lineup
        donors = [lineup.base] if lineup.base and lineup.has_base(name) else lineup.models
        for model in donors if name in lineup.heads else ():
            require_same_labels(lineup.lead, model)
        first, *others = (model.tensors[name] for model in donors)
        in_blocks = all(each.is_on_disk for each in (first, *others))
        for rows in first.blocks(_BLOCK) if in_blocks else [slice(None)]:
            mean = first.read_rows(rows)
            for count, other in enumerate(others, 2):
                mean.lerp_(other.read_rows(rows), 1 / count)  # exact for copies
            yield mean

    def embed(self, tokens: Tensor) -> Tensor:
        """[tokens, width]"""
        states, start = torch.zeros(len(tokens), self.lineup.lead.config.hidden_size), 0
        for block in self.shared_blocks(f"{self.prefix}embed_tokens.weight"):
            here = (start <= tokens) & (tokens < start + len(block))
            states[here] = block[tokens[here] - start]
            start += len(block)
        return states


class Prompts(NamedTuple):
    """Some texts that one expert should get, or should not."""

    expert: int
    wanted: bool
    rows: list[Tokens]


def has_prompts(job: Job) -> bool:
    inline = (own[0].positive_prompts or own[0].negative_prompts for own in job.pieces)
    return any(job.examples) or any(inline)


def read_prompts(job: Job, tokenizer: Any) -> list[Prompts]:
    """A recipe's own prompts stand as they are. Examples are put as a hosted expert gets them."""
    skeleton, found = job.lineup.lead.skeleton, list[Prompts]()
    limit = min(positions(skeleton), MAX_TOKENS)
    writer = LanguageModel(skeleton, tokenizer) if skeleton.can_generate() else None

    def plain(item: Input) -> Tokens:
        return TextEncoder(tokenizer, limit).batch([item])[0]["input_ids"][0].tolist()

    def encoded(example: Example, as_chat: bool = False) -> Tokens:
        try:
            if not (writer and as_chat):
                return plain(example.input)
            prompt = writer.prompt(None, example.input, writer.positions).tokens
            return (prompt + writer.encode(example.target or ""))[:limit]
        except ValueError as error:
            raise SetupError(f"cannot use the prompt {example.input!r:.60}: {error}") from error

    for k, (model, (piece, *_)) in enumerate(zip(job.lineup.models, job.pieces, strict=True)):
        examples = job.examples[k] if job.examples else []
        count = min(len(examples), job.value("max_examples"))
        drawn = random.Random(job.value("seed")).sample(examples, count)
        rows = [encoded(example, as_chat=True) for example in drawn]
        rows += [encoded(Example(text)) for text in piece.positive_prompts]
        if not rows:
            raise SetupError(
                f"{model.source} has no prompts to set the routers by; give each model `examples` "
                "or `positive_prompts`, or set `gate_mode: random` and train the result"
            )
        for other in found:
            if other.wanted and sorted(other.rows) == sorted(rows):
                raise SetupError(
                    f"{job.lineup.models[other.expert].source} and {model.source} have the same "
                    "prompts, so no router can tell them apart; give each model its own"
                )
        found.append(Prompts(k, True, rows))
        if piece.negative_prompts:
            found.append(Prompts(k, False, [encoded(Example(t)) for t in piece.negative_prompts]))
    return found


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
