"""One bundle's audited requests, as a review reads them.

A request's id is random. So the first requests by id are a fair sample of any group of them.
"""

import json
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from foe_service.store.database import Store, equal
from foe_service.store.requests import IS_NEWS, as_record
from foe_service.store.schema import requests


@dataclass(frozen=True)
class Audits:
    """Those that could tell whether the served answer agreed with the reference's."""

    store: Store
    route: str
    bundle: str

    def count(self, disagreed: bool) -> int:
        (count,) = self._read(sa.func.count(), *self._audits(disagreed), most=None)
        return count

    def mean_cost(self) -> float:
        own = equal(requests, route=self.route, bundle=self.bundle)
        (mean,) = self._read(sa.func.avg(requests.c.cost), IS_NEWS, *own, most=None)
        return mean or 0.0

    def agreed(self, most: int) -> list[str]:
        return self._read(requests.c.id, *self._audits(False), most=most)

    def disagreed(self) -> list[str]:
        return self._read(requests.c.id, *self._audits(True), most=None)

    def queue(self, most: int, after: str = "") -> list[str]:
        """Return the next disagreements to review."""
        waits = requests.c.review.is_(None), requests.c.record.is_not(None), requests.c.id > after
        return self._read(requests.c.id, *self._audits(True), *waits, most=most)

    def reviewed(self) -> dict[str, list[Any]]:
        """Return the right answers of each request that has been reviewed."""
        own = equal(requests, route=self.route, bundle=self.bundle)
        query = sa.select(requests.c.id, requests.c.review).where(
            *own, requests.c.review.is_not(None)
        )
        with self.store.reading() as connection:
            return {id: json.loads(review) for id, review in connection.execute(query)}

    def records(self, ids: Collection[str]) -> list[dict[str, Any]]:
        query = requests.select().where(requests.c.id.in_(ids), requests.c.record.is_not(None))
        with self.store.reading() as connection:
            return sorted(map(as_record, connection.execute(query)), key=lambda row: row["id"])

    def _audits(self, disagreed: bool) -> list[sa.ColumnElement[bool]]:
        return [
            IS_NEWS,
            *equal(requests, route=self.route, bundle=self.bundle, disagreed=disagreed),
        ]

    def _read(self, column: Any, *where: Any, most: int | None) -> list[Any]:
        query = sa.select(column).where(*where)
        with self.store.reading() as connection:
            return list(connection.scalars(query.order_by(column).limit(most) if most else query))


def set_review(connection: sa.Connection, id: str, right: list[Any]) -> bool:
    """Store a request's right answers. Returns whether it is one that disagreed."""
    own = requests.update().where(IS_NEWS, *equal(requests, id=id, disagreed=True))
    return bool(connection.execute(own, {"review": json.dumps(right)}).rowcount)


def count_reviews(connection: sa.Connection, route: str, bundle: str) -> tuple[int, int]:
    """Return how many of a bundle's audits disagreed, and how many have been reviewed."""
    own = sa.select(sa.func.count()).where(*equal(requests, route=route, bundle=bundle))
    disagreed = connection.scalar(own.where(IS_NEWS, *equal(requests, disagreed=True)))
    return disagreed or 0, connection.scalar(own.where(requests.c.review.is_not(None))) or 0
