"""Timing several contenders on a machine whose speed drifts."""

import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self, TypeVar

Name = TypeVar("Name", bound=Hashable)
Contender = Callable[[Sequence], list]  # from some jobs to an answer for each

WARM_UP_JOBS = 8


@dataclass
class Timed:
    """One contender's answers and timings."""

    seconds: list[float] = field(default_factory=list)  # of each round
    answers: list = field(default_factory=list)

    @property
    def rate(self) -> float:
        return len(self.answers) / sum(self.seconds)

    def against(self, base: Self, form: str) -> list[str]:
        """Two cells: its speed as a ratio to `base`'s, and the range of that over the rounds."""
        ratios = [theirs / ours for ours, theirs in zip(self.seconds, base.seconds, strict=True)]
        spread = "" if self is base else f"{min(ratios):{form}} to {max(ratios):{form}}"
        return [f"{sum(base.seconds) / sum(self.seconds):{form}}", spread]


def in_turns(contenders: Mapping[Name, Contender], jobs: Sequence, share: int) -> dict[Name, Timed]:
    """In each round, all do the same `share` of the jobs, so a slow minute slows them all."""
    timed = {name: Timed() for name in contenders}
    for contender in contenders.values():
        contender(jobs[:WARM_UP_JOBS])
    for start in range(0, len(jobs), share):
        for name, contender in contenders.items():
            started = time.perf_counter()
            timed[name].answers += contender(jobs[start : start + share])
            timed[name].seconds.append(time.perf_counter() - started)
    return timed
