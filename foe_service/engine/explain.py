"""One step of the planner, in words and numbers that a caller can check."""

from dataclasses import replace
from typing import Any

import numpy as np

from experts.core.calls import Call
from foe_service.engine.request import Attempt, State
from frugal.planner import Steps

MAX_CANDIDATES = 8

WHY = {
    "confident": "No further experts are expected to gain what they cost.",
    "max_cost": "What is left of `max_cost` affords no further expert.",
    "abstain": "No answer is within reach that is sure enough for `min_accuracy`.",
    "limit": "The key's limit allows no further call.",
    "deadline": "No further expert is expected to answer before the deadline.",
    "all": "The policy is to ask everyone, and everyone has been asked.",
    "exhausted": "Every available expert has been asked.",
    "no_answer": "No expert gave a usable output, and no other can be asked.",
}


def explain_step(state: State, steps: Steps, row: int, stop: str | None) -> dict[str, Any]:
    calls = state.terms.calls
    names, prices = calls.names, steps.price[row]
    graph, lengths = steps.graph, steps.lengths[row]
    ask = [names[expert] for expert in steps.ask[row].nonzero()[0]]

    def candidate(node: int) -> dict[str, Any]:
        experts = np.sort(graph.members[row][graph.nodes[node] > 0])
        return {
            "experts": [names[expert] for expert in experts],
            "cost": float(f"{prices[experts].sum():.12g}"),
            "expected_loss": round(float(graph.loss[row, node]), 6),
            "length": round(float(lengths[node]), 6),
        }

    # The shortest paths come first, and the path that stops here is always among them.
    shortest = lengths.argsort(kind="stable")[:MAX_CANDIDATES].tolist()
    candidates = [candidate(n) for n in dict.fromkeys([*shortest, 0]) if np.isfinite(lengths[n])]
    shortest_set = candidates[0]["experts"] if ask else []
    # A fixed first expert is asked whatever the shortest path is.
    later = [name for name in shortest_set if name not in ask and ask[0] in shortest_set]
    # A reader that waits for drafts gains nothing alone.
    alone = np.nan_to_num(
        graph.loss[row, 0] - graph.loss[row, 1 : 1 + graph.nodes.shape[1]], neginf=0
    ).tolist()
    gains = {names[member]: gain for member, gain in zip(graph.members[row], alone, strict=True)}
    step = {
        "rate": max(state.terms.point.cost_weight, 0.0),
        "candidates": candidates,
        "gains": {name: round(gains[name], 6) for name in shortest_set},
        "path": ask + later,
        "asked": ask,
    }
    planned = steps.ask[row].nonzero()[0].tolist() + [names.index(name) for name in later]
    caps = {names[k]: calls.at(k, steps.levels[row, k]).token_cap for k in planned}
    if any(caps.values()):
        step["token_caps"] = {name: cap for name, cap in caps.items() if cap}
    return step | _ending(stop)


def explain_choice(ask: list[Call], stop: str | None) -> dict[str, Any]:
    """Explain a step of a route that has no planner."""
    names = [call.name for call in ask]
    return {"rate": 0.0, "candidates": [], "gains": {}, "path": names, "asked": names} | _ending(
        stop
    )


def explain_outputs(attempts: list[Attempt]) -> dict[str, Any]:
    said = {a.call.name: a.output and replace(a.output, embedding=None) for a in attempts}
    costs = {name: sum(a.cost for a in attempts if a.call.name == name) for name in said}
    return {
        "outputs": {name: output and output.to_json() for name, output in said.items()},
        "costs": {name: float(f"{cost:.12g}") for name, cost in costs.items()},
    }


def _ending(stop: str | None) -> dict[str, str]:
    return {"stop": stop, "why": WHY[stop]} if stop else {}
