"""Merge a project's experts by each method, and see whether a merge in the pool moves its curve.

The project has a `foe.yaml` of fine-tunes and an `examples.jsonl`. Merging learns from one part of
the examples and the fusers from the rest, or a fuser would trust a merge for rows that it saw.
"""

import argparse
import os
import random
import sys
from contextlib import redirect_stdout
from pathlib import Path

import yaml

from foe_service.cli.main import main as run_foe
from foe_service.core.files import read_json_lines, write_json_lines

MERGING_SHARE = 0.3
IN_THE_POOL = "auto"
BUDGETS = (1, 1.5, 2)


def recipes(base: str, models: list[dict], steps: int) -> dict[str, dict]:
    """Each method's published settings, but for the number of steps."""
    plain = {"models": [{"model": entry["model"]} for entry in models]}
    based, learning = plain | {"base_model": base}, {"models": models}
    return {
        "linear": plain,
        "task_arithmetic": based | {"parameters": {"lambda": 0.3}},
        "ties": based | {"parameters": {"density": 0.2}},
        "dare_linear": based | {"parameters": {"density": 0.5, "lambda": 0.3}},
        "greedy_soup": learning,
        "fisher": learning,
        "regmean": learning,
        "mats": based | learning,
        "adamerging": based | learning | {"parameters": {"steps": steps}},
        "wemoe": based | learning | {"parameters": {"steps": steps}},
        "auto": based | learning,
    }


def foe(*arguments: object) -> None:
    if status := run_foe([str(argument) for argument in arguments]):
        sys.exit(status)


def write_yaml(name: str, content: dict) -> str:
    Path(name).write_text(yaml.safe_dump(content, sort_keys=False))
    return name


def split_examples(fine_tunes: dict[str, dict]) -> list[dict]:
    """Returns the recipes' `models`, each with the rows of its own cell."""
    rows = [row for _, row in read_json_lines(Path("examples.jsonl"))]
    random.Random(0).shuffle(rows)
    cut = int(len(rows) * MERGING_SHARE)
    write_json_lines(Path("for-fusers.jsonl"), rows[cut:])
    models = []
    for name, expert in fine_tunes.items():
        domain = expert.get("domain", name).rpartition("/")[2]
        own = (row for row in rows[:cut] if row["domain"] == domain)
        write_json_lines(path := Path(f"for-merging-{name}.jsonl"), own)
        models.append({"model": expert["model"], "examples": str(path)})
    return models


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("project", type=Path)
    parser.add_argument("test", type=Path, help="examples that nothing trained on")
    parser.add_argument("--base", required=True, help="a hub name, or a folder in the project")
    parser.add_argument("--steps", type=int, default=1000, help="for adamerging and wemoe")
    args = parser.parse_args()
    test = args.test.resolve()
    os.chdir(args.project)
    config = yaml.safe_load(Path("foe.yaml").read_bytes())
    experts = config["experts"]
    models = split_examples({n: e for n, e in experts.items() if e["model"] != args.base})

    merges = {}
    with redirect_stdout(sys.stderr):
        for method, recipe in recipes(args.base, models, args.steps).items():
            if not Path("merges", method).exists():
                path = write_yaml(f"recipe-{method}.yaml", {"merge_method": method} | recipe)
                foe("merge", path, "-o", f"merges/{method}")
            merges[method] = {"kind": "transformers", "model": f"./merges/{method}"}
        pool = experts | {IN_THE_POOL: merges[IN_THE_POOL]}
        pooled = write_yaml("with-merge.yaml", config | {"experts": pool})
        everyone = write_yaml("everyone.yaml", config | {"experts": experts | merges})
        foe("collect", "for-fusers.jsonl", "-c", pooled, "-o", "fusers-records.jsonl")
        foe("train", "fusers-records.jsonl", "-o", "without-merge")
        foe("train", "fusers-records.jsonl", "-c", pooled, "-o", "with-merge")
        foe("collect", test, "-c", everyone, "-o", "compared.jsonl")
    budgets = (f"--budget={budget}" for budget in BUDGETS)
    foe("compare", "without-merge", "with-merge", "compared.jsonl", "-c", everyone, *budgets)


if __name__ == "__main__":
    main()
