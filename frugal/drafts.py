"""Planning with readers: experts that can be asked only after those whose drafts they read.

A reader's edge leaves only the sets that hold its drafts. So a path pays for all of them or for
none, and a draft that is worth nothing alone is bought for its reader's sake.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from frugal.graph import Graph
from frugal.limits import Limits
from fuser.arrays import Bools, Floats, Ints, pick
from fuser.roster import Roster


@dataclass(frozen=True)
class Pending:
    """The drafts that each row's readers still wait for."""

    drafts: Bools  # [rows, readers, drafts], however indirectly

    @classmethod
    def of(cls, roster: Roster, seen: Bools) -> Self:
        return cls(roster.needs & ~seen[:, None])

    @property
    def ready(self) -> Bools:
        """[rows, experts]: who waits for nobody."""
        return ~np.logical_or.reduce(self.drafts, axis=2)

    def possible(self, experts: Bools) -> Bools:
        """Leave out each reader that waits for someone who is not among these."""
        return experts & ~(self.drafts & ~experts[:, None]).any(2)

    def affordable(self, limits: Limits) -> Bools:
        """Return who can be paid for, together with all that they wait for."""
        experts = self.possible(limits.affordable)
        if limits.money_left is None:
            return experts
        reserve = np.where(experts, limits.reserve, 0)
        whole = reserve + (self.drafts * reserve[:, None]).sum(2)
        return experts & (self.ready | (whole <= limits.money_left[:, None]))

    def narrowed(self, limits: Limits) -> Limits:
        """Drop the readers that have lost a draft, and count the others' time from now."""
        limits = replace(limits, unasked=self.possible(limits.unasked), ready=self.ready)
        if (own := limits.latency_ms) is None:
            return limits
        done_ms = own
        for _ in range(self.drafts.sum(2).max()):
            done_ms = own + (self.drafts * done_ms[:, None]).max(2)
        return replace(limits, latency_ms=done_ms)

    def after_ms(self, path: Bools, latency_ms: Floats) -> Floats:
        """[rows, experts]: how long the path's readers take once each has answered."""
        waits = (latency_ms[:, :, None] - latency_ms[:, None]) * self.drafts * path[:, :, None]
        return waits.max(1)

    def closed(self, graph: Graph) -> Graph:
        """Take the edge to the sink from each set that has a reader and not all its drafts."""
        rows = np.arange(len(graph.members))[:, None]
        own = self.drafts[rows, graph.members]  # [rows, members, drafts]
        among = np.take_along_axis(own, graph.members[:, None], 2)  # [rows, members, members]
        lacking = own.sum(2)[:, :, None] - among @ graph.nodes.T  # [rows, members, nodes]
        is_closed = (lacking * graph.nodes.T).any(1)
        return replace(graph, loss=np.where(is_closed, np.inf, graph.loss))

    def next_toward(self, goals: Ints, candidates: Bools) -> Ints:
        """[rows]: each goal itself, or the first of its drafts that can be asked now."""
        drafts = pick(self.drafts, goals) & self.ready & candidates
        return np.where(drafts.any(1), drafts.argmax(1), goals)
