"""The route that plans by a bundle."""

import copy
import math
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from experts.core.expert import Expert
from experts.core.types import Input
from foe_service.bundle.bundle import Bundle
from foe_service.bundle.compatibility import check_compatible, encoder_for
from foe_service.config.loader import STUDENT, Config
from foe_service.core.errors import InputError
from foe_service.core.inputs import check_kind, digest
from foe_service.core.policy import Policy, under_ceiling
from foe_service.data.records import Record
from foe_service.engine.batcher import PlanBatcher
from foe_service.engine.policy_resolver import PolicyResolver, Promise
from foe_service.engine.reading import Reader
from foe_service.engine.request import Decision, Request, State, Terms
from foe_service.engine.route import Route
from foe_service.pool.pool import Start, start_replicas
from frugal.curve import Curve
from frugal.planner import PLANNED
from fuser.arrays import Floats

if TYPE_CHECKING:
    from experts.local.sentences import SentenceEncoder

STRANGE = "this input is unlike those that the student learnt from"


class TrainedRoute(Route):
    """A bundle under a config, with its curve at today's prices."""

    bundle: Bundle

    def __init__(
        self,
        bundle: Bundle,
        config: Config | None = None,
        start: Start | None = start_replicas,
        audits: bool = False,
        before: Route | None = None,
    ) -> None:
        """Check the config, start its experts, and measure the curve if prices have changed."""
        config = bundle.completing(config or bundle.own_config())
        self.bundle, self.checksum, self.training = bundle, bundle.checksum, bundle.training
        self.encoder: SentenceEncoder | None
        self.resolver: PolicyResolver  # with every configured expert
        if isinstance(before, TrainedRoute) and before.bundle is bundle and before.config is config:
            self.encoder, self.resolver = before.encoder, before.resolver
        else:
            check_compatible(bundle, config)
            self.encoder = encoder_for(bundle, config)
            self.resolver = PolicyResolver(bundle, config)
        student = bundle.student if config.has_student else None
        self._reader = Reader(bundle.input_encoder, student, self.encoder)
        start = start and partial(_start_any, start, self._reader)
        super().__init__(config, bundle.experts, start, audits, before)
        self.served = self._resolver_without(()) if self.pool else self.resolver
        self.baseline = self.resolver.baseline
        confident = map(np.any, bundle.trained.examples.evidence.signals[:, :, 0].T)
        self.reads_confidence = {call.expert for call in compress(self.calls, confident)}
        self._detour: PolicyResolver | None = None  # without the degraded experts
        self._batcher = PlanBatcher(bundle.folds.pooled, bundle.roster)

    @property
    def planning(self) -> PolicyResolver:
        """The resolver of live requests, which leaves out degraded experts if there are others."""
        return self._detour or self.served

    def without(self, degraded: Collection[str]) -> Self:
        names = tuple(name for name in self.pool if name in degraded)
        if names == self.degraded:
            return self
        route = copy.copy(self)
        route.degraded = names
        route._detour = None
        if names and self.users_pool.keys() - names:
            route._detour = self._resolver_without(names)
        return route

    async def admit(
        self, request: Request, ceiling: float | None = None, steer: bool = False
    ) -> Terms:
        """Admit the request, leaving out degraded experts if the others can serve it."""
        self._require_experts(request.policy)
        check_kind(request.input or "", self.training["input_kind"])
        sound = (expert for name, expert in self.users_pool.items() if name not in self.degraded)
        if self._detour and any(expert.admits for expert in sound):
            with suppress(InputError):
                terms = await self._terms(self._detour, request, True, ceiling, steer)
                return self._noting(terms, "degraded, and left out")
        terms = await self._terms(self.served, request, True, ceiling, steer)
        return self._noting(terms, "degraded, but needed here") if self.degraded else terms

    async def admit_recorded(self, request: Request, lowers_caps: bool = True) -> Terms:
        return await self._terms(self.resolver if lowers_caps else self.resolver.uncapped, request)

    async def decide(self, state: State, is_alone: bool = True) -> Decision:
        return await self._batcher.decide(state, is_alone)

    def answer(self, state: State, decision: Decision) -> dict[str, Any]:
        return self.bundle.task.answer(decision.belief, state.outputs, self.calls.names)

    def check(self, policy: Policy) -> None:
        self._require_experts(policy)
        self.served.check_input(policy, "")

    def curve(self, ceiling: float | None = None) -> Promise:
        resolver = self.planning if self.users_pool else self.resolver
        promise, policy = resolver.promise(ceiling), self.policy_for(Policy.of())
        if policy.budget is not None:
            return promise._replace(
                default=Curve(tuple(promise.frontier)).around(policy.budget).mean
            )
        if policy.tolerance is not None:
            return promise._replace(default=resolver.mix(policy).mean)
        return promise._replace(default=promise.everyone) if policy.all else promise

    def check_records(self, records: Iterable[Record], policy: Policy) -> None:
        """Find what is wrong with any row before money is spent on the first."""
        for record in records:
            is_live = record.outputs is None
            if is_live:
                record.require_input()
                if not self._can_ask(policy):
                    raise record.error("this row has no `outputs`, and no expert has a `kind`")
            resolver = self.served if is_live else self.resolver
            try:
                resolver.check_input(policy, record.input, record.options, is_live)
            except InputError as error:
                raise record.error(str(error)) from None

    async def _terms(
        self,
        resolver: PolicyResolver,
        request: Request,
        live: bool = False,
        ceiling: float | None = None,
        steer: bool = False,
    ) -> Terms:
        """Price the input, check the policy, and pick the point to plan by."""
        item, policy = request.input, request.policy
        able, (_, options, left_out) = resolver.able(request.options, live, self._unable(request))
        estimate, baseline = resolver.price(item, options, request.turn)
        if live:
            estimate = self.allowing_for_overruns(estimate)
        input_features, guess = await self._reader.read(item, request.options)
        if self.config.has_student and guess is None and able[:-1].any() and policy.budget is None:
            able[-1] = False  # so that a cap which affords only it is refused
        resolver.check_cap(policy, estimate, able)
        if is_detour := resolver is self._detour:  # it is better to overspend than to answer badly
            self.served.check_budget(policy, self.served.cost_model.available)
        else:
            resolver.check_budget(policy, able)
        least = 0.0 if ceiling is None else estimate.reserve[resolver.alone(able)].min()
        max_cost, notes = under_ceiling(policy.max_cost, ceiling, least)

        key = request.caller.key if request.caller else ""
        steering = resolver.steering(policy, key) if steer else None
        draw = 0.0 if policy.budget is None else draw_of(self.bundle, item, request.id)
        doubt = resolver.doubt
        if live and self.degraded and not is_detour:
            doubt = "nothing is certified with a degraded expert, until a refresh or its recovery"
        point, note = resolver.point(policy, draw, steering, request.aim, doubt)
        threshold, why_none = await resolver.thresholds.under(policy, max_cost, point, doubt)
        if guess and guess.is_strange:  # it is the student's only if nobody else can be afforded
            notes += (STRANGE,)
            most = 0 if policy.budget == 0 else math.inf if max_cost is None else max_cost
            able[-1] &= not (resolver.alone(able) & (estimate.reserve <= most))[:-1].any()
        elif self.config.has_student:
            able[-1] &= guess is not None
        terms = Terms(
            calls=self.calls,
            able=able,
            options=options,
            estimate=estimate,
            max_cost=max_cost,
            baseline=baseline,
            point=point,
            notes=tuple(filter(None, [note, *left_out, *notes, why_none])),
            input_features=input_features,
            guess=guess,
            threshold=threshold,
            steering=steering,
        )
        markup = steering.answer_rates.markup() if steering else None
        return terms if markup is None else _marked_up(terms, markup)

    def _unable(self, request: Request) -> list[str]:
        """Return the experts that have lately refused the tools that this request needs."""
        if not (request.options and "tools" in request.options.needs):
            return []
        return [name for name, expert in self.pool.items() if expert.refuses_tools]

    def _resolver_without(self, names: Collection[str]) -> PolicyResolver:
        """Measure the curve of the other live experts, which may take seconds."""
        known = self.config.experts.keys() & self.bundle.names
        without = {name for name in known if name not in self.pool or name in names}
        return PolicyResolver(self.bundle, self.config, without) if without else self.resolver

    def _can_ask(self, policy: Policy) -> bool:
        """The student alone serves only a policy that limits cost, and so may mean just that."""
        is_limited = policy.budget is not None or policy.max_cost is not None
        return bool(self.pool if is_limited else self.users_pool)

    def _require_experts(self, policy: Policy) -> None:
        if not self._can_ask(policy):
            raise InputError(
                "no expert has a `kind` in the config, so none can be asked: only recorded "
                "outputs and /v1/plan can be answered"
                + ". For the student alone, send `max_cost` 0"
                * bool(self.pool)
            )

    def _noting(self, terms: Terms, fate: str) -> Terms:
        return terms._replace(notes=(*terms.notes, f"{fate}: {', '.join(self.degraded)}"))


def _start_any(start: Start, student: Expert, config: Config, name: str) -> list[Expert]:
    return [student] if name == STUDENT and config.has_student else start(config, name)


def draw_of(bundle: Bundle, item: Input | None, id: str | None) -> float:
    """Return a number from [0, 1), which decides which of a budget's two points a request gets."""
    key = digest(bundle.training["seed"], item if id is None else id)
    return int.from_bytes(key[:6]) / 2**48


def _marked_up(terms: Terms, markup: Floats) -> Terms:
    """Raise the prices of the experts who now rarely give a usable answer."""
    point = terms.point
    if point.first_expert != PLANNED and markup[point.first_expert] > 1:
        point = replace(point, first_expert=PLANNED)
    rare = ", ".join(compress(terms.calls.names, markup > 1))
    note = f"asked less, for giving few usable answers: {rare}"
    return terms._replace(point=point, markup=markup, notes=(*terms.notes, note))
