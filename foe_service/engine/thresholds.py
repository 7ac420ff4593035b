"""The confidence below which a request under `min_accuracy` is not answered."""

import asyncio
import math
from functools import lru_cache
from threading import Lock

import numpy as np

from foe_service.bundle.bundle import HELD_OUT_SHARE, MIN_HELD_OUT, Bundle
from foe_service.bundle.pricing import CostModel
from foe_service.core.constants import ROUNDING
from foe_service.core.errors import InputError
from foe_service.core.policy import Policy
from frugal.curve import Point, aims
from frugal.min_accuracy import Certificate, certify, is_right_or_wrong
from frugal.replay import Outcomes, replay
from frugal.tolerance import RISK
from fuser.arrays import Bools, Floats

MAX_TRAINED, MAX_REMEMBERED = 4000, 4096

Judged = tuple[Floats, Bools]  # each row's confidence, and whether it was right


class Thresholds:
    """Certifies each threshold when first asked, by replaying its point under its cap."""

    def __init__(self, bundle: Bundle, cost_model: CostModel) -> None:
        self._bundle, self._cost_model = bundle, cost_model
        self.replayed = lru_cache(256)(self._replay)
        self._known: dict[tuple[object, ...], Certificate] = {}
        self._lock = Lock()

    async def under(
        self, policy: Policy, max_cost: float | None, point: Point, doubt: str | None
    ) -> tuple[float, str | None]:
        """Return the threshold, with a note if it is infinite. Replaying is done off the loop."""
        if policy.min_accuracy is None:
            return -math.inf, None
        if doubt:
            return math.inf, f"answering nothing: {doubt}"
        risk = RISK if policy.budget is None else RISK / 2  # a budget mixes two points
        terms = point, max_cost, policy.min_accuracy, risk
        found = self._known.get(terms) or await asyncio.to_thread(self._certify, *terms)
        if found.threshold < math.inf:
            return found.threshold, None
        return math.inf, f"answering nothing: {self._why(found, policy.min_accuracy)}"

    def _certify(
        self, point: Point, max_cost: float | None, least: float, risk: float
    ) -> Certificate:
        with self._lock:
            found = certify(*self.replayed(point, max_cost), least, risk)
            if len(self._known) >= MAX_REMEMBERED:
                self._known.clear()
            self._known[point, max_cost, least, risk] = found
        return found

    def _replay(self, point: Point, max_cost: float | None) -> tuple[Judged, Judged]:
        bundle, cap = self._bundle, None if max_cost is None else max_cost * ROUNDING
        measured = bundle.measured.take(slice(MAX_TRAINED))
        trained = self._judged(
            bundle.folds.replay(self._cost_model.apply(measured), aims([point]), cap)
        )
        if not len(bundle.held_out):
            return trained, (np.zeros(0), np.zeros(0, bool))
        held_out = self._cost_model.apply(bundle.held_out)
        confidence, right = self._judged(replay(bundle.folds.pooled, held_out, aims([point]), cap))
        drawn = held_out.turns.independent()
        return trained, (confidence[drawn], right[drawn])

    def _judged(self, outcomes: Outcomes) -> Judged:
        if not is_right_or_wrong(self._bundle.task, outcomes.quality):
            raise InputError(
                "`min_accuracy` needs answers that are right or wrong, and this bundle's quality "
                f"is {self._bundle.training['quality']}, which comes in degrees",
                param="min_accuracy",
            )
        return outcomes.confidence[0], outcomes.quality[0] == 1

    def _why(self, found: Certificate, least: float) -> str:
        if found.rows_needed is None:
            return f"under this policy, even the surest answers in training fell short of {least:g}"
        held_out = len(self._bundle.held_out)
        needed = max(found.rows_needed, MIN_HELD_OUT, math.ceil(1.25 * held_out))
        return (
            f"too few rows to certify a `min_accuracy` of {least:g}: training held out {held_out}, "
            f"and about {needed} would do, which takes {math.ceil(needed / HELD_OUT_SHARE)} "
            "labelled rows"
        )
