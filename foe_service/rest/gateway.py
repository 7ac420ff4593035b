"""A service that stays up: it is measured and recorded, and follows its bundle, config and alarms.

A request reads `Gateway.engine` once and keeps what it got, so one that is under way when the
bundle changes ends on the bundle that it began with.
"""

import asyncio
import gc
import logging
import time
from collections.abc import Callable, Coroutine, Iterable, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any, Self

from experts.core.types import Input
from foe_service.bundle.bundle import Bundle
from foe_service.bundle.folder import is_empty, load_bundle
from foe_service.config.loader import Config, load_config
from foe_service.core.aio import run_alone
from foe_service.core.errors import InputError, StoreError
from foe_service.core.policy import Policy
from foe_service.engine.conversations import Conversations
from foe_service.engine.engine import Engine
from foe_service.engine.request import Caller, Result, State
from foe_service.engine.route import PassThroughRoute, Route
from foe_service.engine.trained import TrainedRoute
from foe_service.monitoring.auditor import Auditor
from foe_service.monitoring.recorder import Recorder
from foe_service.pool.monitor import Monitor, awaits_check
from foe_service.pool.pool import Start, start_replicas
from foe_service.rest.asgi.callers import CONVERSATION, KEY_NAME, named_keys, next_request_id
from foe_service.rest.metrics import Metrics
from foe_service.rest.options import GatewayOptions
from foe_service.store.address import Address
from foe_service.store.database import Store
from foe_service.store.events import raised_alarms
from foe_service.store.writer import Writer

log = logging.getLogger(__name__)


END_WITHIN_S = 5
LOOK_EVERY_S, CHECK_EVERY_S = 1, 0.25
Stamps = set[tuple[str, int, int]]


class Gateway:
    """Holds the engine that serves, and swaps it when what it rests on changes."""

    def __init__(
        self, route: Route, options: GatewayOptions, start: Start = start_replicas
    ) -> None:
        self.options, self.metrics = options, Metrics()
        self.examples: Sequence[Input] = ()  # for the page to offer
        self.shares_port = False  # with other processes
        self.keys = named_keys(route.config, options.store is not None)
        self._start = start
        self._changes = Changes(options.bundle, options.config)
        self._has_dead_task = False
        self._refused, self._swapping = False, asyncio.Lock()
        self.monitor = Monitor(self._probed)
        self.recorder = _recorder(options, self.metrics)
        self._conversations = Conversations(self.recorder)
        self._running: set[asyncio.Task[Any] | None] = set()
        self.engine = self._engine_for(route)
        self._took_up()

    @property
    def route(self) -> Route:
        return self.engine.route

    @classmethod
    def open(cls, options: GatewayOptions, start: Start = start_replicas) -> Self:
        config, folder = _config(options), options.bundle
        is_day_zero = not folder or (config and config.reference and is_empty(folder))
        bundle = load_bundle(folder) if folder and not is_day_zero else None
        return cls(_route(bundle, config, options, start), options, start)

    def caller(self, conversation: str | None = None) -> Caller:
        """For one prediction of the HTTP request that is being served."""
        name, now = KEY_NAME.get(), time.time()
        key = self.engine.config.keys.get(name)
        limit = self.recorder.reservation(name, key, now) if self.recorder else None
        return Caller(next_request_id(), name, now, limit, conversation or CONVERSATION.get())

    async def watch(self) -> None:
        jobs = [self._watch_bundle(), self._watch_experts()]
        if self.recorder:
            jobs += [self._watch_alarms(self.recorder), self.recorder.delete_old_traffic()]
        await asyncio.gather(*map(self._supervised, jobs))

    async def _supervised(self, job: Coroutine[Any, Any, None]) -> None:
        try:
            await job
        except Exception:
            log.exception("A background task has died, so this server is no longer ready")
            self._has_dead_task = True

    def why_not_ready(self) -> str | None:
        experts = self.route.users_pool.values()
        if self._has_dead_task or (self.recorder and not self.recorder.writer.is_alive):
            return "a background task has died; see the log, and restart this server"
        if not all(expert.alive for expert in experts):
            return "a model in this process has died; restart it"
        if experts and all(map(awaits_check, experts)):
            return "every expert is down"
        return None

    async def close(self) -> None:
        """End the requests that are still running, so that their spend is written too."""
        if running := list(filter(None, self._running)):
            for task in running:
                task.cancel()
            await asyncio.wait(running, timeout=END_WITHIN_S)
        await self.monitor.close()
        if self.recorder:
            await self.recorder.close()

    async def _watch_experts(self) -> None:
        while True:
            self.monitor.look_over(self.route.started)
            await asyncio.sleep(CHECK_EVERY_S)

    async def _watch_bundle(self) -> None:
        while True:
            await asyncio.sleep(LOOK_EVERY_S)
            await self.refresh()

    async def _watch_alarms(self, recorder: Recorder) -> None:
        while True:
            await asyncio.sleep(CHECK_EVERY_S)
            with suppress(StoreError):  # the last that were read stand
                recorder.take_alarms(await recorder.read(raised_alarms))
            if recorder.auditor.degraded != self._degraded:
                async with self._swapping:
                    self.engine = await asyncio.to_thread(self._engine_for, self.route)

    async def refresh(self) -> None:
        """Take up what has changed. The old bundle and config serve on if the new are broken."""
        replaced, edited = await asyncio.to_thread(self._changes.look)
        # A bundle that was refused is tried again with each edit, which may be what it lacked.
        if (folder := self.options.bundle) and (replaced or (edited and self._refused)):
            self._refused = not await self._take_up("bundle", lambda: load_bundle(folder))
            edited &= self._refused
        if edited:
            await self._take_up("config", lambda: self.route.bundle)

    async def _take_up(self, what: str, bundle: Callable[[], Bundle | None]) -> bool:
        try:
            async with self._swapping:
                self.engine, self.keys = await asyncio.to_thread(lambda: self._load(bundle()))
        except Exception as error:
            self.metrics.reloaded(what, "refused")
            cause = error if isinstance(error, InputError) else repr(error)
            log.error("The new %s is refused, and the old one serves on: %s", what, cause)
            return False
        self.metrics.reloaded(what, "loaded")
        log.info("Took up the new %s", what)
        self._took_up()
        return True

    def _load(self, bundle: Bundle | None) -> tuple[Engine, dict[bytes, str]]:
        gc.collect()  # a server seldom does, and the bundle before this one may still be held
        route = _route(bundle, _config(self.options), self.options, self._start, self.route)
        keys = named_keys(route.config, self.recorder is not None)
        if self.keys and not keys:
            raise InputError("it has no `keys`, which may let anyone call; restart to take it up")
        if self.route.users_pool and not route.users_pool:
            raise InputError("none of the bundle's experts has a `kind` any more")
        return self._engine_for(route), keys

    def _engine_for(self, route: Route) -> Engine:
        """Measure the curves and run the planner once, so that no request waits for either."""
        steer, ceiling = not self.options.no_steer, self.options.max_cost
        if route.pool and ceiling is not None:
            route.check(Policy.of(max_cost=ceiling))
        self._degraded = self.recorder.auditor.degraded if self.recorder else ()
        engine = Engine(
            route.without(self._degraded),
            steer,
            ceiling,
            self.monitor,
            self._finished,
            self._conversations,
            self._running,
        )
        run_alone(engine.plan({}, None, Policy.of(), None))
        return engine

    def _took_up(self) -> None:
        if self.recorder:
            self.recorder.took_up(self.route.checksum, self.route.config.settings.currency)

    def _finished(self, route: Route, state: State, result: Result | None) -> None:
        stop = (result and result.decision.stop) or "abandoned"
        self.metrics.predicted(state, "limit" if state.refusal else stop, route.baseline)
        if self.recorder:
            self.recorder.finished(route, state, result)

    def _probed(self, name: str, cost: float) -> None:
        self.metrics.probed(name, cost)
        if self.recorder:
            self.recorder.probed(name, cost)


