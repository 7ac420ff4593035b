"""Running what the docs show."""

import os
import re
import subprocess
from pathlib import Path

from tests.support.servers import FOE

ROOT = Path(__file__).parents[2]


def blocks(page, language, after=""):
    text = (ROOT / page).read_text()
    return re.findall(rf"```{language}\n(.*?)```", text[text.index(after) :], re.DOTALL)


def shell(command, **options):
    environment = os.environ | {"PATH": f"{FOE.parent}:{os.environ['PATH']}"}
    environment["no_proxy"] = f"127.0.0.1,{environment.get('no_proxy', '')}"
    done = subprocess.run(["bash", "-ec", command], env=environment, capture_output=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout.decode()
