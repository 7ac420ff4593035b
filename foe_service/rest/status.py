"""What the server says about itself. No path, address or caller's input is in it."""

import asyncio
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from fastapi import FastAPI, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, Metric

from foe_service.core.errors import StoreError
from foe_service.core.policy import Policy
from foe_service.engine.route import Route
from foe_service.evaluation.scores import Score
from foe_service.pool.pool import ReplicaSet
from foe_service.rest.asgi.callers import own_key
from foe_service.rest.asgi.problems import json_reply, problem_reply
from foe_service.rest.examples import made_up_input
from foe_service.rest.gateway import Gateway, loaded
from foe_service.rest.metrics import exposition
from foe_service.rest.served import ServedRoute
from foe_service.store.accounts import Spend, by_expert, read_totals


def add_status_routes(app: FastAPI, gateway: Gateway) -> None:

    @app.get("/v1/bundle")
    async def bundle(route: str | None = None) -> dict[str, Any]:
        """Describe what was trained, with its cost-quality curve at today's prices."""
        engine = loaded(gateway.served(route))
        return await asyncio.to_thread(describe_bundle, engine.route, engine.ceiling) | {
            "max_cost": engine.ceiling,
            "store": gateway.recorder is not None,
        }

    @app.get("/v1/experts")
    async def experts(route: str | None = None) -> dict[str, Any]:
        """List each expert's price, health and use, with totals since the server started."""
        chosen = gateway.routes.values() if route is None else [gateway.served(route)]
        routes = {served: served.route for served in chosen if served.route}
        each, totals = [], Counter[str]()
        for served, own in routes.items():
            usage = await _usage(gateway, served, own)
            totals.update(usage.totals)
            each += [
                {"route": served.name} | expert | usage.experts.get(expert["name"], {})
                for expert in describe_experts(own)
            ]
        baselines = {own.baseline for own in routes.values()}
        against = baselines.pop() if len(baselines) == 1 else None
        return {"experts": each, **totals, "saved_against": against}

    @app.get("/v1/examples")
    async def examples(route: str | None = None) -> Response:
        """List `inputs` to try: those of `--examples`, or else a made-up one."""
        served = gateway.served(route)
        return json_reply({"inputs": served.examples or [made_up_input(loaded(served).route)]})

    @app.get("/metrics", response_class=Response)
    async def metrics() -> Response:
        """Give metrics for Prometheus."""
        if own_key():
            return problem_reply(403, "the metrics cover all callers, so they need FOE_API_KEY")
        return Response(exposition(_metrics(gateway)), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @app.get("/healthz")
    async def healthz() -> dict[str, str]:
        """Give 200 while the process is alive."""
        return {"status": "ok"}

    @app.get("/readyz", response_model=None)
    async def readyz() -> dict[str, str] | Response:
        """Give 200 if its own tasks and models work, and some route has an expert in service."""
        if cause := gateway.why_not_ready():
            return problem_reply(503, cause)
        return {"status": "ready"}


def describe_bundle(route: Route, ceiling: float | None) -> dict[str, Any]:
    default, everyone, frontier = route.curve(ceiling)
    settings = route.bundle.settings if route.bundle else route.config.settings.model_dump()
    return {
        "checksum": route.checksum,
        "task": settings["task"],
        "currency": route.config.settings.currency,
        "labels": settings["labels"],
        "schema": settings.get("json_schema"),
        "experts": list(route.profiles),
        "degraded": list(route.degraded),
        "training": route.training,
        "policy": route.policy_for(Policy.of()).model_dump(exclude_defaults=True),
        "default": Score.of_point(default).to_json(),
        "everyone": Score.of_point(everyone).to_json(),
        "curve": [Score.of_point(point).to_json() for point in frontier],
    }


def _metrics(gateway: Gateway) -> Iterator[Metric]:
    # Processes that share a port are scraped by turns, so each has series of its own.
    labels = {"process": str(os.getpid())} if gateway.shares_port else {}
    if gateway.recorder:
        gateway.metrics.look_at(gateway.recorder.writer)
    yield from gateway.metrics.registry.labelled(**labels)
    for name, served in gateway.routes.items():
        alarms = served.auditor.alarms if served.auditor else ()
        served.metrics.look_at(served.route.pool if served.route else None, alarms)
        model = {"model": name} if gateway.file else {}
        yield from served.metrics.registry.labelled(**labels, **model)


class _Usage(NamedTuple):
    """What a route has spent, in all and by expert."""

    totals: dict[str, float]
    experts: dict[str, dict[str, float]]


async def _usage(gateway: Gateway, served: ServedRoute, route: Route) -> _Usage:
    """Return this process's figures. Those that share a port give the store's, or else none."""
    if own_key():  # what the other keys spend would follow from them
        return _Usage({}, {})
    unused = {name: {"calls": 0.0, "failures": 0.0, "spend": 0.0} for name in route.profiles}
    if not gateway.shares_port:
        spend = served.metrics.spend_by_expert()
        used = {
            name: {"calls": expert.calls, "failures": expert.failures, "spend": spend.get(name, 0)}
            for name, expert in route.pool.items()
        }
        return _Usage(served.metrics.totals(), unused | used)
    if gateway.recorder:
        with suppress(StoreError):
            amounts = await gateway.recorder.read_latest(partial(read_totals, route=served.name))
            whole = Spend.of(amounts)
            own = {"probe_spend": whole.probes, "audit_spend": whole.audits, "saved": whole.saved}
            totals = {"predictions": whole.requests, "spend": sum(whole.keys.values()), **own}
            return _Usage(totals, unused | by_expert(amounts))
    return _Usage({}, {})


def describe_experts(route: Route) -> list[dict[str, Any]]:
    experts = []
    for profile in route.profiles.values():
        spec = route.config.experts.get(profile.name)
        replica_set = route.pool.get(profile.name)
        status = _status(replica_set) if replica_set else "recorded" if spec else "removed"
        if profile.name in route.degraded and status != "down":
            status = "degraded"
        fingerprint = spec.fingerprint if spec else None
        highest = spec.meter.longest if spec and spec.may_be_cut_off else 0
        experts.append(
            {
                "name": profile.name,
                "kind": spec and spec.kind,
                "cost": spec.cost.to_json() if spec else None,
                "price_entry": spec and spec.price_entry,
                "quality": profile.solo_quality,
                "samples": min(profile.samples, spec.samples) if spec else 0,
                "token_caps": [cap for cap in profile.token_caps if cap < highest],
                "status": status,
                "changed": profile.changed(fingerprint),
                "latency_ms": (replica_set and replica_set.latency_ms()) or profile.latency_ms,
            }
        )
    return experts


def _status(replica_set: ReplicaSet) -> str:
    if replica_set.is_down:
        return "down"
    return (
        "ok" if any(not replica.health.failures for replica in replica_set.replicas) else "failing"
    )
