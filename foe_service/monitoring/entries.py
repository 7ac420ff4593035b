"""What the store keeps of a request: its lines of the accounts, and its record."""

import json
from collections import defaultdict
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from experts.core.types import Output
from foe_service.collection.joining import judge_mark
from foe_service.config.loader import JUDGE
from foe_service.core.prediction import Answer
from foe_service.engine.request import Request
from foe_service.store.accounts import Amounts, Measure, Total

_line = lru_cache(4096)(Total)  # the same few, for request after request


def amounts_of(request: Request, key: str, day: str) -> Amounts:
    amounts: Amounts = defaultdict(float)
    amounts[_line(key, day, Measure.REQUESTS)] = 1
    amounts[_line(key, day, Measure.BASELINE)] = request.baseline_cost
    for attempt in request.attempts:
        expert = request.resolver.bundle.samples[attempt.expert].expert
        amounts[_line(key, day, Measure.SPEND, expert)] += attempt.cost
    return amounts


def outputs_of(request: Request) -> dict[str, Output]:
    """A call that failed, or that our cap cut off, says nothing of what its expert would answer."""
    names = request.resolver.bundle.columns
    return {
        names[attempt.expert]: attempt.output
        for attempt in request.attempts
        if attempt.output and not attempt.cut
    }


def record_of(
    request: Request,
    answer: Answer | None,
    outputs: Mapping[str, Output],
    fingerprints: Mapping[str, str],
    **more: Any,
) -> str:
    """As a line of records has it."""
    record: dict[str, Any] = {"input": request.input}
    if options := request.options:
        record |= options.sampling | options.features
        record |= {"max_tokens": cap} if (cap := options.max_output_tokens) else {}
    record["outputs"] = said = {name: output.to_json() for name, output in outputs.items()}
    for attempt in reversed(request.attempts):  # `Output.timed` would be slow here
        own = said.get(request.resolver.bundle.columns[attempt.expert])
        if own and attempt.output and not attempt.cut:
            own.setdefault("latency_ms", round(attempt.took_s * 1000, 2))
    record["fingerprints"] = {name: fingerprints[name] for name in outputs}
    if JUDGE in fingerprints:
        judged = (n for n, o in outputs.items() if o.score is not None or o.agrees is not None)
        record["fingerprints"] |= dict.fromkeys(map(judge_mark, judged), fingerprints[JUDGE])
    record["answer"] = answer
    if request.id is not None:
        record["caller_id"] = request.id
    return json.dumps(record | more)
