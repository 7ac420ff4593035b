"""The one planner: a pure function from a batch of states to the experts to ask now.

Serving, replay and calibration all call it. It has two halves. `look` reads the evidence and
forecasts what each set of experts would be worth; that depends on no price. `decide` lays prices
and limits over the forecast and takes the first step of the shortest path.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Protocol, Self

import numpy as np

from frugal.drafts import Pending
from frugal.graph import Graph
from frugal.limits import Limits, cannot_wait
from fuser.arrays import Bools, Floats, Ints, pick
from fuser.compiled import compiled
from fuser.evidence import Evidence
from fuser.fuser import CrossFit, Fuser
from fuser.roster import PLAIN, Roster

EVERYONE = -1.0  # the cost weight of the policy that asks all experts without planning
PLANNED = -1  # in place of a first expert
BEYOND_ANY_GAIN = 100.0  # a weighted cost
_ALL_PLANNED = np.zeros(0, int)


@dataclass(slots=True)
class Steps:
    """Whom each row asks now, and the graph that says why."""

    ask: Bools  # [rows, experts]; nobody means stop
    levels: Ints  # [rows, experts]: of the cap under which each is asked, or would be
    price: Floats  # [rows, experts]: at those levels
    graph: Graph
    lengths: Floats  # [rows, nodes]; the least is the path that was chosen
    affordable: Bools  # [rows, experts]: unasked, and within `max_cost`
    candidates: Bools  # [rows, experts]: of those, the ones expected in time

    @property
    def gain_left(self) -> Floats:
        """[rows]: the most that further experts are expected to lower the loss, at any price."""
        loss = self.graph.loss
        return loss[:, 0] - np.where(np.isfinite(self.lengths), loss, loss[:, :1]).min(1)

    @property
    def last(self) -> Bools:
        """[rows]: whatever comes back, nobody is asked after these."""
        return (self.candidates & ~self.ask).sum(1) == 0


class Forecast(Protocol):
    """The loss expected of further sets of experts, for a batch of states."""

    def take(self, rows: Ints) -> Self: ...

    def under_best_caps(self, weighted_costs: Floats) -> tuple[Self, Ints]:
        """From [rows, experts, levels]: the level at which each expert gains most beyond its cost,
        and the forecast at those levels."""
        ...

    def graph(self, candidates: Bools, weighted_costs: Floats, ready: Bools | None) -> Graph:
        """The part of the subset graph that is worth searching. Only the `ready` can come first."""
        ...


class Forecaster(Protocol):
    """A trained model that makes forecasts."""

    name: ClassVar[str]
    starts_with_anyone: ClassVar[bool]

    @classmethod
    def fit_folds(cls, crossfit: CrossFit, prices: Floats, seed: int) -> list[Self]:
        """For each fold, a forecaster that did not train on it, and works at any prices.

        `prices`, [experts, levels], say which states it should know best.
        """
        ...

    @classmethod
    def pooled(cls, members: Sequence[Self]) -> Self: ...

    def work(self, fuser: Fuser) -> int:
        """Roughly the multiplications for one state."""
        ...

    def forecast(self, fuser: Fuser, evidence: Evidence, belief: Floats) -> Forecast: ...


@dataclass(slots=True)
class StateEstimate:
    """What the fuser believes and the forecaster expects, before any price is known."""

    belief: Floats  # [rows, width]
    answerable: Bools  # [rows]
    forecast: Forecast
    roster: Roster = PLAIN
    seen: Bools | None = None  # [rows, experts]; only readers need it

    def take(self, rows: Ints) -> "StateEstimate":
        forecast = self.forecast.take(rows)
        seen = self.seen[rows] if self.seen is not None and self.roster.reads else None
        return StateEstimate(self.belief[rows], self.answerable[rows], forecast, self.roster, seen)


@dataclass(frozen=True)
class Planner:
    """A fuser, and the forecaster that was trained for it."""

    fuser: Fuser
    forecaster: Forecaster

    def look(self, evidence: Evidence) -> StateEstimate:
        belief = self.fuser(evidence)
        forecast = self.forecaster.forecast(self.fuser, evidence, belief)
        return StateEstimate(belief, evidence.answerable, forecast, evidence.roster, evidence.seen)


def decide(state: StateEstimate, limits: Limits) -> Steps:
    forecast, levels = state.forecast, np.zeros(limits.unasked.shape, int)
    pending = None
    if state.roster.reads and state.seen is not None:
        pending = Pending.of(state.roster, state.seen)
        limits = pending.narrowed(limits)
    if limits.prices.shape[2] > 1:
        forecast, levels, limits = _settle_caps(state, limits.with_second_tries(state.answerable))
    affordable = pending.affordable(limits) if pending else limits.affordable
    candidates = limits.in_time(affordable, state.answerable)
    if pending:
        limits = _without_lost_readers(state, limits, candidates)
    weighted_costs = _weigh(limits.cost_weight, np.ascontiguousarray(limits.price))
    if limits.left_out is not None:
        weighted_costs += BEYOND_ANY_GAIN * limits.left_out
    if state.roster.samples:  # of samples that are alike, the earliest wins
        weighted_costs += 1e-12 * state.roster.places(candidates)

    graph = forecast.graph(candidates, weighted_costs, limits.ready)
    graph = pending.closed(graph) if pending else graph
    money_left = limits.money_left
    if money_left is None:
        money_left = np.array([np.inf] * len(levels))
    bounds = candidates, np.ascontiguousarray(limits.reserve), money_left
    lengths, path, ask = graph.search(weighted_costs, state.answerable, *bounds)
    if limits.latency_ms is not None and limits.time_left_ms is not None:
        after_ms = pending.after_ms(path, limits.latency_ms) if pending else 0
        ask |= path & cannot_wait(limits.latency_ms, ask.argmax(1), limits.time_left_ms, after_ms)
    first_expert = _ALL_PLANNED if limits.first_expert is None else limits.first_expert
    _overrule(ask, first_expert, limits.cost_weight, state.answerable, *bounds)
    if pending:
        _lead_to_readers(ask, pending, first_expert, candidates, state.roster)
    if state.roster.samples:
        earliest = ask.nonzero()[0], state.roster.earliest(ask, candidates)
        levels[earliest], ask = levels[ask], np.zeros_like(ask)
        ask[earliest] = True
    return Steps(ask, levels, limits.price, graph, lengths, affordable, candidates)


def barred(state: StateEstimate, limits: Limits) -> Bools:
    """[rows, experts]: who would be asked now, but for being dearer than the money that is left."""
    too_dear = limits.unasked & ~limits.affordable
    if not too_dear.any():
        return too_dear
    return too_dear & decide(state, replace(limits, money_left=None)).ask


@compiled
def _weigh(cost_weight: Floats, price: Floats) -> Floats:
    """[rows, experts]: never quite free, so that an expert who gains nothing is not asked."""
    weighted_costs = np.empty(price.shape)
    for row, expert in np.ndindex(price.shape):
        weight = cost_weight[row] if cost_weight[row] > 0 else 0.0
        weighted_costs[row, expert] = weight * price[row, expert] + 1e-12
    return weighted_costs


@compiled
def _overrule(
    ask: Bools,
    first_expert: Ints,
    cost_weight: Floats,
    answerable: Bools,
    candidates: Bools,
    reserve: Floats,
    money_left: Floats,
) -> None:
    """Where the policy fixes who is asked first, or asks everyone."""
    for row, expert in enumerate(first_expert):
        if expert != PLANNED and candidates[row, expert] and not answerable[row]:
            ask[row] = False
            ask[row, expert] = True
    for row, weight in enumerate(cost_weight):
        if weight == EVERYONE:
            experts = np.flatnonzero(candidates[row])
            # Under a cap that not everyone fits, the shortest path spends it best.
            if reserve[row][experts].sum() <= money_left[row]:
                for expert in experts:
                    ask[row, expert] = True


def _fixes_reader(first_expert: Ints, roster: Roster) -> Bools:
    """[rows]: whether the policy names an expert to ask, and that one reads drafts."""
    return (first_expert != PLANNED) & roster.needs[first_expert].any(1)


def _without_lost_readers(state: StateEstimate, limits: Limits, candidates: Bools) -> Limits:
    """Plan for the best answer where the policy fixes a reader that is out of reach."""
    if (first := limits.first_expert) is None or state.seen is None:
        return limits
    is_lost = _fixes_reader(first, state.roster) & ~pick(candidates | state.seen, first)
    return replace(limits, cost_weight=np.where(is_lost, 0.0, limits.cost_weight))


def _lead_to_readers(
    ask: Bools, pending: Pending, first_expert: Ints, candidates: Bools, roster: Roster
) -> None:
    """Ask no reader before its drafts. Where the policy fixes a reader, go through its drafts."""
    ask &= pending.ready
    if len(first_expert):
        rows = np.flatnonzero(_fixes_reader(first_expert, roster) & pick(candidates, first_expert))
        ask[rows] = False
        ask[rows, pending.next_toward(first_expert, candidates)[rows]] = True


def _settle_caps(state: StateEstimate, limits: Limits) -> tuple[Forecast, Ints, Limits]:
    """Give each expert its best cap, which leaves a search among experts at one price each."""
    offered, reserves = limits.offers(state.answerable)
    weights = limits.cost_weight.clip(min=0)[:, None, None]
    weighted_costs = np.where(offered, weights * np.where(offered, limits.prices, 0), np.inf)
    forecast, levels = state.forecast.under_best_caps(weighted_costs)
    chosen = *np.indices(levels.shape), levels, None
    return (
        forecast,
        levels,
        replace(limits, prices=limits.prices[chosen], reserves=reserves[chosen]),
    )
