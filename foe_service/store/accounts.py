"""The accounts: amounts by route, key and day, and the sums that are shown of them."""

from collections import Counter, defaultdict
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from enum import StrEnum
from functools import lru_cache
from typing import Any, NamedTuple, Self

import sqlalchemy as sa

from foe_service.core.errors import InputError
from foe_service.store.database import equal, upsert
from foe_service.store.schema import events, totals

DAY_S = 86_400

# The gateway's own spending, under names that no key can have.
AUDITS, PROBES = "(audits)", "(probes)"


class Measure(StrEnum):
    """What an amount counts. These words are stored."""

    REQUESTS = "requests"
    CALLS = "calls"
    FAILURES = "failures"  # of the calls
    SPEND = "spend"
    RESERVED = "reserved"  # under a limit, and not yet settled
    ESTIMATED = "estimated"  # of the spend, for calls that did not report their tokens
    BASELINE = "baseline"  # what the reference alone would have cost
    COMPARED = "audited"  # the audits of a bundle's answers
    AGREEMENT = "agreement"  # of those answers
    PASSED_ON = "passed on"  # the audits on day zero, when the reference only agrees with itself
    RATED = "rated"
    RATING = "rating"  # of the answers with feedback


class Total(NamedTuple):
    """One line of the accounts."""

    route: str
    key: str
    day: str
    measure: Measure
    expert: str = ""


Amounts = dict[Total, float]

_COUNTED = Measure.SPEND, Measure.RESERVED  # against a limit
_USED = sa.select(sa.func.sum(totals.c.amount)).where(
    totals.c.amount > 0,  # below it, a reservation was released while its process was cut off
    totals.c.day >= sa.bindparam("since"),
    sa.or_(*(totals.c.measure == measure for measure in _COUNTED)),
)
_USED_BY_KEY = _USED.where(totals.c.key == sa.bindparam("key"))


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
    _stored: dict[tuple[str | None, str], float] = field(default_factory=dict)

    def used(self, key: str | None, since: str) -> float:
        """Return what a key has spent from that day on, and has reserved. None stands for all."""
        if (key, since) not in self._stored:
            query = _USED if key is None else _USED_BY_KEY
            stored = self.connection.scalar(query, {"key": key, "since": since})
            self._stored[key, since] = stored or 0.0
        return self._stored[key, since] + sum(
            amount
            for total, amount in self.amounts.items()
            if key in (None, total.key) and total.day >= since and total.measure in _COUNTED
        )

    def write_amounts(self) -> None:
        rows = [total._asdict() | {"amount": n} for total, n in self.amounts.items() if n]
        upsert(self.connection, totals, rows, add=True)


def read_totals(
    connection: sa.Connection,
    first: str = "",
    last: str = "9",
    route: str | None = None,
    key: str | None = None,
) -> Amounts:
    """Read the accounts from the first day to the last, inclusive. None stands for all."""
    lines = sa.select(*(totals.c[name] for name in Total._fields), totals.c.amount)
    lines = lines.where(totals.c.day.between(first, last), *equal(totals, route=route, key=key))
    return {Total(*line): amount for *line, amount in connection.execute(lines)}


def read_routes(connection: sa.Connection) -> list[str]:
    """Return the routes that have ever had a request."""
    served = sa.select(totals.c.route).where(totals.c.measure == Measure.REQUESTS)
    return sorted(connection.scalars(served.distinct()))


def check_route(connection: sa.Connection, store: str, route: str | None, alone: bool) -> None:
    """Refuse a route that the store lacks. `alone` also refuses none, where it has several."""
    routes = read_routes(connection)
    if route is None and alone and len(routes) > 1:
        raise InputError(f"{store}: holds the routes {', '.join(routes)}; name one with --route")
    if route is not None and route not in routes:
        known = f"; it has {', '.join(routes)}" if routes else ""
        raise InputError(f"{store}: holds no request of a route {route!r}{known}")


