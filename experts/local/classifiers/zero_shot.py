"""Zero-shot classification through an NLI model (Yin et al., 2019), as in transformers' pipeline.

The input is the premise, and each label makes a hypothesis. So each label costs a pass.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch

from experts.core.errors import SetupError
from experts.core.inputs import as_pair, text_of
from experts.core.parsing.parser import OutputParser
from experts.core.types import Input, Output
from experts.local.batching import Prepared
from experts.local.classifiers.classifier import Classifier, TextEncoder
from experts.local.classifiers.heads import class_named, outputs, sigmoids, softmax


class ZeroShot:
    """Gives each label the probability that the input entails its hypothesis."""

    def __init__(
        self, classifier: Classifier, template: str, parser: OutputParser, max_batch_tokens: int
    ) -> None:
        classes, encoder = classifier.labels, classifier.encoder
        entailment = class_named("entail", classes)
        if entailment is None or len(classes) < 2 or not isinstance(encoder, TextEncoder):
            raise SetupError(
                "`hypothesis_template` needs an NLI model, with `entailment` among the classes "
                f"under `id2label` in its config.json; this one has {', '.join(classes[:6])}"
            )
        # Without the name, the pipeline's guess. It is right for `not_entailment`.
        contradiction = class_named("contradict", classes)
        guess = -1 if entailment == 0 else 0
        self._for, self._against = entailment, guess if contradiction is None else contradiction
        self._encoder = replace(encoder, truncation="only_first")  # a hypothesis stays whole
        self._classifier = classifier
        self._labels, self._names = parser.labels, parser.labels.spellings
        self._has_one_answer = parser.task.answer == "label"
        self._hypotheses = [template.replace("{}", name) for name in self._names]
        self.max_batch_tokens = max_batch_tokens
        tokenizer = encoder.tokenizer
        tokens, longest = max((len(tokenizer.tokenize(h)), h) for h in self._hypotheses)
        if tokens + tokenizer.num_special_tokens_to_add(pair=True) >= encoder.limit:
            raise SetupError(
                f"the hypothesis {longest!r} leaves no room for an input in {encoder.limit} "
                "tokens; shorten `hypothesis_template`, or raise `max_input_tokens`"
            )

    def prepare(self, inputs: Sequence[Input]) -> list[Prepared]:
        prepared = []
        for item in inputs:
            pairs = self._encoder.prepare([_pair(item, each) for each in self._hypotheses])
            prepared.append(Prepared(pairs, len(pairs) * max(pair.tokens for pair in pairs)))
        return prepared

    def __call__(self, inputs: Sequence[list[Prepared]]) -> list[Output]:
        pairs = [pair.data for own in inputs for pair in own]
        # With many labels, even one input is more than a batch.
        size = max(1, self.max_batch_tokens // max(pair.tokens for own in inputs for pair in own))
        parts = [self._classifier.read(pairs[i : i + size]) for i in range(0, len(pairs), size)]
        logits = torch.cat([part for part, _ in parts]).unflatten(0, (len(inputs), -1))
        cuts = torch.tensor([cut for _, part in parts for cut in part]).view(len(inputs), -1)
        if self._has_one_answer:
            rows = softmax(self._names, logits[..., self._for])
        else:
            odds = logits[..., self._for] - logits[..., self._against]
            rows = sigmoids(self._names, self._labels, odds)
        return outputs(rows, cuts.any(1).tolist())


def _pair(item: Input, hypothesis: str) -> Input:
    if (premise := text_of(item)) is None:
        raise ValueError("this model needs text or chat messages")
    return as_pair(premise, hypothesis)
