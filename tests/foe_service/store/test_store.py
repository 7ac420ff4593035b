"""The store's own promises, on both databases."""

import asyncio
import json
import random
import re
import sqlite3
import subprocess
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from threading import Barrier
from urllib.parse import quote

import psycopg
import pytest
import sqlalchemy as sa

from foe_service.core.errors import InputError, StoreError
from foe_service.store import database, schema, writer
from foe_service.store.accounts import Measure, Total
from foe_service.store.address import Address
from foe_service.store.database import Store
from foe_service.store.events import Alarm, add_readings, raised_alarms, read_events
from foe_service.store.expiry import delete_before
from foe_service.store.limits import Cap, Reservation
from foe_service.store.listing import Filter, describe_request, list_requests
from foe_service.store.requests import find_request
from foe_service.store.writer import Writer
from frugal.alarms import Reading
from tests.support.gateways import rows_in, spend_in
from tests.support.manual import ROOT
from tests.support.postgres import PASSWORD
from tests.support.servers import eventually

DAY = "2026-03-14"


def writing(store):
    return closing(Writer(Store.open(Address.of(store), create=True)))


def add(to, id, cost=1.0, text="", day=DAY):
    row = {"id": id, "time": 0, "key": "a", "bundle": None, "cost": cost, "audited": False}
    to.add(
        {Total("foe", "a", day, Measure.SPEND, "x"): cost},
        row | {"record": json.dumps({"input": text})},
    )


def test_any_text_comes_back_as_it_went_in(store):
    texts = ["\0", "half \ud83d", "'); DROP TABLE foe_requests; --", "é" * 300_000, "%s :id ?"] * 90
    with writing(store) as to:
        for number, text in enumerate(texts):
            add(to, str(number), text=text)
    assert [row["input"] for row in rows_in(store)] == texts
    assert spend_in(store).keys == {"a": len(texts)}


def test_a_commit_whose_reply_is_lost_counts_once(store, monkeypatch):
    real, failures = Store.writing, [StoreError("the connection broke")]

    @contextmanager
    def losing_a_reply(self):
        with real(self) as connection:
            yield connection
        if failures:
            raise failures.pop()

    with writing(store) as to:
        monkeypatch.setattr(Store, "writing", losing_a_reply)
        add(to, "first")
        eventually(lambda: not failures)
        add(to, "second")
    assert [row["id"] for row in rows_in(store)] == ["first", "second"]
    assert spend_in(store).total == 2


