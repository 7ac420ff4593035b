"""Opening a store, and its transactions.

Writers take turns under one lock, in every process and on either database. They write in batches,
so that costs little, and what a transaction has read stays true until it commits.
"""

import json
import math
import os
import shutil
import sqlite3
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from pathlib import Path
from threading import Event
from typing import Any, Self

import sqlalchemy as sa

from foe_service.core.errors import InputError, StoreError
from foe_service.store import schema
from foe_service.store.address import URL_FORM, Address
from foe_service.store.migrations import MIGRATIONS

WAIT_S = 10  # for a connection, or for the lock
MIGRATION_S = 1800  # for the lock, while another process migrates the store
FROZEN_S = 5
SPARE_BYTES = 16_000_000  # of a disk
PAGE_BYTES, FEWEST_PAGES, MOST_PAGES = 4096, 100, 2**31 - 1  # of SQLite's
_LOCK = 0x666F65  # any number that every writer agrees on
_POSTGRESQL = {"connect_timeout": WAIT_S, "keepalives_idle": 10, "tcp_user_timeout": 30_000}


@dataclass(frozen=True)
class Store:
    """An open store."""

    address: Address
    engine: sa.Engine
    opened: os.stat_result | None  # of its file
    _begun: dict[object, float] = field(default_factory=dict)  # the time of each use under way
    _is_closed: Event = field(default_factory=Event)

    @classmethod
    def open(cls, address: Address, create: bool = False) -> Self:
        """Open and migrate a store. `create` makes a missing one, and refuses a read-only one."""
        if address.file and not address.file.exists():
            if not create:
                raise InputError(f"{address.name}: there is no such store; `foe serve` makes one")
            address.file.touch(0o600)  # it will hold users' inputs
        engine = _postgresql(address.url) if address.url else _sqlite(address)
        store = cls(address, engine, address.file.stat() if address.file else None)
        try:
            with store.reading() as connection:
                found = _version(connection)
            if found is None and not create:
                raise InputError(f"{address.name}: is not a store that `foe serve` has written")
            if found != schema.VERSION:
                with store.writing(MIGRATION_S) as connection:
                    _migrate(connection, address)
                engine.dispose()  # or that connection would always be so patient
            elif create:
                with store.writing() as connection:  # it writes no byte, so a full disk passes
                    connection.execute(schema.version.delete().where(sa.false()))
        except BaseException:
            store.close()
            raise
        return store

    @property
    def is_frozen(self) -> bool:
        """Whether some use of it has gone unanswered for too long."""
        return min(self._begun.copy().values(), default=math.inf) < time.monotonic() - FROZEN_S

    @contextmanager
    def reading(self) -> Iterator[sa.Connection]:
        self._check_file()
        self._begun[use := object()] = time.monotonic()
        try:
            if self._is_closed.is_set():
                raise StoreError(f"{self.address.name}: has been closed")
            with self.engine.connect() as connection:
                yield connection
        except sa.exc.SQLAlchemyError as error:
            # Only the driver's first line, since the rest may quote a row.
            cause = str(getattr(error, "orig", error)).strip().partition("\n")[0]
            if "readonly database" in cause:
                cause += "; SQLite must be able to write in its folder, and a gateway to the file"
            raise StoreError(f"{self.address.name}: {cause}") from None
        finally:
            del self._begun[use]

    @contextmanager
    def writing(self, wait_s: int | None = None) -> Iterator[sa.Connection]:
        with self.reading() as connection:
            if self.address.file:
                if wait_s:
                    connection.exec_driver_sql(f"PRAGMA busy_timeout = {1000 * wait_s}")
                _use_a_log(connection)
                _leave_room(connection, self.address.file)
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            else:
                # A writer that hangs loses the lock, rather than hold up the others for good.
                connection.exec_driver_sql(
                    f"SET LOCAL lock_timeout = '{wait_s or WAIT_S}s'; "
                    f"SET LOCAL idle_in_transaction_session_timeout = '{2 * WAIT_S}s'; "
                    f"SELECT pg_advisory_xact_lock({_LOCK})"
                )
            yield connection
            connection.commit()

    def _check_file(self) -> None:
        """Refuse a file that is gone. SQLite would go on writing to it without an error."""
        if self.opened is None:
            return
        with suppress(OSError):
            if os.path.samestat(self.opened, Path(self.address.name).stat()):
                return
        raise StoreError(
            f"{self.address.name}: has been deleted, moved or replaced; move it back, or restart"
        )

    def forget_deleted(self) -> None:
        """Empty SQLite's log. Until then, it and the file hold copies of deleted rows."""
        if self.address.file:
            with self.reading() as connection:
                connection.exec_driver_sql("PRAGMA wal_checkpoint(PASSIVE)")
                # This keeps writers out while it waits for readers, so it hardly waits.
                connection.exec_driver_sql("PRAGMA busy_timeout = 50")
                try:
                    connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)")
                finally:
                    connection.exec_driver_sql(f"PRAGMA busy_timeout = {1000 * WAIT_S}")

    def close(self) -> None:
        """Close its connections, after a moment for other threads to give theirs back."""
        self._is_closed.set()
        until = time.monotonic() + 1
        while self._begun and time.monotonic() < until:
            time.sleep(0.01)
        self.engine.dispose()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _use_a_log(connection: sa.Connection) -> None:
    """Turn on SQLite's write-ahead log, with which readers hold up nobody.

    Where two processes do so at once, SQLite refuses one of them without waiting.
    """
    until = time.monotonic() + WAIT_S
    while True:
        try:
            connection.exec_driver_sql("PRAGMA journal_mode = WAL")
            return
        except sa.exc.OperationalError as error:
            if "locked" not in str(error.orig) or time.monotonic() > until:
                raise
            time.sleep(0.02)


