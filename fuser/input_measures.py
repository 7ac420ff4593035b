"""Measuring requests for the input encoder: long, sparse rows of numbers, in one of several forms.

Bundles store a form's name, so what it measures must not change:

- `grams`: the grams of a `Vocabulary`, of the question and of its context apart.
- `sentences`: a sentence encoder's vectors for the same two.
- `words`: their hashed words and word pairs. Only bundles of format 2 have it.
- `text`: hashed words of the start of a whole chat. Only bundles of format 1 have it.
- `image`: a grey thumbnail.
- `N numbers`: the numbers themselves.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from math import log1p
from typing import Any, Self
from zlib import crc32

import numpy as np

from experts.core.inputs import image_of, is_image, media_in, messages_for, text_of
from experts.core.types import Input, Options
from fuser.arrays import Floats, Ints
from fuser.vocabulary import MAX_GRAMS, Vector, Vocabulary, ends_of, grams_in

SYSTEM_ROLES = ("system", "developer")

GRAMS, WORDS, SENTENCES, TEXT, IMAGE = "grams", "words", "sentences", "text", "image"
BUCKETS = 2**14
MAX_CHARACTERS = 4000
CONTEXT_WEIGHT = 0.5  # beside the question's 1, however long either is
THUMBNAIL = (8, 8)
# What a sentence encoder makes of these shows a change in its weights, tokenizer or pooling.
PROBES = ("Which river is the longest?", "Ünïcode, 42 and CAPITALS. " * 150)
PROBE_DISTANCE = 2e-3  # processors round differently, by far less
NO_PROBES: Floats = np.zeros((0, 0))
_TOKEN = re.compile(r"\w+|[^\w\s]")

Query = tuple[Input | None, Options | None]  # a request, as far as it can be read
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

    @cached_property
    def grams(self) -> tuple[Ints, Ints]:
        """Of its question, and of its context."""
        return grams_in(_ends(self.question)), grams_in(_ends(self.context))

    @property
    def turns(self) -> int:
        return sum(message["role"] not in SYSTEM_ROLES for message in self.messages)


@dataclass(frozen=True)
class ChatVocabulary:
    """The grams of some chats' questions, and those of their contexts."""

    question: Vocabulary
    context: Vocabulary

    @classmethod
    def fit(cls, chats: Sequence[Chat], most: int = MAX_GRAMS) -> Self:
        questions, contexts = zip(*(chat.grams for chat in chats), strict=True)
        return cls(Vocabulary.fit(questions, most), Vocabulary.fit(contexts, most // 2))

    def __len__(self) -> int:
        return len(self.question) + len(self.context)

    def vector(self, chat: Chat) -> Vector:
        question, context = chat.grams
        own = self.question.vector(question)
        if not len(context):
            return own
        positions, values = self.context.vector(context)
        return joined(own, len(self.question), Vector(positions, CONTEXT_WEIGHT * values))

    def familiarity(self, chat: Chat, is_fitted: bool = False) -> tuple[float, float]:
        """Return how much of its question is known, and how much of its context, from 0 to 1."""
        question, context = chat.grams
        values = self.question.vector(question, is_fitted).values
        if not len(self.context):  # training had no chats, and a system message changes no label
            return float(values @ values), float(chat.turns <= 1)
        return float(values @ values), self.context.known_share(context, is_fitted)


def joined(first: Vector, width: int, second: Vector) -> Vector:
    """Put one vector after another, which is this wide."""
    positions = np.concatenate([first.positions, width + second.positions])
    return Vector(positions, np.concatenate([first.values, second.values]))


def dense(values: Floats) -> Vector:
    return Vector(np.arange(len(values)), values)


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
    return GRAMS if text_of(item) is not None else f"{len(item)} numbers"


def measure(
    form: str,
    traits: Sequence[str],
    queries: Sequence[Query],
    vocabulary: ChatVocabulary | None = None,
    embed: Embed | None = None,
) -> dict[int, Vector]:
    """Measure the queries that have this form, keyed by their place. Traits come first in a row."""
    wanted = GRAMS if form in (WORDS, SENTENCES, TEXT) else form
    items = {i: item for i, (item, _) in enumerate(queries) if item and form_of(item) == wanted}
    if form not in (GRAMS, WORDS, SENTENCES):
        whole = {i: _whole(item) for i, item in items.items()}
        return {i: row for i, row in whole.items() if row is not None}
    chats = [Chat.of(item, queries[i][1]) for i, item in items.items()]
    if form == SENTENCES:
        rows = sentence_vectors(chats, embed)
    else:
        rows = list(map(_words if vocabulary is None else vocabulary.vector, chats))
    return {
        i: joined(dense(np.array([TRAITS[name](chat) for name in traits], float)), len(traits), row)
        for i, chat, row in zip(items, chats, rows, strict=True)
    }


def _whole(item: Input) -> Vector | None:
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
    return dense(values)


def _words(chat: Chat) -> Vector:
    own = _hashed(_ends(chat.question), len(chat.question))
    if not chat.context:
        return own
    positions, values = _hashed(_ends(chat.context), len(chat.context))
    return joined(own, BUCKETS, Vector(positions, CONTEXT_WEIGHT * values))


def _hashed(text: str, length: int) -> Vector:
    words = _TOKEN.findall(text.casefold())
    grams = [*words, *map(" ".join, pairwise(words)), f"length {length.bit_length()}"]
    buckets = sorted({crc32(gram.encode(errors="replace")) % BUCKETS for gram in grams})
    return Vector(np.array(buckets), np.full(len(buckets), len(buckets) ** -0.5))


def remembering(embed: Embed | None) -> Embed | None:
    """Return a sentence encoder that works on each text only once."""
    known: dict[str, Floats] = {}

    def vectors_of(texts: Sequence[str]) -> Floats:
        if embed and (new := [text for text in texts if text not in known]):
            known.update(zip(new, embed(new), strict=True))
        return np.stack([known[text] for text in texts])

    return embed and vectors_of


def is_same_model(probes: Floats, embed: Embed) -> bool:
    """Return whether a sentence encoder gives these vectors for the `PROBES`."""
    vectors = embed(PROBES)
    return vectors.shape == probes.shape and bool(np.linalg.norm(vectors - probes) < PROBE_DISTANCE)


def sentence_vectors(chats: Sequence[Chat], embed: Embed | None) -> list[Vector]:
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
    return list(map(dense, rows))


def _ends(text: str) -> str:
    return ends_of(text, MAX_CHARACTERS)
