"""A bundle at work. `Engine._answer` is the one request loop, for REST, files and `eval`."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import cached_property

from experts.core.types import Input, Options, Output
from foe_service.bundle.bundle import Bundle
from foe_service.bundle.compatibility import check_compatible
from foe_service.config.loader import Config
from foe_service.core.errors import InputError
from foe_service.core.inputs import digest
from foe_service.core.policy import Policy
from foe_service.data.records import Record
from foe_service.engine.batcher import PlanBatcher, plan
from foe_service.engine.executors import FINISHING_MS, Executor, LiveExecutor, ReplayExecutor
from foe_service.engine.explain import explain_outputs
from foe_service.engine.policy_resolver import ROUNDING, PolicyResolver
from foe_service.engine.request import Attempt, Request, Result
from foe_service.pool.pool import Pool, Start, start_pool, start_replicas
from frugal.steering import Steering


class Engine:
    def __init__(
        self,
        bundle: Bundle,
        config: Config | None = None,
        steer: bool = False,
        ceiling: float | None = None,
        start: Start = start_replicas,
    ) -> None:
        self.bundle = bundle
        self.config = config or bundle.own_config()
        self.steer = steer
        self.ceiling = ceiling  # on what any live request costs
        # Only a server does: a file's predictions should not depend on their timing.
        self.heeds_breakers = False
        self.observe: Callable[[Request, str], None] | None = None
        self._configured = config
        self._start_replicas = start
        self._inherited: Pool = {}
        check_compatible(bundle, self.config)
        self._batcher = PlanBatcher(bundle.folds.pooled)

    @cached_property
    def resolver(self) -> PolicyResolver:
        """With every configured expert: for replay, and for callers who run experts themselves."""
        return PolicyResolver(self.bundle, self.config)

    @cached_property
    def live_resolver(self) -> PolicyResolver:
        """With the experts that can be asked here."""
        if not self.pool:
            raise InputError(
                "no expert has a `kind` in the config, so none can be asked: only recorded "
                "outputs and /v1/plan can be answered"
            )
        if len(self.pool) == self.resolver.cost_model.available.sum():
            return self.resolver
        live = {name: self.config.experts[name] for name in self.pool}
        return PolicyResolver(self.bundle, replace(self.config, experts=live))

    @property
    def served_resolver(self) -> PolicyResolver:
        return self.live_resolver if self.pool else self.resolver

    @cached_property
    def pool(self) -> Pool:
        experts = self.config.experts
        live = [name for name in self.bundle.names if name in experts and experts[name].kind]
        new = [name for name in live if name not in self._inherited]
        pool = self._inherited | start_pool(self.config, new, self._start_replicas)
        return {name: pool[name] for name in live}

    def successor(self, bundle: Bundle, config: Config | None) -> "Engine":
        """The same service on another bundle. Unchanged experts are not started again."""
        config = config or self._configured
        engine = Engine(bundle, config, self.steer, self.ceiling, self._start_replicas)
        if config and config.settings == self.config.settings:
            kept = (n for n in self.pool if config.experts.get(n) == self.config.experts[n])
            engine._inherited = {name: self.pool[name] for name in kept if name in bundle.names}
        for name in engine._inherited:  # one that has overcharged will again
            overrun = self.live_resolver.cost_model.overrun[self.bundle.names.index(name)]
            engine.live_resolver.cost_model.allow_for(bundle.names.index(name), overrun)
        return engine

    async def predict(
        self, item: Input, policy: Policy, id: str | None = None, options: Options | None = None
    ) -> Result:
        if policy.deadline_ms is not None and policy.deadline_ms <= FINISHING_MS:
            raise InputError(
                f"`deadline_ms` leaves no time to ask anyone: replying takes {FINISHING_MS} of it"
            )
        resolver, steering = self.live_resolver, None
        if self.steer and policy.budget:
            steering = resolver.steering(policy.budget, policy.max_cost, policy.deadline_ms)
        executor = LiveExecutor(self.bundle, self.pool, item, self.heeds_breakers)
        request = self._start(resolver, item, id, policy, steering, options)
        self._cap(request)
        stop = "abandoned"
        try:
            result = await self._answer(request, executor)
            stop = result.decision.stop or stop
        finally:
            if steering:
                steering.settle(request.spent, resolver.curve)
            if self.observe:
                self.observe(request, stop)
        for replica_set, since in executor.suspects if result.answered else ():
            replica_set.blame(since)
        if executor.down:
            request.add_note(f"out of service: {', '.join(executor.down)}")
        return result

    def check_records(self, records: Iterable[Record], policy: Policy) -> None:
        """Find what is wrong with any row before money is spent on the first."""
        for record in records:
            if record.outputs is None:
                record.require_input()
                if not self.pool:
                    raise record.error("this row has no `outputs`, and no expert has a `kind`")
            resolver = self.live_resolver if record.outputs is None else self.resolver
            try:
                resolver.check_input(policy, record.input)
            except InputError as error:
                raise record.error(str(error)) from None

    async def predict_record(self, record: Record, policy: Policy) -> Result:
        """Replay a row that has outputs, and ask the live experts about any other."""
        item = record.load_input()
        if record.outputs is None:
            return await self.predict(item or "", policy, record.id)
        executor = ReplayExecutor(self.bundle, record.outputs)
        return await self._answer(self._start(self.resolver, item, record.id, policy), executor)

    def plan(
        self,
        outputs: Mapping[str, Output | None],
        item: Input | None,
        policy: Policy,
        id: str | None,
    ) -> Result:
        """One turn of the loop for callers who run the experts. `deadline_ms` is what is left."""
        request = self._start(self.resolver, item, id, policy)
        said = {self.bundle.names.index(name): output for name, output in outputs.items()}
        request.absorb([Attempt(k, o, request.estimate.charge(k, o)) for k, o in said.items()])
        if policy.deadline_ms is not None:
            request.latency_ms = ReplayExecutor(self.bundle, outputs).latency_ms()
        (decision,) = plan(self._batcher.planner, [request])
        request.steps += filter(None, [decision.explanation])
        return Result(request, decision)

    async def _answer(self, request: Request, executor: Executor) -> Result:
        request.unasked &= executor.available()
        if request.policy.deadline_ms is not None:
            request.latency_ms, request.elapsed_ms = executor.latency_ms(), executor.elapsed_ms()
        while (decision := await self._batcher.decide(request)).ask:
            attempts = await executor.ask(request, decision)
            request.absorb(attempts)
            request.unasked[decision.ask] = False  # also those whose call never started
            request.elapsed_ms = executor.elapsed_ms()
            if decision.explanation:
                request.steps.append(decision.explanation | explain_outputs(request, attempts))
        request.steps += filter(None, [decision.explanation])
        return Result(request, decision)

    def _cap(self, request: Request) -> None:
        """The ceiling limits a request and leaves its aim alone: it is no invitation to spend."""
        asked, ceiling = request.policy.max_cost, self.ceiling
        if ceiling is None or (asked is not None and asked <= ceiling):
            return
        if ceiling * ROUNDING < (least := request.estimate.reserve[request.unasked].min()):
            raise InputError(
                f"`max_cost` is at most {ceiling:.12g} on this server, which affords no expert for "
                f"this input; the least that would do is {least:.12g}"
            )
        request.policy = request.policy.model_copy(update={"max_cost": ceiling})
        if asked is not None:
            request.add_note(f"`max_cost` is at most {ceiling:.12g} on this server")

    def _start(
        self,
        resolver: PolicyResolver,
        item: Input | None,
        id: str | None,
        policy: Policy,
        steering: Steering | None = None,
        options: Options | None = None,
    ) -> Request:
        estimate, able = resolver.cost_model.estimate(item, options), resolver.able(options)
        resolver.check(policy, estimate, able)
        draw = 0.0
        if policy.budget is not None:
            key = digest(self.bundle.training["seed"], item if id is None else id)
            draw = int.from_bytes(key[:6]) / 2**48
        point, note = resolver.point(policy, draw, steering)
        input_features = self.bundle.input_encoder(item)
        return Request(id, resolver, policy, point, note, input_features, able, estimate, options)
