"""Between requests and the planner, which works on arrays and is cheaper by the batch."""

import asyncio
from collections.abc import Hashable, Sequence

import numpy as np

from foe_service.engine.explain import explain_step
from foe_service.engine.request import Decision, Request
from frugal.planner import EVERYONE, PLANNED, Limits, Planner, Steps, decide

MAX_CACHED = 1024


def plan(planner: Planner, requests: Sequence[Request]) -> list[Decision]:
    input_features = np.array([request.input_features for request in requests])
    state_estimate = planner.look(
        planner.fuser.task.encode([r.outputs for r in requests], input_features)
    )
    steps = decide(state_estimate, _limits(requests))
    decisions = []
    for row, request in enumerate(requests):
        if request.streamed:
            steps.ask[row] = False
        ask = steps.ask[row].nonzero()[0].tolist()
        stop = None if ask else _reason(request, steps, row)
        explanation = explain_step(request, steps, row, stop) if request.policy.explain else None
        final = request.options is not None and len(ask) == 1 and _is_final(request, steps, row)
        decisions.append(Decision(ask, state_estimate.belief[row], stop, explanation, final))
    return decisions


def _limits(requests: Sequence[Request]) -> Limits:
    money_left = latency_ms = time_left_ms = None
    if any(r.policy.max_cost is not None for r in requests):
        money_left = np.array([r.money_left for r in requests])
    if any(r.latency_ms is not None for r in requests):
        instant = np.zeros(len(requests[0].unasked))
        latency_ms = np.array([instant if r.latency_ms is None else r.latency_ms for r in requests])
        time_left_ms = np.array([r.time_left_ms for r in requests])
    first_experts = [r.point.first_expert for r in requests]
    return Limits(
        cost_weight=np.array([r.point.cost_weight for r in requests]),
        unasked=np.array([r.unasked for r in requests]),
        price=np.array([r.prices for r in requests]),
        reserve=np.array([r.estimate.reserve for r in requests]),
        money_left=money_left,
        latency_ms=latency_ms,
        time_left_ms=time_left_ms,
        first_expert=np.array(first_experts) if max(first_experts) > PLANNED else None,
    )


def _is_final(request: Request, steps: Steps, row: int) -> bool:
    """No other text is at hand, and none will be asked for."""
    return not request.outputs and bool(steps.last[row] or request.point.calls <= 1)


def _reason(request: Request, steps: Steps, row: int) -> str:
    if not request.outputs:
        return "no_answer"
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
    if request.attempts or request.input_features.size or policy.deadline_ms or policy.explain:
        return None
    if request.options or request.markup is not None or not request.resolver.cost_model.flat:
        return None
    limits = policy.max_cost, request.estimate.reserve.tobytes(), request.unasked.tobytes()
    return request.resolver, request.point, limits


class PlanBatcher:
    """Plans together all the requests that come to a decision in one turn of the event loop."""

    def __init__(self, planner: Planner) -> None:
        self.planner = planner
        self._waiting: list[tuple[Request, asyncio.Future[Decision]]] = []
        self._first_decisions: dict[Hashable, Decision] = {}

    async def decide(self, request: Request) -> Decision:
        if (key := _first_decision_key(request)) in self._first_decisions:
            return self._first_decisions[key]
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
