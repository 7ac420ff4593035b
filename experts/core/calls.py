"""What may be asked: an expert, which of its samples, and under which cap on its tokens.

An expert may be asked several times about one input. Each time has a name in records and replies:
`large`, `large#2`, `large#3`. In arrays, each of those has a *column*, and each of its token caps a
*level*. Level 0 leaves the expert's own cap alone, and each further level is tighter.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, Self

from experts.core.types import Options

_LATER_SAMPLE = re.compile(r"(.+)#([2-9]|[1-9][0-9]{1,8})")


class Call(NamedTuple):
    """One way to ask an expert."""

    expert: str
    sample: int = 1
    token_cap: int | None = None  # if it is lower than the expert's own

    @classmethod
    def named(cls, name: str) -> Self:
        """Read a name by its form alone. Only a config can tell that `gpt#4` is an expert."""
        later = _LATER_SAMPLE.fullmatch(name)
        return cls(later[1], int(later[2])) if later else cls(name)

    @property
    def name(self) -> str:
        return self.expert if self.sample == 1 else f"{self.expert}#{self.sample}"

    def options(self, asked: Options | None) -> Options | None:
        """Return what to send the expert, given what the caller asked for."""
        if self.token_cap:
            asked = asked or Options()
            asked = replace(asked, max_output_tokens=asked.cap(self.token_cap))
        if asked and self.sample > 1 and "seed" in asked.sampling:  # or all would be the same
            seed = asked.sampling["seed"] + self.sample - 1
            asked = replace(asked, sampling=asked.sampling | {"seed": seed})
        return asked


def samples_of(expert: str, count: int) -> list[Call]:
    return [Call(expert, sample) for sample in range(1, count + 1)]


class CallTable:
    """All the calls that a route may make, by column and level."""

    def __init__(
        self,
        calls: Sequence[Call],
        token_caps: Mapping[str, Sequence[int]],
        reads: Mapping[str, Sequence[str]],
    ) -> None:
        self.reads = {expert: drafts for expert, drafts in reads.items() if drafts}
        self._levels = [
            [call, *(call._replace(token_cap=cap) for cap in token_caps.get(call.expert, ()))]
            for call in calls
        ]
        self.names = [call.name for call in calls]
        self._columns = {name: column for column, name in enumerate(self.names)}

    def __iter__(self) -> Iterator[Call]:
        """Give each column's call at level 0."""
        return (levels[0] for levels in self._levels)

    def at(self, column: int, level: int = 0) -> Call:
        return self._levels[column][level]

    def column(self, call: Call) -> int:
        return self._columns[call.name]

    def readers_of(self, call: Call) -> list[int]:
        """Return the columns that need this call's output, however indirectly."""
        direct = (each for each in self if call.name in self.reads.get(each.expert, ()))
        return [k for each in direct for k in (self.column(each), *self.readers_of(each))]

    def level(self, call: Call) -> int:
        return self._levels[self.column(call)].index(call)
