"""Run the benchmarks, and print their tables. Those that the docs show are written there too."""

import argparse
import importlib
import re
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs/reference/benchmarks.md"
PARTS = {
    **dict.fromkeys(["matching", "targets"], "quality"),
    **dict.fromkeys(["unlabelled", "labels", "abstention", "conversations"], "quality"),
    **dict.fromkeys(["published", "pruning", "ablations", "guarantees", "steering"], "quality"),
    **dict.fromkeys(["promises", "texts", "alarms", "months"], "quality"),
    # Merging is last, since it stops without mergekit.
    **dict.fromkeys(
        ["speed", "chat", "store", "listing", "workers", "host", "scaling"], "performance"
    ),
    **dict.fromkeys(["training", "emr", "upcycling", "merging"], "performance"),
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with one folder for each recorded set")
    parser.add_argument(
        "--only", choices=PARTS, action="extend", nargs="+", help="default: those in the docs"
    )
    args = parser.parse_args()
    for part in args.only or [part for part in PARTS if f"<!-- {part} -->" in PAGE.read_text()]:
        text = importlib.import_module(f"benchmarks.{PARTS[part]}.{part}").run(args.data)
        print(text, flush=True)
        marked = re.compile(f"(?<=<!-- {part} -->\n).*(?=<!-- /{part} -->)", re.DOTALL)
        if len(around := marked.split(PAGE.read_text())) == 2:
            PAGE.write_text(f"{text}\n".join(around))


if __name__ == "__main__":
    main()
