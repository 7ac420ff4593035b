"""What one model's own examples say about its weights."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from experts.local.wemoe import linear_layers
from experts.merging.learned.batches import Row, batches, log_probs


@torch.no_grad()
def grams(model: Any, rows: Sequence[Row]) -> dict[str, Tensor]:
    """XᵀX/N for each linear layer, where X has a row for each token that the layer reads."""
    sums: dict[str, Tensor] = {}
    counts: Counter[str] = Counter()

    def note(name: str, _: Any, inputs: tuple[Tensor]) -> None:
        tokens = inputs[0].flatten(0, -2)
        if name not in sums:
            sums[name] = tokens.new_zeros(tokens.shape[1], tokens.shape[1])
        sums[name].addmm_(tokens.T, tokens)
        counts[name] += len(tokens)

    # An output layer that is tied to the embeddings is averaged with them.
    tables = {id(each.weight) for each in model.modules() if isinstance(each, nn.Embedding)}
    hooks = [
        layer.register_forward_pre_hook(partial(note, name))
        for name, layer in linear_layers(model).items()
        if id(layer.weight) not in tables
    ]
    # With no padding in a batch, there is none to exclude, however a layer arranges its tokens.
    for batch in batches(model, rows, padded=False):
        model(**batch.tensors)
    for hook in hooks:
        hook.remove()
    return {name: (total / counts[name]).cpu() for name, total in sums.items()}


def fisher_information(
    model: Any, rows: Sequence[Row], empirical: bool, draws: torch.Generator
) -> dict[str, Tensor]:
    """The mean of each example's squared gradient of log p(y|x).

    y is drawn from the model, or is the target if `empirical`.
    """
    parameters = dict(model.requires_grad_().named_parameters())
    sums = {name: torch.zeros_like(parameter) for name, parameter in parameters.items()}
    # An example touches few of an embedding table's rows, and the table may be half of the model.
    for table in model.modules():
        if isinstance(table, nn.Embedding):
            table.sparse = True
    for row in rows:
        predicted = log_probs(model, next(batches(model, [row]))).cpu()
        drawn = torch.multinomial(predicted.detach().exp(), 1, generator=draws)
        likelihood = predicted.gather(1, row.targets[:, None] if empirical else drawn).sum()
        gradients = torch.autograd.grad(likelihood, list(parameters.values()), allow_unused=True)
        for total, gradient in zip(sums.values(), gradients, strict=True):
            if gradient is not None and gradient.is_sparse:
                total += gradient.coalesce().square()
            elif gradient is not None:
                total.addcmul_(gradient, gradient)
    return {name: (total / len(rows)).cpu() for name, total in sums.items()}
