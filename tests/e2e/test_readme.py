"""The README's commands, run as they stand."""

import json
import re
import shlex
from functools import partial

import pytest

from tests.support import manual
from tests.support.manual import ROOT, shell
from tests.support.servers import serving

pytestmark = pytest.mark.slow

blocks = partial(manual.blocks, "README.md")


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    """What `make demo` runs, on a free port. Yields its URL, what it printed, and its files."""
    folder = tmp_path_factory.mktemp("demo")
    assert blocks("sh")[0].split("#")[0].strip() == "make demo"
    program, *arguments = shlex.split(shell("make -sn demo", cwd=ROOT).splitlines()[-1])
    assert program == ".venv/bin/foe"
    with (
        (folder / "stdout").open("w") as stdout,
        serving(*arguments, "-o", folder / "project", stdout=stdout) as url,
    ):
        yield url, (folder / "stdout").read_text(), folder / "project"


def test_the_demo_prints_the_table_shown(demo):
    def rows(text):
        found = re.findall(r"^(\S.*?) +([\d.]+)% +± [\d.]+% +([\d.]+)", text, re.MULTILINE)
        return {name: (float(accuracy), float(cost)) for name, accuracy, cost in found}

    printed, shown = rows(demo[1]), rows(blocks("text")[0])
    assert list(printed) == list(shown)
    for name, (accuracy, _) in shown.items():  # another processor rounds differently
        assert printed[name][0] == pytest.approx(accuracy, abs=1)
    single, *_, default = printed.values()
    assert default[0] > single[0]
    assert default[1] < single[1]


def test_the_request_shown_and_the_one_printed_get_the_reply_shown(demo):
    url, printed, _ = demo
    shown = json.loads(blocks("json")[0].replace("…", ""))
    (own,) = (line for line in printed.splitlines() if line.startswith("curl "))
    for curl in (blocks("sh")[1].replace("http://127.0.0.1:8000", url), own):
        reply = json.loads(shell(curl))
        assert (list(reply), reply["output"]) == (list(shown), shown["output"])
        assert len(reply["queried"]) < 5


def test_the_steps_for_ones_own_experts_work_on_the_demos_files(demo):
    (steps,) = (block for block in blocks("sh") if block.startswith("foe collect"))
    *before, last = steps.splitlines()
    examples = demo[2] / "examples.jsonl"
    examples.write_text("".join(examples.read_text().splitlines(keepends=True)[:60]))
    (demo[2] / "records.jsonl").unlink()
    assert "everyone fused" in shell("\n".join(before), cwd=demo[2])
    with serving(*shlex.split(last, comments=True)[1:], cwd=demo[2]) as url:
        assert json.loads(shell(f"curl {url}/v1/bundle"))["training"]["rows"] == 60