def test_what_finds_no_room_while_the_store_is_full_is_reported_and_still_charged(
    tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(writer, "MAX_WAITING_BYTES", 500_000)
    monkeypatch.setattr(writer.log, "handlers", [caplog.handler])
    with writing(path := tmp_path / "foe.db") as to:
        monkeypatch.setattr(database, "FEWEST_PAGES", 1)
        monkeypatch.setattr(database, "SPARE_BYTES", 10**18)  # more than any disk has free
        for number in range(10):
            add(to, str(number), text="x" * 100_000)
        assert "disk is full" in eventually(lambda: to.failure)
        assert (to.waiting, to.lost) == (4, 6)
        monkeypatch.setattr(database, "SPARE_BYTES", 0)
        eventually(lambda: not to.failure)
        with to.store.reading() as connection:
            assert "6 records were lost" in read_events(connection, None, 0, 9)[0]["message"]
    assert (len(rows_in(path)), spend_in(path).total) == (4, 10)
    assert "are lost" in caplog.text
    assert "xxx" not in caplog.text


def test_a_full_store_deletes_its_old_rows_and_takes_those_that_waited(tmp_path, monkeypatch):
    with writing(path := tmp_path / "foe.db") as to:
        for number in range(20):
            add(to, f"old {number}", text="x" * 100_000)
        eventually(lambda: not to.waiting)
        monkeypatch.setattr(database, "SPARE_BYTES", 10**18)
        add(to, "new", text="y" * 500_000)
        assert "full" in eventually(lambda: to.failure)
        delete_before(to.store, schema.requests, 1)
        eventually(lambda: not to.waiting)
    assert [row["id"] for row in rows_in(path)] == ["new"]


def test_a_reader_holds_up_neither_deleting_nor_writing(tmp_path, monkeypatch):
    monkeypatch.setattr(database, "WAIT_S", 3600)  # so a wait for the reader would never end
    with writing(path := tmp_path / "foe.db") as to, closing(sqlite3.connect(path)) as reader:
        reader.executescript("BEGIN; SELECT * FROM foe_totals")
        add(to, "old")
        to.ask(lambda _: None).result()
        delete_before(to.store, schema.requests, 1)
        to.store.forget_deleted()
        assert asyncio.run(Reservation(to, "foe", "a", DAY, [Cap("a", 10, "day")]).reserve(1))


def test_what_the_database_refuses_is_lost_alone(store):
    with writing(store) as to:
        for id in "first", "first", "second":
            add(to, id)
        to.change(lambda transaction: 1 / 0)
        eventually(lambda: not to.waiting)
        with pytest.raises(StoreError):
            to.ask(lambda transaction: 1 / 0).result()
        add(to, "third")
        assert eventually(lambda: not to.waiting and to.lost) == 2
    assert [row["id"] for row in rows_in(store)] == ["first", "second", "third"]
    assert spend_in(store).total == 4


def test_many_can_open_a_new_store_at_once(store):
    together = Barrier(8)

    def write(number):
        together.wait()
        with writing(store) as to:
            add(to, str(number))

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(write, range(8)))
    assert spend_in(store).total == 8


def test_a_database_that_does_not_answer_is_down(store, monkeypatch):
    monkeypatch.setattr(database, "FROZEN_S", 0.2)
    with writing(store) as to, Store.open(Address.of(store)) as other:
        with other.writing():
            add(to, "waits")
            assert eventually(lambda: to.failure) == "it does not answer"
        eventually(lambda: not (to.failure or to.waiting))


def test_any_url_of_libpq_works_and_the_isolation_level_is_ours(postgres):
    name, port = postgres.new_database().rpartition("/")[2], postgres.port
    options = quote("-c default_transaction_isolation=serializable")
    for url in (
        f"postgres://foe:pa?ss=word@127.0.0.1:{port}/{name}",
        f"postgres://foe:p@ss/w?rd@127.0.0.1:{port}/{name}?options={options}",
        f"postgresql://foe@127.0.0.1:{port},127.0.0.1:{port}/{name}?target_session_attrs=any",
        f"postgresql:///{name}?host=127.0.0.1&port={port}&user=foe&password=p@ss",
    ):
        with Store.open(Address.of(url), create=True) as opened, opened.writing() as connection:
            assert connection.scalar(sa.text("SHOW transaction_isolation")) == "read committed"
            assert "ss" not in opened.address.name


def test_a_file_that_is_taken_away_is_a_store_that_is_down(tmp_path):
    with writing(path := tmp_path / "foe.db") as to:
        away = path.rename(tmp_path / "away.db")
        add(to, "kept")
        assert "deleted, moved or replaced" in eventually(lambda: to.failure)
        assert not path.exists()
        path.touch()
        with pytest.raises(StoreError, match="replaced"):
            to.ask(lambda _: None).result()
        away.replace(path)
        eventually(lambda: not to.failure)
    assert [row["id"] for row in rows_in(path)] == ["kept"]


def test_a_read_only_store_is_read_and_no_gateway_starts_on_it(store):
    with writing(store) as to:
        add(to, "kept")
        if to.store.address.url:
            with to.store.writing() as connection:
                setting = "SET default_transaction_read_only = on"
                connection.exec_driver_sql(f"ALTER DATABASE {store.rpartition('/')[2]} {setting}")
    if file := Address.of(store).file:  # a later "write version", since root heeds no file's mode
        file.write_bytes((content := file.read_bytes())[:18] + b"\3" + content[19:])
    assert spend_in(store).total == 1
    with pytest.raises(StoreError, match=r"read-only|must be able to write"):
        writing(store)


