"""The prompts that set the routers, as tokens."""

import random
from typing import Any, NamedTuple

from experts.core.errors import SetupError
from experts.core.types import Input
from experts.local.classifiers.classifier import TextEncoder
from experts.local.language_model import LanguageModel, Tokens
from experts.local.loading import positions
from experts.merging.job import Job
from experts.merging.recipe import Example

MAX_TOKENS = 512  # of one prompt, since the states of all tokens are in memory together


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
