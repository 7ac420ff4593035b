"""The contest on the sets whose experts are language models, translators and text metrics."""

from pathlib import Path

from benchmarks.quality.catalogue import LANGUAGE
from benchmarks.quality.contest.plots import DOCS, plot
from benchmarks.quality.contest.run import contests
from benchmarks.quality.contest.tables import report


def run(data: Path) -> str:
    held = contests(data, LANGUAGE)
    plot(held, DOCS / "language.png")
    return "\n\n".join(map(report, held))