def _leave_room(connection: sa.Connection, file: Path) -> None:
    """Stop the file growing before the disk is full, since deleting needs room in the log too."""
    free = shutil.disk_usage(file).free
    most = file.stat().st_size + free - SPARE_BYTES
    if sys.platform != "win32":
        import resource

        allowed, _ = resource.getrlimit(resource.RLIMIT_FSIZE)
        most = most if allowed == resource.RLIM_INFINITY else min(most, allowed)
    pages = min(max(most // PAGE_BYTES, FEWEST_PAGES), MOST_PAGES)
    connection.exec_driver_sql(f"PRAGMA max_page_count = {pages}")


def equal(table: sa.Table, **values: object) -> list[sa.ColumnElement[bool]]:
    """Return the conditions that these columns have these values. None sets no condition."""
    return [table.c[name] == value for name, value in values.items() if value is not None]


def insert(connection: sa.Connection, table: sa.Table, rows: list[dict[str, Any]]) -> None:
    """Insert rows in one statement. PostgreSQL's driver would send one for each row."""
    if rows and connection.dialect.name == "postgresql":
        connection.execute(_insert_json(table, tuple(rows[0])), {"rows": json.dumps(rows)})
    elif rows:
        connection.execute(table.insert(), rows)


@cache
def _insert_json(table: sa.Table, columns: tuple[str, ...]) -> sa.Insert:
    typed = (sa.column(name, table.c[name].type) for name in columns)
    rows = sa.func.json_to_recordset(sa.cast(sa.bindparam("rows", type_=sa.Text), sa.JSON))
    return table.insert().from_select(
        columns, rows.table_valued(*typed).render_derived(with_types=True).select()
    )


def upsert(
    connection: sa.Connection, table: sa.Table, rows: list[dict[str, Any]], add: bool = False
) -> None:
    """Insert rows. Where a key is taken, replace the other values, or `add` to them."""
    if rows:
        connection.execute(_upsert(connection.dialect.name, table, add), rows)


@cache  # building a statement takes longer than running it
def _upsert(dialect: str, table: sa.Table, add: bool) -> Any:
    insert = import_module(f"sqlalchemy.dialects.{dialect}").insert(table)
    given = {column: insert.excluded[column.name] for column in table.c if not column.primary_key}
    values = {column: column + value if add else value for column, value in given.items()}
    return insert.on_conflict_do_update(index_elements=table.primary_key, set_=values)


def _postgresql(url: str) -> sa.Engine:
    """Let libpq read the URL, so that several hosts, a socket and any of its parameters work."""
    import psycopg

    try:
        given: dict[str, Any] = psycopg.conninfo.conninfo_to_dict(url)
    except psycopg.Error:  # its words may quote the password
        raise InputError(f"the store's URL should have the form {URL_FORM}") from None
    return sa.create_engine(
        "postgresql+psycopg://",
        # Without prepared statements, it also works behind a pooler such as PgBouncer.
        connect_args=_POSTGRESQL | given | {"prepare_threshold": None},
        pool_pre_ping=True,
        # At a stricter level, a writer would not see what was committed while it waited its turn.
        isolation_level="READ COMMITTED",
    )


def _sqlite(address: Address) -> sa.Engine:
    url = sa.URL.create("sqlite", database=address.name)
    engine = sa.create_engine(url, connect_args={"timeout": WAIT_S, "isolation_level": None})
    # Many rows in one statement. Row by row, the writer would contend for the GIL after each.
    engine.dialect.use_insertmanyvalues_wo_returning = True

    @sa.event.listens_for(engine, "connect")
    def overwrite_what_is_deleted(connection: sqlite3.Connection, _: object) -> None:
        connection.execute("PRAGMA secure_delete = ON")

    return engine


def _version(connection: sa.Connection) -> int | None:
    if not sa.inspect(connection).has_table(schema.version.name):
        return None
    return connection.scalar(sa.select(schema.version.c.version))


def _migrate(connection: sa.Connection, address: Address) -> None:
    found = _version(connection)
    if found is None:
        schema.metadata.create_all(connection)
        connection.execute(schema.version.insert(), {"version": schema.VERSION})
        return
    if found > schema.VERSION:
        raise InputError(
            f"{address.name}: has format version {found}, and this release reads up to version "
            f"{schema.VERSION}; upgrade foe-service"
        )
    for step in range(found, schema.VERSION):
        MIGRATIONS[step](connection)
    connection.execute(schema.version.update(), {"version": schema.VERSION})
