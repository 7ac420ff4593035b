"""The console's Try it, in headless Chromium, on a real server that wants a key."""

import base64
import io
import json
import os
import random
import re
import shutil
from contextlib import contextmanager

import httpx
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

import foe_service
from foe_service.cli.main import main
from tests.e2e.test_parts import FIXTURES, write_config
from tests.support import crowd, llms, verbose_model
from tests.support.manual import ROOT
from tests.support.provider import completion
from tests.support.servers import serving

pytestmark = pytest.mark.slow

KEY = "a-key-for-the-page"
MARKUP = "<img src=x onerror=alert(1)>"
LABELS = [f"{MARKUP}yes", "no" * 60]
NAMES = ["<b>cheap</b>", "long" * 30, "__proto__"]
OFFLINE = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
]
EXPERTS = f"""
def expert(say, weakness="break all"):
    def predict(inputs):
        if any(word in str(inputs) for word in ("break all", weakness)):
            raise RuntimeError
        return [say(item) for item in inputs]
    return predict

classify = expert(lambda item: {{"label": {LABELS[0]!r}, "confidence": 0.9}})
frail = expert(lambda item: {{"label": {LABELS[1]!r}}}, "break one")
choose = expert(lambda item: {{"label": "B"}})
regress = expert(lambda item: {{"value": 1.25}})
generate = expert(lambda item: {{"text": {MARKUP!r} + str(item)}})
"""

expect.set_options(timeout=30_000)


def train(folder, task, names, calls=None, planner="knn", count=120, item=None):
    """Dearer experts are right more often. Run again, it swaps the bundle under a server."""
    rng, rows = random.Random(0), []
    answers = {"classify": LABELS, "regress": [0, 3]}.get(task, ["A", "B"])
    key = {"regress": "value", "generate": "text"}.get(task, "label")
    for _ in range(count):
        truth, wrong = rng.sample(answers, 2)
        skills = {name: 0.6 + 0.35 * place / (len(names) - 1) for place, name in enumerate(names)}
        said = {n: {key: truth if rng.random() < skill else wrong} for n, skill in skills.items()}
        rows.append({"input": item, "target": truth, "outputs": said})
    experts = {
        name: {"kind": "python", "call": f"paged:{call}", "cost": {"per_call": 0.123 + 2 * place}}
        for place, (name, call) in enumerate(zip(names, calls or [task] * len(names), strict=True))
    }
    settings = {"task": task} | ({"labels": LABELS} if task == "classify" else {})
    (folder / "paged.py").write_text(EXPERTS)
    (folder / "foe.yaml").write_text(json.dumps(settings | {"experts": experts}))
    records = crowd.write_lines(folder / "records.jsonl", rows)
    arguments = [records, "-c", folder / "foe.yaml", "-o", folder / "bundle"]
    assert main(["train", *map(str, arguments), "--fuser", "vote", "--planner", planner]) == 0


def png():
    Image.new("RGB", (12, 12), "teal").save(file := io.BytesIO(), "PNG")
    return file.getvalue()


IMAGE = {"image": f"data:image/png;base64,{base64.b64encode(png()).decode()}"}
EXAMPLES = [MARKUP, IMAGE, list(range(64)), [{"role": "user", "content": "Hello"}]]


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    train(folder, "classify", NAMES, ["classify", "frail", "classify"], "lookahead")
    (folder / "teal.png").write_bytes(png())
    inputs = [MARKUP, {"image": "teal.png"}, *EXAMPLES[2:], *(f"text {n}" for n in range(40))]
    crowd.write_lines(folder / "try.jsonl", [{"said": item, "target": "?"} for item in inputs])
    flags = ["--examples", "try.jsonl", "--input-column", "said"]
    keyed = os.environ | {"FOE_API_KEY": KEY}
    with serving("serve", "bundle", *flags, cwd=folder, env=keyed) as url:
        yield url


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        assert not os.environ.get("CI"), "CI must install chromium"
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=OFFLINE)


@contextmanager
def tab(browser, url, **options):
    """As narrow as a phone. `page.sent` has the bodies of the requests that spend."""
    with browser.new_context(viewport={"width": 360, "height": 740}, **options) as context:
        page, errors, urls = context.new_page(), [], []
        page.sent = []
        page.on("pageerror", errors.append)
        page.on("dialog", errors.append)
        page.on("console", lambda message: errors.append(message.text))
        page.on("request", lambda request: urls.append(request.url))
        page.on("request", lambda r: r.method == "POST" and page.sent.append(r.post_data_json))
        yield page
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        # Chromium logs each refusal of the server's by itself.
        assert [e for e in errors if not re.search("status of (401|404|422|429|503)", str(e))] == []
        assert [u for u in urls if KEY in u or not u.startswith((url, "data:"))] == []


