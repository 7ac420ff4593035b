"""How long a large store takes to list its requests, and what it takes to migrate one."""

import statistics
import sys
import timeit
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import httpx
import sqlalchemy as sa

from benchmarks.performance.databases import DATABASES
from benchmarks.performance.month import fill
from benchmarks.performance.servers import serving
from benchmarks.sets import FOE, bundle_folder, measured, table
from foe_service.config.loader import load_config
from foe_service.core.files import read_json_lines
from foe_service.store import schema
from foe_service.store.address import Address
from foe_service.store.database import Store

SIZES, REPEATS = (10_000, 1_000_000), 5
PATHS = {
    "The newest page": "requests",
    "A route with one request in 10,000": "requests?route=rare",
    "A key that has none": "requests?key=idle",
    "One conversation": "requests?conversation=7",
    "`disagreed`": "requests?disagreed=true",
    "A `max_confidence` that none meets": "requests?max_confidence=0.1",
    "Three filters, which none meets": "requests?route=foe&key=search&max_confidence=0.1",
    "A page near the oldest": "requests?before={old}",
    "The console's overview": "routes",
    "The days": "days",
}
NEW_COLUMNS = "route", "conversation", "confidence", "calls", "disagreed", "review", "repeated"


def run(data: Path) -> str:
    columns = {}
    with ExitStack() as stack:
        for name, start in DATABASES.items():
            new_store = stack.enter_context(start())
            for size in SIZES:
                columns[f"{name}, {size:,}"] = _measure(data / "faces", new_store(), size)
    names = [
        *(f"{name}, ms" for name in PATHS),
        "Migration from version 1, s",
        "Its peak memory, MB",
    ]
    return table(
        ["Requests stored", *columns], list(map(list, zip(names, *columns.values(), strict=True)))
    )


def _measure(folder: Path, store: str, size: int) -> list[str]:
    print(f"Filling a store with {size:,} requests", file=sys.stderr)
    config = load_config(folder / "foe.yaml")
    outputs = [row["outputs"] for _, row in read_json_lines(folder / "test.jsonl.gz")]
    fill(store, size, outputs, {name: spec.cost.per_call for name, spec in config.experts.items()})
    with Store.open(Address.of(store)) as opened, opened.reading() as connection:
        old = connection.scalar(
            sa.select(schema.requests.c.id).where(schema.requests.c.number == 100)
        )
    with (
        serving(
            [FOE, "serve", bundle_folder(folder), "-c", config.path, "--store", store]
        ) as server,
        server.awake(),
        httpx.Client(base_url=f"http://127.0.0.1:{server.port}/v1/", trust_env=False) as client,
    ):
        gets = (partial(_get, client, path.format(old=old)) for path in PATHS.values())
        seconds = [statistics.median(timeit.repeat(get, number=1, repeat=REPEATS)) for get in gets]
    _as_version_1(store)
    migration = measured([FOE, "spend", "--store", store])
    return [
        *(f"{1000 * s:.0f}" for s in seconds),
        f"{migration.seconds:.1f}",
        f"{1024 * migration.peak_gb:.0f}",
    ]


def _get(client: httpx.Client, path: str) -> None:
    client.get(path).raise_for_status()


def _as_version_1(store: str) -> None:
    """Take from a store what later versions have added."""
    with Store.open(Address.of(store)) as opened, opened.writing() as connection:
        run = connection.exec_driver_sql
        kept = [column.name for column in schema.requests.c if column.name not in NEW_COLUMNS]
        _keep(connection, schema.requests, kept)
        for stored in schema.totals, schema.alarms, schema.events:
            _keep(
                connection,
                stored,
                [column.name for column in stored.c if column.name != "route"],
                "WHERE route = 'foe'",
            )
        run("CREATE INDEX ix_foe_requests_time ON foe_requests (time)")
        run("CREATE INDEX ix_foe_requests_audited ON foe_requests (audited, number)")
        schema.histories.drop(connection)
        run("UPDATE foe_version SET version = 1")


def _keep(connection: sa.Connection, stored: sa.Table, columns: list[str], where: str = "") -> None:
    listed = ", ".join(f'"{name}"' for name in columns)
    connection.exec_driver_sql(f"CREATE TABLE kept AS SELECT {listed} FROM {stored.name} {where}")
    connection.exec_driver_sql(f"DROP TABLE {stored.name}")
    connection.exec_driver_sql(f"ALTER TABLE kept RENAME TO {stored.name}")
