"""`foe worker`: routes that carry calls to the experts hosted here."""

import asyncio
import json
import logging
import math
import signal
import socket
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import ValidationError
from starlette.routing import Route

from experts.core.drafts import has_drafts
from experts.core.errors import Failure, Fault, SetupError
from experts.core.expert import Outcome
from experts.core.types import Input
from experts.host import RETRY_AFTER_S, Host
from experts.remote.worker import PATIENCE_HEADER, CallBody, write_reply
from experts.specs.kinds import ChatSpec
from foe_service.config.loader import JUDGE, Config
from foe_service.core.errors import ExpertDiedError, InputError, describe, shorten, suggestion
from foe_service.core.inputs import check_input
from foe_service.rest.asgi.middleware import Access, Middleware
from foe_service.rest.asgi.problems import handle_errors, problem_reply
from foe_service.rest.asgi.server import run_app
from foe_service.rest.metrics import Registry, exposition

log = logging.getLogger(__name__)

WATCH_EVERY_S = 0.5
LATER = {"Retry-After": str(RETRY_AFTER_S)}


def run_worker(
    config: Config, names: Sequence[str], listener: socket.socket, access: Access
) -> None:
    hosts = hosts_for(config, names)
    failures: list[Exception] = []

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        loading = asyncio.create_task(load())
        yield
        loading.cancel()

    async def load() -> None:
        try:
            await load_hosts(config, hosts)
            while not (dead := [name for name, host in hosts.items() if host.dead]):
                await asyncio.sleep(WATCH_EVERY_S)
            raise ExpertDiedError(f"{dead[0]} can no longer answer; this worker must be restarted")
        except Exception as error:
            failures.append(error)
            signal.raise_signal(signal.SIGINT)  # how an app asks its server to stop

    try:
        run_app(Middleware(create_worker(hosts, lifespan), access), listener, ", ".join(hosts))
    except KeyboardInterrupt:
        if not failures:
            raise
    if failures:
        raise failures[0]


def hosts_for(config: Config, names: Sequence[str]) -> dict[str, Host]:
    """No names stands for every expert with a `kind`. The judge is hosted only by name."""
    owners = {name: config for name, spec in config.experts.items() if spec.kind}
    if config.judge and JUDGE in names:
        from foe_service.data.judging import judge_config, judges_agreement

        owners[JUDGE] = judge_config(config, judges_agreement(config))
    for name in (name for name in names if name not in owners):
        if name in config.experts:
            raise config.error(("experts", name), f"{name} has no `kind`, so it cannot be hosted")
        raise InputError(f"{config.path} has no expert {name!r}{suggestion(name, owners)}")
    if not owners:
        raise config.error(("experts",), "no expert has a `kind`, so there is nothing to host")
    return {
        name: Host(owners[name].experts[name], config.folder, owners[name].parsers[name])
        for name in names or owners
    }


async def load_hosts(config: Config, hosts: Mapping[str, Host]) -> None:
    for name, host in hosts.items():
        try:
            await host.load()
        except SetupError as error:
            raise config.error(("experts", name), f"expert {name}: {error}") from error
    log.info("Ready, with %s", ", ".join(hosts))


def create_worker(hosts: Mapping[str, Host], lifespan: Callable[..., Any] | None = None) -> FastAPI:
    app = FastAPI(openapi_url=None, lifespan=lifespan)
    handle_errors(app)
    metrics = Registry()
    inputs = metrics.counter("worker_inputs", "Inputs that got a result", "expert")
    failures = metrics.counter("worker_failures", "Inputs whose result was an error", "expert")
    refusals = metrics.counter("worker_refusals", "Inputs turned away with 429 or 503", "expert")
    latency = metrics.seconds("worker_latency_seconds", "A call's time, with its wait", "expert")
    depth = metrics.gauge("worker_queue_depth", "Inputs taken and not yet answered", "expert")
    for name, host in hosts.items():
        depth.labels(name).set_function(partial(getattr, host, "waiting"))
        for series in inputs, failures, refusals, latency:
            series(name)  # so that it shows as zero until it is used

    async def ask(request: Request) -> Response:
        request.scope["route"] = route  # for the access log
        call = _parse(await request.body())
        if (host := hosts.get(call.expert)) is None:
            hosted = ", ".join(hosts)
            return problem_reply(404, f"this worker hosts {hosted}, not {shorten(call.expert)}")
        started = time.perf_counter()
        outcome: Sequence[Outcome] | Failure
        try:
            outcome = await _answer(host, call, _patience_s(request))
        except Failure as error:
            outcome = error
        if isinstance(outcome, Failure) and _is_turned_away(outcome, host):
            refusals(call.expert).inc(len(call.inputs))
            later = LATER if outcome.wait_s else None
            return problem_reply(429 if host.ready else 503, outcome.summary, later)
        errors = _errors_in(outcome, len(call.inputs))
        inputs(call.expert).inc(len(call.inputs))
        failures(call.expert).inc(len(errors))
        latency(call.expert).observe(time.perf_counter() - started)
        if errors:
            log.warning("expert %s failed: %s", call.expert, errors[0].summary)
        reply = json.dumps(write_reply(host.spec.fingerprint, outcome))
        return Response(reply, media_type="application/json")

    # A bare route, since one of FastAPI's would cost about as much as all the rest of this.
    app.router.routes.append(route := Route("/v1/ask", ask, methods=["POST"]))

    @app.get("/healthz")
    async def healthz() -> dict[str, str]:
        return {"status": "ok"}

    @app.get("/readyz")
    async def readyz(expert: str | None = None) -> Any:
        asked = [expert] if expert and expert in hosts else hosts
        if unready := [name for name in asked if not hosts[name].ready]:
            return problem_reply(503, f"not ready: {', '.join(unready)}", LATER)
        return {"status": "ready"}

    @app.get("/metrics")
    async def metrics_page() -> Response:
        return Response(exposition(metrics.collect()), media_type=CONTENT_TYPE_LATEST)

    return app


def _parse(body: bytes) -> CallBody:
    try:
        return CallBody.model_validate(json.loads(body))
    except ValidationError as failure:
        error = min(failure.errors(), key=lambda error: error["type"] == "missing")
        raise InputError(describe(error, CallBody.model_fields)) from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"the body is not valid JSON: {error}") from None


def _is_turned_away(failure: Failure, host: Host) -> bool:
    return failure.fault is Fault.NOT_RUN or (failure.retry and not host.ready)


def _patience_s(request: Request) -> float:
    given = request.headers.get(PATIENCE_HEADER, "")
    return float(given) / 1000 if given.isdecimal() else math.inf


async def _answer(host: Host, call: CallBody, patience_s: float) -> Sequence[Outcome]:
    # A chat model is sent the caller's body as it came, whatever parts that has.
    is_relayed = isinstance(host.spec, ChatSpec) and bool(call.options and call.options.original)
    checked = call.inputs if is_relayed else list(map(_checked, call.inputs))
    sound = [item for item in checked if not isinstance(item, Failure)]
    results = iter(await host.ask(sound, call.chat_options, patience_s) if sound else [])
    return [item if isinstance(item, Failure) else next(results) for item in checked]


def _checked(item: Any) -> Input | Failure:
    try:
        return (
            item | {"input": check_input(item["input"])} if has_drafts(item) else check_input(item)
        )
    except InputError as error:
        return Failure(Fault.INPUT, "the input is not valid", str(error), billed=False)


def _errors_in(outcome: Sequence[Outcome] | Failure, count: int) -> list[Failure]:
    results = [outcome] * count if isinstance(outcome, Failure) else outcome
    return [result for result in results if isinstance(result, Failure)]
