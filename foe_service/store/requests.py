"""The stored requests: reading them a page at a time, adding to them, and deleting old ones."""

import json
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

import sqlalchemy as sa

from foe_service.store.accounts import Measure, Total, Transaction, day_of
from foe_service.store.database import Store
from foe_service.store.schema import requests

PAGE = 200  # rows; each may hold an image


def moment(time: float) -> str:
    """Format a time in ISO 8601, which sorts as time does."""
    return datetime.fromtimestamp(time, UTC).isoformat(timespec="microseconds")


def read_requests(
    store: Store, audited_only: bool, newest: int | None = None
) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield each row's number and record, oldest first, up to those stored when it began."""
    number = requests.c.number
    wanted = _wanted(audited_only, kept=True)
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
        for row in rows:
            about = {"served_at": moment(row.time), "key": row.key, "bundle": row.bundle}
            about |= {"spent": row.cost, "audited": row.audited}
            feedback = json.loads(row.feedback) if row.feedback else {}
            yield row.number, {"id": row.id} | json.loads(row.record) | feedback | about
        after = rows[-1].number


def count_requests(store: Store, audited_only: bool, kept: bool = True) -> int:
    """Count the requests whose records were `kept`, or else those that have only accounts."""
    query = sa.select(sa.func.count()).where(*_wanted(audited_only, kept))
    with store.reading() as connection:
        return connection.scalar(query) or 0


def _wanted(audited_only: bool, kept: bool) -> list[sa.ColumnElement[bool]]:
    has_record = requests.c.record.is_not(None) if kept else requests.c.record.is_(None)
    return [has_record, requests.c.audited == sa.true()] if audited_only else [has_record]


def find_request(connection: sa.Connection, id: str, key: str) -> sa.Row[Any] | None:
    """Find a request by its id, if it belongs to this key."""
    own = requests.select().where(requests.c.id == id, requests.c.key == key)
    return connection.execute(own).first()


def set_audited(id: str, record: str | None, transaction: Transaction) -> None:
    own = requests.update().where(requests.c.id == id)
    transaction.connection.execute(own, {"audited": True, "record": record})


def set_feedback(
    id: str, key: str, feedback: dict[str, Any], rating: float | None, transaction: Transaction
) -> None:
    """Store feedback in place of any earlier one, in the accounts too."""
    if row := find_request(transaction.connection, id, key):
        for sign, value in (-1, row.rating), (1, rating):
            if value is not None:
                transaction.amounts[Total(key, day_of(row.time), Measure.RATED)] += sign
                transaction.amounts[Total(key, day_of(row.time), Measure.RATING)] += sign * value
        own = requests.update().where(requests.c.id == id)
        transaction.connection.execute(own, {"feedback": json.dumps(feedback), "rating": rating})
