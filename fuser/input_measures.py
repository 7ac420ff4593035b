"""Measuring requests for the input encoder: long, sparse rows of numbers, in one of several forms.

Bundles store a form's name, so what it measures must not change:

- `words`: hashed words and word pairs, of the question and of its context apart.
- `sentences`: a sentence encoder's vectors for the same two.
- `text`: hashed words of the start of a whole chat. Only bundles of format 1 have it.
- `image`: a grey thumbnail.
- `N numbers`: the numbers themselves.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import log1p
from typing import Any, Self
from zlib import crc32

import numpy as np

from experts.core.inputs import image_of, is_image, media_in, messages_for, text_of
from experts.core.types import Input, Options
from fuser.arrays import Floats, Ints

SYSTEM_ROLES = ("system", "developer")

WORDS, SENTENCES, TEXT, IMAGE = "words", "sentences", "text", "image"
BUCKETS = 2**14
MAX_CHARACTERS = 4000
CONTEXT_WEIGHT = 0.5  # beside the question's 1, however long either is
THUMBNAIL = (8, 8)
_TOKEN = re.compile(r"\w+|[^\w\s]")

Query = tuple[Input | None, Options | None]  # a request, as far as it can be read
Sparse = tuple[Ints, Floats]  # positions, and the values there
Embed = Callable[[Sequence[str]], Floats]  # gives [texts, width], each row of unit length


@dataclass(frozen=True)
class Chat:
    """A chat split into its question and context. A plain text is one user message."""

    messages: list[Any]
    features: dict[str, Any]  # tools and a response format, as in `Options`
    question: str  # the last user message
    context: str  # all other messages

    @classmethod
    def of(cls, item: Input, options: Options | None) -> Self:
        messages = messages_for(None, item)
        asking = [i for i, message in enumerate(messages) if message["role"] == "user"]
        last = asking[-1] if asking else len(messages) - 1
        question = text_of([messages[last]]) or ""
        context = text_of(messages[:last] + messages[last + 1 :]) or ""
        features = options.features if options else {}
        return cls(messages, features, question, context)

    @property
    def turns(self) -> int:
        return sum(message["role"] not in SYSTEM_ROLES for message in self.messages)


# Bundles store these names, so what each measures must not change.
TRAITS: dict[str, Callable[[Chat], float]] = {
    "length": lambda chat: log1p(len(chat.question)),
    "context length": lambda chat: log1p(len(chat.context)),
    "turns": lambda chat: log1p(chat.turns),
    "system message": lambda chat: chat.turns < len(chat.messages),
    "images": lambda chat: any(map(media_in, chat.messages)),
    "tools": lambda chat: "tools" in chat.features,
    "response format": lambda chat: "response_format" in chat.features,
}


def form_of(item: Input) -> str:
    if is_image(item):
        return IMAGE
    return WORDS if text_of(item) is not None else f"{len(item)} numbers"


def measure(
    form: str, traits: Sequence[str], queries: Sequence[Query], embed: Embed | None = None
) -> dict[int, Sparse]:
    """Measure the queries that have this form, keyed by their place. Traits come first in a row."""
    wanted = WORDS if form in (SENTENCES, TEXT) else form
    items = {i: item for i, (item, _) in enumerate(queries) if item and form_of(item) == wanted}
    if form not in (WORDS, SENTENCES):
        whole = {i: _whole(item) for i, item in items.items()}
        return {i: row for i, row in whole.items() if row is not None}
    chats = [Chat.of(item, queries[i][1]) for i, item in items.items()]
    rows = map(_words, chats) if form == WORDS else _sentences(chats, embed)
    return {
        i: (
            np.concatenate([np.arange(len(traits)), positions + len(traits)]),
            np.concatenate([[TRAITS[name](chat) for name in traits], values]),
        )
        for i, chat, (positions, values) in zip(items, chats, rows, strict=True)
    }


def _whole(item: Input) -> Sparse | None:
    """Measure an input in the form `text`, `image` or `N numbers`; None if it is unreadable."""
    text = text_of(item)
    if text is not None:
        return _hashed(text[:MAX_CHARACTERS], len(text))
    if is_image(item):
        try:
            values = np.asarray(image_of(item).convert("L").resize(THUMBNAIL), float).ravel()
        except Exception:  # the experts will say what is wrong with it
            return None
    else:
        values = np.array(item, float)
    return np.arange(len(values)), values


def _words(chat: Chat) -> Sparse:
    positions, values = _hashed(_ends(chat.question), len(chat.question))
    if not chat.context:
        return positions, values
    more, weights = _hashed(_ends(chat.context), len(chat.context))
    return np.append(positions, BUCKETS + more), np.append(values, CONTEXT_WEIGHT * weights)


def _hashed(text: str, length: int) -> Sparse:
    words = _TOKEN.findall(text.casefold())
    grams = [*words, *map(" ".join, pairwise(words)), f"length {length.bit_length()}"]
    buckets = sorted({crc32(gram.encode(errors="replace")) % BUCKETS for gram in grams})
    return np.array(buckets), np.full(len(buckets), len(buckets) ** -0.5)


def _sentences(chats: Sequence[Chat], embed: Embed | None) -> list[Sparse]:
    if not chats:
        return []
    if embed is None:
        raise ValueError("these features need the sentence encoder that they were fitted with")
    contexts = [chat.context for chat in chats if chat.context]
    vectors = embed([_ends(text) for text in [chat.question for chat in chats] + contexts])
    around = iter(CONTEXT_WEIGHT * vectors[len(chats) :])
    rows = [
        np.concatenate([vector, next(around)]) if chat.context else vector
        for chat, vector in zip(chats, vectors, strict=False)
    ]
    return [(np.arange(len(row)), row) for row in rows]


def _ends(text: str) -> str:
    """Keep both ends of a long text, since the question may come before its material or after."""
    half = MAX_CHARACTERS // 2
    return text if len(text) <= MAX_CHARACTERS else f"{text[:half]}\n{text[-half:]}"
