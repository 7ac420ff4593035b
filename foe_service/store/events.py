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
from foe_service.store.database import upsert
from foe_service.store.schema import alarms, events
from frugal.alarms import Detector, Reading

Kind = Literal["alarm", "cleared", "bundle", "lost", "currency"]


def add_event(connection: sa.Connection, kind: Kind, subject: str, message: str) -> None:
    event = {"time": time.time(), "kind": kind, "subject": subject, "message": message}
    connection.execute(events.insert(), event)


def note_bundle(connection: sa.Connection, checksum: str | None) -> None:
    """Record a change of bundle once, however many processes take it up."""
    served = sa.select(events.c.subject).where(events.c.kind == "bundle")
    earlier = connection.scalars(served.order_by(events.c.number.desc()).limit(2)).all()
    subject = checksum or ""
    if subject in earlier[:1]:
        return
    verb = "took up" if subject else "started with"
    if subject in earlier:
        verb = "went back to"
    what = f"the bundle {subject[:12]}" if subject else "no bundle"
    add_event(connection, "bundle", subject, f"the gateway {verb} {what}")


def note_currency(connection: sa.Connection, currency: str) -> None:
    if currency != read_currency(connection):
        add_event(connection, "currency", currency, f"amounts are in {currency} from here on")


def read_events(connection: sa.Connection, since: float, most: int) -> list[dict[str, Any]]:
    """Read up to `most` events, the newest first."""
    newest = events.select().where(events.c.time >= since).order_by(events.c.number.desc())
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


def add_readings(connection: sa.Connection, readings: Mapping[Alarm, Reading]) -> None:
    """Add one audit's readings to the alarms' tests, raising and clearing alarms."""
    known = {Alarm(row.kind, row.subject): row for row in connection.execute(alarms.select())}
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
            add_event(connection, kind, subject, alarm.message(after.raised))
        rows.append(alarm._asdict() | {"raised_at": raised_at, "state": json.dumps(asdict(after))})
    upsert(connection, alarms, rows)


def raised_alarms(connection: sa.Connection) -> dict[Alarm, float]:
    """Return the alarms that are raised, each with the time at which it was."""
    rows = connection.execute(alarms.select().where(alarms.c.raised_at.is_not(None)))
    return {Alarm(row.kind, row.subject): row.raised_at for row in rows}
