"""The contest on the sets whose experts are language models, translators and text metrics."""

from pathlib import Path

from benchmarks.quality.contest import run_contests

BUDGETS = {
    "mmlu-pro": [35, 50, 70, 150],
    "gsm8k": [15, 30, 60, 120],
    "factuality": [20, 40, 65, 130],
    "translation": [1, 3, 6],
}


def run(data: Path) -> str:
    return run_contests(data, BUDGETS, "language.png")
