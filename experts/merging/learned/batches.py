"""Examples as a model's tensors, and what the model predicts for them.

A classifier makes one prediction for an example. A language model makes one for each token of the
target, or of the input where there is no target.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from experts.core.errors import SetupError
from experts.core.parsing.labels import Labels
from experts.core.types import Input
from experts.local.classifiers.classifier import ImageEncoder, TextEncoder
from experts.local.language_model import LanguageModel

_MAX_ROWS = 32
_MAX_TOKENS = 1024  # in a batch, and in one example of a language model, whose logits are large
_MAX_PADDING = 128  # tokens in a batch
UNLABELLED = -1


class Row(NamedTuple):
    """One example, encoded once."""

    tensors: dict[str, Tensor]
    targets: Tensor  # one for each prediction

    @property
    def tokens(self) -> int:
        return len(self.tensors.get("input_ids", ()))


class Batch(NamedTuple):
    """Some examples, and their padded tensors."""

    rows: Sequence[Row]
    tensors: dict[str, Tensor]

    @property
    def targets(self) -> Tensor:
        return torch.cat([row.targets for row in self.rows])


Encoder = Callable[[Input, Any], Row]  # from an input and its target


def for_classifier(reader: TextEncoder | ImageEncoder, labels: list[str]) -> Encoder:
    known = Labels(labels)

    def encode(item: Input, target: Any) -> Row:
        tensors, _ = reader.batch([item])
        label = None if target is None else known.find(str(target))
        if target is not None and label is None:
            names = ", ".join(labels[:12])
            raise ValueError(f"the target {target!r} is not one of the models' labels ({names})")
        index = UNLABELLED if label is None else labels.index(label)
        return Row({name: tensor[0] for name, tensor in tensors.items()}, torch.tensor([index]))

    return encode


def for_language_model(model: LanguageModel) -> Encoder:
    limit = min(model.positions, _MAX_TOKENS)

    def encode(item: Input, target: Any) -> Row:
        reply = [] if target is None else model.encode(str(target))[: limit // 2]
        tokens = model.prompt(None, item, limit - len(reply)).tokens + reply
        if len(tokens) < 2:
            raise ValueError("one token leaves a language model nothing to predict")
        read = torch.tensor(tokens[:-1])
        tensors = {"input_ids": read, "attention_mask": torch.ones_like(read)}
        return Row(tensors, torch.tensor(reply or tokens[1:]))

    return encode


def batches(model: Any, rows: Sequence[Row], padded: bool = True) -> Iterator[Batch]:
    """Batch the rows, shortest first. Unless `padded`, the rows of a batch have one length."""
    pad = getattr(model.config, "pad_token_id", None)
    # Padding would change the answer of FNet, which has no mask, and of XLNet, which reads the end.
    padded &= "attention_mask" in rows[0].tensors and model.config.model_type != "xlnet"
    ordered = sorted(rows, key=lambda row: row.tokens)
    # A GPT-like classifier needs a padding token to find where each row of a batch ends.
    alone = pad is None and type(model).__name__.endswith("ForSequenceClassification")
    for _, group in groupby(ordered, lambda row: 0 if padded else row.tokens):
        waiting: list[Row] = []
        for row in group:
            if waiting and (alone or not _fits_in_a_batch([*waiting, row])):
                yield _stacked(waiting, pad or 0, model.device)
                waiting = []
            waiting.append(row)
        yield _stacked(waiting, pad or 0, model.device)


def _fits_in_a_batch(rows: list[Row]) -> bool:
    tokens = len(rows) * rows[-1].tokens
    padding = tokens - sum(row.tokens for row in rows)
    return len(rows) <= _MAX_ROWS and tokens <= _MAX_TOKENS and padding <= _MAX_PADDING


def _stacked(rows: list[Row], pad: int, device: torch.device) -> Batch:
    tensors = {
        name: pad_sequence(
            [row.tensors[name] for row in rows], True, pad if name == "input_ids" else 0
        ).to(device)
        for name in rows[0].tensors
    }
    return Batch(rows, tensors)


def log_probs(model: Any, batch: Batch) -> Tensor:
    """Run the model, and return [predictions, classes]."""
    logits = model(**batch.tensors).logits
    if logits.ndim == 3:
        pairs = zip(logits, batch.rows, strict=True)
        logits = torch.cat([own[row.tokens - len(row.targets) : row.tokens] for own, row in pairs])
    if logits.isnan().any():
        raise SetupError("a model gives NaN for the examples; see whether its weights hold any")
    return logits.log_softmax(-1)


@torch.no_grad()
def probabilities(model: Any, rows: Sequence[Row]) -> Tensor:
    """Return a classifier's probabilities, in the order of `rows`."""
    found: dict[int, Tensor] = {}
    for batch in batches(model, rows):
        found.update(zip(map(id, batch.rows), log_probs(model, batch).exp().cpu(), strict=True))
    return torch.stack([found[id(row)] for row in rows])


@torch.no_grad()
def score(model: Any, sets: Sequence[Sequence[Row]]) -> float:
    """Average over the sets a classifier's accuracy, or a language model's log-likelihood."""
    means = []
    for rows in sets:
        scores = []
        for batch in batches(model, rows):
            predicted = log_probs(model, batch).cpu()
            targets = batch.targets
            if model.can_generate():
                scores.append(predicted.gather(1, targets[:, None])[:, 0])
            else:
                scores.append(predicted.argmax(1) == targets)
        means.append(float(torch.cat(scores).double().mean()))
    return sum(means) / len(means)
