"""A bundle at work. `Service._answer` is the one request loop, for REST, files and `eval`."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import TypeVar

from experts.types import Input, Options, Output
from foe_service.bundle import Bundle
from foe_service.config import Config
from foe_service.errors import InputError
from foe_service.explain import explain_outputs
from foe_service.inputs import digest
from foe_service.offer import Offer
from foe_service.panels import LivePanel, Panel, RecordedPanel
from foe_service.planning import Planning, plan
from foe_service.policy import Policy
from foe_service.pool import Pool, start_pool
from foe_service.records import Record
from foe_service.request import Attempt, Prediction, Request
from frugal.steering import Steering

log = logging.getLogger(__name__)

T = TypeVar("T")

AT_ONCE = 64  # rows of a file or a batch


class Service:
    def __init__(self, bundle: Bundle, config: Config | None = None, steer: bool = False) -> None:
        self.bundle = bundle
        self.config = config or bundle.own_config()
        self.steer = steer
        _check_fit(bundle, self.config)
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

    @cached_property
    def pool(self) -> Pool:
        experts = self.config.experts
        return start_pool(
            self.config, [n for n in self.bundle.names if n in experts and experts[n].kind]
        )

    async def predict(
        self, item: Input, policy: Policy, id: str | None = None, options: Options | None = None
    ) -> Prediction:
        offer, steering = self.live_offer, None
        if self.steer and policy.budget:
            steering = offer.steering(policy.budget, policy.max_cost, policy.deadline_ms)
        panel = LivePanel(self.bundle, self.pool, item)
        request = self._start(offer, item, id, policy, steering, options)
        prediction = await self._answer(request, panel)
        if steering:
            steering.settle(prediction.request.spent, offer.curve)
        return prediction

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

    async def predict_record(self, record: Record, policy: Policy) -> Prediction:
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
    ) -> Prediction:
        """One turn of the loop for callers who run the experts. `deadline_ms` is what is left."""
        request = self._start(self.offer, item, id, policy)
        said = {self.bundle.names.index(name): output for name, output in outputs.items()}
        request.absorb([Attempt(k, o, request.quote.charge(k, o)) for k, o in said.items()])
        if policy.deadline_ms is not None:
            request.latency_ms = RecordedPanel(self.bundle, outputs).latency_ms()
        (decision,) = plan(self._planning.planner, [request])
        request.steps += filter(None, [decision.explanation])
        return Prediction(request, decision)

    async def _answer(self, request: Request, panel: Panel) -> Prediction:
        request.unasked &= panel.available()
        if request.policy.deadline_ms is not None:
            request.latency_ms, request.elapsed_ms = panel.latency_ms(), panel.elapsed_ms()
        while (decision := await self._planning.decide(request)).ask:
            attempts = await panel.ask(request, decision)
            request.absorb(attempts)
            request.elapsed_ms = panel.elapsed_ms()
            if decision.explanation:
                request.steps.append(decision.explanation | explain_outputs(request, attempts))
        request.steps += filter(None, [decision.explanation])
        return Prediction(request, decision)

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


async def in_order(jobs: Iterable[Awaitable[T]]) -> AsyncIterator[T]:
    """Run a few at a time, and give the results in the order of the jobs."""
    remaining = iter(jobs)
    while group := list(islice(remaining, AT_ONCE)):
        for result in await asyncio.gather(*group):
            yield result


def _check_fit(bundle: Bundle, config: Config) -> None:
    if not config.experts.keys() & bundle.names:
        raise config.error(
            ("experts",),
            f"the bundle knows the experts {', '.join(bundle.names)}, and the config lists none of "
            "them; pass the config it was trained with, or train again",
        )
    for key in ("task", "answer_pattern"):
        if (given := getattr(config.settings, key)) != (trained := bundle.settings[key]):
            message = (
                f"`{key}` is {given!r}, and the bundle was trained with {trained!r}; train again"
            )
            raise config.error((key,), message)
    if differing := set(config.settings.labels) ^ set(bundle.settings["labels"]):
        raise config.error(
            ("labels",),
            f"only one of the config and the bundle has the label {min(differing)!r}; pass the "
            "config it was trained with, or train again",
        )
    for name in sorted(config.experts.keys() - bundle.names):
        log.warning(
            "The bundle does not know the expert %s: collect and train again to use it", name
        )
    for expert in bundle.experts:
        spec = config.experts.get(expert.name)
        if spec and expert.changed(spec.fingerprint):
            log.warning(
                "%s has changed since training: run `foe collect --refresh %s` and train again",
                *(expert.name, expert.name),
            )
