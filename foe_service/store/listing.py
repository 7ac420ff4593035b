"""Listing the stored requests, newest first, and opening one."""

import json
from typing import Annotated, Any

import sqlalchemy as sa
from pydantic import BaseModel, Field

from experts.core.inputs import is_chat, is_image, text_of
from experts.core.types import STRICT
from foe_service.config.settings import NAME
from foe_service.core.errors import InputError
from foe_service.store.database import equal
from foe_service.store.requests import moment
from foe_service.store.schema import conversation_digest, requests

REQUEST_ID = r"^[!-~]{1,128}$"
PREVIEW = 200  # characters

Named = Annotated[str | None, Field(pattern=f"^{NAME}$")]


class Filter(BaseModel):
    """Which requests to list."""

    model_config = STRICT

    route: Named = None
    key: Named = None
    conversation: Annotated[str | None, Field(min_length=1)] = None
    disagreed: bool | None = Field(None, description="With the reference, as an audit found.")
    max_confidence: float | None = None
    before: str | None = Field(None, pattern=REQUEST_ID, description="The last page's `next`.")
    limit: Annotated[int, Field(ge=1, le=1000)] = 50


def list_requests(connection: sa.Connection, wanted: Filter) -> dict[str, Any]:
    """Return a page. Its cursor is a request's id, since a row's number would count the others."""
    time, number = requests.c.time, requests.c.number
    conversation = conversation_digest(wanted.conversation)
    where = equal(requests, route=wanted.route, key=wanted.key, conversation=conversation)
    where += equal(requests, disagreed=wanted.disagreed)
    if wanted.max_confidence is not None:
        where.append(requests.c.confidence <= wanted.max_confidence)
    if wanted.before is not None:
        cursor = sa.select(time, number).where(*equal(requests, id=wanted.before, key=wanted.key))
        if not (last := connection.execute(cursor).first()):
            raise InputError("`before` names no stored request; pass the last page's `next`")
        where += [time <= last.time, (time < last.time) | (number < last.number)]
    newest = sa.select(number).where(*where).order_by(time.desc(), number.desc())
    numbers = connection.scalars(newest.limit(wanted.limit + 1)).all()
    one = requests.select().where(number == sa.bindparam("one"))  # since each may be large
    rows = (connection.execute(one, {"one": each}).first() for each in numbers[: wanted.limit])
    page = [_summary(row, json.loads(row.record or "{}")) for row in rows if row]
    has_more = page and len(numbers) > wanted.limit
    return {"requests": page, "next": page[-1]["request_id"] if has_more else None}


def describe_request(row: sa.Row[Any]) -> dict[str, Any]:
    """Return all that is stored of a request, with each output beside the call that gave it."""
    record = json.loads(row.record or "{}")
    calls, outputs = _calls(row, record), dict(record.get("outputs", {}))
    for call in reversed(calls):  # of an expert's tries, the last one gave its output
        call["output"] = outputs.pop(call["expert"], None)
    feedback = json.loads(row.feedback or "null")
    if feedback and "feedback_score" in feedback:
        feedback = {"score": feedback["feedback_score"]}
    return _summary(row, record) | {
        "input": record.get("input"),
        "policy": record.get("policy", {}),
        "calls": calls,
        "answer": record.get("answer"),
        "feedback": feedback,
        "reviewed": json.loads(row.review or "null"),
    }


def _summary(row: sa.Row[Any], record: dict[str, Any]) -> dict[str, Any]:
    about = ("route", "key", "bundle", "cost", "confidence", "audited", "disagreed", "rating")
    own = (call for call in _calls(row, record) if not call.get("audit"))
    return {
        "request_id": row.id,
        "served_at": moment(row.time),
        **{name: getattr(row, name) for name in about},
        "conversation": record.get("conversation"),
        "queried": [call["expert"] for call in own if call.get("outcome") != "not_run"],
        "input_preview": _preview(_last_said(record.get("input"))),
        "answer_preview": _preview(record.get("answer")),
    }


def _calls(row: sa.Row[Any], record: dict[str, Any]) -> list[dict[str, Any]]:
    """Where a release kept no calls, the outputs stand in for them, with no cost."""
    if row.calls:
        return json.loads(row.calls)
    return [{"expert": name, "cost": None} for name in record.get("outputs", {})]


def _last_said(item: Any) -> Any:
    if item is None:
        return None
    return "(an image)" if is_image(item) else text_of(item[-1:]) if is_chat(item) else item


def _preview(value: Any) -> str | None:
    if value is None:
        return None
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= PREVIEW else f"{text[:PREVIEW]}…"
