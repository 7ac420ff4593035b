"""The manual's commands and code, run as they stand."""

import json
import re
import shlex
import shutil
from functools import partial
from pathlib import Path

import pytest

import foe_service
from foe_service.cli.arguments import make_parser
from foe_service.config.loader import load_config
from tests.support.manual import ROOT, blocks, shell
from tests.support.servers import serving

PAGES = [
    ROOT / "README.md",
    ROOT / "CONTRIBUTING.md",
    ROOT / "CHANGELOG.md",
    *ROOT.glob("docs/**/*.md"),
    *ROOT.glob("examples/*/README.md"),
]
ADDRESS = "http://127.0.0.1:8000"


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_every_page_is_linked_and_every_link_leads_somewhere():
    links = {page: re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", page.read_text()) for page in PAGES}
    for page in PAGES:
        for path, anchor in links[page]:
            target = page.parent / (path or page.name)
            assert target.exists(), (page, path)
            assert not anchor or anchor in anchors(target), (page, path, anchor)
    linked = {path for path, _ in links[PAGES[0]]}
    assert {str(page.relative_to(ROOT)) for page in ROOT.glob("docs/**/*.md")} <= linked


def test_every_command_shown_has_flags_that_exist():
    text = "".join(block for page in PAGES for block in blocks(page, "sh")).replace("\\\n", "")
    commands = re.findall(r"^(?:\w+=\S+ )*foe ([^|&>\n]*)", text, re.MULTILINE)
    assert len(commands) > 10
    for command in commands:
        make_parser().parse_args(shlex.split(command, comments=True))


def test_every_whole_config_shown_loads(tmp_path):
    shown = [block for page in PAGES for block in blocks(page, "yaml")]
    whole = [block for block in shown if block.startswith("task:") and "\nexperts:" in block]
    assert len(whole) > 1
    for block in whole:
        (tmp_path / "foe.yaml").write_text(block)
        assert load_config(tmp_path / "foe.yaml").experts


@pytest.mark.slow
def test_the_python_page(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    functions, client, estimator = blocks("docs/reference/python.md", "python")
    exec(functions, names := {})
    Path("own.py").write_text(functions[: functions.index("config = ")])
    experts = {name: {"kind": "python", "call": f"own:{name}"} for name in ("glance", "measure")}
    Path("foe.yaml").write_text(json.dumps(names["config"] | {"experts": experts}))
    with serving("serve", "bundle") as url:
        exec(client.replace(ADDRESS, url) + estimator, names)
    label, accuracy, *_ = capsys.readouterr().out.split()
    assert label == "small"
    assert float(accuracy) > 0.9
    assert all(
        f"`{name}" in (ROOT / "docs/reference/python.md").read_text()
        for name in foe_service.__all__
    )


@pytest.mark.slow
def test_the_tutorial_with_models_from_the_hub(tmp_path):
    tutorial = partial(blocks, "docs/getting-started.md", after="## Your own experts")
    shutil.copy(ROOT / "examples/reviews.csv", tmp_path)
    (tmp_path / "foe.yaml").write_text(*tutorial("yaml"))
    *steps, serve, curl = tutorial("sh")
    assert "default policy" in shell("".join(steps), cwd=tmp_path)
    assert (tmp_path / "bundle/report.html").exists()
    with serving(*shlex.split(serve)[1:], cwd=tmp_path) as url:
        reply = json.loads(shell(curl.replace(ADDRESS, url)))
    assert (reply["output"], reply["failed"]) == ("negative", [])
