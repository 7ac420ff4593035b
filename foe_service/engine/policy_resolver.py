"""What a bundle offers with today's experts and prices, and the point that meets each policy."""

import logging
import math
from collections.abc import Collection, Container
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from experts.core.calls import Call
from experts.core.meter import Size
from experts.core.types import Input, Options
from foe_service.bundle.bundle import Bundle, labels_of
from foe_service.bundle.compatibility import changed_since
from foe_service.bundle.pricing import CostEstimate, CostModel
from foe_service.config.abilities import Able, able_experts
from foe_service.config.loader import Config
from foe_service.core.constants import ROUNDING
from foe_service.core.errors import InputError
from foe_service.core.policy import Policy, check_affords
from foe_service.engine.baseline import Baseline
from foe_service.engine.conversations import Turn
from foe_service.engine.thresholds import Thresholds
from frugal.calibration import OperatingPoints, curve_of
from frugal.curve import Curve, Mix, Point, aims
from frugal.planner import PLANNED
from frugal.steering import SLACK, AnswerRates, Steering
from frugal.tolerance import count_certified, rows_needed
from fuser.arrays import Bools

log = logging.getLogger(__name__)


BUDGET_STEP = 1.2  # the factor between the budgets that have accounts
MAX_REPLAYED = 2000  # rows, for the curve under a ceiling


class Promise(NamedTuple):
    """The cost and quality of the default policy, of asking everyone, and of each budget."""

    default: Point
    everyone: Point
    frontier: list[Point]


def _no_gain(cost: float) -> str:
    return f"spending more than {cost:.3g} showed no clear gain in training"


