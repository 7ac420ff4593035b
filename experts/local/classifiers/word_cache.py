"""Tokenising word by word, with each word's tokens remembered.

BERT's tokenizer takes longer over a text than a GPU takes to read it. It never looks across a
space, so a text's tokens are those of its words, and most words have been met before.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, Self

from tokenizers import models, normalizers, pre_tokenizers

MAX_CHARACTERS = 500_000  # of the remembered words: about 60,000 of them, in 15 MB
MAX_TEXT = 20_000  # characters; a longer text is mostly cut off, and would only flush the cache


@dataclass
class WordCache:
    """Gives a single text the ids that its tokenizer would."""

    backend: Any
    opening: list[int]  # the special tokens, such as [CLS]
    closing: list[int]
    _known: dict[str, list[int]] = field(default_factory=dict, repr=False)
    _characters: int = 0

    @classmethod
    def of(cls, backend: Any) -> Self | None:
        """Return None for a tokenizer that may give a word other tokens within a text."""
        added = (token.content for token in backend.get_added_tokens_decoder().values())
        if not (
            isinstance(backend.model, models.WordPiece)
            and isinstance(backend.normalizer, normalizers.BertNormalizer)
            and isinstance(backend.pre_tokenizer, pre_tokenizers.BertPreTokenizer)
            and all(token.isascii() and token.split() == [token] for token in added)
        ):
            return None
        backend.no_padding()
        backend.no_truncation()
        letter = backend.encode("a")
        if any(letter.type_ids):
            return None
        place = letter.sequence_ids.index(0)
        return cls(backend, letter.ids[:place], letter.ids[place + 1 :])

    def takes(self, texts: Sequence[Any]) -> bool:
        """Return whether none is a pair, or very long."""
        return all(isinstance(text, str) and len(text) <= MAX_TEXT for text in texts)

    def encode(self, texts: Sequence[str], limit: int, side: str) -> list[list[int]]:
        """Return each text's ids. One with more than `limit` loses its `left` or `right` side."""
        split = [text.split(" ") for text in texts]
        self._learn(set(chain.from_iterable(split)))
        room = max(limit - len(self.opening) - len(self.closing), 0)
        rows = []
        for words in split:
            ids = list(chain.from_iterable(map(self._known.__getitem__, words)))
            if len(ids) > room:
                ids = ids[len(ids) - room :] if side == "left" else ids[:room]
            rows.append(self.opening + ids + self.closing)
        if self._characters > MAX_CHARACTERS:
            self._known, self._characters = {}, 0
        return rows

    def _learn(self, words: set[str]) -> None:
        if new := list(words.difference(self._known)):
            self.backend.no_padding()
            self.backend.no_truncation()
            encodings = self.backend.encode_batch_fast(new, add_special_tokens=False)
            self._known.update(zip(new, (each.ids for each in encodings), strict=True))
            self._characters += sum(map(len, new))
