"""The stored requests: listing them, opening one, and giving feedback on it."""

from functools import partial
from typing import Annotated, Any, Self

from fastapi import Body, FastAPI, HTTPException, Path, Query, Response
from pydantic import BaseModel, Field, JsonValue, model_validator
from sqlalchemy import Row

from experts.core.types import STRICT, Name
from foe_service.monitoring.feedback import give_feedback
from foe_service.rest.asgi.callers import own_key
from foe_service.rest.asgi.problems import json_reply
from foe_service.rest.console.common import REFUSED, recorder_of
from foe_service.rest.gateway import Gateway
from foe_service.store.listing import REQUEST_ID, Filter, describe_request, list_requests

# For trying the reference at /docs, which may show no real request. Feedback on it is not stored.
EXAMPLE_ID = "example"
EXAMPLE = {
    "request_id": EXAMPLE_ID,
    "input": "A lovely, slow film.",
    "calls": [{"expert": "small", "cost": 1, "outcome": "ok", "output": {"label": "positive"}}],
    "answer": "positive",
    "cost": 1,
    "feedback": None,
}

Target = Name | list[Name] | dict[str, JsonValue]


class FeedbackBody(BaseModel):
    """A request, and either its right answer or a score for the one that it got."""

    model_config = STRICT

    request_id: Annotated[str, Field(pattern=REQUEST_ID)]
    target: Target | None = None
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


def add_request_routes(app: FastAPI, gateway: Gateway) -> None:
    async def find(id: str) -> Row[Any]:
        if row := await recorder_of(gateway).find(id, own_key()):
            return row
        raise HTTPException(404, "the store holds no request of this key with that `request_id`")

    @app.get("/v1/requests", responses=REFUSED)
    async def requests(wanted: Annotated[Filter, Query()]) -> Response:
        """List the stored requests, newest first.

        A named key sees its own.
        """
        recorder, key = recorder_of(gateway), own_key()
        if key and wanted.key not in (None, key):
            return json_reply({"requests": [], "next": None})
        wanted = wanted.model_copy(update={"key": key or wanted.key})
        return json_reply(await recorder.read_latest(partial(list_requests, wanted=wanted)))

    example = Path(pattern=REQUEST_ID, openapi_examples={"made up": {"value": EXAMPLE_ID}})

    @app.get("/v1/requests/{request_id}", responses=REFUSED)
    async def request(request_id: Annotated[str, example]) -> Response:
        """Give all that is stored of one request."""
        is_example = request_id == EXAMPLE_ID
        return json_reply(EXAMPLE if is_example else describe_request(await find(request_id)))

    rating = Body(openapi_examples={"made up": {"value": {"request_id": EXAMPLE_ID, "score": 1}}})

    @app.post("/v1/feedback", responses=REFUSED)
    async def feedback(body: Annotated[FeedbackBody, rating]) -> dict[str, str]:
        """Say what an answer should have been, or how good it was. The latest stands."""
        recorder = recorder_of(gateway)
        if body.request_id != EXAMPLE_ID:
            row = await find(body.request_id)
            served = gateway.routes.get(row.route)
            config = served.engine.config if served and served.engine else None
            await give_feedback(recorder, row, config, body.target, body.score, body.at_random)
        return {"request_id": body.request_id}
