"""What the store keeps of a request: its lines of the accounts, and its record."""

import json
from collections import defaultdict
from collections.abc import Mapping
from functools import lru_cache, partial
from typing import Any

from experts.core.chat import json_bytes
from experts.core.types import Output
from foe_service.config.loader import JUDGE
from foe_service.core.policy import Policy
from foe_service.core.prediction import Answer
from foe_service.data.judging import judge_mark
from foe_service.engine.request import Caller, State
from foe_service.store.accounts import Amounts, Measure, Total, day_of

_line = lru_cache(4096)(Total)  # the same few, for request after request


def amounts_of(state: State, baseline: str, caller: Caller) -> Amounts:
    line = partial(_line, caller.route, caller.key, day_of(caller.time))
    amounts: Amounts = defaultdict(float)
    amounts[line(Measure.REQUESTS)] = 1
    amounts[line(Measure.BASELINE)] = state.baseline_cost(baseline)
    for attempt in state.attempts:
        expert = attempt.call.expert
        amounts[line(Measure.SPEND, expert)] += attempt.cost
        amounts[line(Measure.CALLS, expert)] += attempt.ran
        if attempt.failure and attempt.failure.counts_against_expert:
            amounts[line(Measure.FAILURES, expert)] += 1
        if attempt.is_estimated:
            amounts[line(Measure.ESTIMATED)] += attempt.cost
    return amounts


def calls_of(state: State) -> str:
    """Return each call's expert, cost and outcome, as JSON. No caller's text is in it."""
    calls = []
    for attempt in state.attempts:
        call = {"expert": attempt.call.name, "cost": attempt.cost, "outcome": attempt.outcome}
        calls.append(call | {"error": attempt.failure.summary} if attempt.failure else call)
    return json_bytes(calls).decode()


def outputs_of(state: State) -> dict[str, Output]:
    """Return the outputs by name, but not those that a token cap of ours cut off."""
    whole = (a for a in state.attempts if not (a.cut or a.is_cut_by_limit))
    return {attempt.call.name: attempt.output for attempt in whole if attempt.output}


def record_of(
    state: State,
    answer: Answer | None,
    outputs: Mapping[str, Output],
    fingerprints: Mapping[str, str],
    **more: Any,
) -> str:
    """Return the request as a line of records."""
    record: dict[str, Any] = {"input": state.request.input}
    if options := state.terms.options:
        record |= options.sampling | options.features
        if options.max_output_tokens:
            record["max_tokens"] = options.max_output_tokens
    record["outputs"] = {name: output.to_json() for name, output in outputs.items()}
    for attempt in reversed(state.attempts):  # `Output.timed` would be slow here
        if attempt.output and not attempt.cut and attempt.call.name in outputs:
            said = record["outputs"][attempt.call.name]
            said.setdefault("latency_ms", round(attempt.took_s * 1000, 2))
    record["fingerprints"] = {name: fingerprints[name] for name in outputs}
    if JUDGE in fingerprints:
        judged = (n for n, o in outputs.items() if o.score is not None or o.agrees is not None)
        record["fingerprints"] |= dict.fromkeys(map(judge_mark, judged), fingerprints[JUDGE])
    record["answer"] = answer
    if policy := _policy_of(state.request.policy, state.terms.max_cost):
        record["policy"] = policy
    if state.request.conversation:
        record["conversation"] = state.request.conversation
    if state.request.id is not None:
        record["caller_id"] = state.request.id
    return json.dumps(record | more)


@lru_cache(256)
def _policy_of(policy: Policy, max_cost: float | None) -> dict[str, Any]:
    """Return a policy as it was served, under the server's own ceiling."""
    served = policy.model_copy(update={"max_cost": max_cost, "explain": False})
    return served.model_dump(exclude_defaults=True)
