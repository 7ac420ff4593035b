"""The stored requests: reading them as records, and adding audits and feedback to them."""

import json
from collections.abc import Iterator
from datetime import UTC, datetime
from functools import partial
from typing import Any

import sqlalchemy as sa

from foe_service.core.constants import DEFAULT_ROUTE
from foe_service.store.accounts import Measure, Total, Transaction, day_of
from foe_service.store.database import Store, equal
from foe_service.store.schema import requests

PAGE = 200  # rows; each may hold an image
IS_AUDITED = requests.c.audited == sa.true()
IS_NEWS = IS_AUDITED & requests.c.repeated.is_not(True)


def moment(time: float) -> str:
    """Format a time in ISO 8601, which sorts as time does."""
    return datetime.fromtimestamp(time, UTC).isoformat(timespec="microseconds")


def read_requests(
    store: Store, route: str | None, audited_only: bool, newest: int | None = None
) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield each row's number and record, oldest first, up to those stored when it began."""
    number = requests.c.number
    wanted = _wanted(route, audited_only, kept=True)
    with store.reading() as connection:
        last = connection.scalar(sa.select(sa.func.max(number))) or 0
        after = 0
        if newest is not None:
            backwards = sa.select(number).where(*wanted, number <= last).order_by(number.desc())
            after = connection.scalar(backwards.offset(newest).limit(1)) or 0
    while True:
        page = requests.select().where(*wanted, number > after, number <= last)
        with store.reading() as connection:
            rows = connection.execute(page.order_by(number).limit(PAGE)).all()
        if not rows:
            return
        yield from ((row.number, as_record(row)) for row in rows)
        after = rows[-1].number


def as_record(row: sa.Row[Any]) -> dict[str, Any]:
    """Return a stored request as a line of records. A review teaches where no feedback does."""
    about = {"served_at": moment(row.time), "key": row.key, "bundle": row.bundle}
    about |= {"spent": row.cost, "audited": row.audited}
    if row.route != DEFAULT_ROUTE:
        about["route"] = row.route
    if row.review:
        about["reviewed"] = right = json.loads(row.review)
        about |= {"target": right[0]} if len(right) == 1 else {}
    feedback = json.loads(row.feedback) if row.feedback else {}
    return {"id": row.id} | json.loads(row.record) | about | feedback


def count_requests(store: Store, route: str | None, audited_only: bool, kept: bool = True) -> int:
    """Count the requests whose records were `kept`, or else those that have only accounts."""
    query = sa.select(sa.func.count()).where(*_wanted(route, audited_only, kept))
    with store.reading() as connection:
        return connection.scalar(query) or 0


def _wanted(route: str | None, audited_only: bool, kept: bool) -> list[sa.ColumnElement[bool]]:
    has_record = requests.c.record.is_not(None) if kept else requests.c.record.is_(None)
    return [has_record, *equal(requests, route=route), *([IS_AUDITED] if audited_only else [])]


def count_audits(connection: sa.Connection, route: str, since: float = 0) -> int:
    audits = IS_NEWS, requests.c.route == route, requests.c.time > since
    return connection.scalar(sa.select(sa.func.count()).where(*audits)) or 0


def find_request(connection: sa.Connection, id: str, key: str | None) -> sa.Row[Any] | None:
    """Find a request by its id, if it belongs to this key. None stands for any key."""
    return connection.execute(requests.select().where(*equal(requests, id=id, key=key))).first()


def set_audited(
    id: str, calls: list[dict[str, Any]], columns: dict[str, Any], transaction: Transaction
) -> None:
    """Store an audit: its calls after the request's own, and the columns that it has filled."""
    connection, own = transaction.connection, requests.c.id == id
    calls = json.loads(connection.scalar(sa.select(requests.c.calls).where(own)) or "[]") + calls
    audit = columns | {"audited": True, "calls": json.dumps(calls)}
    connection.execute(requests.update().where(own), audit)


def set_feedback(
    id: str, feedback: dict[str, Any], rating: float | None, transaction: Transaction
) -> None:
    """Store feedback in place of any earlier one, in the accounts too."""
    if row := find_request(transaction.connection, id, None):
        total = partial(Total, row.route, row.key, day_of(row.time))
        for sign, value in (-1, row.rating), (1, rating):
            if value is not None:
                transaction.amounts[total(Measure.RATED)] += sign
                transaction.amounts[total(Measure.RATING)] += sign * value
        own = requests.update().where(requests.c.id == id)
        transaction.connection.execute(own, {"feedback": json.dumps(feedback), "rating": rating})
