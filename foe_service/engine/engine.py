"""The one request loop, `Engine._answer`, which REST, files and `eval` share."""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

from experts.core.types import Input, Options, Output
from foe_service.core.errors import InputError
from foe_service.core.input_kind import check_kind
from foe_service.core.policy import Policy
from foe_service.data.records import Record
from foe_service.engine.admission import admit, apply_ceiling, set_threshold, steered
from foe_service.engine.batcher import PlanBatcher, plan
from foe_service.engine.executors import FINISHING_MS, Executor, LiveExecutor, ReplayExecutor
from foe_service.engine.explain import explain_outputs
from foe_service.engine.policy_resolver import PolicyResolver
from foe_service.engine.request import Attempt, Caller, Request, Result
from foe_service.engine.runtime import Runtime
from foe_service.pool.monitor import Monitor
from frugal.steering import Steering


@dataclass
class Engine:
    """Answers requests. The defaults suit files, whose predictions should not depend on timing."""

    runtime: Runtime
    steer: bool = False
    ceiling: float | None = None  # on what any live request costs
    monitor: Monitor | None = None  # with one, experts that are down are left out
    # Told of each live request as it ends, without a result if its caller has hung up.
    observe: Callable[["Engine", Request, Result | None], None] | None = None
    degraded: tuple[str, ...] = ()  # experts to plan around

    def __post_init__(self) -> None:
        self.bundle, self.config = self.runtime.bundle, self.runtime.config
        self._batcher, self._is_warm = PlanBatcher(self.bundle.folds.pooled), False
        self._sound = (
            [name for name in self.runtime.pool if name not in self.degraded]
            if self.degraded
            else []
        )
        self._detour = self.runtime.resolver_without(self.degraded) if self._sound else None

    async def predict(
        self,
        item: Input,
        policy: Policy,
        id: str | None = None,
        options: Options | None = None,
        caller: Caller | None = None,
    ) -> Result:
        """Raises the refusal of the caller's limit, if that leaves it with no answer."""
        if policy.deadline_ms is not None and policy.deadline_ms <= FINISHING_MS:
            raise InputError(
                f"`deadline_ms` leaves no time to ask anyone: replying takes {FINISHING_MS} of it",
                param="deadline_ms",
            )
        if policy.deadline_ms is not None and not self._is_warm:
            await self._warm_up()
        executor = LiveExecutor(self.bundle, self.runtime.pool, item, self.monitor is not None)
        request, steering = await self._admit(executor, policy, id, options)
        request.caller, request.limit, result = caller, caller.limit if caller else None, None
        try:
            with steered(request, steering):
                result = await self._answer(request, executor)
        finally:
            if self.observe:
                self.observe(self, request, result)
        if refusal := request.refusal:
            if not result.answered:
                raise refusal
            request.add_note(str(refusal))
        if executor.down:
            request.add_note(f"out of service: {', '.join(executor.down)}")
        if self.monitor and executor.failures:
            return await self._judged(result, executor, self.monitor)
        return result

    async def _warm_up(self) -> None:
        """The first plan loads or compiles the planner's code, which no deadline should pay for."""
        request = await admit(self.runtime, self.runtime.live_resolver, None, None, Policy.of())
        plan(self._batcher.planner, [request])
        self._is_warm = True

    async def _admit(
        self, executor: LiveExecutor, policy: Policy, id: str | None, options: Options | None
    ) -> tuple[Request, Steering | None]:
        """Without the degraded experts, unless the request cannot be served so."""
        check_kind(executor.input, self.bundle.training["input_kind"])

        async def under(resolver: PolicyResolver) -> tuple[Request, Steering | None]:
            budget = policy.budget if self.steer else None
            steering = resolver.steering(budget, policy) if budget else None
            terms = id, policy, options, True, steering, executor.overruns()
            request = await admit(self.runtime, resolver, executor.input, *terms)
            apply_ceiling(request, self.ceiling)
            await set_threshold(request)
            return request, steering

        if self._detour and any(self.runtime.pool[name].admits for name in self._sound):
            with suppress(InputError):
                request, steering = await under(self._detour)
                request.add_note(f"degraded, and left out: {', '.join(self.degraded)}")
                return request, steering
        request, steering = await under(self.runtime.live_resolver)
        if self.degraded:
            request.add_note(f"degraded, but needed here: {', '.join(self.degraded)}")
        return request, steering

    async def _judged(self, result: Result, executor: LiveExecutor, monitor: Monitor) -> Result:
        """The result, with the reason if nobody answered through a fault of the input."""
        failures, request = executor.failures, result.request
        for failure in failures:
            failure.expert.failed_alone |= result.answered
        causes = {failure.expert.name: failure.error.summary for failure in failures}
        all_failed = len(causes) == len(
            {self.bundle.samples[a.expert].expert for a in request.attempts}
        )
        may_wait = request.policy.deadline_ms is None
        if all_failed and not result.answered and await monitor.excuse(failures, may_wait):
            listed = "; ".join(f"{name}: {cause}" for name, cause in causes.items())
            result = replace(result, bad_input=f"no expert can answer this input ({listed})")
        monitor.look_over(self.runtime.pool)
        return result

    async def predict_record(self, record: Record, policy: Policy) -> Result:
        """Replay a row that has outputs, and ask the live experts about any other."""
        item = record.load_input()
        if record.outputs is None:
            return await self.predict(item or "", policy, record.id, record.options)
        runtime = self.runtime
        request = await admit(runtime, runtime.resolver, item, record.id, policy, record.options)
        await set_threshold(request)
        return await self._answer(request, ReplayExecutor(self.bundle, record.outputs))

    async def plan(
        self,
        outputs: Mapping[str, Output | None],
        item: Input | None,
        policy: Policy,
        id: str | None,
        token_caps: Mapping[str, int] | None = None,
        replaced_cost: float = 0.0,
    ) -> Result:
        """One turn of the loop for callers who run the experts. `deadline_ms` is what is left.

        `token_caps` are those that the outputs were made under. Without it, none is lowered.
        `replaced_cost` is that of the cut-off calls whose outputs a second try has replaced.
        """
        resolver = self.runtime.uncapped_resolver if token_caps is None else self.runtime.resolver
        request = await admit(self.runtime, resolver, item, id, policy)
        await set_threshold(request)
        request.spent = replaced_cost
        for name, output in outputs.items():
            expert, cap = self.bundle.columns.index(name), (token_caps or {}).get(name)
            cost = request.estimate.charge(expert, output, cap)
            request.absorb([Attempt(expert, output, cost, token_cap=cap).as_capped()])
        if policy.deadline_ms is not None:
            request.latency_ms = ReplayExecutor(self.bundle, outputs).latency_ms()
        (decision,) = plan(self._batcher.planner, [request])
        request.steps += filter(None, [decision.explanation])
        return Result(request, decision)

    async def _answer(self, request: Request, executor: Executor) -> Result:
        with self._batcher:
            await asyncio.sleep(0)  # so that requests which came together are planned together
            request.unasked &= executor.available()
            if request.policy.deadline_ms is not None:
                request.latency_ms = executor.latency_ms()
                request.elapsed_ms = executor.elapsed_ms()
            while (decision := await self._batcher.decide(request)).ask:
                attempts = await executor.ask(request, decision)
                request.absorb(attempts)
                for expert in decision.ask:  # also those whose call never started
                    request.unasked[expert] = False
                request.elapsed_ms = executor.elapsed_ms()
                if decision.explanation:
                    request.steps.append(decision.explanation | explain_outputs(request, attempts))
        request.steps += filter(None, [decision.explanation])
        return Result(request, decision)
