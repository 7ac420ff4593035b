"""The routes that need a store: feedback, and the days."""

import time
from typing import Annotated, Any, Self

from fastapi import FastAPI, HTTPException, Query
from pydantic import BaseModel, Field, JsonValue, model_validator
from sqlalchemy import Connection

from experts.core.types import STRICT, Name
from foe_service.config.settings import UNNAMED
from foe_service.core.errors import StoreError
from foe_service.monitoring.feedback import give_feedback
from foe_service.monitoring.recorder import Recorder
from foe_service.rest.asgi.callers import KEY_NAME
from foe_service.rest.gateway import Gateway
from foe_service.store.accounts import DAY_S, by_day, day_of, read_totals
from foe_service.store.events import read_events

MAX_EVENTS = 200
REFUSED: dict[int | str, dict[str, Any]] = {
    "4XX": {"description": "The request is wrong, or there is no store or no such request."},
    "503": {"description": "The store is out of reach."},
}


class FeedbackBody(BaseModel):
    """A request, and either its right answer or a score for the one that it got."""

    model_config = STRICT

    request_id: Annotated[str, Field(pattern=r"^[!-~]{1,128}$")]
    target: Name | list[Name] | dict[str, JsonValue] | None = None
    score: Annotated[float | None, Field(ge=0, le=1, strict=True)] = None
    at_random: Annotated[
        bool, Field(description="The request was picked for a `target` whatever its answer was.")
    ] = False

    @model_validator(mode="after")
    def _one_of_them(self) -> Self:
        if (self.target is None) == (self.score is None):
            raise ValueError("give either a `target` or a `score`")
        if self.at_random and self.target is None:
            raise ValueError("`at_random` is for a `target`")
        if isinstance(self.target, str) and not self.target.strip():
            raise ValueError("`target` is empty; give the right answer, or a `score` in its place")
        return self


def add_store_routes(app: FastAPI, gateway: Gateway) -> None:
    def recorder() -> Recorder:
        if gateway.recorder is None:
            raise HTTPException(404, "this server keeps no store; start it with --store foe.db")
        return gateway.recorder

    @app.post("/v1/feedback", responses=REFUSED)
    async def feedback(body: FeedbackBody) -> dict[str, str]:
        """Say what an answer should have been, or how good it was. The latest stands."""
        writer, config, key = recorder().writer, gateway.engine.config, KEY_NAME.get()
        said = body.target, body.score, body.at_random
        if not await give_feedback(writer, config, body.request_id, key, *said):
            raise HTTPException(
                404, "the store holds no request of this key with that `request_id`"
            )
        return {"request_id": body.request_id}

    @app.get("/v1/days", responses=REFUSED)
    async def days(last: Annotated[int, Query(ge=1, le=3660)] = 31) -> dict[str, Any]:
        """Spend, savings and agreement by day, and the alarms. A named key sees its own days."""
        since, key = time.time() - (last - 1) * DAY_S, KEY_NAME.get()

        def read(connection: Connection) -> dict[str, Any]:
            totals = read_totals(connection, day_of(since)).items()
            own = {total: amount for total, amount in totals if key in (UNNAMED, total.key)}
            events = read_events(connection, since - since % DAY_S, MAX_EVENTS)
            return {"days": by_day(own), "events": events}

        try:
            stored = await recorder().read(read)
        except StoreError:  # its words name the store
            raise StoreError("the store is out of reach") from None
        alarms = [
            alarm._asdict() | {"time": raised_at, "message": alarm.message()}
            for alarm, raised_at in recorder().alarms.items()
        ]
        reference = gateway.engine.config.reference
        return stored | {
            "alarms": alarms,
            "key": None if key == UNNAMED else key,
            "reference": reference,
        }