class PolicyResolver:
    """Checks a policy, and turns it into a point on the curve."""

    def __init__(self, bundle: Bundle, config: Config, without: Collection[str] = ()) -> None:
        """`without` are experts of the config that may not be asked."""
        self.bundle = bundle
        known = [expert for expert in bundle.single_experts if expert.name in config.experts]
        self.baseline = config.reference or max(known, key=lambda e: e.solo_quality).name
        all_prices = bundle.cost_model(config)
        self._baseline_model = CostModel.of_one(config.experts[self.baseline].meter)
        self._baseline_column = 0
        if self.baseline in bundle.names:
            self._baseline_model = all_prices
            self._baseline_column = bundle.calls.column(Call(self.baseline))
        self._config = config.only(config.experts.keys() - without) if without else config
        self.cost_model = bundle.cost_model(self._config) if without else all_prices
        self.operating_points = bundle.operating_points
        if self.cost_model != bundle.cost_model(bundle.own_config()):
            log.info("Measuring the curve again, for these experts and prices")
            trained, held_out = map(self.cost_model.apply, (bundle.trained, bundle.held_out))
            labels = labels_of(bundle.training, bundle.task)
            self.operating_points = OperatingPoints.measure(
                bundle.folds, trained, held_out, labels, bundle.operating_points.curve.default
            )
        self._loss_range = bundle.task.loss_range
        if not config.settings.kind.is_bounded:
            self._loss_range = config.settings.loss_range or self._loss_range
        self.curve = self.operating_points.curve
        self.doubt: str | None = None  # why it can certify nothing
        if changed := changed_since(bundle, self._config):
            self.doubt = (
                "nothing is certified until you collect and train again, "
                f"since {', '.join(changed)} changed after training"
            )
        self.thresholds = Thresholds(bundle, self.cost_model)
        # Callers choose these keys, so only the latest are remembered.
        self.certify = lru_cache(256)(self._certify)
        self._accounts = lru_cache(4096)(self._new_steering)
        self.promise = lru_cache(2)(self._promise)

    @cached_property
    def uncapped(self) -> "PolicyResolver":
        """The same with no token caps, for callers of /v1/plan who have not said they keep them."""
        if not self.cost_model.lowers_caps:
            return self
        specs = self._config.experts.items()
        whole = {name: spec.model_copy(update={"cut_off": False}) for name, spec in specs}
        return PolicyResolver(self.bundle, replace(self._config, experts=whole))

    def price(
        self, item: Input | None, options: Options | None, turn: Turn | None
    ) -> tuple[CostEstimate, Baseline]:
        """Price each call, and the reference as if it had been asked about every turn."""
        model, size = self.cost_model, turn.size if turn else None
        if size is None and item is not None and not (model.flat and self._baseline_model.flat):
            size = Size.of(item, options)
        if turn and not model.flat:
            experts = [call.expert for call in self.bundle.calls]
            estimate = model.estimate(
                size, options, turn.seen(model.cache, experts), turn.spared(experts)
            )
        else:
            estimate = model.estimate(size, options)
        whole, column = self._baseline_model, self._baseline_column
        is_unknown = self.baseline not in self.bundle.names
        if not (turn and turn.previous_length and whole.has_caches):
            own = estimate if whole is model else whole.estimate(size, options)
            return estimate, Baseline(own, column, lacks_writing=is_unknown)
        own = whole.estimate(size, options, turn.seen_by_all(whole.cache))
        is_behind = turn.previous_time is None or turn.is_behind(self.baseline)
        return estimate, Baseline(own, column, is_behind, is_unknown)

    def alone(self, able: Bools) -> Bools:
        """Return those of them that need no drafts. Raises InputError if there are none."""
        if not (roster := self.bundle.roster).reads:
            return able
        if not (alone := able & ~roster.needs.any(1)).any():
            raise InputError(
                "only experts with `reads` can take this request, and not their drafts"
            )
        return alone

    def check_cap(self, policy: Policy, estimate: CostEstimate, able: Bools) -> None:
        """Refuse a `max_cost` that affords no expert, naming the least that would do."""
        if policy.max_cost is not None:
            check_affords(
                "max_cost", policy.max_cost, min(estimate.reserve[self.alone(able)].tolist())
            )

    def check_budget(self, policy: Policy, able: Bools) -> None:
        """Refuse a `budget` likewise."""
        if policy.budget is not None:
            least = min(self.cost_model.expected[self.alone(able)].tolist())
            if self.cost_model.lowers_caps:
                least = min(least, self.curve.frontier[0].cost)
            check_affords("budget", policy.budget, least)

    def check_input(
        self, policy: Policy, item: Input | None, options: Options | None = None, live: bool = True
    ) -> None:
        able, (_, sent, _) = self.able(options, live)
        self.check_cap(policy, self.price(item, sent, None)[0], able)
        self.check_budget(policy, able)

    def able(
        self, options: Options | None, live: bool, unable: Container[str] = ()
    ) -> tuple[Bools, Able]:
        """Return who may be asked, by column, and what they are sent. A record has its own."""
        if options is None or not live:
            return self.cost_model.available.copy(), Able([], options)
        known = [n for n in self.bundle.names if n in self._config.experts and n not in unable]
        able = able_experts(self._config, known, options, self.bundle.reply_form is not None)
        return np.array([name in able.calls for name in self.bundle.columns]), able

    def point(
        self,
        policy: Policy,
        draw: float,
        steering: Steering | None,
        aim: float | None = None,
        doubt: str | None = None,
    ) -> tuple[Point, str | None]:
        """Return the point to plan by, and a note where the policy is not met in the plain way."""
        if policy.budget is not None:
            aim = steering.aim(policy.budget) if steering else aim
            point = self.curve.for_budget(policy.budget if aim is None else aim, draw)
            least = self.curve.frontier[0].cost
            if least > policy.budget * SLACK:
                return point, f"over budget: this planner's cheapest policy costs {least:.3g}"
            if steering and steering.is_stuck(policy.budget):
                return point, "over budget: even the cheapest plan now costs more"
            most = self.curve.frontier[-1].cost
            if most * SLACK < min(policy.budget, self.curve.everyone.cost):
                return point, f"under budget: {_no_gain(most)}"
            return point, None
        if policy.tolerance is not None and doubt:
            safest, whom = self._safest()
            return safest, f"asking {whom}: {doubt}"
        if policy.tolerance is not None:
            return self.certify(policy.tolerance)
        if policy.all:
            return self.curve.everyone, None
        default = self.curve.default
        return default, _no_gain(default.cost) if self.curve.holds_back else None

    def mix(self, policy: Policy) -> Mix:
        """Return the points that a policy's requests get, but for steering and limits."""
        if policy.budget is not None:
            return self.curve.around(policy.budget)
        return Mix.of(self.point(policy, 0, None, None, self.doubt)[0])

    def steering(self, policy: Policy, key: str) -> Steering | None:
        """Return the key's account of the policy's budget, if it has one.

        Limits make requests cheaper, which must not be credit for callers who have none. A caller
        may compute its budget and its cap anew each time, so those that are near share an account.
        """
        if not policy.budget:
            return None
        binds = policy.max_cost is not None and policy.max_cost < self.curve.everyone.cost
        cap = math.frexp(policy.max_cost or 0)[1] if binds else None
        budget = BUDGET_STEP ** round(math.log(policy.budget, BUDGET_STEP))
        return self._accounts(budget, key, cap, policy.deadline_ms is not None)

    def _promise(self, ceiling: float | None) -> Promise:
        """Return the curve's points. Under a ceiling that binds, they are replayed with it."""
        curve = self.curve
        promise = Promise(curve.default, curve.everyone, curve.frontier)
        if ceiling is None:
            return promise
        rows = self.cost_model.apply(self.bundle.measured.take(slice(MAX_REPLAYED)))
        if rows.reserves[:, :, 0].sum(1).max() <= ceiling:
            return promise
        wanted = aims([curve.default, curve.everyone, *curve.frontier])
        outcomes = self.bundle.folds.replay(rows, wanted, ceiling * ROUNDING)
        default, everyone, *frontier = curve_of(wanted.cost_weights, outcomes, rows.turns).points
        return Promise(default, everyone, Curve(tuple(frontier)).frontier)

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
        """Return the point that a tolerance is measured from, and so the one that meets any."""
        training, columns = self.bundle.training, self.bundle.columns
        for point in self.curve.singles if training["by_reference"] else ():
            if point.first_expert in (PLANNED, columns.index(training["reference"] or "")):
                return point, "the reference"
        return self.curve.everyone, "everyone"
