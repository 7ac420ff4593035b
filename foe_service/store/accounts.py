"""The accounts: amounts that are summed by key and by day."""

from collections import defaultdict
from dataclasses import dataclass, field
from datetime import UTC, datetime
from enum import StrEnum
from functools import lru_cache
from typing import NamedTuple

import sqlalchemy as sa

from foe_service.store.database import upsert
from foe_service.store.schema import totals

DAY_S = 86_400

# The gateway's own spending, under names that no key can have.
AUDITS, PROBES = "(audits)", "(probes)"


class Measure(StrEnum):
    """What an amount counts. These words are stored."""

    REQUESTS = "requests"
    SPEND = "spend"
    RESERVED = "reserved"  # under a limit, and not yet settled
    BASELINE = "baseline"  # what the reference alone would have cost
    AUDITED = "audited"
    AGREEMENT = "agreement"  # of the audited answers
    RATED = "rated"
    RATING = "rating"  # of the answers with feedback


class Total(NamedTuple):
    """One line of the accounts."""

    key: str
    day: str
    measure: Measure
    expert: str = ""


Amounts = dict[Total, float]

_COUNTED = Measure.SPEND, Measure.RESERVED  # against a limit
_USED = sa.select(sa.func.sum(totals.c.amount)).where(
    totals.c.key == sa.bindparam("key"),
    totals.c.day >= sa.bindparam("since"),
    sa.or_(*(totals.c.measure == measure for measure in _COUNTED)),
)


def day_of(time: float) -> str:
    return _day(int(time // DAY_S))


@lru_cache(16)
def _day(number: int) -> str:
    return datetime.fromtimestamp(number * DAY_S, UTC).date().isoformat()


@dataclass
class Transaction:
    """A connection that holds the lock, and the amounts that it will add as it ends."""

    connection: sa.Connection
    amounts: Amounts = field(default_factory=lambda: defaultdict(float))
    _stored: dict[tuple[str, str], float] = field(default_factory=dict)

    def used(self, key: str, since: str) -> float:
        """What a key has spent from that day on, with what is reserved for it."""
        if (key, since) not in self._stored:
            stored = self.connection.scalar(_USED, {"key": key, "since": since})
            self._stored[key, since] = stored or 0.0
        return self._stored[key, since] + sum(
            amount
            for total, amount in self.amounts.items()
            if total.key == key and total.day >= since and total.measure in _COUNTED
        )

    def write_amounts(self) -> None:
        rows = [total._asdict() | {"amount": n} for total, n in self.amounts.items() if n]
        upsert(self.connection, totals, rows, add=True)


def read_totals(connection: sa.Connection, first: str = "", last: str = "9") -> Amounts:
    """Of these days and those between."""
    rows = connection.execute(totals.select().where(totals.c.day.between(first, last)))
    return {Total(*line): amount for *line, amount in rows}
