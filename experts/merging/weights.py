"""The dense models' tensors as the mixture needs them: an MLP from each, and the rest shared."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from experts.merging.checkpoint import Stored
from experts.merging.heads import require_same_labels
from experts.merging.sources import Lineup

_BLOCK = 2**18  # numbers. Embeddings are often larger than a whole layer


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
