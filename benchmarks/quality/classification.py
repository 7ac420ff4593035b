"""The contest on the sets whose experts are classifiers."""

from pathlib import Path

from benchmarks.quality.contest import run_contests

BUDGETS = {
    "cifar100": [2, 3, 4, 4.5],
    "faces": [2.5, 5, 10, 15],
    "reviews": [0.4, 0.75, 1.25, 1.75],
    "speech": [5, 10, 20, 25],
}


def run(data: Path) -> str:
    return run_contests(data, BUDGETS, "classification.png")
