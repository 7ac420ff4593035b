"""What the server says about itself. No path, address or input is in it."""

from typing import Any

from foe_service.offer import Offer
from foe_service.scores import Score
from foe_service.service import Service


def describe_bundle(offer: Offer) -> dict[str, Any]:
    bundle = offer.bundle
    return {
        "task": bundle.settings["task"],
        "labels": bundle.settings["labels"],
        "experts": bundle.names,
        "training": bundle.training,
        "default": Score.of_point(offer.curve.default).to_json(),
        "curve": [Score.of_point(point).to_json() for point in offer.curve.frontier],
    }


def describe_experts(service: Service) -> dict[str, Any]:
    experts = []
    for profile in service.bundle.experts:
        spec, member = service.config.experts.get(profile.name), service.pool.get(profile.name)
        status = "recorded" if spec else "removed"
        if member:
            status = "ok" if member.healthy else "failing"
        fingerprint = spec.fingerprint if spec else None
        experts.append(
            {
                "name": profile.name,
                "kind": spec and spec.kind,
                "cost": spec.cost.to_json() if spec else None,
                "quality": profile.merit,
                "status": status,
                "changed": profile.changed(fingerprint),
                "calls": member.calls if member else 0,
                "failures": member.failures if member else 0,
                "latency_ms": (member and member.latency_ms()) or profile.latency_ms,
            }
        )
    return {"experts": experts}
