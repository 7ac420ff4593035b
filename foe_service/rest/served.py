"""One of a gateway's routes as it is served: it follows its bundle, its config and its alarms.

A request reads `ServedRoute.engine` once and keeps what it got, so one that is under way when the
bundle changes ends on the bundle that it began with.
"""

import asyncio
import gc
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from opentelemetry.trace import Tracer

from experts.core.types import Input
from foe_service.bundle.bundle import Bundle
from foe_service.bundle.folder import is_empty, load_bundle
from foe_service.config.gateway_file import RouteEntry
from foe_service.config.loader import Config, load_config
from foe_service.core.aio import run_alone
from foe_service.core.errors import InputError, StoreError, UnknownModelError, suggestion
from foe_service.core.policy import Policy
from foe_service.data.sources import Source
from foe_service.engine.conversations import Conversations
from foe_service.engine.engine import Engine
from foe_service.engine.request import Result, State
from foe_service.engine.route import PassThroughRoute, Route
from foe_service.engine.trained import TrainedRoute
from foe_service.monitoring.auditor import Auditor
from foe_service.monitoring.recorder import Recorder, in_background
from foe_service.pool import tracing
from foe_service.pool.monitor import Monitor, awaits_check
from foe_service.pool.payment import Limit
from foe_service.pool.pool import Start
from foe_service.rest.changes import LOOK_EVERY_S, Changes
from foe_service.rest.examples import read_examples
from foe_service.rest.metrics import RouteMetrics
from foe_service.rest.options import GatewayOptions
from foe_service.rest.projects import Projects
from foe_service.store.accounts import PROBES

log = logging.getLogger(__name__)

CHECK_EVERY_S = 0.25
RETRY_EVERY_S = 30  # a config that was refused


@dataclass(frozen=True)
class Shared:
    """What a gateway's routes have in common."""

    options: GatewayOptions
    start: Start
    recorder: Recorder | None
    tracer: Tracer | None
    admit: Callable[[str, Config], None]  # raises InputError if a route's config fits no gateway
    projects: Projects = field(default_factory=Projects)
    running: set[asyncio.Task[Any] | None] = field(default_factory=set)  # the requests' tasks


