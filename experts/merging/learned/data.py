"""The models of a merge together with its examples, and the statistics of the two."""

import json
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import torch
import transformers
from torch import Tensor
from tqdm import tqdm

from experts.core.errors import SetupError
from experts.local.classifiers.classifier import ImageEncoder, TextEncoder
from experts.local.classifiers.fast_bert import take_shortcuts
from experts.local.devices import choose_device
from experts.local.language_model import LanguageModel
from experts.local.loading import positions
from experts.merging.job import Job
from experts.merging.learned import batches, statistics
from experts.merging.learned.batches import UNLABELLED, Encoder, Row
from experts.merging.recipe import Example
from experts.merging.sources import Lineup, Rule


@dataclass(frozen=True)
class Study:
    """A set is the rows of one file of examples. Models that were given one file share its set."""

    lineup: Lineup
    fitting: Sequence[Sequence[Row]]  # of each set
    held_out: Sequence[Sequence[Row]]
    own: Sequence[int]  # each model's set
    seed: int
    device: torch.device

    @classmethod
    def of(cls, job: Job, held_out: int = 0) -> Self:
        """`held_out` rows come evenly from the sets, and are at most half of any."""
        job.lineup.require_one_head()
        encode, seed = _encoder(job.lineup), job.value("seed")
        given = [*job.examples, job.shared_examples]
        sets = [each for i, each in enumerate(given) if each and each not in given[:i]]
        shuffled = [random.Random(seed).sample(each, len(each)) for each in sets]
        apart = [each[: min(-(-held_out // len(sets)), len(each) // 2)] for each in shuffled]
        # An input may be in two files, or twice in one.
        taken = {json.dumps(example.input) for each in apart for example in each}
        rest = [[e for e in each if json.dumps(e.input) not in taken] for each in shuffled]
        if held_out and not all([*apart, *rest]):
            raise SetupError("a file has too few different examples to hold some out; add more")
        return cls(
            job.lineup,
            fitting=[_encoded(encode, each[: job.value("max_examples")]) for each in rest],
            held_out=[_encoded(encode, each) for each in apart],
            own=[sets.index(each) for each in job.examples],
            seed=seed,
            device=choose_device("auto"),
        )

    def load(self, merge: Rule | Mapping[str, Tensor]) -> Any:
        return self.lineup.load(merge).to(self.device).requires_grad_(False)

    def score(self, merge: Rule | Mapping[str, Tensor], sets: Sequence[Sequence[Row]]) -> float:
        model = self.load(merge)
        if self.lineup.lead.labels:
            take_shortcuts(model)
        return batches.score(model, sets)

    @cached_property
    def grams(self) -> list[dict[str, Tensor]]:
        """For each model, by the name of the layer's weight in the lineup."""
        found = (statistics.grams(model, rows) for model, rows in self._each("Gram matrices"))
        return [self._renamed({f"{n}.weight": g for n, g in each.items()}) for each in found]

    def fisher_information(self, empirical: bool) -> list[dict[str, Tensor]]:
        if empirical and any(
            UNLABELLED in row.targets for k in self.own for row in self.fitting[k]
        ):
            raise SetupError("`empirical: true` needs a `target` in every example")
        draws = torch.Generator().manual_seed(self.seed)
        return [
            self._renamed(statistics.fisher_information(model, rows, empirical, draws))
            for model, rows in self._each("Fisher information")
        ]

    def labelled(self) -> Self:
        """A held-out row with no target takes the answer of the models whose set it is in."""
        sets = []
        for i, rows in enumerate(self.held_out):
            if unlabelled := [row for row in rows if UNLABELLED in row.targets]:
                owners = [k for k, own in enumerate(self.own) if own == i] or range(len(self.own))
                probs = [batches.probabilities(self._model(k), unlabelled) for k in owners]
                answers = torch.stack(probs).sum(0).argmax(1, keepdim=True)
                rows = [row for row in rows if UNLABELLED not in row.targets]
                rows += map(Row, (row.tensors for row in unlabelled), answers)
            sets.append(rows)
        return replace(self, held_out=sets)

    def _model(self, k: int) -> Any:
        return self.lineup.models[k].load().to(self.device)

    def _each(self, work: str) -> Iterator[tuple[Any, Sequence[Row]]]:
        for k, own in enumerate(tqdm(self.own, work, unit="model", leave=False)):
            yield self._model(k), self.fitting[own]

    def _renamed(self, found: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: found[p] for p, name in self.lineup.parameter_names.items() if p in found}


def _encoder(lineup: Lineup) -> Encoder:
    lead, companions = lineup.lead, lineup.companions
    kind = type(lead.skeleton)
    has_classes = len(lead.labels) > 1 and lead.config.problem_type != "multi_label_classification"
    if has_classes and "ForImageClassification" in kind.__name__:
        return batches.for_classifier(ImageEncoder(companions.image_processor()), lead.labels)
    if has_classes and kind.__name__.endswith("ForSequenceClassification"):
        tokenizer = companions.tokenizer()
        limit = min(tokenizer.model_max_length, positions(lead.skeleton))
        return batches.for_classifier(TextEncoder(tokenizer, limit), lead.labels)
    if kind is transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(lead.config), None):
        return batches.for_language_model(LanguageModel(lead.skeleton, companions.tokenizer()))
    raise SetupError(
        "examples can be used with causal language models, and with classifiers that give a text "
        f"or an image one of several labels; {lead.source} ({kind.__name__}) is neither, so use a "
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
