"""A service that stays up: its routes, behind one list of keys, one limit and one store."""

import asyncio
import logging
import time
from collections.abc import Coroutine
from threading import Lock
from typing import Any, NamedTuple, Self

from starlette.exceptions import HTTPException

from experts.core.types import Input, Options
from foe_service.config.gateway_file import RouteEntry, is_gateway_file, load_gateway_file
from foe_service.config.loader import Config
from foe_service.config.settings import UNNAMED
from foe_service.core.constants import DEFAULT_ROUTE
from foe_service.core.errors import InputError, LimitError, UnknownModelError
from foe_service.core.policy import Policy
from foe_service.engine.engine import Engine
from foe_service.engine.request import Caller, Result
from foe_service.monitoring.recorder import Recorder
from foe_service.pool import tracing
from foe_service.pool.pool import Start, start_replicas
from foe_service.rest.asgi.callers import CONVERSATION, KEY_NAME, next_request_id
from foe_service.rest.changes import LOOK_EVERY_S, Changes
from foe_service.rest.keyring import Keyring
from foe_service.rest.metrics import GatewayMetrics
from foe_service.rest.options import GatewayOptions
from foe_service.rest.served import ServedRoute, Shared
from foe_service.store.address import Address
from foe_service.store.database import Store
from foe_service.store.writer import Writer

log = logging.getLogger(__name__)

END_WITHIN_S = 5


class _Claim(NamedTuple):
    """What a route's config has, and no other's may contradict."""

    aliases: tuple[str, ...]
    currency: str | None


