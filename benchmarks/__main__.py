"""Run the benchmarks, and write their tables and plots into the docs."""

import argparse
import importlib
import re
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs/reference/benchmarks.md"
PARTS = {
    **dict.fromkeys(["classification", "language", "matching", "targets"], "quality"),
    **dict.fromkeys(["unlabelled", "labels", "abstention", "conversations"], "quality"),
    **dict.fromkeys(["published", "pruning", "ablations", "guarantees", "steering"], "quality"),
    **dict.fromkeys(["promises", "texts", "alarms", "months"], "quality"),
    # Merging is last, since it stops without mergekit.
    **dict.fromkeys(
        ["speed", "chat", "store", "listing", "workers", "host", "scaling"], "performance"
    ),
    **dict.fromkeys(["emr", "upcycling", "merging"], "performance"),
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with one folder for each recorded set")
    parser.add_argument(
        "--only", choices=PARTS, action="extend", nargs="+", help="default: all parts"
    )
    args = parser.parse_args()
    for part in args.only or PARTS:
        text = importlib.import_module(f"benchmarks.{PARTS[part]}.{part}").run(args.data)
        print(text, flush=True)
        marked = re.compile(f"(?<=<!-- {part} -->\n).*(?=<!-- /{part} -->)", re.DOTALL)
        before, after = marked.split(PAGE.read_text())
        PAGE.write_text(f"{before}{text}\n{after}")


if __name__ == "__main__":
    main()