def unlock(page, key=KEY):
    expect(page.get_by_label("API key")).to_be_focused()
    page.keyboard.type(f"{key}\n")


@pytest.fixture
def page(browser, url):
    with tab(browser, f"{url}/") as page:
        page.goto(url)
        unlock(page)
        expect(page.get_by_label("Text to ask about")).to_have_value(MARKUP)
        page.get_by_label("Text to ask about").focus()
        yield page


def ask(page):
    with page.expect_response("**/v1/predict") as reply:
        page.keyboard.press("Control+Enter")
    expect(page.locator("#ask")).not_to_have_attribute("aria-disabled", "true")
    return reply.value.json()


def ask_everyone(page, text):
    page.get_by_label("Text to ask about").fill(text)
    page.get_by_role("slider").press("End")
    return ask(page)


def test_a_request_that_abstains_is_shown_as_no_answer_with_its_reason(page):
    page.get_by_label("Answer only if right at least").select_option("0.8")
    page.get_by_label("Text to ask about").focus()
    assert (ask(page)["stop"], page.sent[-1]["min_accuracy"]) == ("abstain", 0.8)
    expect(page.locator("#answer")).to_contain_text("No answer is sure enough")
    expect(page.locator(".note")).to_contain_text("Answering nothing")


@pytest.mark.parametrize("change", ["text", "example", "budget", "accuracy"])
def test_an_answer_goes_when_its_question_changes(page, change):
    ask(page)
    expect(page.locator(".output")).to_be_visible()
    {
        "text": lambda: page.get_by_label("Text to ask about").press("x"),
        "example": lambda: page.get_by_role("button", name="text 1", exact=True).click(),
        "budget": lambda: [page.get_by_role("slider").press(key) for key in ("Home", "End")],
        "accuracy": lambda: page.get_by_label("Answer only if").select_option("0.9"),
    }[change]()
    expect(page.locator("#reply")).to_contain_text("The question has changed")
    expect(page.locator(".output, .calls")).to_have_count(0)


def test_an_answer_in_flight_is_not_shown_beside_a_newer_input(page):
    held = []
    page.route("**/v1/predict", lambda route: held.append(route))
    page.locator("#ask").click()
    page.get_by_label("Text to ask about").fill("another")
    with page.expect_response("**/v1/predict"):
        held[0].continue_()
    expect(page.locator("#ask")).not_to_have_attribute("aria-disabled", "true")
    expect(page.locator(".output")).to_have_count(0)


def test_a_slow_request_can_be_cancelled(page):
    page.route("**/v1/predict", lambda route: None)
    page.locator("#ask").click()
    page.get_by_role("button", name="Cancel").click()
    expect(page.get_by_role("status")).to_contain_text("Cancelled")
    expect(page.locator("#ask")).to_be_focused()
    page.unroute_all()
    assert ask(page)["output"] in LABELS


def test_replies_that_lack_a_field_are_no_outage(page):
    step = {"outputs": {NAMES[0]: {"fields": {}}}, "costs": {NAMES[0]: 1}, "why": "none is left"}
    body = {"detail": "no expert gave `total`", "queried": NAMES[:1], "failed": [], "cost": 1}
    page.route(
        "**/predict", lambda route: route.fulfill(status=503, json=body | {"explain": [step]})
    )
    ask(page)
    expect(page.get_by_role("status")).to_have_text(re.compile("^The experts replied.*total"))


def test_a_double_click_pays_once_however_quick_the_answer(page):
    page.locator("#ask").click()
    expect(page.locator(".output")).to_be_visible()
    page.locator("#ask").dispatch_event("click", {"detail": 2})
    expect(page.locator(".output")).to_be_visible()
    assert len(page.sent) == 1


def test_the_slider_promises_nothing_that_the_cap_rules_out(browser, tmp_path):
    train(tmp_path, "choose", ["a", "b", "c"])
    with (
        serving("serve", "bundle", "--max-cost", 2.2, cwd=tmp_path) as url,
        tab(browser, url) as page,
    ):
        page.goto(url)
        page.get_by_label("Text to ask about").fill("Which?\nA) Liver\nB) Kidney")
        page.get_by_role("slider").press("End")
        assert float(re.search(r"cost ([\d.]+)", page.locator("#aim").inner_text())[1]) <= 2.2
        ask(page)
        expect(page.locator(".output")).to_have_text("B. Kidney")


