"""The console's requests, review and keys, on a gateway with several routes."""

import os
import re
from types import SimpleNamespace

import httpx
import pytest
from playwright.sync_api import expect

from tests.e2e import test_page
from tests.e2e.test_page import MARKUP, ask, tab, unlock
from tests.support import crowd
from tests.support.routes import KEYS, SECRETS, project_in, write_gateway
from tests.support.servers import eventually, serving

pytestmark = pytest.mark.slow

browser = test_page.browser

CHAT = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": MARKUP}]


@pytest.fixture(scope="module")
def served(tmp_path_factory, project):
    folder = tmp_path_factory.mktemp("views")
    routes = {
        "tickets": project_in(folder / "tickets", project.bundle) | {"audit": 1},
        "new": project_in(folder / "new"),
        "broken": {"config": "absent.yaml"},
    }
    write_gateway(folder, routes, keys=KEYS, limit={"amount": 5000})
    with serving("serve", "-c", "gateway.yaml", cwd=folder, env=os.environ | SECRETS) as url:

        def call(path, key, body=None):
            method, headers = "POST" if body else "GET", {"Authorization": f"Bearer {key}"}
            return httpx.request(method, f"{url}/v1/{path}", json=body, headers=headers).json()

        inputs = [f"ticket {number}" for number in range(5000, 5200)]
        call("predict/batch", "m", {"model": "tickets", "inputs": inputs, "budget": 1})
        call("predict", "s", {"model": "new", "input": "hello"})
        call("predict", "s", {"model": "tickets", "input": CHAT, "conversation": MARKUP})
        eventually(lambda: call("review?route=tickets", "boss")["audits"] == 201)
        yield SimpleNamespace(url=url, call=call)


@pytest.fixture
def visit(browser, served):
    with tab(browser, served.url) as page:

        def visit(view, key="boss"):
            page.goto(f"{served.url}/#{view}")
            unlock(page, key)
            expect(page.locator("nav [aria-current]")).to_be_visible()
            return page

        yield visit


def test_trouble_comes_first_and_each_route_has_its_figures_and_next_step(visit, served):
    page = visit("overview")
    expect(page.locator("#trouble")).to_have_text(re.compile("cannot be loaded.*absent.yaml", re.S))
    assert page.locator("#trouble").bounding_box()["y"] < page.locator("nav").bounding_box()["y"]
    tickets, new, broken = page.locator("#routes > li").all()
    expect(tickets).to_have_text(re.compile(r"Bundle \w{12}, since.*201 audits.*Review", re.S))
    expect(new).to_contain_text("No audits will come")
    expect(page.locator("#days-totals dd").nth(1)).to_have_text(
        tickets.locator("dd").first.inner_text()
    )
    new.get_by_role("button").click()
    expect(page.locator("#days-totals dd").nth(1)).to_have_text("5")
    broken.get_by_role("button").click()
    expect(page.locator("#about")).to_have_text("This route is not loaded.")


def test_requests_are_listed_filtered_opened_and_corrected(visit, served):
    page = visit("requests")
    lines = page.locator("#request-list a")
    expect(lines).to_have_count(50)
    page.get_by_role("button", name="Show older ones").click()
    expect(lines).to_have_count(100)
    page.get_by_label("Disagreed with the reference").check()
    expect(lines).to_have_count(served.call("review?route=tickets", "boss")["disagreed"])
    page.get_by_label("Disagreed with the reference").uncheck()
    page.get_by_label("Key", exact=True).fill("search")
    page.keyboard.press("Enter")
    expect(lines.locator(".line").first).to_have_text(MARKUP)
    lines.click()
    expect(page.locator("#opened .chat .quote")).to_have_text(["Be brief", MARKUP])
    expect(page.locator("#opened .calls li")).to_have_count(len(crowd.PRICES))
    page.get_by_text("Correct it").click()
    page.get_by_label("The right answer").select_option("blue")
    page.get_by_role("button", name="Save").click()
    expect(page.locator(".feedback")).to_contain_text("The right answer is saved: blue")
    page.reload()
    expect(page.locator(".feedback")).to_contain_text("The right answer is saved: blue")
    page.get_by_role("button", name="List its conversation").click()
    expect(lines).to_have_count(1)
    page.goto(f"{served.url}/#requests/nobody")
    expect(page.locator("#opened")).to_contain_text("holds no request")


def test_the_answer_just_given_can_be_rated(visit, served):
    page = visit("try", "m")
    page.get_by_role("combobox", name="Route").select_option("new")
    expect(page.locator("#ask")).to_have_text("Ask the reference")
    page.get_by_label("Text to ask about").focus()
    id = ask(page)["request_id"]
    page.get_by_role("button", name="No", exact=True).click()
    expect(page.locator(".feedback")).to_contain_text("Rated wrong")
    assert served.call(f"requests/{id}", "m")["feedback"] == {"score": 0}


def test_a_review_by_keyboard_alone(visit, served):
    page = visit("review")
    expect(page.locator("#parity")).to_contain_text("Not yet")
    shown = page.locator("#dispute > .quote, #dispute .chat")
    first = shown.inner_text()
    for key in "s", "u", "n", "u":
        page.keyboard.press(key)
    expect(shown).to_have_text(first, use_inner_text=True)
    for _ in range(12):
        answers, truth = (
            page.locator(".answer .quote").all_inner_texts(),
            crowd.row(shown.inner_text())[0],
        )
        page.keyboard.press(str(answers.index(truth) + 1) if truth in answers else "n")
    expect(page.locator("#parity")).to_have_text(re.compile(r"\d%.*±.*Of the 12 reviewed", re.S))
    expect(page.locator("#cheaper tbody tr").first).to_contain_text("±")
    assert served.call("review?route=tickets", "boss")["reviewed"] == 12


def test_a_key_sees_what_it_has_left_and_nothing_of_the_others_and_signs_out(visit, served):
    page = visit("keys", "s")
    left = served.call("keys", "s")["keys"][0]["left"]
    expect(page.locator("#key-list li")).to_have_text(
        [re.compile(f"search{left:g} left of 100.*Resets on")]
    )
    expect(page.get_by_role("link", name="Review")).to_be_hidden()
    expect(page.locator("body")).not_to_contain_text(re.compile("mail|absent.yaml|5,000"))
    page.get_by_role("button", name="Sign out").click()
    unlock(page, "boss")
    expect(page.locator("#key-list strong")).to_contain_text(["whole gateway", "search", "mail"])
