"""Rewriting a store of one version as the next. Its size makes no difference to memory."""

import json
from collections.abc import Callable

import sqlalchemy as sa

from foe_service.core.constants import DEFAULT_ROUTE
from foe_service.store import schema
from foe_service.store.schema import events, requests

PAGE = 200  # rows; each may hold an image


def _from_2(connection: sa.Connection) -> None:
    """Give all that is stored to the route `foe`, and index the requests for their list."""
    for name in "route", "conversation", "confidence", "calls", "disagreed", "review", "repeated":
        _add_column(connection, requests.c[name])
    _add_column(connection, events.c.route)
    own_events = events.update().where(events.c.kind.not_in(["lost", "currency"]))
    connection.execute(own_events, {"route": DEFAULT_ROUTE})
    for table in schema.totals, schema.alarms:
        _key_by_route(connection, table)
    _fill_conversations(connection)
    connection.exec_driver_sql("DROP INDEX ix_foe_requests_time")
    for index in requests.indexes:
        index.create(connection, checkfirst=True)


def _add_column(connection: sa.Connection, column: sa.Column[object]) -> None:
    definition = sa.schema.CreateColumn(column).compile(connection)
    connection.exec_driver_sql(f"ALTER TABLE {column.table.name} ADD COLUMN {definition}")


def _key_by_route(connection: sa.Connection, table: sa.Table) -> None:
    """Make the table anew, since SQLite cannot change a primary key."""
    run = connection.exec_driver_sql
    run(f"CREATE TABLE foe_before AS SELECT * FROM {table.name}")
    table.drop(connection)
    table.create(connection)
    run(f"INSERT INTO {table.name} SELECT *, '{DEFAULT_ROUTE}' FROM foe_before")
    run("DROP TABLE foe_before")


def _fill_conversations(connection: sa.Connection) -> None:
    number, after = requests.c.number, 0
    turns = sa.select(number, requests.c.record).where(requests.c.record.like('%"conversation": %'))
    update = requests.update().where(number == sa.bindparam("turn"))
    while rows := connection.execute(
        turns.where(number > after).order_by(number).limit(PAGE)
    ).all():
        names = ((turn, json.loads(record).get("conversation")) for turn, record in rows)
        digests = [
            {"turn": n, "conversation": schema.conversation_digest(name)} for n, name in names
        ]
        connection.execute(update, digests)
        after = rows[-1].number


# Entry n rewrites a store of version n as one of version n + 1, inside a transaction.
MIGRATIONS: dict[int, Callable[[sa.Connection], None]] = {1: schema.histories.create, 2: _from_2}
