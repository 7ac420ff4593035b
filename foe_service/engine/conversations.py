"""What each expert has seen of each conversation, which decides what its next call costs.

A history is filed under the digest of a turn's messages, where the next turn looks for it. The
latest are kept in memory. A gateway also shares them with other processes, through its store.
"""

import json
import time
from collections import OrderedDict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol, Self

import numpy as np

from experts.core.inputs import as_messages
from experts.core.meter import Size
from experts.core.types import Input, Options
from foe_service.core.inputs import digest
from foe_service.data.conversations import prefixes_of
from frugal.caching import CacheModel, Seen

MAX_REMEMBERED = 20_000  # turns, of about a kilobyte each
LOOK_BACK = 8  # earlier turns, in case the latest went elsewhere


class Sight(NamedTuple):
    """The last turn that an expert got."""

    time: float
    length: float
    spared: int = 0  # the tokens by which it counted that turn below its bound


NEVER = Sight(-np.inf, 0)


class History(NamedTuple):
    """A conversation, up to and with one turn."""

    root: str  # the id of its first request
    first_length: float
    first_is_opening: bool
    time: float
    features: str  # a digest of its tools and format, which a cache holds before the messages
    sights: dict[str, Sight]  # by expert

    def to_json(self) -> str:
        return json.dumps(self)

    @classmethod
    def from_json(cls, text: str) -> Self:
        history = cls(*json.loads(text))
        sights = {name: Sight(*sight) for name, sight in history.sights.items()}
        return history._replace(sights=sights)


@dataclass(frozen=True, slots=True)
class Turn:
    """A request's place in its conversation."""

    size: Size
    history: History  # of the turns before it, as of now
    previous_time: float | None = None  # of the turn just before, if that is known
    previous_length: float = 0.0
    digest: str = ""

    @classmethod
    def after(cls, history: History | None, size: Size, first: History) -> Self:
        """Make the turn that directly follows a history. `first` is its own, were there none."""
        if history is None:
            return cls(size, first)
        sights = history.sights if history.features == first.features else {}
        now = history._replace(time=first.time, features=first.features, sights=sights)
        return cls(size, now, history.time)

    def seen(self, cache: CacheModel, experts: Sequence[str]) -> Seen:
        history = self.history
        times, lengths, _ = np.array([history.sights.get(name, NEVER) for name in experts]).T
        common = cache.unseen(history.first_length, history.first_is_opening).common
        return Seen(common, lengths, history.time - times)

    def seen_by_all(self, cache: CacheModel) -> Seen:
        """Return what the experts would have, had they been asked about every turn."""
        history = self.history
        common = cache.unseen(history.first_length, history.first_is_opening).common
        age_s = 0 if self.previous_time is None else history.time - self.previous_time
        return Seen(common, np.full_like(common, self.previous_length), np.full_like(common, age_s))

    def spared(self, experts: Sequence[str]) -> list[int]:
        return [self.history.sights.get(name, NEVER).spared for name in experts]

    def is_behind(self, expert: str) -> bool:
        """Return whether it is known to have missed the turn just before."""
        return self.previous_time not in (None, self.history.sights.get(expert, NEVER).time)

    def ended(self, counted: Mapping[str, int | None]) -> History:
        """Return the history with this turn. These experts got it, and counted so many tokens."""
        sights = dict(self.history.sights)
        for name, tokens in counted.items():
            spared = sights.get(name, NEVER).spared
            if tokens:
                spared = max(self.size.most_tokens - tokens, 0)
            sights[name] = Sight(self.history.time, self.size.length, spared)
        return self.history._replace(sights=sights)


def first_history(
    id: str, size: Size, options: Options | None, is_opening: bool, now: float
) -> History:
    features = digest(options.features).hex() if options and options.features else ""
    return History(id, size.length, is_opening, now, features, {})


class Shared(Protocol):
    """Histories that other processes have filed, as JSON."""

    async def find_histories(self, digests: Collection[str]) -> dict[str, str]: ...

    def file_history(self, digest: str, history: str, is_final: bool) -> None: ...


@dataclass
class Conversations:
    """Finds each chat's history, and files what its turn adds."""

    shared: Shared | None = None
    scope: str = ""  # keeps apart the routes of one store, whose experts may have the same names
    _histories: OrderedDict[str, str] = field(default_factory=OrderedDict)

    async def turn_of(
        self, item: Input, options: Options | None, key: str, id: str | None, now: float | None
    ) -> Turn:
        whole, earlier, last_reply = prefixes_of(item, self.scope + key)
        earlier, size = earlier[:LOOK_BACK], Size.of(item, options)
        known = {each: self._histories[each] for each in earlier if each in self._histories}
        if self.shared and earlier and earlier[0] not in known:
            known |= await self.shared.find_histories(earlier)
        latest = next((each for each in earlier if each in known), None)
        first = first_history(id or whole, size, options, not earlier, now or time.time())
        turn = Turn.after(History.from_json(known[latest]) if latest else None, size, first)
        if not earlier:
            return replace(turn, digest=whole)
        previous_length = size.length - Size.of(as_messages(item)[last_reply:]).length
        previous_time = turn.previous_time if latest == earlier[0] else None
        return Turn(size, turn.history, previous_time, previous_length, whole)

    def file(self, turn: Turn, counted: Mapping[str, int | None], is_final: bool) -> None:
        self._histories[turn.digest] = history = turn.ended(counted).to_json()
        if len(self._histories) > MAX_REMEMBERED:
            self._histories.popitem(last=False)
        if self.shared:
            self.shared.file_history(turn.digest, history, is_final)
