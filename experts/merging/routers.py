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
from experts.merging.checkpoint import LazyTensor
from experts.merging.recipe import Example, Job
from experts.merging.sources import SourceModels, require_same_labels

PROJECTIONS = ("gate_proj", "up_proj", "down_proj")  # of a dense MLP
_BLOCK = 2**18  # numbers. Embeddings are often larger than a whole layer

MAX_TOKENS = 512  # of one prompt, since the states of all tokens are in memory together

RIDGE = 1.0  # as a share of the mean square of a state's entries
SHARPNESS = 5.0  # the logit of a token that is surely an expert's own
_TOKENS_AT_ONCE = 256


@dataclass(frozen=True)
class DenseWeights:
    """Reads the dense models' tensors for the mixture: an MLP from each, and the rest shared."""

    sources: SourceModels

    @property
    def prefix(self) -> str:
        """The prefix of every tensor's name but the head's."""
        name = next(name for name in self.sources.names if "embed_tokens." in name)
        return name.partition("embed_tokens.")[0]

    def own(self, expert: int, layer: int, projection: str) -> LazyTensor:
        name = f"{self.prefix}layers.{layer}.mlp.{projection}.weight"
        return self.sources.models[expert].tensors[name]

    def shared(self, name: str) -> Tensor:
        return torch.cat(list(self.shared_blocks(name)))

    def shared_blocks(self, name: str) -> Iterator[Tensor]:
        """Yield the base's tensor, or else the models' mean, some rows at a time."""
        sources = self.sources
        donors = [sources.base] if sources.base and sources.has_base(name) else sources.models
        if name in sources.heads:
            for model in donors:
                require_same_labels(sources.first, model)
        first, *others = (model.tensors[name] for model in donors)
        in_blocks = all(each.is_on_disk for each in (first, *others))
        for rows in first.blocks(_BLOCK) if in_blocks else [slice(None)]:
            mean = first.read_rows(rows)
            for count, other in enumerate(others, 2):
                mean.lerp_(other.read_rows(rows), 1 / count)  # exact for copies
            yield mean

    def embed(self, tokens: Tensor) -> Tensor:
        """Look up the tokens' embeddings, as [tokens, width]."""
        states = torch.zeros(len(tokens), self.sources.first.config.hidden_size)
        start = 0
        for block in self.shared_blocks(f"{self.prefix}embed_tokens.weight"):
            here = (start <= tokens) & (tokens < start + len(block))
            states[here] = block[tokens[here] - start]
            start += len(block)
        return states


class Prompts(NamedTuple):
    """Some texts that one expert should get, or should not."""

    expert: int
    positive: bool
    rows: list[Tokens]


def has_prompts(job: Job) -> bool:
    inline = (own[0].positive_prompts or own[0].negative_prompts for own in job.pieces)
    return any(job.examples) or any(inline)


def read_prompts(job: Job, tokenizer: Any) -> list[Prompts]:
    """Tokenize the prompts: a recipe's own as they are, and examples as an expert gets them."""
    skeleton = job.sources.first.skeleton
    found = list[Prompts]()
    limit = min(positions(skeleton), MAX_TOKENS)
    language_model = LanguageModel(skeleton, tokenizer) if skeleton.can_generate() else None

    def plain(item: Input) -> Tokens:
        return TextEncoder(tokenizer, limit).batch([item])[0]["input_ids"][0].tolist()

    def encoded(example: Example, as_chat: bool = False) -> Tokens:
        try:
            if not (language_model and as_chat):
                return plain(example.input)
            prompt = language_model.prompt(None, example.input, language_model.positions).tokens
            return (prompt + language_model.encode(example.target or ""))[:limit]
        except ValueError as error:
            raise SetupError(f"cannot use the prompt {example.input!r:.60}: {error}") from error

    for k, (model, (piece, *_)) in enumerate(zip(job.sources.models, job.pieces, strict=True)):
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
            if other.positive and sorted(other.rows) == sorted(rows):
                raise SetupError(
                    f"{job.sources.models[other.expert].source} and {model.source} have the same "
                    "prompts, so no router can tell them apart; give each model its own"
                )
        found.append(Prompts(k, True, rows))
        if piece.negative_prompts:
            found.append(Prompts(k, False, [encoded(Example(t)) for t in piece.negative_prompts]))
    return found