def test_the_reference_works_offline_with_examples_that_fit_the_bundle(browser, tmp_path):
    train(tmp_path, "regress", ["a", "b"], item=[1, 2, 3])
    with serving("serve", "bundle", cwd=tmp_path) as url, browser.new_context() as context:
        page, urls = context.new_page(), []
        page.on("request", lambda request: urls.append(request.url))
        page.goto(f"{url}/docs")
        page.locator(".opblock-summary-path[data-path='/v1/predict']").click()
        page.get_by_role("button", name="Try it out").click()
        with page.expect_response("**/v1/predict") as reply:
            page.get_by_role("button", name="Execute").click()
        assert reply.value.status == 200
        assert [other for other in urls if not other.startswith((url, "data:"))] == []

        page.goto(url)
        expect(page.get_by_label("JSON to ask about")).to_have_value("[0,0,0]")
        spent = httpx.get(f"{url}/v1/experts").json()["spend"]
        page.get_by_role("radio", name="Text").check()
        page.get_by_label("Text to ask about").fill("A film")
        ask(page)
        expect(page.locator("#answer")).to_contain_text("a list of 3 numbers")
        assert httpx.get(f"{url}/v1/experts").json()["spend"] == spent


def tab_to(page, id):
    for _ in range(40):
        page.keyboard.press("Tab")
        if page.evaluate("document.activeElement.id") == id:
            assert page.evaluate("getComputedStyle(document.activeElement).outlineStyle") != "none"
            return
    pytest.fail(f"Tab never reaches #{id}")


def test_the_files_are_open_and_the_data_is_not(url):
    assert "default-src 'none'" in httpx.get(url).headers["content-security-policy"]
    assert httpx.get(f"{url}/page/main.js").status_code == 200
    assert httpx.get(f"{url}/v1/examples").status_code == 401
    offered = httpx.get(f"{url}/v1/examples", headers={"Authorization": f"Bearer {KEY}"}).json()
    assert offered == {"inputs": [*EXAMPLES, *(f"text {n}" for n in range(20))]}


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], "there are no examples"),
        ([{"id": 1}], "try.jsonl:1: "),
        ([{"input": {"image": "gone.png"}}], "does not exist"),
        ([{"input": {"image": "try.jsonl"}}], "try.jsonl:1: the image is not one of"),
    ],
)
def test_bad_examples_are_refused_at_the_start(foe, tmp_path, rows, message):
    bundle = ROOT / "tests/fixtures/v1/classify/bundle"
    ran = foe("serve", bundle, "--examples", crowd.write_lines(tmp_path / "try.jsonl", rows))
    assert ran.status == 2
    assert message in ran.stderr


def test_by_keyboard_alone_from_a_wrong_key_to_an_answer(browser, url):
    with tab(browser, url) as page:
        page.goto(url)
        unlock(page, "wrong")
        expect(page.get_by_role("alert")).to_have_text("That key was not accepted.")
        unlock(page)
        expect(page.get_by_role("link", name="Try it")).to_be_focused()
        page.keyboard.press("Tab")
        page.keyboard.press("Enter")  # on the kind of input, which spends nothing
        tab_to(page, "text")
        page.keyboard.press("Control+A")
        page.keyboard.type("[1, 2]")
        tab_to(page, "budget")
        expect(page.locator("#aim")).to_contain_text("Default policy")
        page.keyboard.press("Home")
        expect(page.locator(".marker")).to_have_attribute("style", re.compile("left: 0%"))
        page.keyboard.press("Enter")  # nor does this
        page.keyboard.press("End")
        expect(page.locator(".marker")).to_have_attribute("style", re.compile("left: 100%"))
        tab_to(page, "ask")
        for _ in range(5):  # held down
            page.keyboard.down("Enter")
        page.keyboard.up("Enter")
        expect(page.get_by_role("status")).to_contain_text(LABELS[0])
        assert page.sent == [{"model": "foe", "input": "[1, 2]", "all": True, "explain": True}]
        expect(page.locator(".calls strong")).to_have_text([*NAMES, "Stopped"])
        expect(page.locator(".calls .quiet")).to_contain_text(["0.123", "2.12", "4.12"])
        expect(page.locator(".end")).to_contain_text("everyone has been asked")
        page.get_by_role("link", name="Overview").press("Enter")
        expect(page.locator("#experts th")).to_have_text(NAMES)
        expect(page.locator("#totals dd").first).not_to_have_text("0")
        expect(page.locator("#days")).to_be_hidden()  # it keeps no store
        expect(page.get_by_role("link")).to_have_text(
            ["API reference", "Overview", "Keys", "Try it"]
        )
        page.reload()
        expect(page.locator("#experts th")).to_have_text(NAMES)
        assert page.evaluate("[localStorage.length, document.cookie]") == [0, ""]