def test_spend_on_sqlite_starts_without_the_libraries_that_it_does_not_need(tmp_path):
    with writing(path := tmp_path / "foe.db") as to:
        add(to, "one")
    code = "import sys, foe_service.cli.main as m; m.main(sys.argv[1:]); print(*sys.modules)"
    command = [sys.executable, "-c", code, "spend", "--store", path]
    words = set(subprocess.check_output(command, text=True).split())
    assert "total" in words
    assert not words & {"numpy", "pydantic", "psycopg"}


def test_two_writers_never_reserve_past_a_limit_and_leave_nothing_held(store):
    rng, paid = random.Random(0), []

    async def request(to):
        held, cost = Reservation(to, "foe", "a", DAY, [Cap("a", 30, "month")]), 0
        for _ in range(rng.randint(1, 3)):
            if await held.reserve(worst := rng.uniform(0.1, 1)):
                paid.append(charge := worst * rng.uniform(0.5, 1))
                held.settle(worst, charge)
                cost += charge
        to.add(held.release() | {Total("foe", "a", DAY, Measure.SPEND, "x"): cost})

    async def crowd(writers):
        for _ in range(6):
            await asyncio.gather(*(request(rng.choice(writers)) for _ in range(20)))

    with writing(store) as one, writing(store) as other:
        asyncio.run(crowd([one, other]))
    assert 29 < sum(paid) <= 30
    assert (spend_in(store).total, spend_in(store).reserved) == (pytest.approx(sum(paid)), {})


def test_keys_never_reserve_past_the_overall_limit_and_a_spent_key_waits_for_no_other(store):
    overall, loans = Cap(None, 10, "month"), defaultdict(list)

    def under(key, *own):
        return Reservation(to, "foe", key, DAY, [*own, overall], loans)

    async def requests():
        async with under("a").borrow(6) as held:
            assert (held, await under("b", Cap("b", 1, "day")).reserve(2)) == (6, False)
            waiting = asyncio.create_task(under("c").reserve(5))
            assert await under("d").reserve(4)
            assert not waiting.done()
        assert await waiting
        async with (last := under("e")).borrow(6) as held:
            assert held == 1
        assert not await last.reserve(2)
        assert "overall limit" in str(last.refusal)

    with writing(store) as to:
        asyncio.run(requests())


@pytest.mark.parametrize(("period", "left"), [("day", 9), ("month", 7), ("total", 3)])
def test_a_limit_counts_its_own_period(tmp_path, period, left):
    with writing(tmp_path / "foe.db") as to:
        for day, cost in (DAY, 1), ("2026-03-01", 2), ("2026-02-28", 4):
            add(to, day, cost, day=day)
        assert not asyncio.run(
            Reservation(to, "foe", "a", DAY, [Cap("a", 10, period)]).reserve(left + 0.01)
        )
        assert asyncio.run(Reservation(to, "foe", "a", DAY, [Cap("a", 10, period)]).reserve(left))
        assert not asyncio.run(Reservation(to, "foe", "a", DAY, [Cap("a", 10, period)]).reserve(0))
        assert asyncio.run(Reservation(to, "foe", "b", DAY, [Cap("b", 10, period)]).reserve(10))


def test_an_older_store_is_migrated_whole_or_not_at_all_and_a_later_one_is_refused(
    store, monkeypatch
):
    def add_column(connection):
        connection.exec_driver_sql("ALTER TABLE foe_requests ADD COLUMN mood TEXT")

    with writing(store) as to:
        add(to, "kept")
    with monkeypatch.context() as later:
        later.setattr(schema, "VERSION", (now := schema.VERSION) + 2)
        later.setattr(database, "MIGRATIONS", {now: add_column, now + 1: add_column})
        with pytest.raises(StoreError, match="mood"):
            rows_in(store)
        later.setattr(database, "MIGRATIONS", {now: add_column, now + 1: lambda connection: None})
        assert [row["id"] for row in rows_in(store)] == ["kept"]
    with pytest.raises(InputError, match=rf"format version {now + 2}.*upgrade foe-service"):
        rows_in(store)


