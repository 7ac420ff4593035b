"""Print one recorded set's quality tables, and leave the docs alone."""

import argparse
from pathlib import Path

from benchmarks.quality import matching, targets
from benchmarks.quality.catalogue import SETS
from benchmarks.quality.contest import tables
from benchmarks.quality.contest.run import hold


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.quality", description=__doc__)
    parser.add_argument("set", type=Path, help="a recorded set's folder")
    folder = parser.parse_args().set
    if folder.name not in SETS:
        parser.error(f"no set is called {folder.name!r}: there are {', '.join(SETS)}")
    contest = hold(folder)
    print(tables.report(contest), matching.report([contest]), targets.report([contest]), sep="\n\n")


if __name__ == "__main__":
    main()
