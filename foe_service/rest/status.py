"""What the server says about itself. No path, address or caller's input is in it."""

import asyncio
import os
from typing import Any

from fastapi import FastAPI, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from experts.chat.common import without
from foe_service.config.settings import UNNAMED
from foe_service.engine.route import Route
from foe_service.evaluation.scores import Score
from foe_service.pool.pool import ReplicaSet
from foe_service.rest.asgi.callers import KEY_NAME
from foe_service.rest.asgi.problems import problem_reply
from foe_service.rest.examples import offered_inputs
from foe_service.rest.gateway import Gateway


def add_status_routes(app: FastAPI, gateway: Gateway) -> None:

    @app.get("/v1/bundle")
    async def bundle() -> dict[str, Any]:
        """What was trained, and the cost-quality curve at today's prices."""
        ceiling = gateway.engine.ceiling
        return await asyncio.to_thread(describe_bundle, gateway.route, ceiling) | {
            "max_cost": ceiling,
            "store": gateway.recorder is not None,
        }

    @app.get("/v1/experts")
    async def experts() -> dict[str, Any]:
        """Each expert's price and health, and what has been spent since the server started."""
        each, totals = describe_experts(gateway), gateway.metrics.totals()
        if KEY_NAME.get() != UNNAMED:  # what the other keys spend would follow from these
            each, totals = [without(expert, "calls", "failures", "spend") for expert in each], {}
        return {"experts": each, **totals, "saved_against": gateway.route.baseline}

    @app.get("/v1/examples")
    async def examples() -> dict[str, Any]:
        """Inputs to try: those of `--examples`, or else one of the kind that was trained on."""
        return {"inputs": offered_inputs(gateway)}

    @app.get("/metrics", response_class=Response)
    async def metrics() -> Response:
        """For Prometheus."""
        if KEY_NAME.get() != UNNAMED:
            return problem_reply(403, "the metrics cover all callers, so they need FOE_API_KEY")
        gateway.metrics.look_at(gateway.route.pool)
        if gateway.recorder:
            gateway.metrics.look_at_store(gateway.recorder.writer, gateway.recorder.alarms)
        # Processes that share a port are scraped by turns, so each has series of its own.
        labels = {"process": str(os.getpid())} if gateway.shares_port else {}
        text = gateway.metrics.registry.text(**labels)
        return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @app.get("/healthz")
    async def healthz() -> dict[str, str]:
        """The process is alive."""
        return {"status": "ok"}

    @app.get("/readyz", response_model=None)
    async def readyz() -> dict[str, str] | Response:
        """Its background tasks and its own models work, and some expert is in service."""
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
        "default": Score.of_point(default).to_json(),
        "everyone": Score.of_point(everyone).to_json(),
        "curve": [Score.of_point(point).to_json() for point in frontier],
    }


def describe_experts(gateway: Gateway) -> list[dict[str, Any]]:
    route, spend, experts = gateway.route, gateway.metrics.spend_by_expert(), []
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
                "calls": replica_set.calls if replica_set else 0,
                "failures": replica_set.failures if replica_set else 0,
                "spend": spend.get(profile.name, 0.0),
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
