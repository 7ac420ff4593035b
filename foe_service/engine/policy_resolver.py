"""What a bundle offers with today's experts and prices, and the point that meets each policy."""

import logging
import math
from collections.abc import Collection
from functools import lru_cache

import numpy as np

from experts.core.meter import BYTES_PER_TOKEN, lengths_of
from experts.core.types import Input, Options
from foe_service.bundle.bundle import Bundle, labels_of
from foe_service.bundle.pricing import CostEstimate
from foe_service.config.abilities import able_experts
from foe_service.config.loader import Config
from foe_service.core.errors import InputError
from foe_service.core.policy import ROUNDING, Policy
from foe_service.engine.abstention import Thresholds
from frugal.calibration import OperatingPoints
from frugal.curve import Point
from frugal.planner import PLANNED
from frugal.steering import SLACK, AnswerRates, Steering
from frugal.tolerance import count_certified, rows_needed
from fuser.arrays import Bools

log = logging.getLogger(__name__)


def _no_gain(cost: float) -> str:
    return f"spending more than {cost:.3g} showed no clear gain in training"


class PolicyResolver:
    """Checks a policy, and turns it into a point on the curve."""

    def __init__(self, bundle: Bundle, config: Config, without: Collection[str] = ()) -> None:
        """`without` are experts of the config that may not be asked."""
        self.bundle = bundle
        self._prices = bundle.cost_model(config)
        known = [expert for expert in bundle.experts if expert.name in config.experts]
        best = max(known, key=lambda expert: expert.solo_quality).name
        self.baseline_name = config.reference or best
        is_known = self.baseline_name in bundle.names
        self.baseline = bundle.columns.index(self.baseline_name) if is_known else None
        self._baseline_spec = config.experts[self.baseline_name]
        if without:
            config = config.only(config.experts.keys() - without)
        self._config = config
        self.cost_model = bundle.cost_model(config) if without else self._prices
        self.operating_points = bundle.operating_points
        if self.cost_model != bundle.cost_model(bundle.own_config()):
            log.info("Measuring the curve again, for these experts and prices")
            trained = self.cost_model.apply(bundle.trained)
            held_out = self.cost_model.apply(bundle.held_out)
            labels = labels_of(bundle.training, bundle.task)
            self.operating_points = OperatingPoints.measure(bundle.folds, trained, held_out, labels)
        self.parts = config.plain_parser.parts
        self._loss_range = bundle.task.loss_range
        if not config.settings.kind.is_bounded:
            self._loss_range = config.settings.loss_range or self._loss_range
        self.curve = self.operating_points.curve
        self.thresholds = Thresholds(bundle, self.cost_model)
        # Callers choose these keys, so only the latest are remembered.
        self.certify = lru_cache(256)(self._certify)
        self._accounts = lru_cache(4096)(self._new_steering)

    def baseline_price(
        self, estimate: CostEstimate, item: Input | None, options: Options | None
    ) -> float:
        """What the reference, or else the best single expert, is expected to charge."""
        if self.baseline is None:  # no record says how much it writes, so that counts as nothing
            tokens = sum(lengths_of(item or "", options)) / BYTES_PER_TOKEN
            return float(self._baseline_spec.cost.of(tokens, 0))
        if not self.cost_model.available[self.baseline]:
            estimate = self._prices.estimate(item, options)
        return estimate.prices.item(self.baseline, 0)

    def check(self, policy: Policy, estimate: CostEstimate, available: Bools) -> None:
        """Refuse a policy that affords no expert, naming the least that would do."""
        expected = self.cost_model.expected
        if self.cost_model.lowers_caps:
            expected = expected.clip(max=self.curve.frontier[0].cost)
        for name, given, least in (
            ("max_cost", policy.max_cost, estimate.reserve),
            ("budget", policy.budget if self.bundle.is_trained else None, expected),
        ):
            if given is not None and given * ROUNDING < (
                cheapest := min(least[available].tolist())
            ):
                raise InputError(
                    f"`{name}` is {given:.12g}, which affords no expert; "
                    f"the least that would do is {cheapest:.12g}",
                    param=name,
                )

    def check_input(
        self, policy: Policy, item: Input | None, options: Options | None = None, live: bool = True
    ) -> None:
        able, sent = self.able(options, live)
        self.check(policy, self.cost_model.estimate(item, sent), able)

    def able(self, options: Options | None, live: bool) -> tuple[Bools, Options | None]:
        """[experts]: who may be asked, and the options that they are sent. A record has its own."""
        if options is None or not live:
            return self.cost_model.available.copy(), options
        known = [name for name in self.bundle.names if name in self._config.experts]
        samples, options = able_experts(self._config, known, options)
        return np.array([name in samples for name in self.bundle.columns]), options

    def point(
        self, policy: Policy, draw: float, steering: Steering | None
    ) -> tuple[Point, str | None]:
        """The point to plan by, and a note where the policy is not met in the plain way."""
        if not self.bundle.is_trained:
            note = "there is no bundle yet, so the reference answers whatever the `budget`"
            return self.curve.everyone, None if policy.budget is None else note
        if policy.budget is not None:
            point = self.curve.for_budget(steering.aim if steering else policy.budget, draw)
            if (least := self.curve.frontier[0].cost) > policy.budget * SLACK:
                return point, f"over budget: this planner's cheapest policy costs {least:.3g}"
            if steering and steering.is_stuck:
                return point, "over budget: even the cheapest plan now costs more"
            most = self.curve.frontier[-1].cost
            if most * SLACK < min(policy.budget, self.curve.everyone.cost):
                return point, f"under budget: {_no_gain(most)}"
            return point, None
        if policy.tolerance is not None:
            return self.certify(policy.tolerance)
        if policy.all or policy.max_cost is not None:
            return self.curve.everyone, None
        default = self.curve.default
        return default, _no_gain(default.cost) if self.curve.holds_back else None

    def steering(self, budget: float, policy: Policy) -> Steering:
        """Limits make requests cheaper, which must not be credit for callers who have none.

        Caps within a factor of two share an account, since a caller may vary its cap.
        """
        binds = policy.max_cost is not None and policy.max_cost < self.curve.everyone.cost
        cap = math.frexp(policy.max_cost or 0)[1] if binds else None
        return self._accounts(budget, cap, policy.deadline_ms is not None)

    def _new_steering(self, budget: float, *limits: object) -> Steering:
        examples = self.bundle.trained.examples
        rates = examples.evidence.seen.sum(0) / np.maximum(examples.asked.sum(0), 1)
        return Steering(budget, self.curve, AnswerRates(rates.tolist()))

    def _certify(self, tolerance: float) -> tuple[Point, str | None]:
        quality_gaps, loss_range = self.operating_points.quality_gaps, self._loss_range
        if loss_range is None:
            raise InputError(
                "`tolerance` needs `loss_range` in the config for this metric", param="tolerance"
            )
        costliest_first = self.curve.points[-2::-1]
        safest, whom = self._safest()
        if count := count_certified(quality_gaps[-2::-1], tolerance, loss_range):
            return min([*costliest_first[:count], safest], key=lambda point: point.cost), None
        held_out, needed = quality_gaps.shape[1], rows_needed(tolerance, loss_range)
        reason = f"no cheaper policy could be certified on the {held_out} held-out rows"
        if tolerance == 0:
            reason = "no number of rows can certify a tolerance of 0"
        elif held_out < needed:
            reason = (
                f"too few rows to certify a tolerance of {tolerance:g}: training held out "
                f"{held_out}, and it takes at least {needed}"
            )
        return safest, f"asking {whom}: {reason}"

    def _safest(self) -> tuple[Point, str]:
        """What a tolerance is measured from, and so what meets any."""
        training, columns = self.bundle.training, self.bundle.columns
        for point in self.curve.singles if training["by_reference"] else ():
            if point.first_expert in (PLANNED, columns.index(training["reference"] or "")):
                return point, "the reference"
        return self.curve.everyone, "everyone"
