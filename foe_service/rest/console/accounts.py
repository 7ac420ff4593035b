"""The accounts, by day and by key. A named key sees only its own."""

import time
from typing import Annotated, Any

from fastapi import FastAPI, Query
from sqlalchemy import Connection

from foe_service.config.settings import UNNAMED
from foe_service.rest.asgi.callers import own_key
from foe_service.rest.console.common import REFUSED, recorder_of
from foe_service.rest.gateway import Gateway
from foe_service.store.accounts import DAY_S, Spend, by_day, by_expert, day_of, read_totals
from foe_service.store.events import read_events
from foe_service.store.limits import Cap

MAX_EVENTS = 200


def add_account_routes(app: FastAPI, gateway: Gateway) -> None:
    @app.get("/v1/days", responses=REFUSED)
    async def days(
        last: Annotated[int, Query(ge=1, le=3660)] = 31, route: str | None = None
    ) -> dict[str, Any]:
        """Give spend, savings and agreement by day, for 31 by default, and the alarms."""
        since, key = time.time() - (last - 1) * DAY_S, own_key()
        chosen = list(gateway.routes.values()) if route is None else [gateway.served(route)]
        name = None if route is None else chosen[0].name

        def read(connection: Connection) -> dict[str, Any]:
            amounts = read_totals(connection, day_of(since), route=name, key=key)
            events = read_events(connection, name, since - since % DAY_S, MAX_EVENTS)
            return {"days": by_day(amounts), "experts": by_expert(amounts), "events": events}

        alarms = [
            {"route": served.name, "message": alarm.message()} | alarm._asdict() | raised._asdict()
            for served in chosen
            for alarm, raised in (served.auditor.alarms if served.auditor else {}).items()
        ]
        only = chosen[0].route if len(chosen) == 1 else None
        about = {"alarms": alarms, "key": key, "reference": only and only.config.reference}
        return await recorder_of(gateway).read_latest(read) | about

    @app.get("/v1/keys", responses=REFUSED)
    async def keys() -> dict[str, Any]:
        """Say where each key stands against its limit."""
        keyring, own, today = gateway.keyring, own_key(), day_of(time.time())
        names = [own] if own else [*keyring.keys, UNNAMED]

        def read(connection: Connection) -> dict[str, Any]:
            each = [{"name": n} | standing(connection, n, keyring.cap_of(n), today) for n in names]
            overall = None if own else standing(connection, None, keyring.overall, today)
            return {"keys": each, "overall": overall}

        return await recorder_of(gateway).read_latest(read)


def standing(
    connection: Connection, key: str | None, cap: Cap | None, today: str
) -> dict[str, Any]:
    """Return where a key stands in its period, which is the month if it has no cap."""
    period = cap or Cap(key, 0, "month")
    spend = Spend.of(read_totals(connection, period.since(today), key=key))
    reserved = sum(spend.reserved.values())
    return {
        "limit": cap and cap.amount,
        "period": period.period,
        "spent": spend.total,
        "routes": spend.routes,
        "reserved": reserved,
        "left": cap and max(float(f"{cap.amount - spend.total - reserved:.10g}"), 0),
        "resets": period.resets_after(today),
    }
