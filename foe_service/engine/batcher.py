"""Between requests and the planner, which works on arrays and is cheaper by the batch."""

import asyncio
import math
from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np

from experts.core.calls import Call
from foe_service.engine.explain import explain_step
from foe_service.engine.request import Decision, State
from frugal.limits import Limits, mask_of
from frugal.min_accuracy import prospects
from frugal.planner import EVERYONE, PLANNED, Planner, StateEstimate, Steps, barred, decide
from fuser.arrays import Array, Floats
from fuser.roster import Roster
from fuser.tasks.base import Task

MAX_CACHED = 1024


class PlanBatcher:
    """Plans together all the requests that come to a decision in one turn of the event loop."""

    def __init__(self, planner: Planner, roster: Roster) -> None:
        self._planner, self._roster = planner, roster
        self._waiting: list[tuple[State, asyncio.Future[Decision]]] = []
        self._first_decisions: dict[Hashable, Decision] = {}

    async def decide(self, state: State, is_alone: bool) -> Decision:
        key = None if state.attempts else _first_decision_key(state)
        if known := self._first_decisions.get(key):
            return known
        decision = self.plan([state])[0] if is_alone else await self._with_others(state)
        if key:
            if len(self._first_decisions) >= MAX_CACHED:
                self._first_decisions.clear()
            self._first_decisions[key] = decision
        return decision

    def plan(self, states: Sequence[State]) -> list[Decision]:
        """Take one step of the planner for each."""
        outputs = [state.outputs for state in states]
        inputs = [state.request.input for state in states]
        input_features = _stacked([state.terms.input_features for state in states])
        evidence = self._planner.fuser.task.encode(outputs, input_features, inputs)
        limits = _limits(states)
        if not self._roster.is_plain:
            evidence = replace(evidence, roster=self._roster, cut=limits.cut)
        estimate = self._planner.look(evidence)
        steps = decide(estimate, limits)
        for row, state in enumerate(states):
            if state.streamed or state.refusal:
                steps.ask[row] = False
        abstains = _abstains(self._planner.fuser.task, states, estimate, steps)
        decisions = [
            _decision(state, steps, row, estimate.belief[row], abstains[row])
            for row, state in enumerate(states)
        ]
        if limits.money_left is not None:
            for row, column in np.argwhere(barred(estimate, limits)).tolist():
                decisions[row].barred = *decisions[row].barred, states[row].terms.calls.at(column)
        return decisions

    def _with_others(self, state: State) -> asyncio.Future[Decision]:
        loop = asyncio.get_running_loop()
        if not self._waiting:
            loop.call_soon(self._flush)
        future = loop.create_future()
        self._waiting.append((state, future))
        return future

    def _flush(self) -> None:
        waiting = [(state, future) for state, future in self._waiting if not future.done()]
        self._waiting = []
        if not waiting:
            return
        try:
            decisions = self.plan([state for state, _ in waiting])
        except Exception as error:
            for _, future in waiting:
                future.set_exception(error)
        else:
            for (_, future), decision in zip(waiting, decisions, strict=True):
                future.set_result(decision)


def _first_decision_key(state: State) -> Hashable:
    """Return all that a first decision depends on, if that is little enough to remember."""
    terms, policy = state.terms, state.request.policy
    if terms.input_features.size or terms.options or policy.deadline_ms or policy.explain:
        return None
    tables = terms.prices.tobytes(), terms.estimate.reserves.tobytes(), state.unasked.tobytes()
    return terms.point, terms.threshold, terms.max_cost, state.spent, tables


def _limits(states: Sequence[State]) -> Limits:
    limits = Limits(
        np.array([state.terms.point.cost_weight for state in states], float),
        _stacked([state.unasked for state in states]),
        _stacked([state.terms.prices for state in states]),
        _stacked([state.reserves for state in states]),
    )
    # The rest is left out where no request needs it, which saves the planner work.
    money_left = [state.money_left for state in states]
    if min(money_left) < math.inf:
        limits.money_left = np.array(money_left)
    first_experts = [state.terms.point.first_expert for state in states]
    if max(first_experts) > PLANNED:
        limits.first_expert = np.array(first_experts)
    left_out = [state.terms.point.left_out for state in states]
    limits.left_out = mask_of(left_out, limits.unasked.shape[1])
    if any(state.latency_ms is not None for state in states):
        instant = np.zeros(limits.unasked.shape[1])
        latencies = [instant if s.latency_ms is None else s.latency_ms for s in states]
        limits.latency_ms = np.array(latencies)
        limits.time_left_ms = np.array([state.time_left_ms for state in states])
    if limits.prices.shape[2] > 1:
        limits.cut = np.array([state.cut for state in states])
    return limits


def _stacked(rows: Sequence[Array]) -> Array:
    """Stack the rows, without copying a lone one."""
    return rows[0][None] if len(rows) == 1 else np.array(rows)


def _abstains(
    task: Task, states: Sequence[State], estimate: StateEstimate, steps: Steps
) -> list[bool]:
    """Return which requests can no longer reach the confidence that `min_accuracy` needs.

    One with no output to be unsure of has failed instead, unless it was never to be answered.
    """
    thresholds = [state.terms.threshold for state in states]
    if max(thresholds) == -math.inf:
        return [False] * len(states)
    is_unsure = estimate.answerable & (prospects(task, estimate, steps) < thresholds)
    return (is_unsure | np.isposinf(thresholds)).tolist()


def _decision(state: State, steps: Steps, row: int, belief: Floats, abstains: bool) -> Decision:
    if abstains:
        steps.ask[row] = False
    columns = steps.ask[row].nonzero()[0].tolist()
    ask = [state.terms.calls.at(column, steps.levels.item(row, column)) for column in columns]
    stop = None
    if not ask:
        stop = "abstain" if abstains else _why_stop(state, steps, row)
    explanation = explain_step(state, steps, row, stop) if state.request.policy.explain else None
    return Decision(ask, stop, belief, explanation, _is_final(state, ask, steps, row))


def _is_final(state: State, ask: list[Call], steps: Steps, row: int) -> bool:
    """Return whether a chat's one call is sure to give its answer, and so may be streamed."""
    if state.terms.options is None or len(ask) != 1 or ask[0].token_cap:
        return False
    if state.outputs or state.request.policy.min_accuracy is not None:
        return False
    return bool(steps.last[row] or state.terms.point.calls <= 1)


def _why_stop(state: State, steps: Steps, row: int) -> str:
    if steps.lengths[row, 0] == np.inf:  # there is nothing to answer from
        return "no_answer"
    if state.refusal:
        return "limit"
    if np.count_nonzero(steps.candidates[row]):
        return "confident"
    if steps.affordable[row].any() or state.time_left_ms <= 0:
        return "deadline"
    if state.unasked.any():
        return "max_cost"
    return "all" if state.terms.point.cost_weight == EVERYONE else "exhausted"
