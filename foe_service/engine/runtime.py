"""What outlives a request: the bundle, its live experts, and the curve at today's prices."""

import asyncio
from collections.abc import Collection, Iterable
from dataclasses import replace
from functools import cached_property, partial

from experts.core.types import Input, Options
from foe_service.bundle.bundle import Bundle
from foe_service.bundle.compatibility import check_compatible
from foe_service.bundle.encoder import encoder_for
from foe_service.config.loader import JUDGE, Config
from foe_service.core.errors import InputError
from foe_service.core.policy import Policy
from foe_service.data.judging import judge_config, judges_agreement
from foe_service.data.records import Record
from foe_service.engine.policy_resolver import PolicyResolver
from foe_service.pool.pool import Pool, ReplicaSet, Start, start_pool, start_replicas
from fuser.arrays import Floats


class Runtime:
    """A bundle under a config. Experts start, and curves are measured, when first needed."""

    def __init__(
        self,
        bundle: Bundle,
        config: Config | None = None,
        start: Start = start_replicas,
        inherited: Pool | None = None,
    ) -> None:
        self.bundle = bundle
        self.config = config or bundle.own_config()
        if not self.config.reference and bundle.training["reference"] in self.config.experts:
            self.config = self.config.with_reference(bundle.training["reference"])
        self._configured = config
        self._start_replicas = start
        self._started = inherited or {}
        check_compatible(bundle, self.config)
        self.encoder = encoder_for(bundle.input_encoder, self.config)

    async def read(self, item: Input | None, options: Options | None) -> Floats:
        """A request's input features. A sentence encoder runs off the event loop."""
        if not self.bundle.input_encoder.centre.size:
            return self.bundle.input_encoder.centre
        encode = partial(self.bundle.input_encoder, [(item, options)], self.encoder)
        if self.encoder is None:
            return encode()[0]
        return (await asyncio.wrap_future(self.encoder.thread.submit(encode)))[0]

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
        return self.resolver_without(())

    def resolver_without(self, names: Collection[str]) -> PolicyResolver:
        """With the other live experts. Their curve is measured, which may take seconds."""
        known = self.config.experts.keys() & self.bundle.names
        without = {name for name in known if name not in self.pool or name in names}
        return PolicyResolver(self.bundle, self.config, without) if without else self.resolver

    @cached_property
    def uncapped_resolver(self) -> PolicyResolver:
        """For callers who run experts themselves, and have not said that they heed token caps."""
        if not self.resolver.cost_model.lowers_caps:
            return self.resolver
        specs = self.config.experts.items()
        whole = {name: spec.model_copy(update={"cut_off": False}) for name, spec in specs}
        return PolicyResolver(self.bundle, replace(self.config, experts=whole))

    @property
    def served_resolver(self) -> PolicyResolver:
        return self.live_resolver if self.pool else self.resolver

    @cached_property
    def pool(self) -> Pool:
        return self._live(self.bundle.names)

    @cached_property
    def audit_pool(self) -> Pool:
        """With the experts that the bundle does not know too, so that the next one can."""
        return self._live(self.config.experts)

    @cached_property
    def judge(self) -> ReplicaSet | None:
        if self.config.judge is None:
            return None
        return start_pool(judge_config(self.config, judges_agreement(self.config)), [JUDGE])[JUDGE]

    @cached_property
    def fingerprints(self) -> dict[str, str]:
        specs = {name: self.config.experts[s.expert] for name, s in self.config.samples.items()}
        if self.config.judge:
            specs[JUDGE] = judge_config(self.config, judges_agreement(self.config)).experts[JUDGE]
        return {name: spec.fingerprint or "" for name, spec in specs.items()}

    def _live(self, names: Iterable[str]) -> Pool:
        experts = self.config.experts
        live = [name for name in names if name in experts and experts[name].kind]
        new = [name for name in live if name not in self._started]
        self._started |= start_pool(self.config, new, self._start_replicas)
        return {name: self._started[name] for name in live}

    def successor(self, bundle: Bundle, config: Config | None) -> "Runtime":
        """The same on another bundle or config. No expert is started again without need."""
        config, kept = config or self._configured, {}
        if config and config.settings == self.config.settings:
            for name in self._started.keys() & config.experts.keys():
                if same := self._started[name].on_terms_of(config.experts[name]):
                    kept[name] = same
        return Runtime(bundle, config, self._start_replicas, kept)

    def check_records(self, records: Iterable[Record], policy: Policy) -> None:
        """Find what is wrong with any row before money is spent on the first."""
        for record in records:
            if record.outputs is None:
                record.require_input()
                if not self.pool:
                    raise record.error("this row has no `outputs`, and no expert has a `kind`")
            resolver = self.live_resolver if record.outputs is None else self.resolver
            try:
                resolver.check_input(policy, record.input, record.options, record.outputs is None)
            except InputError as error:
                raise record.error(str(error)) from None
