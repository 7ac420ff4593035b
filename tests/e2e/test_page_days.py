"""The console's overview: the days, day zero, limits, and a store that is down."""

import json
import os
import re
import shutil
import time
from contextlib import contextmanager
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

import foe_service
from foe_service.store import schema
from foe_service.store.accounts import AUDITS, Measure, Total, Transaction, day_of
from foe_service.store.address import Address
from foe_service.store.database import Store
from foe_service.store.events import Alarm, add_readings, raised_alarms
from frugal.alarms import Reading
from tests.e2e import test_page
from tests.e2e.test_page import KEY, MARKUP, ask, ask_everyone, tab, unlock
from tests.support.servers import serving

pytestmark = pytest.mark.slow

browser = test_page.browser

DAY_S = 86_400
CHEAP, DEAR = "<b>cheap</b>", "<i>dear</i>"
SECRETS = {"FOE_API_KEY": KEY, "TEAM_KEY": "the-teams-secret", "THIN_KEY": "the-thin-secret"}
KEYS = {
    "team": {"key_env": "TEAM_KEY"},
    "thin": {"key_env": "THIN_KEY", "limit": 1.5, "period": "total"},
}
MODELS = "def yes(inputs):\n    return [{'label': 'yes'} for _ in inputs]\n"


def configure(folder, **more):
    experts = {
        name: {"kind": "python", "call": "daily:yes", "cost": {"per_call": cost}}
        for name, cost in {CHEAP: 1, DEAR: 10}.items()
    }
    config = {"task": "classify", "labels": ["yes", "no"], "experts": experts} | more
    (folder / "daily.py").write_text(MODELS)
    (folder / "foe.yaml").write_text(json.dumps(config))
    return config


def train(folder, config):
    """With no labels. The cheap expert parts from the dear one on a tenth of the rows."""
    labels = config["labels"]
    said = ({CHEAP: labels[(n + (n % 10 == 0)) % 2], DEAR: labels[n % 2]} for n in range(80))
    rows = [{"outputs": {name: {"label": label} for name, label in s.items()}} for s in said]
    foe_service.train(rows, folder / "bundle", config, fuser="vote", planner="knn")


@contextmanager
def writing(folder):
    with (
        Store.open(Address.of(folder / "foe.db"), create=True) as store,
        store.writing() as connection,
    ):
        yield (transaction := Transaction(connection))
        transaction.write_amounts()


def add_day(transaction, time, key, audits=0, **amounts):
    for measure, amount in amounts.items():
        transaction.amounts[Total("foe", key, day_of(time), Measure(measure))] += amount
    transaction.amounts[Total("foe", AUDITS, day_of(time), Measure.SPEND, DEAR)] += audits


def add_past_event(transaction, time, kind, message):
    event = {"time": time, "kind": kind, "subject": "", "message": message}
    transaction.connection.execute(schema.events.insert(), event)


def date(time):
    day = datetime.fromtimestamp(time, UTC)
    return f"{day:%b} {day.day}"


@pytest.fixture(scope="module")
def month(tmp_path_factory):
    """Three days with traffic, far apart, and an alarm that stands."""
    folder, now = tmp_path_factory.mktemp("month"), time.time()
    train(folder, configure(folder, reference=DEAR, keys=KEYS))
    first, second, third = (now - ago * DAY_S for ago in (29, 10, 2))
    with writing(folder) as store:
        add_day(store, now - 40 * DAY_S, "team", requests=7, spend=70)
        add_day(store, first, "team", 50, requests=100, spend=1000, baseline=1000)
        add_day(store, second, "team", 30, requests=200, spend=400, baseline=2000)
        add_day(store, second, "team", audited=90, agreement=90, rated=4, rating=3)
        add_day(store, third, "other", 20, requests=50, spend=100, baseline=500)
        add_day(store, third, "other", audited=10, agreement=5)
        add_past_event(store, first, "lost", f"3 records were lost {MARKUP}")
        add_past_event(store, second, "cleared", "the expert old has recovered")
        while not raised_alarms(store.connection, "foe"):
            add_readings(store.connection, "foe", {Alarm("expert", CHEAP): Reading(0, 0.9)})
    flags = ["-c", "foe.yaml", "--store", "foe.db"]
    with serving("serve", "bundle", *flags, cwd=folder, env=os.environ | SECRETS) as url:
        yield SimpleNamespace(url=url, folder=folder, times=(first, second, third))


