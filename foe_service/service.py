"""A bundle at work. `Service._answer` is the one request loop, for REST, files and `eval`."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import cached_property

from experts.types import Input, Options, Output
from foe_service.bundle import Bundle
from foe_service.compatibility import check_compatible
from foe_service.config import Config
from foe_service.errors import InputError
from foe_service.explain import explain_outputs
from foe_service.inputs import digest
from foe_service.offer import ROUNDING, Offer
from foe_service.panels import FINISHING_MS, LivePanel, Panel, RecordedPanel
from foe_service.planning import Planning, plan
from foe_service.policy import Policy
from foe_service.pool import Pool, Start, start_pool, start_replicas
from foe_service.records import Record
from foe_service.request import Attempt, Conclusion, Request
from frugal.steering import Steering


class Service:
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
        self._planning = Planning(bundle.folds.pooled)

    @cached_property
    def offer(self) -> Offer:
        """With every configured expert: for replay, and for callers who run experts themselves."""
        return Offer(self.bundle, self.config)

    @cached_property
    def live_offer(self) -> Offer:
        """With the experts that can be asked here."""
        if not self.pool:
            raise InputError(
                "no expert has a `kind` in the config, so none can be asked: only recorded "
                "outputs and /v1/plan can be answered"
            )
        if len(self.pool) == self.offer.tariff.available.sum():
            return self.offer
        live = {name: self.config.experts[name] for name in self.pool}
        return Offer(self.bundle, replace(self.config, experts=live))

    @property
    def served_offer(self) -> Offer:
        return self.live_offer if self.pool else self.offer

    @cached_property
    def pool(self) -> Pool:
        experts = self.config.experts
        live = [name for name in self.bundle.names if name in experts and experts[name].kind]
        new = [name for name in live if name not in self._inherited]
        pool = self._inherited | start_pool(self.config, new, self._start_replicas)
        return {name: pool[name] for name in live}

    def successor(self, bundle: Bundle, config: Config | None) -> "Service":
        """The same service on another bundle. Unchanged experts are not started again."""
        config = config or self._configured
        service = Service(bundle, config, self.steer, self.ceiling, self._start_replicas)
        if config and config.settings == self.config.settings:
            kept = (n for n in self.pool if config.experts.get(n) == self.config.experts[n])
            service._inherited = {name: self.pool[name] for name in kept if name in bundle.names}
        for name in service._inherited:  # one that has overcharged will again
            surplus = self.live_offer.tariff.surplus[self.bundle.names.index(name)]
            service.live_offer.tariff.allow_for(bundle.names.index(name), surplus)
        return service

    async def predict(
        self, item: Input, policy: Policy, id: str | None = None, options: Options | None = None
    ) -> Conclusion:
        if policy.deadline_ms is not None and policy.deadline_ms <= FINISHING_MS:
            raise InputError(
                f"`deadline_ms` leaves no time to ask anyone: replying takes {FINISHING_MS} of it"
            )
        offer, steering = self.live_offer, None
        if self.steer and policy.budget:
            steering = offer.steering(policy.budget, policy.max_cost, policy.deadline_ms)
        panel = LivePanel(self.bundle, self.pool, item, self.heeds_breakers)
        request = self._start(offer, item, id, policy, steering, options)
        self._cap(request)
        stop = "abandoned"
        try:
            conclusion = await self._answer(request, panel)
            stop = conclusion.decision.stop or stop
        finally:
            if steering:
                steering.settle(request.spent, offer.curve)
            if self.observe:
                self.observe(request, stop)
        for member, since in panel.suspects if conclusion.answered else ():
            member.blame(since)
        if panel.down:
            request.add_note(f"out of service: {', '.join(panel.down)}")
        return conclusion

    def check_records(self, records: Iterable[Record], policy: Policy) -> None:
        """Find what is wrong with any row before money is spent on the first."""
        for record in records:
            if record.outputs is None:
                record.require_input()
                if not self.pool:
                    raise record.error("this row has no `outputs`, and no expert has a `kind`")
            offer = self.live_offer if record.outputs is None else self.offer
            try:
                offer.check_input(policy, record.input)
            except InputError as error:
                raise record.error(str(error)) from None

    async def predict_record(self, record: Record, policy: Policy) -> Conclusion:
        """Replay a row that has outputs, and ask the live experts about any other."""
        item = record.load_input()
        if record.outputs is None:
            return await self.predict(item or "", policy, record.id)
        panel = RecordedPanel(self.bundle, record.outputs)
        return await self._answer(self._start(self.offer, item, record.id, policy), panel)

    def plan(
        self,
        outputs: Mapping[str, Output | None],
        item: Input | None,
        policy: Policy,
        id: str | None,
    ) -> Conclusion:
        """One turn of the loop for callers who run the experts. `deadline_ms` is what is left."""
        request = self._start(self.offer, item, id, policy)
        said = {self.bundle.names.index(name): output for name, output in outputs.items()}
        request.absorb([Attempt(k, o, request.quote.charge(k, o)) for k, o in said.items()])
        if policy.deadline_ms is not None:
            request.latency_ms = RecordedPanel(self.bundle, outputs).latency_ms()
        (decision,) = plan(self._planning.planner, [request])
        request.steps += filter(None, [decision.explanation])
        return Conclusion(request, decision)

    async def _answer(self, request: Request, panel: Panel) -> Conclusion:
        request.unasked &= panel.available()
        if request.policy.deadline_ms is not None:
            request.latency_ms, request.elapsed_ms = panel.latency_ms(), panel.elapsed_ms()
        while (decision := await self._planning.decide(request)).ask:
            attempts = await panel.ask(request, decision)
            request.absorb(attempts)
            request.unasked[decision.ask] = False  # also those whose call never started
            request.elapsed_ms = panel.elapsed_ms()
            if decision.explanation:
                request.steps.append(decision.explanation | explain_outputs(request, attempts))
        request.steps += filter(None, [decision.explanation])
        return Conclusion(request, decision)

    def _cap(self, request: Request) -> None:
        """The ceiling limits a request and leaves its aim alone: it is no invitation to spend."""
        asked, ceiling = request.policy.max_cost, self.ceiling
        if ceiling is None or (asked is not None and asked <= ceiling):
            return
        if ceiling * ROUNDING < (least := request.quote.reserve[request.unasked].min()):
            raise InputError(
                f"`max_cost` is at most {ceiling:.12g} on this server, which affords no expert for "
                f"this input; the least that would do is {least:.12g}"
            )
        request.policy = request.policy.model_copy(update={"max_cost": ceiling})
        if asked is not None:
            request.add_note(f"`max_cost` is at most {ceiling:.12g} on this server")

    def _start(
        self,
        offer: Offer,
        item: Input | None,
        id: str | None,
        policy: Policy,
        steering: Steering | None = None,
        options: Options | None = None,
    ) -> Request:
        quote, able = offer.tariff.quote(item, options), offer.able(options)
        offer.check(policy, quote, able)
        draw = 0.0
        if policy.budget is not None:
            key = digest(self.bundle.training["seed"], item if id is None else id)
            draw = int.from_bytes(key[:6]) / 2**48
        point, note = offer.point(policy, draw, steering)
        context = self.bundle.sketch(item)
        return Request(id, offer, policy, point, note, context, able, quote, options)
