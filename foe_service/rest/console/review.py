"""The review's queue, its labels and its verdicts. They are the operator's alone."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any
from weakref import WeakKeyDictionary

from fastapi import FastAPI, HTTPException, Query, Response
from pydantic import BaseModel, Field

from experts.core.types import STRICT
from foe_service.core.errors import InputError
from foe_service.data.targets import read_target
from foe_service.engine.route import Route
from foe_service.monitoring.recorder import USE_WITHIN_S, for_callers, in_background
from foe_service.monitoring.review import Review
from foe_service.rest.asgi.callers import own_key
from foe_service.rest.asgi.problems import json_reply
from foe_service.rest.console.common import recorder_of
from foe_service.rest.console.requests import Target
from foe_service.rest.gateway import Gateway, loaded
from foe_service.store.listing import REQUEST_ID
from foe_service.store.reviews import set_review

QUEUED = 20
REPLAY_WITHIN_S = 120

Skipped = Annotated[str, Query(pattern=r"^\w{0,128}$", description="The last id that was skipped.")]


class ReviewBody(BaseModel):
    """A request of the queue, and its right answers: none, one or both."""

    model_config = STRICT

    request_id: Annotated[str, Field(pattern=REQUEST_ID)]
    right: Annotated[list[Target], Field(max_length=2)]


def add_review_routes(app: FastAPI, gateway: Gateway) -> None:
    reviews = WeakKeyDictionary[Route, Review]()
    replaying = asyncio.Lock()  # a replay takes seconds of the gateway's own processor

    def check_caller() -> None:
        if own_key():
            raise HTTPException(403, "a review covers all callers, so it needs FOE_API_KEY")

    async def read(
        route: str | None, question: Callable[[Review], Any], within_s: float
    ) -> Response:
        check_caller()
        store, engine = recorder_of(gateway).writer.store, loaded(gateway.served(route))
        if engine.route not in reviews:
            reviews[engine.route] = await in_background(Review, store, engine.name, engine.route)
        return json_reply(
            await for_callers(in_background(question, reviews[engine.route]), within_s)
        )

    @app.get("/v1/review", include_in_schema=False)
    async def queue(route: str | None = None, after: Skipped = "") -> Response:
        """Give the review's verdict so far, and its `queue`."""
        return await read(route, partial(_queue, after), USE_WITHIN_S)

    @app.get("/v1/review/budgets", include_in_schema=False)
    async def budgets(route: str | None = None) -> Response:
        """Give the review's verdicts on cheaper budgets."""
        async with replaying:
            return await read(route, Review.budgets, REPLAY_WITHIN_S)

    @app.post("/v1/review", include_in_schema=False)
    async def label(body: ReviewBody) -> dict[str, str]:
        """Record a queued request's right answers: none, one or both."""
        check_caller()
        recorder = recorder_of(gateway)
        if not (row := await recorder.find(body.request_id, None)):
            raise HTTPException(404, "the store holds no request with that `request_id`")
        parser = loaded(gateway.served(row.route)).config.plain_parser
        right = [read_target(answer, parser) for answer in body.right]
        if not await recorder.commit(lambda tx: set_review(tx.connection, row.id, right)):
            raise InputError("no audit has found a disagreement on it; send feedback instead")
        return {"request_id": body.request_id}


def _queue(after: str, review: Review) -> dict[str, Any]:
    queue = [
        {"request_id": each.row.id, "input": each.row.input, "answers": each.answers}
        for each in review.queue(QUEUED, after)
    ]
    return review.verdict() | {"queue": queue}