@dataclass(frozen=True)
class Spend:
    """A summary of the accounts.

    The total is the sum over keys, audits and probes, and also that over routes or over experts.
    """

    total: float
    routes: dict[str, float]
    keys: dict[str, float]
    experts: dict[str, float]
    audits: float
    probes: float
    requests: int
    baseline: float  # what the reference, or else the best single expert, would have cost
    saved: float
    reserved: dict[str, float]  # by key: for calls in flight, or those of a killed process
    estimated: float  # of the total
    currency: str | None = None

    @classmethod
    def of(cls, amounts: Amounts) -> Self:
        routes, keys, experts, reserved = (defaultdict[str, float](float) for _ in range(4))
        for total, amount in amounts.items():
            if total.measure == Measure.SPEND:
                routes[total.route] += amount
                keys[total.key] += amount
                experts[total.expert] += amount
            elif total.measure == Measure.RESERVED:
                reserved[total.key] += max(amount, 0)
            elif total.measure == Measure.REQUESTS:
                keys[total.key] += 0  # lists a key whose requests were all free
                routes[total.route] += 0
        whole = sum(keys.values())
        baseline = _sum(amounts, Measure.BASELINE)
        audits, probes = keys.pop(AUDITS, 0.0), keys.pop(PROBES, 0.0)
        return cls(
            total=_rounded(whole),
            routes=_largest_first(routes),
            keys=_largest_first(keys),
            experts=_largest_first(experts),
            audits=_rounded(audits),
            probes=_rounded(probes),
            requests=round(_sum(amounts, Measure.REQUESTS)),
            baseline=_rounded(baseline),
            saved=_rounded(_rounded(baseline) - _rounded(whole)),
            reserved=_largest_first({k: n for k, n in reserved.items() if n > 1e-9 * (1 + whole)}),
            estimated=_rounded(_sum(amounts, Measure.ESTIMATED)),
        )

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


def by_day(amounts: Amounts) -> list[dict[str, Any]]:
    days: dict[str, Amounts] = defaultdict(dict)
    for total, amount in sorted(amounts.items(), key=lambda line: line[0].day):
        days[total.day][total] = amount
    return [{"day": day} | summary(own) for day, own in days.items()]


def by_expert(amounts: Amounts) -> dict[str, dict[str, float]]:
    """Return each expert's calls, failures and spend for requests."""
    measures = Measure.CALLS, Measure.FAILURES, Measure.SPEND
    experts: dict[str, dict[str, float]] = defaultdict(lambda: dict.fromkeys(measures, 0))
    for total, amount in amounts.items():
        if total.measure in measures and total.key not in (AUDITS, PROBES):
            experts[total.expert][total.measure] += amount
    return {name: {m: _rounded(n) for m, n in own.items()} for name, own in experts.items()}


def summary(amounts: Amounts) -> dict[str, Any]:
    spend = Spend.of(amounts)
    compared, rated = (round(_sum(amounts, count)) for count in (Measure.COMPARED, Measure.RATED))
    return {
        "requests": spend.requests,
        "spend": spend.total,
        "audits": spend.audits,
        "saved": spend.saved,
        "audited": compared + round(_sum(amounts, Measure.PASSED_ON)),
        "compared": compared,
        "agreement": _rounded(_sum(amounts, Measure.AGREEMENT) / compared) if compared else None,
        "rated": rated,
        "rating": _rounded(_sum(amounts, Measure.RATING) / rated) if rated else None,
    }


def _sum(amounts: Amounts, measure: Measure) -> float:
    return sum(amount for total, amount in amounts.items() if total.measure == measure)


def _largest_first(amounts: dict[str, float]) -> dict[str, float]:
    return {name: _rounded(amount) for name, amount in Counter(amounts).most_common()}


def _rounded(amount: float) -> float:
    """Round away the error that a million additions leave."""
    return float(f"{amount:.10g}")


def read_currency(connection: sa.Connection) -> str | None:
    named = sa.select(events.c.subject).where(events.c.kind == "currency")
    return connection.scalar(named.order_by(events.c.number.desc()).limit(1))
