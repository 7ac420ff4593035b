"""A route is one project's way of answering: its config, its started experts, and who decides.

It is built whole, and then does not change. When its bundle, its config or its degraded experts do,
a gateway builds another. A `TrainedRoute` (trained.py) plans by a bundle, and a `PassThroughRoute`
sends everything to one expert.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np

from experts.chat.common import without
from experts.core.calls import Call
from experts.core.meter import Size
from experts.core.types import Input, Options
from experts.specs.kinds import ChatSpec
from foe_service.bundle.bundle import Bundle, Profile, TrainingSummary, calls_of, untrained_summary
from foe_service.bundle.pricing import CostEstimate, CostModel
from foe_service.config.abilities import able_experts
from foe_service.config.loader import JUDGE, STUDENT, Config
from foe_service.core.errors import InputError
from foe_service.core.policy import Policy, check_affords, under_ceiling
from foe_service.data.judging import judge_config, judges_agreement
from foe_service.engine.baseline import Baseline
from foe_service.engine.conversations import Turn
from foe_service.engine.explain import explain_choice
from foe_service.engine.policy_resolver import Promise
from foe_service.engine.request import NOTHING, Decision, Request, State, Terms
from foe_service.pool.pool import Pool, ReplicaSet, Start, start_pool, start_replicas
from frugal.curve import Point
from frugal.planner import EVERYONE


class Route(ABC):
    """What the request loop needs of any route."""

    bundle: Bundle | None = None
    checksum: str | None = None  # of that bundle
    degraded: tuple[str, ...] = ()  # experts that it plans around
    reads_confidence: Collection[str] = ()  # the experts whose confidence its bundle has learnt
    is_named: bool = False  # it serves the requests that name one expert
    training: TrainingSummary
    baseline: str  # the expert that savings are stated against

    def __init__(
        self,
        config: Config,
        profiles: Sequence[Profile],
        start: Start | None,
        audits: bool,
        before: "Route | None",
    ) -> None:
        """Start the experts, unless `start` is None. Those of the route `before` are kept.

        For `audits`, the judge starts too, and so do the experts that no request may ask.
        """
        self.config = config
        self.profiles = {profile.name: profile for profile in profiles}
        self.calls = calls_of(profiles)
        asked = [name for name in self.profiles if name in config.experts]
        wanted = config.experts if audits else asked
        live = [name for name in wanted if config.experts[name].kind]
        self.started: Pool = {}
        if start:
            kept = before._reusable(config) if before else {}
            started = kept | start_pool(config, [name for name in live if name not in kept], start)
            self.started = {name: started[name] for name in live}
        self.pool = {name: self.started[name] for name in asked if name in self.started}
        self.fingerprints = {
            name: config.experts[call.expert].fingerprint or ""
            for name, call in config.calls.items()
        }
        self.judge: ReplicaSet | None = None
        if config.judge:
            judging = judge_config(config, judges_agreement(config))
            self.fingerprints[JUDGE] = judging.experts[JUDGE].fingerprint or ""
            self.judge = start_pool(judging, [JUDGE])[JUDGE] if audits else None

    @abstractmethod
    async def admit(
        self, request: Request, ceiling: float | None = None, steer: bool = False
    ) -> Terms:
        """Settle the terms of a request to the live experts. Raises InputError to refuse it."""

    @abstractmethod
    async def admit_recorded(self, request: Request, lowers_caps: bool = True) -> Terms:
        """Likewise, for a request whose outputs come from a record or from its caller."""

    @abstractmethod
    async def decide(self, state: State, is_alone: bool = True) -> Decision:
        """Say whom to ask next. A request that is not alone may be planned with others."""

    @abstractmethod
    def answer(self, state: State, decision: Decision) -> dict[str, Any]:
        """Return the answer from the outputs so far, as fields of a prediction."""

    @abstractmethod
    def check(self, policy: Policy) -> None:
        """Refuse a policy that affords no live expert, whatever the input."""

    @abstractmethod
    def curve(self, ceiling: float | None = None) -> Promise:
        """Return what it can promise, if no request may cost more than the `ceiling`."""

    @property
    def users_pool(self) -> Pool:
        """The live experts but for the student, which cannot serve every request alone."""
        return without(self.pool, STUDENT) if self.config.has_student else self.pool

    def policy_for(self, given: Policy) -> Policy:
        """Return what a request is served under, given what it asks for."""
        return given if self.is_named else given.or_else(self.config.policy)

    def without(self, degraded: Collection[str]) -> Self:
        """Return the route that plans around these experts."""
        return self

    def options_for(self, call: Call, asked: Options | None) -> Options | None:
        """Return what to send with a call, given what the caller asked for."""
        options = call.options(asked)
        if (
            call.expert in self.reads_confidence
            and self.config.experts[call.expert].kind == "openai"
        ):
            return replace(options or Options(), logprobs=True)
        return options

    def allowing_for_overruns(self, estimate: CostEstimate) -> CostEstimate:
        pool = self.pool
        overruns = [pool[c.expert].overrun if c.expert in pool else 0.0 for c in self.calls]
        return estimate.allowing_for(overruns)

    def _reusable(self, config: Config) -> Pool:
        """Return the started experts that this config would not start differently."""
        if config.settings != self.config.settings:
            return {}
        names = self.started.keys() & config.experts.keys()
        same = {name: self.started[name].on_terms_of(config.experts[name]) for name in names}
        return {name: expert for name, expert in same.items() if expert}


class PassThroughRoute(Route):
    """One expert answers every request: the reference on day zero, or one that is named."""

    def __init__(
        self,
        config: Config,
        start: Start = start_replicas,
        audits: bool = False,
        before: Route | None = None,
        expert: str | None = None,
    ) -> None:
        name, self.is_named = expert or config.reference, expert is not None
        if name is None:
            raise config.error(
                ("reference",),
                "with no bundle, requests go to the reference: name the expert that you rely on "
                "today with `reference: NAME` or --reference, or name a bundle that `foe train` "
                "wrote",
            )
        self._spec = spec = config.experts[name]
        if not spec.kind:
            raise config.error(
                ("experts", name), f"the reference {name} needs a `kind` to be asked"
            )
        profile = Profile(name, spec.meter, spec.label_map, spec.domain, spec.fingerprint, None, 1)
        super().__init__(config, [profile], start, audits, before)
        self.baseline, self.training = name, untrained_summary(name)
        self._cost_model = CostModel.of_one(profile.meter)
        self._point = Point(EVERYONE, spec.cost.per_call, quality=1, calls=1, error=0)

    async def admit(
        self, request: Request, ceiling: float | None = None, steer: bool = False
    ) -> Terms:
        policy = request.policy
        if policy.min_accuracy is not None:
            raise InputError("`min_accuracy` needs a trained bundle", param="min_accuracy")
        options = request.options
        if options and options.original and isinstance(self._spec, ChatSpec):
            options = replace(options, is_direct=True)
        _, options, left_out = able_experts(self.config, [self.baseline], options, has_form=False)
        estimate = self._estimate(request.input, options, request.turn)
        check_affords("max_cost", policy.max_cost, estimate.reserve.item())
        max_cost, notes = under_ceiling(policy.max_cost, ceiling, estimate.reserve.item())
        if policy.budget is not None:
            why = "there is no bundle yet, so the reference answers"
            why = f"{self.baseline} was named, and answers" if self.is_named else why
            notes += (f"{why} whatever the `budget`",)
        notes += left_out
        baseline, able = Baseline(estimate, 0), np.ones(1, bool)
        return Terms(self.calls, able, options, estimate, max_cost, baseline, self._point, notes)

    async def admit_recorded(self, request: Request, lowers_caps: bool = True) -> Terms:
        return await self.admit(request)

    async def decide(self, state: State, is_alone: bool = True) -> Decision:
        output = state.outputs.get(0)
        ask, stop = [], None
        if output and self.config.plain_parser.answer_of(output) is not None:
            stop = "all"
        elif state.unasked[0] and state.time_left_ms > 0:
            ask = list(self.calls)
        else:
            stop = "no_answer"
        explanation = explain_choice(ask, stop) if state.request.policy.explain else None
        return Decision(ask, stop, NOTHING, explanation, final=True)

    def answer(self, state: State, decision: Decision) -> dict[str, Any]:
        output, parser = state.outputs[0], self.config.plain_parser
        if parser.task.answer == "text":
            return {"output": output.text, "confidence": None, "chosen": self.baseline}
        probs = {"probs": output.probs} if output.probs else {}
        return {"output": parser.answer_of(output), "confidence": None} | probs

    def check(self, policy: Policy) -> None:
        check_affords("max_cost", policy.max_cost, self._estimate("", None, None).reserve.item())

    def curve(self, ceiling: float | None = None) -> Promise:
        return Promise(self._point, self._point, [self._point])

    def _estimate(
        self, item: Input | None, options: Options | None, turn: Turn | None
    ) -> CostEstimate:
        """Reserve little: with nobody else to ask, a short reply is better than none."""
        size = turn.size if turn else Size.of(item or "", options)
        spared = turn.spared([self.baseline]) if turn else ()
        estimate = self._cost_model.estimate(size, options, spared=spared)
        least = np.full((1, 1), estimate.meters[0].least(size.most_tokens))
        return self.allowing_for_overruns(replace(estimate, reserves=least))
