"""The store's tables, and their versions.

To change what is stored, or what it means, raise VERSION, add to migrations.py, and add a fixture
(tests/fixtures). A new store is made at the latest version, and an older one is migrated when it is
opened.
"""

import hashlib

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    ColumnElement,
    Double,
    Index,
    Integer,
    MetaData,
    Table,
    Text,
    true,
)

from foe_service.core.constants import DEFAULT_ROUTE

VERSION = 3

_SERIAL = BigInteger().with_variant(Integer, "sqlite")

metadata = MetaData()

version = Table("foe_version", metadata, Column("version", Integer, nullable=False))

requests = Table(
    "foe_requests",
    metadata,
    Column("number", _SERIAL, primary_key=True),
    Column("id", Text, nullable=False, unique=True),
    Column("time", Double, nullable=False),  # seconds since 1970
    Column("key", Text, nullable=False),
    Column("bundle", Text),
    Column("cost", Double, nullable=False),
    Column("audited", Boolean, nullable=False),
    Column("record", Text),  # JSON: the input, the settings, the outputs and the answer
    Column("feedback", Text),  # JSON: the record's keys that it adds
    Column("rating", Double),  # what the feedback makes of the answer, from 0 to 1
    Column("route", Text, nullable=False, server_default=DEFAULT_ROUTE),
    Column("conversation", Text),  # a digest of its name, which is the caller's text
    Column("confidence", Double),
    Column("calls", Text),  # JSON: each call's expert, cost and outcome
    Column("disagreed", Boolean),  # with the reference; null unless an audit could tell
    Column("review", Text),  # JSON: the answers that a reviewer found right
    Column("repeated", Boolean),  # its input had been audited shortly before, and so counts no more
    Index("ix_foe_requests_audited", "audited", "number"),
    # This holds all that the list is filtered by, so that no filter reads a request.
    Index("ix_foe_requests_listed", "time", "number", "route", "key", "disagreed", "confidence"),
)


def _partial_index(name: str, where: ColumnElement[bool], *columns: str) -> None:
    indexed = (requests.c[column] for column in columns)
    Index(f"ix_foe_requests_{name}", *indexed, sqlite_where=where, postgresql_where=where)


_partial_index("conversation", requests.c.conversation.is_not(None), "conversation", "time")
_partial_index(
    "audits",
    requests.c.audited == true(),
    "route",
    "bundle",
    "disagreed",
    "id",
    "time",
    "audited",
    "repeated",
)
_partial_index("reviewed", requests.c.review.is_not(None), "route", "bundle")

# The accounts. They are written with the requests and outlive them, and no sum reads a request.
totals = Table(
    "foe_totals",
    metadata,
    Column("key", Text, primary_key=True),
    Column("day", Text, primary_key=True),  # in UTC, as 2026-12-31
    Column("measure", Text, primary_key=True),
    Column("expert", Text, primary_key=True),  # of spend, or who holds a reservation
    Column("amount", Double, nullable=False),
    Column("route", Text, primary_key=True),
    Index("ix_foe_totals_day", "day"),
)

alarms = Table(
    "foe_alarms",
    metadata,
    Column("kind", Text, primary_key=True),
    Column("subject", Text, primary_key=True),
    Column("raised_at", Double),
    Column("state", Text, nullable=False),  # JSON: the test so far
    Column("route", Text, primary_key=True),
)

events = Table(
    "foe_events",
    metadata,
    Column("number", _SERIAL, primary_key=True),
    Column("time", Double, nullable=False),
    Column("kind", Text, nullable=False),
    Column("subject", Text, nullable=False),
    Column("message", Text, nullable=False),
    Column("route", Text),  # null if it concerns the whole gateway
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


def conversation_digest(name: str | None) -> str | None:
    return name and hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:32]
