"""What a bundle makes of a request before anyone is asked: features, and the student's guess."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

from experts.core.errors import Failure, Fault
from experts.core.expert import Expert, Outcome, Ticket
from experts.core.types import Input, Options
from foe_service.engine.request import NOTHING
from fuser.arrays import Floats
from fuser.input_encoder import InputEncoder
from fuser.input_measures import Embed
from fuser.student import Guess, Student

if TYPE_CHECKING:
    from experts.local.sentences import SentenceEncoder

REMEMBERED = 1024  # texts, which is more than there are requests in flight


class Read(NamedTuple):
    """One request, as the bundle reads it."""

    features: Floats = NOTHING
    guess: Guess | None = None


@dataclass
class Reader(Expert):
    """Reads requests. As an expert it is the student, and is asked and audited like any other."""

    input_encoder: InputEncoder
    student: Student | None
    encoder: "SentenceEncoder | None"

    def __post_init__(self) -> None:
        self._embed: Embed | None = None
        if self.encoder:
            vectors_of = lru_cache(REMEMBERED)(self.encoder)
            self._embed = lambda texts: vectors_of(tuple(texts))

    async def read(self, item: Input | None, options: Options | None) -> Read:
        """A sentence encoder runs off the event loop."""
        if not (self.student or self.input_encoder.centre.size):
            return Read()
        if self.encoder is None:
            return self._read(item, options)
        return await asyncio.wrap_future(self.encoder.thread.submit(self._read, item, options))

    async def ask(
        self, inputs: Sequence[Input], options: Options | None = None, ticket: Ticket | None = None
    ) -> list[Outcome]:
        guesses = [(await self.read(item, options)).guess for item in inputs]
        unread = Failure(Fault.INPUT, "the student cannot read this input", billed=False)
        return [guess.output if guess else unread for guess in guesses]

    def _read(self, item: Input | None, options: Options | None) -> Read:
        queries = [(item, options)]
        (features,) = self.input_encoder(queries, self._embed)
        return Read(features, self.student(queries, self._embed)[0] if self.student else None)