def test_the_sliders_stops_are_few_and_round_and_the_server_takes_each(page):
    page.get_by_role("slider").press("Home")
    for _ in range(int(page.get_by_role("slider").get_attribute("max")) + 1):
        assert ask(page)["output"] in LABELS
        page.keyboard.press("ArrowRight")
    budgets = [body["budget"] for body in page.sent if "budget" in body]
    assert 4 < len(budgets) < 17
    assert budgets == sorted({float(f"{budget:.2g}") for budget in budgets})
    assert {"model": "foe", "input": MARKUP, "explain": True} in page.sent


def test_examples_of_every_form_are_sent_as_they_are(page):
    for place in range(len(EXAMPLES)):
        page.locator("#examples button").nth(place).press("Enter")
        ask(page)
    assert [body["input"] for body in page.sent] == EXAMPLES
    expect(page.locator("#examples canvas")).to_have_count(1)


@pytest.mark.parametrize("way", ["choose", "drop", "paste"])
def test_an_image(page, way):
    if way == "choose":
        page.get_by_role("radio", name="Image").check()
        file = {"name": "teal.png", "mimeType": "image/png", "buffer": png()}
        page.get_by_label("choose an image").set_input_files(file)
    else:
        script = """([way, bytes]) => {
            const data = new DataTransfer();
            data.items.add(new File([new Uint8Array(bytes)], "teal.png", {type: "image/png"}));
            const init = {dataTransfer: data, clipboardData: data, bubbles: true};
            const Kind = way == "drop" ? DragEvent : ClipboardEvent;
            document.body.dispatchEvent(new Kind(way, init));
        }"""
        page.evaluate(script, [way, list(png())])
    expect(page.get_by_alt_text("Your image")).to_be_visible()
    page.get_by_role("button", name="Ask the experts").click()
    expect(page.get_by_role("status")).to_contain_text("confident")
    assert [body["input"] for body in page.sent] == [IMAGE]


def test_what_goes_wrong_is_said_in_words(page):
    status = page.get_by_role("status")
    ask_everyone(page, "break one")
    expect(page.locator(".lost")).to_have_text(re.compile(f"{NAMES[1]}.*Failed"))
    ask_everyone(page, "break all")
    expect(status).to_contain_text("No expert answered")
    expect(page.locator(".bill")).to_contain_text("Cost 6.37")

    page.get_by_role("radio", name="JSON").check()
    page.get_by_label("JSON to ask about").fill("[1,")
    page.keyboard.press("Control+Enter")
    expect(page.get_by_role("alert")).to_contain_text("This is not JSON")
    assert len(page.sent) == 2
    page.get_by_label("JSON to ask about").fill("[]")
    ask(page)
    expect(status).to_have_text(re.compile("refused.*an empty list"))

    busy = {"detail": "8 requests are in flight"}
    page.route("**/predict", lambda route: route.fulfill(status=429, json=busy))
    ask(page)
    expect(status).to_have_text(re.compile("busy.*8 requests"))

    unchecked = {"detail": "the store is out of reach, so this key's limit cannot be checked"}
    page.route("**/predict", lambda route: route.fulfill(status=503, json=unchecked))
    ask(page)
    expect(status).to_have_text(re.compile("^The server cannot answer for now.*The store"))


def test_a_hidden_tab_does_not_poll(page):
    page.clock.install()
    hide = """(hidden) => {
        Object.defineProperty(document, "hidden", {value: hidden, configurable: true});
        document.dispatchEvent(new Event("visibilitychange"));
    }"""
    page.evaluate(hide, True)
    polls = []
    page.on("request", lambda request: request.url.endswith("/routes") and polls.append(request))
    page.clock.run_for(60_000)
    with page.expect_response("**/v1/routes"):
        page.evaluate(hide, False)
    assert len(polls) == 1


