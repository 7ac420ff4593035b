"""A lineup lends a model the head and the tokens that it lacks. Some methods cannot use those."""

import json

from experts.core.errors import SetupError
from experts.merging.companions import tokenizer_of
from experts.merging.sources import Lineup
from experts.merging.vocabulary import plainly_same


def require_own_heads(lineup: Lineup, method: str) -> None:
    for model in lineup.models:
        if len(model.folders) > 1:  # an adapter, which may bring a head to its base
            continue
        saved = json.loads((model.folders[0] / "config.json").read_bytes()).get("architectures")
        if saved != model.config.architectures:
            raise SetupError(
                f"{model.source} is no classifier, and {method} cannot put it among classifiers; "
                "fine-tune it with a head, or leave it out"
            )


def require_same_tokens(lineup: Lineup, method: str) -> None:
    if plainly_same(lineup.companions.donors) or not tokenizer_of(lineup.models):
        return
    tokens = lineup.companions.tokenizer().get_vocab()
    for model in lineup.models:
        if (own := tokenizer_of([model])) and (odd := own.get_vocab().items() ^ tokens.items()):
            raise SetupError(
                f"{method} needs one vocabulary, and that of {model.source} differs at the token "
                f"{min(odd)[0]!r}; merge only models that share a tokenizer"
            )