@contextmanager
def opened(browser, url, key=KEY):
    """In a zone whose date is mostly not that of UTC."""
    with tab(browser, url, timezone_id="Pacific/Kiritimati") as page:
        page.goto(url)
        unlock(page, key)
        yield page


def look_again(page):
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")


def test_the_days_add_up_and_say_what_they_rest_on(browser, month):
    first, second, third = map(date, month.times)
    with opened(browser, month.url) as page:
        expect(page.locator("#days-totals dd")).to_have_text(
            ["350", "1,600", "1,900", "95.0%", "0.75"]
        )
        expect(page.locator("#days-totals dt")).to_contain_text(
            [
                "Requests",
                "of that, 100 on audits",
                f"Saved against {DEAR} alonenet of audits",
                f"Agreement with {DEAR}in 100 audits",
                "on 4 answers",
            ]
        )
        page.get_by_text("The days as a table").press("Enter")
        table = page.get_by_role("region", name="Days", exact=True)
        expect(table.get_by_role("rowheader")).to_have_text([third, second, first])
        expect(table.get_by_role("row").last.get_by_role("cell")).to_have_text(
            ["100", "1,000", "50", "\N{MINUS SIGN}50", *["\N{EN DASH}", "0"] * 2]
        )

        spent, saved, agreement, _ = page.locator(".plot .columns").all()
        days = spent.locator("> div")
        assert days.count() in (30, 31)  # midnight may have passed
        assert [n for n, day in enumerate(days.all()) if day.locator("i").count()] == [0, 19, 27]
        loss, gain = (saved.locator(f".bar-{way}").first.bounding_box() for way in ("down", "up"))
        assert loss["y"] == pytest.approx(gain["y"] + gain["height"], abs=1)
        expect(agreement.locator("i")).to_have_class(["dot", "dot few"])
        expect(page.locator("#pointed")).to_contain_text("50.0% agreement in 10 audits")
        days.nth(5).hover()
        expect(page.locator("#pointed")).to_contain_text("No traffic")
        expect(page.locator("body")).not_to_contain_text(re.compile("accuracy", re.IGNORECASE))


def test_alarms_and_events_are_marked_and_listed_as_text(browser, month):
    with opened(browser, month.url) as page:
        standing = page.get_by_role("region", name="Trouble")
        expect(standing).to_have_text(
            re.compile(f"{CHEAP} is degraded.*90% before.*foe refresh", re.S)
        )
        expect(standing).to_be_in_viewport()
        expect(page.get_by_role("list", name="What happened").locator("li")).to_contain_text(
            ["took up the bundle", "is degraded", "has recovered", f"were lost {MARKUP}"]
        )
        marks = page.locator(".marks > div")
        expect(marks.first.locator(".is-lost")).to_be_visible()
        expect(marks.nth(19).locator(".is-cleared")).to_be_visible()
        expect(page.locator("#experts .health")).to_have_text(["Degraded", "Healthy"])


def test_a_named_key_sees_its_own_days_before_audits(browser, month):
    with opened(browser, month.url, SECRETS["TEAM_KEY"]) as page:
        expect(page.locator("#days-scope")).to_contain_text("Only the key “team”")
        expect(page.locator("#days-totals dd")).to_contain_text(["300", "1,400", "1,600", "100.0%"])
        expect(page.locator("#days-totals")).to_contain_text("before audits")
        expect(page.locator("#timeline .audits")).to_have_count(0)
        expect(page.locator("#totals, .step, #trouble .command")).to_have_text([""])