def random_routers(config: Any, experts: int, seed: int) -> Tensor:
    """Draw [layers, experts, width], as transformers would initialise them."""
    shape = (config.num_hidden_layers, experts, config.hidden_size)
    drawn = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    return drawn * config.initializer_range


@torch.no_grad()
def fitted_routers(
    weights: DenseWeights, config: Any, prompts: Sequence[Prompts], experts_per_token: int
) -> tuple[Tensor, float]:
    """Fit the routers, [layers, experts, width].

    Also returns the share of positive prompts' tokens whose first choice is their own expert.
    """
    rows = [row for each in prompts for row in each.rows]
    states = weights.embed(torch.tensor([token for row in rows for token in row]))
    sizes = [sum(map(len, each.rows)) for each in prompts]
    routers, shares = [], []
    for layer in tqdm(range(config.num_hidden_layers), "Routing", disable=None, leave=False):
        inputs = _attend(weights, config, layer, states.split(list(map(len, rows))))
        router = _fit(prompts, inputs.split(sizes))
        routers.append(router)
        logits = linear(inputs, router)
        firsts = zip(prompts, logits.argmax(1).split(sizes), strict=True)
        shares += [(first == each.expert).float().mean() for each, first in firsts if each.positive]
        best, chosen = logits.topk(experts_per_token)
        gates = torch.zeros_like(logits).scatter_(1, chosen, best.softmax(1))
        for expert, own in enumerate(gates.T):
            _add_expert(weights, expert, layer, inputs, own, states)
    return torch.stack(routers), float(torch.stack(shares).mean())


def _fit(prompts: Sequence[Prompts], inputs: Sequence[Tensor]) -> Tensor:
    """Fit one router. Each set of prompts counts alike, whatever its length."""
    experts = sum(each.positive for each in prompts)
    width = inputs[0].shape[1]
    gram, means = torch.zeros(width, width), torch.zeros(experts, width)
    for each, own in zip(prompts, inputs, strict=True):
        gram.addmm_(own.T, own, alpha=1 / len(own))
        means[each.expert] += own.mean(0) * (1 if each.positive else -1)
    gram.diagonal().add_(RIDGE * gram.diagonal().mean() + 1e-12)
    # A softmax ignores what the rows share, and half precision would round the rest away.
    return SHARPNESS * torch.linalg.solve(gram, (means - means.mean(0)).T).T


class _ZeroMLP(torch.nn.Module):
    """Replaces an MLP, so that a layer stops after its attention."""

    def forward(self, states: Tensor) -> Tensor:
        return torch.zeros_like(states)


def _attend(weights: DenseWeights, config: Any, layer: int, rows: Sequence[Tensor]) -> Tensor:
    """Add the layer's attention to each prompt's states, and give what its router reads."""
    config = deepcopy(config)
    config.num_hidden_layers = 1
    if hasattr(config, "layer_types"):
        config.layer_types = [config.layer_types[layer]]
    with torch.device("meta"):
        model = transformers.MODEL_MAPPING[type(config)](config).eval()
    model.rotary_emb = type(model.rotary_emb)(config)
    model.norm = torch.nn.Identity()
    (block,), start = model.layers, f"{weights.prefix}layers.{layer}."
    block.mlp = _ZeroMLP()
    block.load_state_dict({n: weights.shared(start + n) for n in block.state_dict()}, assign=True)
    inputs = torch.empty(sum(map(len, rows)), config.hidden_size)
    for row, read in zip(rows, inputs.split(list(map(len, rows))), strict=True):
        row.copy_(model(inputs_embeds=row[None], use_cache=False).last_hidden_state[0])
        read.copy_(block.post_attention_layernorm(row))
    return inputs


def _add_expert(
    weights: DenseWeights, expert: int, layer: int, inputs: Tensor, gates: Tensor, states: Tensor
) -> None:
    gate, up, down = (weights.own(expert, layer, name).read() for name in PROJECTIONS)
    activation = ACT2FN[weights.sources.first.config.hidden_act]
    for tokens in gates.nonzero()[:, 0].split(_TOKENS_AT_ONCE):
        inner = activation(linear(inputs[tokens], gate)) * linear(inputs[tokens], up)
        states[tokens] += gates[tokens, None] * linear(inner, down)
