"""The store's tables, and their versions.

To change what is stored, or what it means, raise VERSION, add a migration, and add a fixture
(tests/fixtures). A new store is made at the latest version, and an older one is migrated when it is
opened.
"""

from collections.abc import Callable

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Connection,
    Double,
    Index,
    Integer,
    MetaData,
    Table,
    Text,
)

VERSION = 2

_SERIAL = BigInteger().with_variant(Integer, "sqlite")

metadata = MetaData()

version = Table("foe_version", metadata, Column("version", Integer, nullable=False))

requests = Table(
    "foe_requests",
    metadata,
    Column("number", _SERIAL, primary_key=True),
    Column("id", Text, nullable=False, unique=True),
    Column("time", Double, nullable=False, index=True),  # seconds since 1970
    Column("key", Text, nullable=False),
    Column("bundle", Text),
    Column("cost", Double, nullable=False),
    Column("audited", Boolean, nullable=False),
    Column("record", Text),  # JSON: the input, the settings, the outputs and the answer
    Column("feedback", Text),  # JSON: the record's keys that it adds
    Column("rating", Double),  # what the feedback makes of the answer, from 0 to 1
    Index("ix_foe_requests_audited", "audited", "number"),
)

# The accounts. They are written with the requests and outlive them, and no sum reads a request.
totals = Table(
    "foe_totals",
    metadata,
    Column("key", Text, primary_key=True),
    Column("day", Text, primary_key=True),  # in UTC, as 2026-12-31
    Column("measure", Text, primary_key=True),
    Column("expert", Text, primary_key=True),  # of spend, or who holds a reservation
    Column("amount", Double, nullable=False),
)

alarms = Table(
    "foe_alarms",
    metadata,
    Column("kind", Text, primary_key=True),
    Column("subject", Text, primary_key=True),
    Column("raised_at", Double),
    Column("state", Text, nullable=False),  # JSON: the test so far
)

events = Table(
    "foe_events",
    metadata,
    Column("number", _SERIAL, primary_key=True),
    Column("time", Double, nullable=False),
    Column("kind", Text, nullable=False),
    Column("subject", Text, nullable=False),
    Column("message", Text, nullable=False),
)

# Each writer's last batch. A commit may succeed though its reply is lost, and must not count twice.
writers = Table(
    "foe_writers",
    metadata,
    Column("writer", Text, primary_key=True),
    Column("batch", BigInteger, nullable=False),
)


# What each expert has seen of a conversation, under the digest of a turn, and which key got each
# response that a provider has stored. No text is in it.
histories = Table(
    "foe_histories",
    metadata,
    Column("digest", Text, primary_key=True),
    Column("time", Double, nullable=False, index=True),
    Column("history", Text, nullable=False),  # JSON
)

# Entry n rewrites a store of version n as one of version n + 1, inside a transaction.
MIGRATIONS: dict[int, Callable[[Connection], None]] = {1: histories.create}