def restore(script, store):
    """Run SQLite's dump of a store, on either database."""
    if file := Address.of(store).file:
        with closing(sqlite3.connect(file)) as connection:
            connection.executescript(script)
        return
    for ours, theirs in POSTGRESQL.items():
        script = re.sub(ours, theirs, script)
    with psycopg.connect(Address.of(store).url, autocommit=True) as connection:
        connection.execute(script)
        for table in "foe_requests", "foe_events":
            connection.execute(f"SELECT setval('{table}_number_seq', 100)")


POSTGRESQL = {
    "DOUBLE": "DOUBLE PRECISION",
    "number INTEGER": "number BIGSERIAL",
    r"(INTO \"foe_requests\" VALUES\((?:[^,]*,){6})(\d)": r"\1'\2'",
    r"(,)([01])(,(?:NULL|'\[\"\w+\"\]'),NULL\);)": r"\1'\2'\3",
    "audited = 1": "audited",
}


@pytest.mark.parametrize("version", range(1, schema.VERSION + 1))
def test_the_fixture_of_each_version_opens_whole_with_todays_tables(store, version):
    folder = ROOT / f"tests/fixtures/store/v{version}"
    restore((folder / "store.sql").read_text(), store)
    lines = (folder / "export.jsonl").read_text().splitlines()
    assert rows_in(store) == list(map(json.loads, lines))
    then, spend = json.loads((folder / "spend.json").read_text()), spend_in(store)
    assert then.items() <= spend.to_json().items()
    assert version > 2 or spend.routes == {"foe": spend.total}
    with Store.open(Address.of(store)) as opened, opened.writing() as connection:
        look = sa.inspect(connection)
        assert set(look.get_table_names()) == schema.metadata.tables.keys()
        for name, table in schema.metadata.tables.items():
            assert [column["name"] for column in look.get_columns(name)] == table.c.keys()
            indexes = (i["name"] for i in look.get_indexes(name) if not i["unique"])
            assert set(indexes) == {index.name for index in table.indexes}
        add_readings(connection, "foe", {Alarm("quality"): Reading(1, 0.8)})
        assert list(raised_alarms(connection, "foe")) == [Alarm("expert", "cheap")]
        for row in map(json.loads, lines):
            wanted = Filter(route=row.get("route", "foe"), conversation=row.get("conversation"))
            assert row["id"] in str(list_requests(connection, wanted))
            calls = describe_request(find_request(connection, row["id"], None))["calls"]
            assert {call["expert"]: call["output"] for call in calls} == row["outputs"]


@pytest.mark.parametrize(
    ("location", "words"),
    [
        ("absent.db", "there is no such store"),
        ("text.db", "not a database"),
        ("other.db", "is not a store"),
        (":memory:", "a store is a file"),
        ("sqlite://", "a store is a file"),
        ("mysql://me@host/db", "mysql:// is not supported"),
        (f"postgresql://me:{PASSWORD}@127.0.0.1:port/db", "should have the form"),
        (f"host=db password={PASSWORD}", "a URL postgresql://"),
    ],
)
def test_what_is_no_store_is_named_so_and_left_alone(foe, tmp_path, monkeypatch, location, words):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.db").write_text("notes " * 100)
    with closing(sqlite3.connect("other.db")) as connection:
        connection.execute("CREATE TABLE mine (a)")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    ran = foe("spend", "--store", location)
    assert (ran.status, words in ran.stderr, PASSWORD in ran.stderr) == (2, True, False)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_no_message_shows_a_password(foe, postgres, project, tmp_path):
    url = postgres.new_database()
    for location in url, f"{url}_absent":
        ran = foe("train", location, "-c", project.config, "-o", tmp_path / "bundle")
        assert (ran.status, "127.0.0.1" in ran.stderr, PASSWORD in ran.stderr) == (2, True, False)
