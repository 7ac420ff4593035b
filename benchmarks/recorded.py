"""Instant live experts that give a set's recorded outputs. An input is a test row's number."""

from pathlib import Path

import yaml

from benchmarks.sets import SCRATCH
from foe_service.config.loader import Config, load_config

MODULE = """
from pathlib import Path
from foe_service.core.files import read_json_lines

ROWS = [row["outputs"] for _, row in read_json_lines(Path({records!r}))]

def __getattr__(name):
    {prefix}def ask(inputs):
        return [ROWS[int(item)].get(name) for item in inputs]
    if name not in ROWS[0]:
        raise AttributeError(name)
    return ask
"""


def live_config(folder: Path, threaded: bool = False) -> Config:
    """Plain functions run on threads, as a model would; async ones stand for remote experts."""
    project = Path(SCRATCH.name, f"live-{folder.name}-{threaded}")
    project.mkdir(exist_ok=True)
    records, prefix = str(folder.resolve() / "test.jsonl.gz"), "" if threaded else "async "
    (project / "recorded.py").write_text(MODULE.format(records=records, prefix=prefix))
    config = yaml.safe_load((folder / "foe.yaml").read_text())
    for name, spec in config["experts"].items():
        spec |= {"kind": "python", "call": f"recorded:{name}"}
    (project / "foe.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    return load_config(project / "foe.yaml")
