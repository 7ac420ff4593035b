"""The one planner: a pure function from a batch of states to the experts to ask now.

Serving, replay and calibration all call it. It has two halves. `look` reads the evidence and
forecasts what each set of experts would be worth; that depends on no price. `decide` lays prices
and limits over the forecast and takes the first step of the shortest path.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Protocol, Self

import numpy as np

from frugal.graph import Graph
from fuser.arrays import Bools, Floats, Ints, pick
from fuser.evidence import Evidence
from fuser.fuser import CrossFit, Fuser

EVERYONE = -1.0  # the cost weight of the policy that asks all experts without planning
PLANNED = -1  # in place of a first expert
BARRED = 1e200  # the edge to an expert who cannot be asked; infinity times zero would be NaN


@dataclass(frozen=True)
class Limits:
    """Everything about each row's request but the outputs."""

    cost_weight: Floats  # [rows]: the loss that one unit of money is worth, or EVERYONE
    unasked: Bools  # [rows, experts]: available, and not asked yet
    price: Floats  # [rows, experts]: what a call is expected to cost
    reserve: Floats  # [rows, experts]: the most that it can cost
    money_left: Floats | None = None  # [rows], under `max_cost`
    latency_ms: Floats | None = None  # [rows, experts], under a deadline
    time_left_ms: Floats | None = None  # [rows], likewise
    first_expert: Ints | None = None  # [rows]: who is asked first whatever the path, or PLANNED


@dataclass(frozen=True)
class Steps:
    """Whom each row asks now, and the graph that says why."""

    ask: Bools  # [rows, experts]; nobody means stop
    graph: Graph
    lengths: Floats  # [rows, nodes]; the least is the path that was chosen
    affordable: Bools  # [rows, experts]: unasked, and within `max_cost`
    candidates: Bools  # [rows, experts]: of those, the ones expected in time

    @property
    def last(self) -> Bools:
        """[rows]: whatever comes back, nobody is asked after these."""
        return (self.candidates & ~self.ask).sum(1) == 0


class Forecast(Protocol):
    """The loss expected of further sets of experts, for a batch of states."""

    def take(self, rows: Ints) -> Self: ...

    def graph(self, candidates: Bools, weighted_costs: Floats) -> Graph:
        """The part of the subset graph that is worth searching."""
        ...


class Forecaster(Protocol):
    """A trained model that makes forecasts."""

    name: ClassVar[str]
    starts_with_anyone: ClassVar[bool]

    @classmethod
    def fit_folds(cls, crossfit: CrossFit, prices: Floats, seed: int) -> list[Self]:
        """For each fold, a forecaster that did not train on it, and works at any prices."""
        ...

    @classmethod
    def pooled(cls, members: Sequence[Self]) -> Self: ...

    def work(self, fuser: Fuser) -> int:
        """Roughly the multiplications for one state."""
        ...

    def forecast(self, fuser: Fuser, evidence: Evidence, belief: Floats) -> Forecast: ...


@dataclass(frozen=True)
class StateEstimate:
    """What the fuser believes and the forecaster expects, before any price is known."""

    belief: Floats  # [rows, width]
    answerable: Bools  # [rows]
    forecast: Forecast

    def take(self, rows: Ints) -> "StateEstimate":
        return StateEstimate(self.belief[rows], self.answerable[rows], self.forecast.take(rows))


@dataclass(frozen=True)
class Planner:
    """A fuser, and the forecaster that was trained for it."""

    fuser: Fuser
    forecaster: Forecaster

    def look(self, evidence: Evidence) -> StateEstimate:
        belief = self.fuser(evidence)
        forecast = self.forecaster.forecast(self.fuser, evidence, belief)
        return StateEstimate(belief, evidence.answerable, forecast)


def decide(state: StateEstimate, limits: Limits) -> Steps:
    affordable = limits.unasked
    if limits.money_left is not None:
        affordable = affordable & (limits.reserve <= limits.money_left[:, None])
    candidates = _in_time(affordable, state.answerable, limits)
    weighted_costs = np.maximum(limits.cost_weight, 0)[:, None] * limits.price + 1e-12

    graph = state.forecast.graph(candidates, weighted_costs)
    rows = np.arange(len(weighted_costs))[:, None]
    members = rows, graph.members
    weighted_costs = np.where(candidates, weighted_costs, BARRED)[members]
    lengths = graph.lengths(weighted_costs)
    closed = lengths > BARRED / 2
    if limits.money_left is not None:
        closed |= limits.reserve[members] @ graph.nodes.T > limits.money_left[:, None]
    closed[:, 0] = ~state.answerable
    lengths[closed] = np.inf
    path = graph.nodes[lengths.argmin(1)] > 0

    # Of the path's experts, first ask the one with the most gain for its price.
    gains = graph.loss[:, :1] - graph.loss[:, 1 : 1 + path.shape[1]]
    first = np.where(path, (gains + 1e-9) / weighted_costs, -np.inf).argmax(1)
    now = path & (np.arange(path.shape[1]) == first[:, None])
    if limits.latency_ms is not None and limits.time_left_ms is not None:
        now |= path & _cannot_wait(limits.latency_ms[members], path, first, limits.time_left_ms)
    ask = np.zeros(candidates.shape, bool)
    ask[members] = now

    if limits.first_expert is not None:
        opens = candidates & (np.arange(candidates.shape[1]) == limits.first_expert[:, None])
        ask = np.where(opens.any(1, keepdims=True) & ~state.answerable[:, None], opens, ask)

    everyone = limits.cost_weight == EVERYONE
    if np.count_nonzero(everyone):
        # Under a cap that not everyone fits, the path above spends it best.
        if limits.money_left is not None:
            everyone &= (limits.reserve * candidates).sum(1) <= limits.money_left
        ask[everyone] = candidates[everyone]
    return Steps(ask, graph, lengths, affordable, candidates)


def _in_time(affordable: Bools, answerable: Bools, limits: Limits) -> Bools:
    if limits.latency_ms is None or limits.time_left_ms is None:
        return affordable
    latency_ms = np.where(affordable, limits.latency_ms, np.inf)
    # With nothing to answer from, the fastest expert is worth a try even if it is usually late.
    patience_ms = np.where(answerable, 0, latency_ms.min(1)).clip(min=limits.time_left_ms)
    return affordable & (latency_ms <= patience_ms[:, None]) & (limits.time_left_ms > 0)[:, None]


def _cannot_wait(latency_ms: Floats, path: Bools, first: Ints, time_left_ms: Floats) -> Bools:
    """Who would be late if asked after the first. The rest can still go side by side then."""
    return path & (latency_ms + pick(latency_ms, first)[:, None] > time_left_ms[:, None])
