"""A crowded report in Chromium, on a phone and in print."""

import random
import re

import pytest

import foe_service
from tests.e2e import test_page
from tests.support import crowd

pytestmark = pytest.mark.slow

browser = test_page.browser

PREFIX = "an-organisation/a-family-of-models-with-a-very-long-common-name-and-then-some-more-" * 2
NAMES = [f"{PREFIX}{number}" for number in range(18)]
CLIPPED = """() => [...document.querySelectorAll("svg text")].filter((text) => {
  const [own, plot] = [text, text.ownerSVGElement].map((node) => node.getBoundingClientRect());
  return own.width && (own.left < plot.left - 1 || own.right > plot.right + 1);
}).map((text) => text.textContent)"""
HIDDEN = """() => [...document.querySelectorAll("td, th, bdi")].filter(
  (n) => !n.checkVisibility() || (n.clientHeight && n.scrollHeight > n.clientHeight + 2)
).length"""


@pytest.fixture(scope="module", params=["classify", "regress"])
def report(request, tmp_path_factory):
    task, rng, folder = request.param, random.Random(0), tmp_path_factory.mktemp("report")
    labels = [f"{PREFIX}class-{number}" for number in range(6)]

    def row():
        if task == "regress":
            target = rng.gauss(0, 1e6)
            outputs = {name: {"value": target + rng.gauss(0, 5e5)} for name in NAMES}
        else:
            target = rng.choice(labels)
            said = (target if rng.random() < 0.9 else rng.choice(labels) for _ in NAMES)
            outputs = {name: {"label": label} for name, label in zip(NAMES, said, strict=True)}
        return {"target": target, "outputs": outputs}

    experts = {name: {"cost": {"per_call": 2.2e-5 * k}} for k, name in enumerate(NAMES, 1)}
    config = {"task": task, "experts": experts} | ({"labels": labels} if task == "classify" else {})
    foe_service.train([row() for _ in range(120)], folder, config, fuser="vote", planner="knn")
    return folder / "report.html"


@pytest.mark.parametrize(("width", "media"), [(360, "screen"), (720, "print")])
def test_nothing_is_cut_hidden_or_out_of_range(browser, report, width, media):
    with browser.new_context(viewport={"width": width, "height": 740}) as context:
        page = context.new_page()
        page.emulate_media(media=media)
        page.goto(report.as_uri())
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert (page.evaluate(CLIPPED), page.evaluate(HIDDEN)) == ([], 0)
        assert page.locator("h1").inner_text().startswith("Send ")
        assert all(name in page.locator("#experts").inner_text() for name in NAMES)
        assert not re.search(r"\de[−+-]\d", page.locator("main").text_content())
        ticks = page.locator("svg text").all_text_contents()
        assert all(float(tick[:-1]) <= 100 for tick in ticks if tick.endswith("%"))


def test_on_a_phone_no_name_of_a_usual_length_is_broken(browser, tmp_path):
    names = ["mistral-large-2", "claude-sonnet-4-5", "meta_llama_3_70b"]
    experts = {name: {"cost": {"per_call": 1e-4 * k}} for k, name in enumerate(names, 1)}
    rows = [
        row | {"outputs": dict(zip(names, row["outputs"].values(), strict=False))}
        for row in crowd.records(150)
    ]
    config = {"task": "classify", "labels": crowd.LABELS, "experts": experts}
    foe_service.train(rows, tmp_path, config, fuser="vote", planner="knn")
    with browser.new_context(viewport={"width": 360, "height": 740}) as context:
        (page := context.new_page()).goto((tmp_path / "report.html").as_uri())
        heights = page.locator("bdi").evaluate_all("(all) => all.map((each) => each.offsetHeight)")
        assert max(heights) < 30
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
