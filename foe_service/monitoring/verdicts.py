"""Whether a new bundle is better for its callers than the old one, under each of their policies."""

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from foe_service.core.errors import InputError
from foe_service.core.policy import Policy
from foe_service.data.records import Record
from foe_service.engine.policy_resolver import BUDGET_STEP
from foe_service.evaluation.runs import EvaluationRun
from foe_service.evaluation.scores import Estimate
from frugal.curve import DEFAULT_SLACK
from frugal.steering import SLACK
from fuser.arrays import Floats

MAX_POLICIES = 8
CLEAR_LEAD = 2  # standard errors
MAX_RISE = 1.2  # the factor by which a better bundle may cost more
MAX_LOSS = 0.04  # the share of its quality that a bundle must be known not to lose


def policies_of(traffic: Sequence[Record]) -> list[Policy]:
    """Return the policies that these requests had: the commonest of each sort, and then the rest.

    Those with about the same amounts count as one.
    """
    policies: dict[object, Policy] = {}
    counts = Counter[tuple[tuple[str, float], ...]]()
    for row in traffic:
        with suppress(InputError, TypeError):  # it is from a later release
            policy = Policy.of(**row.extra.get("policy", {}))
            given = policy.model_dump(exclude_defaults=True).items()
            alike = tuple((name, _rounded(name, amount)) for name, amount in given)
            counts[alike] += 1
            policies.setdefault(alike, policy)
    commonest = [alike for alike, _ in counts.most_common()]
    sorts = [[name for name, _ in alike] for alike in commonest]
    firsts = [alike for place, alike in enumerate(commonest) if sorts[place] not in sorts[:place]]
    return [policies[alike] for alike in dict.fromkeys(firsts + commonest)][:MAX_POLICIES] or [
        Policy.of()
    ]


def _rounded(name: str, amount: float) -> float:
    is_exact = name in ("tolerance", "min_accuracy") or not amount
    return amount if is_exact else round(math.log(amount, BUDGET_STEP))


@dataclass(frozen=True)
class Trial:
    """Two bundles on the same fair rows, under one policy."""

    policy: Policy
    old: EvaluationRun
    new: EvaluationRun

    def __post_init__(self) -> None:
        if len(self.old.rows) != len(self.new.rows):
            raise InputError("the two bundles cannot be judged on the same rows; use `foe train`")

    @cached_property
    def harm(self) -> str | None:
        """How the new bundle may be worse for these callers, if it may."""
        if self.policy.min_accuracy is not None and self._breaks_promise(self.new):
            return "falls short of `min_accuracy`"
        if self._may_lose_quality and not (self._mends_promise or self._saves_within_tolerance):
            return "may have a lower quality"
        if self._is_dearer and not (self._mends_promise or self._buys_quality):
            return "costs more"
        return None

    @cached_property
    def benefit(self) -> str | None:
        """How it is clearly better for them, if it is."""
        if self._gains_quality or self._mends_promise:
            return "has a higher quality"
        is_level = self._gain.mean >= -DEFAULT_SLACK * self._scale and not self._may_lose_quality
        if is_level and self._is_cheaper:
            return "is as good, and cheaper"
        return None

    @cached_property
    def _gain(self) -> Estimate:
        new, old = _quality(self.new), _quality(self.old)
        return Estimate.of_gain(new, old).within(self.new.rows.turns, new - old)

    @property
    def _scale(self) -> float:
        return max(abs(float(_quality(self.old).mean())), abs(self.old.evaluation.all.quality))

    @property
    def _gains_quality(self) -> bool:
        return self._gain.low > 0

    @property
    def _may_lose_quality(self) -> bool:
        """It clearly loses some, or the rows are too few to rule out a large loss."""
        if self.old.answers.abstained.all():
            return False
        gain, scale = self._gain, self._scale
        return gain.high < -DEFAULT_SLACK * scale or gain.low < -MAX_LOSS * scale

    @property
    def _saves_within_tolerance(self) -> bool:
        """It gives up quality for money, as far as a `tolerance` has asked for that."""
        if self.policy.tolerance is None or not self._is_cheaper:
            return False
        return (
            self.new.evaluation.policy.quality
            >= self.old.evaluation.all.quality - self.policy.tolerance
        )

    @property
    def _is_cheaper(self) -> bool:
        return self._costs_more(self.old, self.new, SLACK)

    @property
    def _is_dearer(self) -> bool:
        return not self.policy.all and self._costs_more(self.new, self.old, MAX_RISE)

    @property
    def _buys_quality(self) -> bool:
        """What it spends beyond the old one is what callers have asked to be spent."""
        if self.policy.budget is not None:
            return (
                self._gains_quality and self.new.answers.cost.mean() <= SLACK * self.policy.budget
            )
        answers_at_last = self.policy.min_accuracy is not None and self.old.answers.abstained.all()
        return self._gains_quality and bool(answers_at_last)

    @property
    def _mends_promise(self) -> bool:
        """The old bundle no longer gives what it promised, and the new one does better."""
        if not self._breaks_promise(self.old):
            return False
        if self.policy.min_accuracy is None:
            return self._gains_quality
        new = self.new.evaluation.policy
        return not new.answered or new.quality >= self.policy.min_accuracy

    def _breaks_promise(self, run: EvaluationRun) -> bool:
        policy, score = self.policy, run.evaluation.policy
        if policy.min_accuracy is not None:
            promised, error = policy.min_accuracy * bool(score.answered), 0.0
        elif policy.tolerance is not None:
            promised, error = run.evaluation.all.quality - policy.tolerance, 0.0
        else:
            point = run.curve.everyone if policy.all else run.curve.default
            point = point if policy.budget is None else run.curve.around(policy.budget)[0]
            promised, error = point.quality, point.error
        return score.quality + CLEAR_LEAD * math.hypot(score.error, error) < promised

    def _costs_more(self, one: EvaluationRun, other: EvaluationRun, factor: float) -> bool:
        more = one.answers.cost - other.answers.cost
        is_clear = self.new.rows.turns.standard_errors(more) > CLEAR_LEAD
        return bool(is_clear and one.answers.cost.mean() > factor * other.answers.cost.mean())


def _quality(run: EvaluationRun) -> Floats:
    """Return each row's quality for its caller, to whom an abstention is of no use."""
    return np.where(run.answers.abstained, 0, run.answers.quality)
