"""Which experts could go: the default policy, replayed without them.

That a loss is within noise does not show that there is none. An expert is spare only if the whole
interval of the loss is small. Two spare experts may be covering for each other, so a set is
replayed as a set. Those trials keep the default's cost weight, which is quick. But a config without
the experts gets a new curve and a new default, so the set that is recommended is measured that way.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from foe_service.engine.policy_resolver import PolicyResolver
from foe_service.evaluation.evaluate import EvaluationRun
from foe_service.evaluation.report.calls import columns_of
from foe_service.evaluation.scores import MIN_TO_ADVISE, Estimate
from frugal.curve import DEFAULT_SLACK, Point, aims
from frugal.replay import Outcomes, Priced

# The experts asked least are tried as one group: more of them in a pool so large as to be slow.
MAX_TRIED_ALONE, LARGE_POOL = 15, 20
# Replay takes time by the call, so where there are many of them, only some rows are replayed.
REPLAYED_CALLS, CALLS_PER_ROW, MIN_REPLAYED = 40_000, 10, 300
COST_SLACK = MAX_MISSING = 0.05
MAX_CONFIRMED = 2  # sets for which the curve is measured again, the largest first


@dataclass(frozen=True)
class Drop:
    """What changes without some experts, and all their samples."""

    experts: list[str]
    quality: Estimate  # the change
    cost: Estimate  # the change
    price: float  # what asking them about every row costs
    verdict: Literal["spare", "unclear", "adds quality", "saves money"]


@dataclass(frozen=True)
class Dropping:
    """Every drop that was tried, and the set that can go together."""

    rows: int
    quality: float  # with every expert
    allowance: float  # the loss of quality that counts as small
    each: list[Drop]
    together: Drop | None


def try_dropping(run: EvaluationRun, asked: Mapping[str, float]) -> Dropping | None:
    if len(asked) < 2 or len(run.rows) < MIN_TO_ADVISE:
        return None
    busiest = sorted(asked, key=lambda name: -asked[name])
    rest = busiest[MAX_TRIED_ALONE * LARGE_POOL // max(len(busiest), LARGE_POOL) :]
    groups = [[name] for name in asked if name not in rest] + [rest] * bool(rest)
    calls = max(REPLAYED_CALLS, CALLS_PER_ROW * len(run.rows))
    rows = max(MIN_REPLAYED, int(calls / len(groups) / run.default.calls))
    # A file may be sorted, so rows are taken from all over it, in runs that keep their folds.
    runs = np.arange(len(run.rows)) // len(run.folds.planners)
    baseline = _Baseline(run, run.rows.take(runs * rows % len(runs) < rows))
    each = [baseline.without(group) for group in groups]

    sets: list[list[str]] = [[]]
    for drop in sorted((d for d in each if d.verdict == "spare"), key=lambda d: -d.price):
        wider = sets[-1] + drop.experts
        is_possible = len(wider) < len(asked) and run.evaluation.reference not in wider
        if is_possible and (not sets[-1] or baseline.without(wider).verdict == "spare"):
            sets.append(wider)
    whole = (
        _Baseline(run, run.rows) if sets[-1] and len(baseline.rows) < len(run.rows) else baseline
    )
    confirmed = (whole.removing(experts) for experts in sets[:0:-1][:MAX_CONFIRMED])
    together = next((drop for drop in confirmed if drop.verdict == "spare"), None)
    return Dropping(len(baseline.rows), whole.quality, baseline.allowance, each, together)


class _Baseline:
    """The default policy with every expert."""

    def __init__(self, run: EvaluationRun, rows: Priced) -> None:
        self.run, self.rows = run, rows
        self.outcomes = self._replay(rows)
        self.quality = float(self.outcomes.quality.mean())
        error = float(self.outcomes.quality.std() / np.sqrt(len(run.rows)))
        tie = Estimate.of_gain(self.outcomes.quality[0], self.outcomes.quality[0]).margin
        self.allowance = max(DEFAULT_SLACK * abs(self.quality), error, tie)

    def removing(self, experts: Sequence[str]) -> Drop:
        """As `foe eval` does with a config that lacks them."""
        resolver = PolicyResolver(self.run.bundle, self.run.config, experts)
        return self.without(experts, resolver.curve.default)

    def without(self, experts: Sequence[str], point: Point | None = None) -> Drop:
        examples = self.rows.examples
        gone = columns_of(self.run, *experts)
        fewer = replace(examples, asked=examples.asked & ~gone)
        outcomes = self._replay(replace(self.rows, examples=fewer), point)
        quality = Estimate.of_gain(outcomes.quality[0], self.outcomes.quality[0])
        cost = Estimate.of(outcomes.cost[0] - self.outcomes.cost[0])
        price = float((self.rows.charge * (examples.asked & gone)).sum(1).mean())
        drop = Drop(list(experts), quality, cost, price, "unclear")

        slack = COST_SLACK * self.outcomes.cost.mean()
        # On rows where an expert was never asked, going without it shows nothing.
        is_known = (
            self.rows.missing is None or self.rows.missing[:, gone].mean(0).max() <= MAX_MISSING
        )
        if is_known and quality.low >= -self.allowance and cost.high <= slack:
            return replace(drop, verdict="spare")
        if quality.high < 0:
            return replace(drop, verdict="adds quality")
        return replace(drop, verdict="saves money") if cost.low > slack else drop

    def _replay(self, rows: Priced, point: Point | None = None) -> Outcomes:
        return self.run.folds.replay(rows, aims([point or self.run.default]))