def test_a_store_that_is_down_troubles_only_its_own_section(browser, month):
    def rename(old, new):
        with writing(month.folder) as store:
            store.connection.exec_driver_sql(f"ALTER TABLE {old} RENAME TO {new}")

    with opened(browser, month.url) as page:
        expect(page.locator("#days-totals")).to_contain_text("350")
        rename(schema.totals.name, "mislaid")
        try:
            look_again(page)
            expect(page.locator("#days-problem")).to_have_text(re.compile("out of reach.*as of"))
            page.reload()
            expect(page.locator("#trouble")).to_contain_text("The store is out of reach")
            expect(page.locator("#days-totals")).to_be_hidden()
            expect(page.locator("#experts tr")).to_have_count(2)
        finally:
            rename("mislaid", schema.totals.name)
        look_again(page)
        expect(page.locator("#days-totals")).to_contain_text("350")
        expect(page.locator("#days-problem")).to_be_hidden()


def test_from_day_zero_to_a_bundle_to_a_spent_limit(browser, month, tmp_path):
    configure(tmp_path, reference=DEAR, keys=KEYS)
    (tmp_path / "bundle").mkdir()
    flags = ["-c", "foe.yaml", "--store", "foe.db", "--audit", "1"]
    with serving("serve", "bundle", *flags, cwd=tmp_path, env=os.environ | SECRETS) as url:
        with opened(browser, url) as page:
            expect(page.locator("#about")).to_contain_text(f"Every request goes to {DEAR}")
            expect(page.locator("#events")).to_contain_text("started with no bundle")
            expect(page.locator("#timeline")).to_be_hidden()
            expect(page.locator(".step")).to_contain_text("0 of the 300 audits")
            page.get_by_role("link", name="Try it").click()
            page.get_by_role("button", name="Ask the reference").click()
            expect(page.get_by_role("slider")).to_be_hidden()
            expect(page.get_by_role("status")).to_contain_text(f"yesFrom {DEAR}, the reference")
            expect(page.locator("#reply")).not_to_contain_text(re.compile("[Ee]veryone|%"))
            page.get_by_role("link", name="Overview").click()
            expect(page.locator("#days-totals")).to_contain_text("a loss, net of audits\u22121")
            expect(page.locator(".step")).to_contain_text("1 of the 300 audits")
            expect(page.locator(".ticks > div")).to_have_count(7)

            page.get_by_role("link", name="Try it").click()
            shutil.copytree(month.folder / "bundle", tmp_path / "new")
            (tmp_path / "new").rename(tmp_path / "bundle")
            expect(page.get_by_role("slider")).to_be_visible()
            expect(page.locator("#aim")).to_contain_text("% agreement")
            ask_everyone(page, "hello")
            expect(page.get_by_role("status")).to_contain_text(f"confident that {DEAR} would agree")

        with opened(browser, url, SECRETS["THIN_KEY"]) as page:
            page.get_by_role("link", name="Try it").click()
            assert ask_everyone(page, "hello")["stop"] == "limit"
            expect(page.locator(".calls .cut")).to_contain_text("Not asked, since the limit")
            expect(page.locator(".calls")).not_to_contain_text("Failed")
            expect(page.locator(".end")).to_have_text(re.compile("Stopped early.*limit"))
            assert ask(page)["code"] == "insufficient_quota"
            expect(page.get_by_role("status")).to_have_text(re.compile("limit is spent.*of 1.5"))


def test_without_a_reference_it_says_what_stands_in(browser, tmp_path):
    test_page.train(tmp_path, "regress", ["a", "b"], count=40)
    with writing(tmp_path) as store:
        for ago in range(31):
            figures = {"requests": 2e6, "spend": 3e7, "audited": 40, "agreement": 36}
            add_day(store, time.time() - ago * DAY_S, "team", **figures)
    with (
        serving("serve", "bundle", "--store", "foe.db", cwd=tmp_path) as url,
        tab(browser, url) as page,
    ):
        page.goto(url)
        expect(page.locator("#days-scope")).to_contain_text("the best single expert is b.")
        expect(page.locator("#days-totals")).to_contain_text("Agreement with all the experts fused")
        expect(page.locator("#meanings")).to_contain_text("whose interval holds")
        expect(page.locator(".ticks > div")).to_have_count(31)
