"""What the endpoints that need a store have in common."""

from typing import Any

from fastapi import HTTPException

from foe_service.monitoring.recorder import Recorder
from foe_service.rest.gateway import Gateway

REFUSED: dict[int | str, dict[str, Any]] = {
    "4XX": {"description": "The request is wrong, or there is no store or no such request."},
    "503": {"description": "The store is out of reach."},
}


def recorder_of(gateway: Gateway) -> Recorder:
    if gateway.recorder is None:
        raise HTTPException(404, "this server keeps no store; start it with --store foe.db")
    return gateway.recorder
