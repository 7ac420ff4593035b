"""The contest on the sets whose experts are classifiers."""

from pathlib import Path

from benchmarks.quality.catalogue import CLASSIFICATION, MULTILABEL
from benchmarks.quality.contest.plots import DOCS, plot
from benchmarks.quality.contest.run import contests
from benchmarks.quality.contest.tables import report


def run(data: Path) -> str:
    held = contests(data, CLASSIFICATION | MULTILABEL)
    plot(held, DOCS / "classification.png")
    return "\n\n".join(map(report, held))