class Gateway:
    """Finds the route that a request names. With a gateway file, it follows that file's edits."""

    def __init__(self, options: GatewayOptions, start: Start = start_replicas) -> None:
        self.options, self.metrics, self.keyring = options, GatewayMetrics(), Keyring()
        self.file = options.config if options.config and is_gateway_file(options.config) else None
        self.routes: dict[str, ServedRoute] = {}
        self.refusal: str | None = None  # why the gateway file's last edit is not served
        self.shares_port = False  # with other processes
        if self.file and (options.bundle or options.reference):
            raise InputError(f"{self.file}: its routes name their own bundles and references")
        self._traces = tracing.provider_from_environment()
        self.recorder = _recorder(options)
        tracer = tracing.tracer_of(self._traces) if self._traces else None
        self._shared = Shared(options, start, self.recorder, tracer, self._admit)
        self._changes = Changes(None, self.file)
        self._claims: dict[str, _Claim] = {}
        self._admitting = Lock()
        self._jobs: dict[object, asyncio.Task[None]] = {}
        self._leaving: list[asyncio.Task[None]] = []  # removed routes, ending their audits
        self._has_dead_task = False

    @classmethod
    def open(cls, options: GatewayOptions, start: Start = start_replicas) -> Self:
        """Load every route. One that is broken is left for later, unless they all are."""
        gateway = cls(options, start)
        failures: dict[ServedRoute, Exception] = {}
        for served in [gateway.add(*route) for route in gateway._read_routes().items()]:
            try:
                served.load()
            except Exception as error:
                failures[served] = error
        if len(failures) == len(gateway.routes):
            raise next(iter(failures.values()))
        for served, failure in failures.items():
            served.refuse("config", failure)
        return gateway

    def add(self, name: str, entry: RouteEntry) -> ServedRoute:
        served = ServedRoute(name, entry, self._shared)
        self.routes = self.routes | {name: served}  # a new one, since other threads read it
        return served

    @property
    def models(self) -> dict[str, str]:
        """The names that `model` may give, each with its route's."""
        own = {name: name for name in self.routes}
        aliases = {alias: name for name, claim in self._claims.items() for alias in claim.aliases}
        return own | aliases | own

    @property
    def currency(self) -> str | None:
        return next(filter(None, (claim.currency for claim in self._claims.values())), None)

    def served(self, model: str | None) -> ServedRoute:
        """Return the route of that name or alias. With only one, it need not be named."""
        if model is None and len(self.routes) == 1:
            return next(iter(self.routes.values()))
        name = model if model in self.routes else self.models.get(model or DEFAULT_ROUTE)
        if name is not None:
            return self.routes[name]
        known = ", ".join(map(repr, self.models))
        if model is None:
            raise InputError(
                f"this gateway has several routes, so name one: {known}", param="model"
            )
        raise UnknownModelError(
            f"the model {model!r:.200} does not exist; there is {known}. "
            "List other names for a route under `aliases` in its foe.yaml"
        )

    async def engine_for(self, model: str | None) -> Engine:
        """Return the engine of a route, of an alias, or of ROUTE/EXPERT."""
        name, slash, expert = (model or "").partition("/")
        names_expert = slash and name in self.routes and model not in self.models
        served = self.routes[name] if names_expert else self.served(model)
        engine = loaded(served)
        return await served.engine_asking(expert) if names_expert else engine

    async def predict(
        self,
        engine: Engine,
        item: Input,
        policy: Policy,
        id: str | None = None,
        conversation: str | None = None,
        options: Options | None = None,
    ) -> Result:
        """Make one prediction for the HTTP request that is being served."""
        key, now, limit = KEY_NAME.get(), time.time(), None
        if key != UNNAMED and key not in self.keyring.keys:  # in the middle of a batch
            raise LimitError(f"the key {key!r} has been revoked")
        if self.recorder:
            limit = self.recorder.reservation(engine.name, key, now, self.keyring.cap_of(key))
        conversation = conversation or CONVERSATION.get()
        caller = Caller(next_request_id(), engine.name, key, now, limit, conversation)
        with tracing.request_span(self._shared.tracer, engine.name, is_chat=options is not None):
            return await engine.predict(item, engine.route.policy_for(policy), id, options, caller)

    def why_not_ready(self) -> str | None:
        """It is ready while any of its routes is."""
        if self._has_dead_task or (self.recorder and not self.recorder.writer.is_alive):
            return "a background task has died; see the log, and restart this server"
        causes = [served.why_not_ready() for served in self.routes.values()]
        return causes[0] if all(causes) else None

    def watch(self) -> None:
        """Start the work that goes on in the background."""
        for served in self.routes.values():
            self._start(served, served.watch())
        if self.file:
            self._start("file", self._watch_file())
        if self.recorder:
            self._start("expiry", self.recorder.delete_old_traffic())

    async def close(self) -> None:
        """End the requests that are still running, so that their spend is written too."""
        if running := [*self._jobs.values(), *filter(None, self._shared.running)]:
            for task in running:
                task.cancel()
            await asyncio.wait(running, timeout=END_WITHIN_S)
        await asyncio.gather(*self._leaving, *(served.close() for served in self.routes.values()))
        if self.recorder:
            await self.recorder.close()
        if self._traces:
            await asyncio.to_thread(self._traces.shutdown)

    def _start(self, owner: object, job: Coroutine[Any, Any, None]) -> None:
        def ended(task: asyncio.Task[None]) -> None:
            if not task.cancelled():
                message = "A background task has died, so this server is no longer ready"
                log.error(message, exc_info=task.exception())
                self._has_dead_task = True

        self._jobs[owner] = asyncio.create_task(job)
        self._jobs[owner].add_done_callback(ended)

    async def _watch_file(self) -> None:
        while True:
            await asyncio.sleep(LOOK_EVERY_S)
            if not any(await asyncio.to_thread(self._changes.look)):
                continue
            try:
                entries = await asyncio.to_thread(self._read_routes)
            except InputError as error:
                self.refusal = str(error)
                log.error("The new gateway file is refused, and the old one serves on: %s", error)
            else:
                self.refusal = None
                self._follow(entries)
            self.metrics.reloads("refused" if self.refusal else "loaded").inc()

    def _follow(self, entries: dict[str, RouteEntry]) -> None:
        """Add, change and remove routes. The requests of one that goes run to their end."""
        for name in self.routes.keys() - entries.keys():
            self._jobs.pop(self.routes[name]).cancel()
            self._leaving.append(asyncio.create_task(self.routes[name].close()))
            log.info("The route %s has been removed", name)
        with self._admitting:
            self._claims = {name: claim for name, claim in self._claims.items() if name in entries}
            self.routes = {name: served for name, served in self.routes.items() if name in entries}
        for name, entry in entries.items():
            if name not in self.routes:
                self._start(served := self.add(name, entry), served.watch())
            elif entry != self.routes[name].entry or "config" in self.routes[name].refusals:
                self.routes[name].point_at(entry)

    def _read_routes(self) -> dict[str, RouteEntry]:
        """Return the routes to serve, and take up the keys of a gateway file."""
        if not self.file:
            return {
                DEFAULT_ROUTE: RouteEntry(config=self.options.config, bundle=self.options.bundle)
            }
        file = load_gateway_file(self.file)
        for name in file.routes:
            if (owner := self.models.get(name, name)) != name and owner in file.routes:
                message = f"{name!r} is an alias of the route {owner}; take it from there first"
                raise file.error(("routes", name), message)
        self._take_keys(Keyring.of(file, self.recorder is not None))
        return dict(file.routes)

    def _take_keys(self, keyring: Keyring) -> None:
        if self.keyring.keys and not keyring.keys:
            raise InputError("it has no `keys`, which may let anyone call; restart to take it up")
        self.keyring = keyring
        if self.recorder:
            self.recorder.overall = keyring.overall

    def _admit(self, name: str, config: Config) -> None:
        """Take a route's config into the gateway. Raises InputError if it contradicts the rest."""
        if not self.file:
            self._take_keys(Keyring.of(config, self.recorder is not None))
        elif config.limit or not config.keys.items() <= self.keyring.keys.items():
            key = "limit" if config.limit else "keys"
            raise config.error((key,), f"`{key}` holds for all routes; move it to {self.file}")
        with self._admitting:
            if name not in self.routes:
                raise InputError("the route has been removed")
            self._check_claim(name, config)
            self._claims = self._claims | {name: _Claim(config.aliases, config.settings.currency)}

    def _check_claim(self, name: str, config: Config) -> None:
        for alias in config.aliases:
            if (owner := self.models.get(alias, name)) != name:
                raise config.error(("aliases",), f"{alias!r} is a name of the route {owner}")
        own = config.settings.currency
        for other, (_, currency) in self._claims.items():
            if other != name and own and currency not in (None, own):
                message = f"the routes share one bill, and that of {other} is in {currency}"
                raise config.error(("currency",), f"{message}; to change them all, restart")


def loaded(served: ServedRoute) -> Engine:
    """Return a route's engine, or refuse the request. The cause is for the operator alone."""
    if served.engine is None:
        state = "cannot be loaded; the console says why" if served.refusals else "is starting"
        raise HTTPException(503, f"the route {served.name} {state}", {"Retry-After": "5"})
    return served.engine


def _recorder(options: GatewayOptions) -> Recorder | None:
    if options.store is None:
        return None
    writer = Writer(Store.open(Address.of(options.store), create=True))
    return Recorder(writer, not options.no_store_inputs, options.keep_days)
