"""A merge's examples, split for fitting and scoring, and each model's statistics on them."""

import json
import math
import random
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import torch
import transformers
from torch import Tensor, nn
from tqdm import tqdm

from experts.core.errors import SetupError
from experts.local.classifiers.classifier import ImageEncoder, TextEncoder
from experts.local.classifiers.fast_bert import take_shortcuts
from experts.local.devices import choose_device
from experts.local.language_model import LanguageModel
from experts.local.loading import positions
from experts.local.wemoe import linear_layers
from experts.merging.learned.batches import (
    UNLABELLED,
    Encoder,
    Row,
    batches,
    for_classifier,
    for_language_model,
    log_probs,
    probabilities,
    score,
)
from experts.merging.recipe import Example, Job
from experts.merging.sources import Rule, SourceModels


@dataclass(frozen=True)
class MergeData:
    """The encoded examples of a merge, in sets.

    A set is the rows of one file. Models that were given the same file share its set.
    """

    sources: SourceModels
    fitting: Sequence[Sequence[Row]]  # of each set
    held_out: Sequence[Sequence[Row]]
    own: Sequence[int]  # each model's set
    seed: int
    device: torch.device

    @classmethod
    def of(cls, job: Job, held_out: int = 0) -> Self:
        """Split a job's examples. `held_out` rows come evenly from the sets, up to half of each."""
        job.sources.require_one_head()
        encode = _encoder(job.sources)
        seed = job.value("seed")
        given = [*job.examples, job.shared_examples]
        sets = [each for i, each in enumerate(given) if each and each not in given[:i]]
        shuffled = [random.Random(seed).sample(each, len(each)) for each in sets]
        per_set = math.ceil(held_out / len(sets))
        apart = [each[: min(per_set, len(each) // 2)] for each in shuffled]
        # An input may be in two files, or twice in one.
        taken = {json.dumps(example.input) for each in apart for example in each}
        rest = [[e for e in each if json.dumps(e.input) not in taken] for each in shuffled]
        if held_out and not all([*apart, *rest]):
            raise SetupError("a file has too few different examples to hold some out; add more")
        return cls(
            job.sources,
            fitting=[_encoded(encode, each[: job.value("max_examples")]) for each in rest],
            held_out=[_encoded(encode, each) for each in apart],
            own=[sets.index(each) for each in job.examples],
            seed=seed,
            device=choose_device("auto"),
        )

    def load(self, merge: Rule | Mapping[str, Tensor]) -> Any:
        return self.sources.load(merge).to(self.device).requires_grad_(False)

    def score(self, merge: Rule | Mapping[str, Tensor], sets: Sequence[Sequence[Row]]) -> float:
        model = self.load(merge)
        if self.sources.first.labels:
            take_shortcuts(model)
        return score(model, sets)

    @cached_property
    def grams(self) -> list[dict[str, Tensor]]:
        """Each model's Gram matrices, by the name of the layer's weight."""
        found = (gram_matrices(model, rows) for model, rows in self._each("Gram matrices"))
        return [self._renamed({f"{n}.weight": g for n, g in each.items()}) for each in found]

    def fisher_information(self, empirical: bool) -> list[dict[str, Tensor]]:
        own_rows = (row for k in self.own for row in self.fitting[k])
        if empirical and any(UNLABELLED in row.targets for row in own_rows):
            raise SetupError("`empirical: true` needs a `target` in every example")
        draws = torch.Generator().manual_seed(self.seed)
        return [
            self._renamed(fisher_information(model, rows, empirical, draws))
            for model, rows in self._each("Fisher information")
        ]

    def labelled(self) -> Self:
        """Label each held-out row that has no target, by the models whose set it is in."""
        sets = []
        for i, rows in enumerate(self.held_out):
            if unlabelled := [row for row in rows if UNLABELLED in row.targets]:
                owners = [k for k, own in enumerate(self.own) if own == i] or range(len(self.own))
                probs = [probabilities(self._model(k), unlabelled) for k in owners]
                answers = torch.stack(probs).sum(0).argmax(1, keepdim=True)
                rows = [row for row in rows if UNLABELLED not in row.targets]
                rows += map(Row, (row.tensors for row in unlabelled), answers)
            sets.append(rows)
        return replace(self, held_out=sets)

    def _model(self, k: int) -> Any:
        return self.sources.models[k].load().to(self.device)

    def _each(self, work: str) -> Iterator[tuple[Any, Sequence[Row]]]:
        for k, own in enumerate(tqdm(self.own, work, unit="model", leave=False)):
            yield self._model(k), self.fitting[own]

    def _renamed(self, found: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: found[p] for p, name in self.sources.parameter_names.items() if p in found}


def classifier_encoder(sources: SourceModels, reads_images: bool) -> Encoder:
    first = sources.first
    if reads_images:
        return for_classifier(ImageEncoder(sources.auxiliary.image_processor()), first.labels)
    tokenizer = sources.auxiliary.tokenizer()
    limit = min(tokenizer.model_max_length, positions(first.skeleton))
    return for_classifier(TextEncoder(tokenizer, limit), first.labels)


def _encoder(sources: SourceModels) -> Encoder:
    first = sources.first
    kind = type(first.skeleton)
    has_classes = (
        len(first.labels) > 1 and first.config.problem_type != "multi_label_classification"
    )
    reads_images = "ForImageClassification" in kind.__name__
    if has_classes and (reads_images or kind.__name__.endswith("ForSequenceClassification")):
        return classifier_encoder(sources, reads_images)
    if kind is transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(first.config), None):
        return for_language_model(LanguageModel(first.skeleton, sources.auxiliary.tokenizer()))
    raise SetupError(
        "examples can be used with causal language models, and with classifiers that give a text "
        f"or an image one of several labels; {first.source} ({kind.__name__}) is neither, so use a "
        "method that needs no examples"
    )


def _encoded(encode: Encoder, examples: Sequence[Example]) -> list[Row]:
    rows = []
    for example in examples:
        try:
            rows.append(encode(*example))
        except (ValueError, OSError) as error:
            raise SetupError(f"cannot use the example {example.input!r:.60}: {error}") from error
    return rows


@torch.no_grad()
def gram_matrices(model: Any, rows: Sequence[Row]) -> dict[str, Tensor]:
    """Compute XᵀX/N for each linear layer, where X has a row for each token that it reads."""
    sums: dict[str, Tensor] = {}
    counts: Counter[str] = Counter()

    def accumulate(name: str, _: Any, inputs: tuple[Tensor]) -> None:
        tokens = inputs[0].flatten(0, -2)
        if name not in sums:
            sums[name] = tokens.new_zeros(tokens.shape[1], tokens.shape[1])
        sums[name].addmm_(tokens.T, tokens)
        counts[name] += len(tokens)

    # An output layer that is tied to the embeddings is averaged with them.
    tables = {id(each.weight) for each in model.modules() if isinstance(each, nn.Embedding)}
    hooks = [
        layer.register_forward_pre_hook(partial(accumulate, name))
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
    """Compute the mean of each example's squared gradient of log p(y|x).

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