def test_behind_a_path_prefix(browser, url):
    def strip(route):
        route.fulfill(response=route.fetch(url=route.request.url.replace("/in/here", "")))

    # Not in a `tab`: once the stand-in proxy is taken away, the page's polling logs errors.
    with browser.new_context() as context:
        page, urls = context.new_page(), []
        page.on("request", lambda request: urls.append(request.url))
        page.route("**/in/here/**", strip)
        page.goto(f"{url}/in/here/")
        unlock(page)
        ask_everyone(page, "hello")
        expect(page.get_by_role("status")).to_contain_text(LABELS[0])
        assert [u for u in urls if not u.startswith((f"{url}/in/here/", "data:"))] == []
        page.unroute_all(behavior="ignoreErrors")


def test_it_follows_new_bundles_through_the_other_tasks(browser, tmp_path):
    train(tmp_path, "regress", ["a", "b"])
    with serving("serve", "bundle", cwd=tmp_path) as url, tab(browser, url) as page:
        page.goto(url)
        expect(page.locator("#aim")).to_contain_text("RMSE")
        ask_everyone(page, "hello")
        expect(page.get_by_role("status")).to_contain_text("with 90% confidence")

        train(tmp_path, "generate", ["c", "d"])
        expect(page.locator("#about")).to_contain_text("Generation")
        expect(page.locator("#examples")).to_contain_text("capital of Peru")
        ask_everyone(page, "</p><script>alert(2)</script>")
        expect(page.locator(".output")).to_have_text(f"{MARKUP}</p><script>alert(2)</script>")

        train(tmp_path, "choose", [f"expert {n}" for n in range(100)], count=40)
        expect(page.locator("#about")).to_contain_text("100 experts")
        ask_everyone(page, "A or B?")
        expect(page.locator(".output")).to_have_text("B")
        expect(page.get_by_role("heading", name="Asked 100 of 100")).to_be_visible()


@pytest.mark.parametrize(
    ("task", "sureness", "shown"),
    [("extract", "of the fields are expected", "Firm"), ("multilabel", "Jaccard index", "cat")],
)
def test_answers_with_several_parts(browser, tmp_path, monkeypatch, task, sureness, shown):
    monkeypatch.chdir(tmp_path)
    arguments = "serve", FIXTURES / task / "bundle", "-c", write_config(task)
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    with serving(*arguments, cwd=tmp_path, env=env) as url, tab(browser, url) as page:
        page.goto(url)
        ask_everyone(page, "text 1")
        expect(page.get_by_role("status")).to_contain_text(sureness)
        expect(page.locator(".calls")).not_to_contain_text("undefined")
        expect(page.locator("#answer, #trail").filter(has_text=shown).first).to_be_visible()


def test_calls_priced_by_the_token_show_what_was_charged(browser, llm_project, provider):
    provider.says(completion("right", usage=(17, 5)))
    arguments = ("serve", llm_project.bundle, "-c", llm_project.config)
    with serving(*arguments) as url, tab(browser, url) as page:
        page.goto(url)
        ask_everyone(page, "question 1")
        for name in llms.PRICES:
            call = page.locator(".calls .row", has_text=name)
            expect(call).to_contain_text(f"cost {llms.bill(name, 17, 5):g}")


def test_samples_and_lowered_caps_are_shown_as_such(browser, provider, tmp_path):
    config = verbose_model.config(kind="openai", url=provider.url, model="m", temperature=1)
    (tmp_path / "foe.yaml").write_text(json.dumps(config))
    foe_service.train(verbose_model.records(300), tmp_path / "bundle", config, fuser="agreement")
    provider.says(completion("Half a tho", (35, 15), "length"), completion("Yes.", (35, 7)))
    with serving("serve", "bundle", cwd=tmp_path) as url, tab(browser, url) as page:
        page.goto(f"{url}/#overview")
        expect(page.locator("#experts th")).to_contain_text("Up to 3 samples")
        expect(page.locator("#experts th")).to_contain_text("15 tokens")
        page.get_by_role("link", name="Try it").click()
        page.get_by_role("slider").press("Home")
        queried = ask(page)["queried"]
        cut, second = page.locator(".calls li").all()[:2]
        expect(cut).to_have_text(re.compile("^chat.*Cut off at the planner.s cap of 15 tokens"))
        expect(second).to_have_text(re.compile("^chat#2.*Yes.*Wrote 7 tokens"))
        expect(page.locator("#trail h3")).to_have_text(
            f"Asked 1 of 1 expert, in {len(queried)} calls"
        )
        expect(page.locator(".lost")).to_have_count(0)
        expect(page.locator("body")).not_to_contain_text("Half a tho")