class ServedRoute:
    """Holds the engine that serves a route, and swaps it when what it rests on changes."""

    def __init__(self, name: str, entry: RouteEntry, shared: Shared) -> None:
        self.name, self._shared, self.metrics = name, shared, RouteMetrics()
        self.engine: Engine | None = None  # until its files have been loaded
        self.examples: list[Input] = []  # for the console to offer
        self.refusals: dict[str, str] = {}  # why its latest bundle or config is not served
        self.monitor = Monitor(self)
        self.auditor: Auditor | None = None
        if shared.recorder:
            reports = self.metrics.audited, self.metrics.spent_on_audit
            self.auditor = Auditor(shared.recorder, name, shared.options.audit_max_spend, *reports)
        self._conversations = Conversations(shared.recorder, scope=f"{name}/")
        self._named: dict[str, Engine] = {}  # that ask just one expert
        self._degraded: list[str] = []
        self._loaded: RouteEntry | None = None  # the entry that is being served
        self._swapping, self._is_closed = asyncio.Lock(), False
        self.point_at(entry)

    def point_at(self, entry: RouteEntry) -> None:
        """Follow these files from now on. What is being served stays until they are loaded."""
        self.entry, self._changes = entry, Changes(entry.bundle, entry.config)
        self._retry_at = 0.0

    @property
    def route(self) -> Route | None:
        return self.engine.route if self.engine else None

    @property
    def audit_share(self) -> float:
        return self._audit_share(self._loaded or self.entry)

    def load(self) -> None:
        """Serve what its files hold. Raises InputError if they are refused."""
        entry = self.entry  # which may change meanwhile
        config, folder = self._config(entry), entry.bundle
        is_day_zero = not folder or (config and config.reference and is_empty(folder))
        if self.auditor:
            self.auditor.read_alarms()
        bundle = load_bundle(folder) if folder and not is_day_zero else None
        route = self._route(bundle, config, entry)
        examples = read_examples(Source.of(entry.examples), route.config) if entry.examples else []
        self.serve(route, entry)
        self.examples = examples

    def serve(self, route: Route, entry: RouteEntry) -> None:
        engine = self._engine_for(route, entry)
        self._shared.admit(self.name, route.config)
        self.engine, self._loaded, self._named = engine, entry, {}
        if recorder := self._shared.recorder:
            recorder.took_up(self.name, route)

    async def engine_asking(self, expert: str) -> Engine:
        """Return the engine that asks just this expert, which is started if need be."""
        if expert not in self._named:
            async with self._swapping:
                if expert not in self._named:
                    self._named[expert] = await asyncio.to_thread(self._engine_asking, expert)
        return self._named[expert]

    def why_not_ready(self) -> str | None:
        if not (route := self.route):
            return "it is not loaded; see the console or the log"
        experts = route.users_pool.values()
        if not all(expert.alive for expert in experts):
            return "a model in this process has died; restart it"
        if experts and all(map(awaits_check, experts)):
            return "every expert is down"
        return None

    async def watch(self) -> None:
        async with asyncio.TaskGroup() as jobs:
            jobs.create_task(self._watch_files())
            jobs.create_task(self._watch_experts())
            if self.auditor:
                jobs.create_task(self._watch_alarms(self.auditor))

    async def close(self) -> None:
        self._shared.projects.remove(self.name)
        self._is_closed = True
        await self.monitor.close()
        if self.auditor:
            await self.auditor.close()

    async def refresh(self) -> None:
        """Take up what has changed. The old bundle and config serve on if the new are broken."""
        replaced, edited = await asyncio.to_thread(self._changes.look)
        # The cause of a refusal may lie outside these files, as in another route's aliases.
        edited |= "config" in self.refusals and time.monotonic() >= self._retry_at
        if self._loaded is not self.entry:
            is_due = replaced or edited or not self._retry_at
            if is_due and await self._take_up("config", self.load):
                self.refusals.clear()
            return
        # A bundle that was refused is tried again with each edit, which may be what it lacked.
        if (folder := self.entry.bundle) and (replaced or (edited and "bundle" in self.refusals)):
            edited &= not await self._take_up("bundle", lambda: self._reload(folder))
        if edited:
            await self._take_up("config", lambda: self._reload(None))

    def probe_limit(self) -> Limit | None:
        recorder = self._shared.recorder
        return recorder.reservation(self.name, PROBES, time.time(), None) if recorder else None

    def probed(self, name: str, cost: float | None, limit: Limit | None) -> None:
        if cost is not None:
            self.metrics.probed(name, cost)
        if recorder := self._shared.recorder:
            recorder.probed(self.name, name, cost or 0, limit)

    async def _watch_files(self) -> None:
        while True:
            await self.refresh()
            await asyncio.sleep(LOOK_EVERY_S)

    async def _watch_experts(self) -> None:
        while True:
            for engine in filter(None, [self.engine, *self._named.values()]):
                self.monitor.look_over(engine.route.started)
            await asyncio.sleep(CHECK_EVERY_S)

    async def _watch_alarms(self, auditor: Auditor) -> None:
        while True:
            await asyncio.sleep(CHECK_EVERY_S)
            with suppress(StoreError):  # the last that were read stand
                await in_background(auditor.read_alarms)
            if auditor.degraded != self._degraded:
                async with self._swapping:
                    if self.route and self._loaded:
                        terms = self.route, self._loaded
                        self.engine = await asyncio.to_thread(self._engine_for, *terms)

    async def _take_up(self, what: str, load: Callable[[], None]) -> bool:
        try:
            async with self._swapping:
                await asyncio.to_thread(load)
        except Exception as error:
            self.refuse(what, error)
            return False
        self.refusals.pop(what, None)
        self.refusals.pop("config", None)  # a bundle is loaded with the config as it now is
        self.metrics.reloaded(what, "loaded")
        log.info("Took up the new %s of %s", what, self.name)
        return True

    def refuse(self, what: str, error: Exception) -> None:
        cause = str(error) if isinstance(error, InputError) else repr(error)
        self._retry_at = time.monotonic() + RETRY_EVERY_S
        if what == "bundle" or self.refusals.get(what) != cause:
            self.metrics.reloaded(what, "refused")
            fate = "the old one serves on" if self.engine else "its requests get 503"
            log.error("The new %s of %s is refused, and %s: %s", what, self.name, fate, cause)
        self.refusals[what] = cause

    def _reload(self, folder: Path | None) -> None:
        """Serve the config as it now is, with the bundle in that folder or else with the same."""
        gc.collect()  # a server seldom does, and the bundle before this one may still be held
        assert self.route
        assert self._loaded
        bundle, entry = load_bundle(folder) if folder else self.route.bundle, self._loaded
        route = self._route(bundle, self._config(entry), entry)
        if self.route.users_pool and not route.users_pool:
            raise InputError("none of the bundle's experts has a `kind` any more")
        self.serve(route, entry)

    def _audit_share(self, entry: RouteEntry) -> float:
        return self._shared.options.audit if entry.audit is None else entry.audit

    def _config(self, entry: RouteEntry) -> Config | None:
        path = entry.config
        return load_config(path).with_reference(self._shared.options.reference) if path else None

    def _route(self, bundle: Bundle | None, config: Config | None, entry: RouteEntry) -> Route:
        start, audits = self._shared.start, self._audit_share(entry) > 0
        if bundle:
            config = config or bundle.own_config().with_reference(self._shared.options.reference)
        if not config:
            raise InputError("name a bundle, or with -c a config that has a `reference` to serve")
        self._shared.projects.add(self.name, config)
        if bundle:
            return TrainedRoute(bundle, config, start, audits, self.route)
        return PassThroughRoute(config, start, audits, self.route)

    def _engine_for(self, route: Route, entry: RouteEntry) -> Engine:
        """Measure the curves and run the planner once, so that no request waits for either."""
        ceilings = entry.max_cost, self._shared.options.max_cost
        ceiling = min((each for each in ceilings if each is not None), default=None)
        if route.pool and ceiling is not None:
            route.check(Policy.of(max_cost=ceiling))
        self._degraded = self.auditor.degraded if self.auditor else []
        engine = Engine(
            route.without(self._degraded),
            not self._shared.options.no_steer,
            ceiling,
            self.monitor,
            partial(self._finished, self._audit_share(entry)),
            self._conversations,
            self._shared.running,
            self.name,
        )
        run_alone(engine.plan({}, None, Policy.of(), None))
        try:
            if route.config.policy:
                run_alone(engine.plan({}, None, route.config.policy, None))
        except InputError as error:
            raise route.config.error(("policy",), f"policy: {error}") from None
        return engine

    def _engine_asking(self, expert: str) -> Engine:
        assert self.engine
        route, config = self.engine.route, self.engine.config
        askable = [name for name, spec in config.experts.items() if spec.kind and not spec.reads]
        if expert not in askable:
            hint = suggestion(expert, askable) or f"; it has {', '.join(askable) or 'none'}"
            raise UnknownModelError(f"{self.name} has no expert {expert!r:.80} to ask alone{hint}")
        return replace(
            self.engine, route=PassThroughRoute(config, self._shared.start, False, route, expert)
        )

    def _finished(
        self, audit_share: float, route: Route, state: State, result: Result | None
    ) -> None:
        stop = (result and result.decision.stop) or "abandoned"
        self.metrics.predicted(state, "limit" if state.refusal else stop, route.baseline)
        if not (caller := state.request.caller):
            return
        if tracing.is_traced():
            about = {"foe.request_id": caller.request_id, "foe.key": caller.key, "foe.stop": stop}
            said = [a.output or a.failure for a in state.attempts]
            tracing.note(
                state.spent, list(filter(None, said)), about | {"foe.bundle": route.checksum}
            )
        if recorder := self._shared.recorder:
            recorder.finished(route, state, result, caller)
        if self.auditor and result and not (route.is_named or self._is_closed):
            self.auditor.consider(audit_share, route, result, caller)
