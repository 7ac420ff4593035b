"""A service's events (alarms, changes of bundle, lost records), and the state of its alarms.

The alarms' tests are kept in the store so that every process adds its audits to the same ones.
"""

import json
import time
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any, Literal, NamedTuple

import sqlalchemy as sa

from foe_service.store.accounts import read_currency
from foe_service.store.database import equal, upsert
from foe_service.store.schema import alarms, events
from frugal.alarms import Detector, Reading

Kind = Literal["alarm", "cleared", "bundle", "lost", "currency"]


def add_event(
    connection: sa.Connection, route: str | None, kind: Kind, subject: str, message: str
) -> None:
    event = {"time": time.time(), "kind": kind, "subject": subject, "message": message}
    connection.execute(events.insert(), event | {"route": route})


class Served(NamedTuple):
    """A bundle that a route took up."""

    checksum: str  # empty if it had none
    time: float


def last_bundles(connection: sa.Connection, route: str | None, count: int) -> list[Served]:
    """Return the newest first."""
    served = sa.select(events.c.subject, events.c.time).where(
        *equal(events, route=route, kind="bundle")
    )
    rows = connection.execute(served.order_by(events.c.number.desc()).limit(count))
    return [Served(*row) for row in rows]


def note_bundle(connection: sa.Connection, route: str, checksum: str | None) -> None:
    """Record a change of bundle once, however many processes take it up."""
    earlier = [served.checksum for served in last_bundles(connection, route, 2)]
    subject = checksum or ""
    if subject in earlier[:1]:
        return
    verb = "took up" if subject else "started with"
    if subject in earlier:
        verb = "went back to"
    what = f"the bundle {subject[:12]}" if subject else "no bundle"
    add_event(connection, route, "bundle", subject, f"the gateway {verb} {what}")


def note_currency(connection: sa.Connection, currency: str) -> None:
    if currency != read_currency(connection):
        add_event(connection, None, "currency", currency, f"amounts are in {currency} from here on")


def read_events(
    connection: sa.Connection, route: str | None, since: float, most: int
) -> list[dict[str, Any]]:
    """Read up to `most` events of a route and of the whole gateway, the newest first."""
    newest = events.select().where(events.c.time >= since).order_by(events.c.number.desc())
    if route is not None:
        newest = newest.where((events.c.route == route) | events.c.route.is_(None))
    rows = connection.execute(newest.limit(most)).mappings()
    return [{key: value for key, value in row.items() if key != "number"} for row in rows]


class Alarm(NamedTuple):
    """What an alarm is about."""

    kind: Literal["expert", "failing", "quality", "inputs"]
    subject: str = ""  # the expert's name, whose quality, or how inputs have changed

    def message(self, raised: bool = True) -> str:
        if self.kind == "expert":
            degraded = "is degraded: it has got worse, and plans go without it"
            return f"the expert {self.subject} {degraded if raised else 'has recovered'}"
        if self.kind == "failing":
            failing = "fails most of its audits, so it cannot be learnt; try it with `foe check`"
            return f"the expert {self.subject} {failing if raised else 'answers its audits again'}"
        if self.kind == "inputs":
            return f"{'more' if raised else 'no more'} inputs are {self.subject} than in training"
        whose = "the experts' overall" if self.subject else "the served answers'"
        return f"{whose} quality {'has fallen below' if raised else 'is back at'} that of training"


def add_readings(connection: sa.Connection, route: str, readings: Mapping[Alarm, Reading]) -> None:
    """Add one audit's readings to the alarms' tests, raising and clearing alarms."""
    own = connection.execute(alarms.select().where(alarms.c.route == route))
    known = {Alarm(row.kind, row.subject): row for row in own}
    rows = []
    for alarm, reading in readings.items():
        row = known.get(alarm)
        before = Detector(**json.loads(row.state)) if row else Detector()
        after = before.after(reading, len(readings))
        raised_at = row.raised_at if row else None
        if after.raised != before.raised:
            raised_at = time.time() if after.raised else None
            kind: Kind = "alarm" if after.raised else "cleared"
            subject = alarm.subject if alarm.kind in ("expert", "failing") else alarm.kind
            add_event(connection, route, kind, subject, alarm.message(after.raised))
        state = json.dumps(asdict(after))
        rows.append(alarm._asdict() | {"route": route, "raised_at": raised_at, "state": state})
    upsert(connection, alarms, rows)


class Raised(NamedTuple):
    """When an alarm was raised, and its measure from 0 to 1: as expected, and as of late."""

    time: float
    before: float
    now: float


def raised_alarms(connection: sa.Connection, route: str | None) -> dict[Alarm, Raised]:
    standing = alarms.select().where(alarms.c.raised_at.is_not(None), *equal(alarms, route=route))
    raised = {}
    for row in connection.execute(standing):
        test = Detector(**json.loads(row.state))
        lately = min(max(test.usual - test.fall, 0), 1)
        raised[Alarm(row.kind, row.subject)] = Raised(row.raised_at, test.usual, lately)
    return raised