def _route(
    bundle: Bundle | None,
    config: Config | None,
    options: GatewayOptions,
    start: Start,
    before: Route | None = None,
) -> Route:
    audits = options.audit > 0
    if bundle:
        config = config or bundle.own_config().with_reference(options.reference)
        return TrainedRoute(bundle, config, start, audits, before)
    if config:
        return PassThroughRoute(config, start, audits, before)
    raise InputError("name a bundle, or with -c a config that has a `reference` to serve")


def _config(options: GatewayOptions) -> Config | None:
    path = options.config
    return load_config(path).with_reference(options.reference) if path else None


def _recorder(options: GatewayOptions, metrics: Metrics) -> Recorder | None:
    if options.store is None:
        return None
    writer = Writer(Store.open(Address.of(options.store), create=True))
    keeps_inputs, reports = not options.no_store_inputs, (metrics.audited, metrics.spent_on_audit)
    auditor = Auditor(writer, options.audit_max_spend, keeps_inputs, *reports)
    return Recorder(writer, auditor, options.audit, keeps_inputs, options.keep_days)


class Changes:
    """By looking, since file events do not cross Docker Desktop's mounts or network disks."""

    def __init__(self, folder: Path | None, config: Path | None) -> None:
        self._folder, self._config = folder, config
        self._seen = self._stamps()

    def look(self) -> tuple[bool, bool]:
        """Whether the bundle has changed since the last look, and whether the config has."""
        before, self._seen = self._seen, self._stamps()
        return self._seen[0] != before[0], self._seen[1] != before[1]

    def _stamps(self) -> tuple[Stamps, Stamps]:
        """The arrays count too: a bundle that is being copied is whole only once they are in."""
        folder = self._folder
        files = chain(folder.glob("*.json"), folder.glob("arrays-*.npz")) if folder else ()
        return _stamps(files), _stamps(filter(None, [self._config]))


def _stamps(paths: Iterable[Path]) -> Stamps:
    try:
        return {(path.name, path.stat().st_mtime_ns, path.stat().st_size) for path in paths}
    except OSError:
        return set()
