"""Between requests and the planner, which works on arrays and is cheaper by the batch."""

import asyncio
import math
from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np

from foe_service.engine.explain import explain_step
from foe_service.engine.request import Decision, Request
from frugal.abstention import prospects
from frugal.limits import CapPrices, Limits
from frugal.planner import EVERYONE, PLANNED, Planner, StateEstimate, Steps, decide
from fuser.arrays import Array

MAX_CACHED = 1024


def plan(planner: Planner, requests: Sequence[Request]) -> list[Decision]:
    outputs, inputs, input_features = [], [], []
    for request in requests:
        outputs.append(request.outputs)
        inputs.append(request.input)
        input_features.append(request.input_features)
    evidence = planner.fuser.task.encode(outputs, _stacked(input_features), inputs)
    limits, roster = _limits(requests), requests[0].resolver.bundle.roster
    if roster.samples or roster.token_caps:
        evidence = replace(evidence, roster=roster, cut=limits.cut)
    state = planner.look(evidence)
    steps, may_abstain = decide(state, limits), False
    for row, request in enumerate(requests):
        may_abstain |= request.threshold > -math.inf
        if request.streamed or request.refusal:
            steps.ask[row] = False
    abstains = _abstains(requests, state, steps) if may_abstain else [False] * len(requests)
    decisions = []
    for row, request in enumerate(requests):
        if abstains[row]:
            steps.ask[row] = False
        ask = {k: steps.levels.item(row, k) for k in steps.ask[row].nonzero()[0].tolist()}
        stop = "abstain" if abstains[row] else None if ask else _reason(request, steps, row)
        explanation = explain_step(request, steps, row, stop) if request.policy.explain else None
        # A text that our cap may cut off must not be streamed.
        may_stream = request.options is not None and list(ask.values()) == [0]
        final = may_stream and _is_final(request, steps, row)
        decisions.append(Decision(ask, state.belief[row], stop, explanation, final))
    return decisions


def _abstains(requests: Sequence[Request], state: StateEstimate, steps: Steps) -> Sequence[bool]:
    """With no output to be unsure of, a request has failed, unless it was never to be answered."""
    thresholds = np.array([request.threshold for request in requests])
    is_unsure = state.answerable & (prospects(state, steps) < thresholds)
    return (is_unsure | (thresholds == np.inf)).tolist()


def _limits(requests: Sequence[Request]) -> Limits:
    weights, firsts, unasked, prices, reserves, money = [], [], [], [], [], []
    is_timed = False
    for request in requests:
        weights.append(request.point.cost_weight)
        firsts.append(request.point.first_expert)
        unasked.append(request.unasked)
        prices.append(request.prices)
        reserves.append(request.estimate.reserves)
        money.append(request.money_left)
        is_timed |= request.latency_ms is not None
    price, reserve = _stacked(prices), _stacked(reserves)
    limits = Limits(np.array(weights, float), _stacked(unasked), price[..., 0], reserve[..., 0])
    if min(money) < math.inf:
        limits.money_left = np.array(money)
    if max(firsts) > PLANNED:
        limits.first_expert = np.array(firsts)
    if is_timed:
        instant = np.zeros(len(unasked[0]))
        latencies = [instant if r.latency_ms is None else r.latency_ms for r in requests]
        limits.latency_ms = np.array(latencies)
        limits.time_left_ms = np.array([r.time_left_ms for r in requests])
    if price.shape[2] > 1:
        limits.caps, limits.cut = CapPrices(price, reserve), np.array([r.cut for r in requests])
    return limits


def _stacked(rows: Sequence[Array]) -> Array:
    """A lone row is not copied."""
    return rows[0][None] if len(rows) == 1 else np.array(rows)


def _is_final(request: Request, steps: Steps, row: int) -> bool:
    """No other text is at hand, and none will be asked for."""
    is_bound = request.policy.min_accuracy is None and not request.outputs
    return is_bound and bool(steps.last[row] or request.point.calls <= 1)


def _reason(request: Request, steps: Steps, row: int) -> str:
    if steps.lengths[row, 0] == np.inf:  # there is nothing to answer from
        return "no_answer"
    if request.refusal:
        return "limit"
    if np.count_nonzero(steps.candidates[row]):
        return "confident"
    if steps.affordable[row].any() or request.time_left_ms <= 0:
        return "deadline"
    if request.unasked.any():
        return "max_cost"
    return "all" if request.point.cost_weight == EVERYONE else "exhausted"


def _first_decision_key(request: Request) -> Hashable:
    """All that a first decision depends on, where that is little enough to be worth remembering."""
    policy = request.policy
    if request.input_features.size or policy.deadline_ms or policy.explain:
        return None
    if request.options or request.markup is not None or not request.resolver.cost_model.flat:
        return None
    limits = policy.max_cost, request.estimate.reserve.tobytes(), request.unasked.tobytes()
    return request.resolver, request.point, request.threshold, limits


class PlanBatcher:
    """Plans together all the requests that come to a decision in one turn of the event loop."""

    def __init__(self, planner: Planner) -> None:
        self.planner = planner
        self._running = 0
        self._waiting: list[tuple[Request, asyncio.Future[Decision]]] = []
        self._first_decisions: dict[Hashable, Decision] = {}

    def __enter__(self) -> None:
        """Around a request's steps. One that runs alone has nobody to wait for."""
        self._running += 1

    def __exit__(self, *raised: object) -> None:
        self._running -= 1

    async def decide(self, request: Request) -> Decision:
        key = None if request.attempts else _first_decision_key(request)
        if known := self._first_decisions.get(key):
            return known
        if self._running == 1:
            (decision,) = plan(self.planner, [request])
        else:
            loop = asyncio.get_running_loop()
            if not self._waiting:
                loop.call_soon(self._flush)
            self._waiting.append((request, future := loop.create_future()))
            decision = await future
        if key:
            if len(self._first_decisions) >= MAX_CACHED:
                self._first_decisions.clear()
            self._first_decisions[key] = decision
        return decision

    def _flush(self) -> None:
        waiting, self._waiting = [entry for entry in self._waiting if not entry[1].done()], []
        if not waiting:
            return
        try:
            decisions = plan(self.planner, [request for request, _ in waiting])
        except Exception as error:
            for _, future in waiting:
                future.set_exception(error)
        else:
            for (_, future), decision in zip(waiting, decisions, strict=True):
                future.set_result(decision)
