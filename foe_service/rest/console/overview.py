"""`/v1/routes`: what each route serves, what to do next, and what is wrong."""

import time
from contextlib import suppress
from typing import Any, NamedTuple

from fastapi import FastAPI
from sqlalchemy import Connection

from foe_service.core.errors import StoreError
from foe_service.rest.asgi.callers import own_key
from foe_service.rest.console.accounts import standing
from foe_service.rest.console.next_step import Progress, next_step
from foe_service.rest.console.troubles import gateway_troubles, route_troubles
from foe_service.rest.gateway import Gateway
from foe_service.rest.served import ServedRoute
from foe_service.store.accounts import DAY_S, Amounts, day_of, read_totals, summary

DAYS = 31


class _Stored(NamedTuple):
    """What the overview needs of the store."""

    progress: dict[str, Progress]
    amounts: Amounts  # of the caller's last days
    left: float | None  # of the overall limit


def add_overview_route(app: FastAPI, gateway: Gateway) -> None:
    @app.get("/v1/routes")
    async def routes() -> dict[str, Any]:
        """List the `routes` with their bundles and next steps, and any `troubles`.

        Only the operator gets the next steps, and the troubles in full.
        """
        each, key, stored = list(gateway.routes.values()), own_key(), None

        def read(connection: Connection) -> _Stored:
            cap, today = gateway.keyring.overall, day_of(time.time())
            left = standing(connection, None, cap, today)["left"] if cap else None
            amounts = read_totals(connection, day_of(time.time() - (DAYS - 1) * DAY_S), key=key)
            return _Stored(
                {own.name: Progress.read(connection, own) for own in each}, amounts, left
            )

        if gateway.recorder and not gateway.recorder.writer.failure:
            with suppress(StoreError):
                stored = await gateway.recorder.read_latest(read)
        troubles = list(gateway_troubles(gateway, stored is not None, stored and stored.left))
        troubles += [trouble for served in each for trouble in route_troubles(gateway, served)]
        return {
            "routes": [_describe(gateway, served, stored) for served in each],
            "troubles": [t.for_any_key() if key else t._asdict() for t in troubles],
            "key": key,
            "recent": stored and summary(stored.amounts),
            "store": gateway.recorder is not None,
            "currency": gateway.currency,
        }


def _describe(gateway: Gateway, served: ServedRoute, stored: _Stored | None) -> dict[str, Any]:
    route, progress = served.route, stored.progress[served.name] if stored else None
    amounts = stored.amounts if stored else {}
    own = {total: amount for total, amount in amounts.items() if total.route == served.name}
    step = None if own_key() else next_step(gateway, served, progress)
    return {
        "name": served.name,
        "loaded": route is not None,
        "aliases": list(route.config.aliases) if route else [],
        "bundle": route and route.checksum,
        "since": progress and progress.since,
        "recent": stored and summary(own),
        "next_step": step and step._asdict(),
    }
