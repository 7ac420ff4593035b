"""Which experts could go.

A config that lacks some experts gets a new curve, and its policies get new points on it. Only a
measurement of that is reported, and it takes seconds. So quick replays at today's points first pick
a few sets that are worth measuring.

That a loss is within noise does not show that there is none. A set is spare only if the whole
interval of the loss is small.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from foe_service.engine.policy_resolver import PolicyResolver
from foe_service.evaluation.report.calls import columns_of
from foe_service.evaluation.runs import EvaluationRun
from foe_service.evaluation.scores import MIN_TO_ADVISE, Estimate
from frugal.calibration import Folds
from frugal.curve import DEFAULT_SLACK, Mix, aims
from frugal.replay import Priced
from fuser.arrays import Floats

MAX_SCREENED = 12  # of the experts that are asked at all, the least asked
SCREENED_ROWS = 1500
COST_SLACK = MAX_MISSING = 0.05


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
    """The sets that were measured, the largest first. Only the last can be spare."""

    allowance: float  # the loss of quality that counts as small
    tried: list[Drop]

    @property
    def spare(self) -> Drop | None:
        return next((drop for drop in self.tried if drop.verdict == "spare"), None)


def try_dropping(run: EvaluationRun, asked: Mapping[str, float]) -> Dropping | None:
    """Return None with too little to tell, or for a policy with limits, which replay lacks."""
    if len(asked) < 2 or len(run.rows) < MIN_TO_ADVISE or run.policy != run.policy.aim:
        return None
    mix = PolicyResolver(run.bundle, run.config).mix(run.policy)
    whole, tried = _Trial(run, mix, run.rows, run.usage.rows), []
    for experts in _worth_measuring(run, mix, asked):
        fewer = PolicyResolver(run.bundle, run.config, experts)
        tried.append(whole.without(experts, fewer.mix(run.policy)))
        if tried[-1].verdict == "spare":
            break
    return Dropping(whole.allowance, tried)


def _worth_measuring(run: EvaluationRun, mix: Mix, asked: Mapping[str, float]) -> list[list[str]]:
    """Return all that seem spare together, then those never asked, and then the dearest alone."""
    # A file may be sorted, so rows are taken from all over it, in runs that keep their folds.
    runs = np.arange(len(run.rows)) // len(run.folds.planners)
    quick = _Trial(run, mix, run.rows.take(runs * SCREENED_ROWS % len(runs) < SCREENED_ROWS))
    names = sorted(asked.keys() - {run.evaluation.reference}, key=lambda name: (asked[name], name))
    unasked = [name for name in names if not asked[name]][: len(asked) - 1]
    spare = list(unasked)
    for name in names[len(unasked) :][:MAX_SCREENED]:
        if len(spare) + 1 < len(asked) and quick.without([*spare, name], mix).verdict == "spare":
            spare.append(name)
    dearest = sorted(spare, key=lambda name: -run.evaluation.experts[name].cost)[:1]
    sets = dict.fromkeys(tuple(n for n in asked if n in own) for own in (spare, unasked, dearest))
    return [list(experts) for experts in sets if experts]


class _Trial:
    """The policy with every expert, to compare with.

    Cost is that of the planner that serves, on the `served` rows, if any are given.
    """

    def __init__(
        self, run: EvaluationRun, mix: Mix, rows: Priced, served: Priced | None = None
    ) -> None:
        self._run, self._rows, self._served = run, rows, served
        self._quality, self._cost = self._replay([], mix)
        error = float(self._quality.std() / np.sqrt(len(run.rows)))
        tie = Estimate.of_gain(self._quality, self._quality).margin
        self.allowance = max(DEFAULT_SLACK * abs(float(self._quality.mean())), error, tie)

    def without(self, experts: Sequence[str], mix: Mix) -> Drop:
        rows, gone = self._rows, columns_of(self._run, *experts)
        qualities, costs = self._replay(experts, mix)
        quality, cost = Estimate.of_gain(qualities, self._quality), Estimate.of(costs - self._cost)
        price = float((rows.charge * (rows.examples.asked & gone)).sum(1).mean())
        drop = Drop(list(experts), quality, cost, price, "unclear")

        slack = COST_SLACK * self._cost.mean()
        # On rows where an expert was never asked, going without it shows nothing.
        is_known = rows.missing[:, gone].mean(0).max() <= MAX_MISSING
        if is_known and quality.low >= -self.allowance and cost.high <= slack:
            return replace(drop, verdict="spare")
        if quality.high < 0:
            return replace(drop, verdict="adds quality")
        return replace(drop, verdict="saves money") if cost.low > slack else drop

    def _replay(self, experts: Sequence[str], mix: Mix) -> tuple[Floats, Floats]:
        """Return each row's expected quality and cost."""
        kept = ~columns_of(self._run, *experts)
        shares = np.array([1 - mix.share, mix.share][: len(mix.points)])

        def replay(planners: Folds, rows: Priced) -> tuple[Floats, Floats]:
            fewer = replace(rows.examples, asked=rows.examples.asked & kept)
            outcomes = planners.replay(replace(rows, examples=fewer), aims(mix.points))
            return shares @ outcomes.quality, shares @ outcomes.cost

        quality, cost = replay(self._run.folds, self._rows)
        if self._served is not None and not self._run.is_fresh:
            _, cost = replay(self._run.usage.planners, self._served)
        return quality, cost
