"""How the policy calls the experts: in what order, how many times, and under which token caps."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import numpy as np

from foe_service.bundle.bundle import Bundle
from foe_service.config.loader import STUDENT
from foe_service.evaluation.runs import Asked, EvaluationRun
from foe_service.evaluation.scores import MIN_TO_COMPARE, Estimate
from fuser.arrays import Bools, Floats, Ints
from fuser.input_measures import GRAMS

MAX_PATHS, MAX_PATH_LENGTH, PATHS_COVER = 8, 6, 0.6


@dataclass(frozen=True)
class SampleUse:
    """An expert that may be asked several times."""

    expert: str
    samples: int
    once: float  # the share of requests that ask it once
    again: float  # and more than once
    most: int  # the most times that a request asked it


@dataclass(frozen=True)
class CapUse:
    """The calls to one expert under one lowered cap."""

    expert: str
    token_cap: int
    share: float  # of requests
    cut: float  # the share of these calls that it cut off
    saving: float  # on these calls, for each request of all; what is asked instead is not counted
    lost_quality: float | None  # what the replies that it cut off would have had, if enough to tell


@dataclass(frozen=True)
class Capping:
    """What the policy does with the caps that it may lower."""

    lowered: float  # the share of requests with a lowered cap
    cut: float  # and with a call that one cut off
    uses: list[CapUse]


@dataclass(frozen=True)
class StudentUse:
    """How much the policy leaves to the student."""

    alone: float  # the share of requests that only it is asked about
    quality: Estimate | None  # on those, if they are enough to tell
    strange: float  # the share that is unlike its training, or that it cannot read
    could_use_encoder: bool  # it reads texts, and none has been tried
    uses_encoder: bool


def student_use(run: EvaluationRun) -> StudentUse | None:
    student, summary = run.bundle.student, run.bundle.training["student"]
    if not (student and summary and STUDENT in run.evaluation.experts):
        return None
    served, alone = (
        made[:, -1] & (made.sum(1) == 1) for made in (run.usage.made, run.answers.made)
    )
    is_enough = alone.sum() >= MIN_TO_COMPARE
    return StudentUse(
        alone=float(served.mean()),
        quality=Estimate.of_quality(run.answers.quality[alone]) if is_enough else None,
        strange=float(1 - run.rows.examples.asked[:, -1].mean()),
        could_use_encoder=student.form == GRAMS and summary["encoder_gain"] is None,
        uses_encoder=bool(student.probes.size),
    )


def spend_by_expert(run: EvaluationRun, ranked: list[str]) -> dict[str, float]:
    """Share out the mean cost of a request. Second tries and caches go with the calls' charges."""
    usage = run.usage
    charges = usage.rows.charged(np.arange(len(usage.rows)), usage.levels) * usage.made
    listed = charges.sum(1, keepdims=True)
    spend = (charges * usage.cost[:, None] / np.where(listed > 0, listed, 1)).mean(0)
    return {name: float(spend[columns_of(run, name)].sum()) for name in ranked}


def columns_of(run: EvaluationRun, *experts: str) -> Bools:
    return np.array([sample.expert in experts for sample in run.bundle.calls])


def sample_uses(run: EvaluationRun, ranked: list[str]) -> list[SampleUse]:
    uses = []
    for name in ranked:
        own = columns_of(run, name)
        samples = int(own.sum())
        if samples > 1:
            times = run.usage.made[:, own].sum(1)
            once = float(np.mean(times == 1))
            again = float(np.mean(times > 1))
            uses.append(SampleUse(name, samples, once, again, int(times.max())))
    return uses


def capping(run: EvaluationRun, alone: Floats, ranked: list[str]) -> Capping | None:
    """Describe the use of token caps, or return None if no cap may be lowered."""
    caps = {expert.name: expert.token_caps for expert in run.bundle.experts}
    if not any(caps.values()):
        return None
    rows, levels = run.usage.rows, run.usage.levels * run.usage.made
    every = np.arange(len(rows))
    cut = rows.examples.cut(every, levels)
    saving = rows.charge - rows.charged(every, levels)
    uses = []
    for name in ranked:
        for level, cap in enumerate(caps[name], 1):
            calls = (levels == level) & columns_of(run, name)
            if calls.any():
                lost = alone[(calls & cut)[: len(alone)]]
                quality = float(lost.mean()) if len(lost) >= MIN_TO_COMPARE else None
                share = float(calls.any(1).mean())
                saved = float(saving[calls].sum() / len(every))
                uses.append(CapUse(name, cap, share, float(cut[calls].mean()), saved, quality))
    return Capping(float(levels.any(1).mean()), float(cut.any(1).mean()), uses)


class Leg(NamedTuple):
    """Calls in a row to one expert, under one cap."""

    expert: str
    token_cap: int | None = None
    times: int = 1


Legs = tuple[Leg, ...] | None  # None for everyone at once


@dataclass(frozen=True)
class QueryPath:
    """A sequence of calls that many requests made."""

    legs: Legs
    goes_on: bool  # others are asked after these
    share: float
    cost: float
    quality: float | None  # only on fresh rows, since the planner that serves has seen the others

    @property
    def sole_expert(self) -> str | None:
        """The expert, if this path is one plain call."""
        first = self.legs[0].expert if self.legs and not self.goes_on else None
        return first if first and self.legs == (Leg(first),) else None


def commonest_paths(run: EvaluationRun) -> list[QueryPath]:
    usage = run.usage
    paths = [_legs(run.bundle, *row) for row in zip(usage.paths, usage.levels, strict=True)]
    taken: dict[tuple[Legs, bool], list[int]] = defaultdict(list)
    for row, opening in enumerate(_openings(paths)):
        taken[opening].append(row)
    commonest = sorted(taken.items(), key=lambda pair: -len(pair[1]))[:MAX_PATHS]
    return [
        QueryPath(
            legs=legs,
            goes_on=goes_on,
            share=len(rows) / len(paths),
            cost=float(usage.cost[rows].mean()),
            quality=float(run.answers.quality[rows].mean()) if run.is_fresh else None,
        )
        for (legs, goes_on), rows in commonest
    ]


def _legs(bundle: Bundle, path: Asked, levels: Ints) -> Legs:
    if path is None:
        return None
    calls = []
    for place, column in enumerate(path):
        expert = bundle.experts[bundle.names.index(bundle.calls.at(column).expert)]
        # A call that was cut off is made again only without the cap.
        level = 0 if column in path[:place] else levels[column]
        calls.append((expert.name, expert.token_caps[level - 1] if level else None))
    return tuple(Leg(*call, len(list(run))) for call, run in groupby(calls))


def _openings(paths: list[Legs]) -> list[tuple[Legs, bool]]:
    """Shorten the paths until the commonest few cover most rows, since long ones all differ."""
    for depth in range(MAX_PATH_LENGTH, 0, -1):
        cut = [(path and path[:depth], len(path or ()) > depth) for path in paths]
        if sum(rows for _, rows in Counter(cut).most_common(MAX_PATHS)) >= PATHS_COVER * len(cut):
            break
    return cut
