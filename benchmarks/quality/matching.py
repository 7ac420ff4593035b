"""What each method must spend to be as good as the best single expert."""

import math
from pathlib import Path

from benchmarks.quality import targets
from benchmarks.quality.catalogue import CLASSIFICATION, LANGUAGE, MULTILABEL, SETS
from benchmarks.quality.contest.intervals import Result, interval
from benchmarks.quality.contest.methods import Method
from benchmarks.quality.contest.plots import DOCS, plot
from benchmarks.quality.contest.run import BASELINES, Contest, contests
from benchmarks.sets import table


def run(data: Path) -> str:
    held = contests(data, SETS)
    plot(contests(data, CLASSIFICATION | MULTILABEL), DOCS / "classification.png")
    plot(contests(data, LANGUAGE), DOCS / "language.png")
    return f"{report(held)}\n\n{targets.summary(held)}"


def report(held: list[Contest]) -> str:
    header = ["Set", "Best single", "Default's cost", "**Default**", *BASELINES]
    return table(header, list(map(_line, held)))


def _line(contest: Contest) -> list[str]:
    best = contest.singles[contest.best]
    rivals = (contest.baselines.get(name) for name in BASELINES)
    return [
        contest.name,
        contest.unit.at_cost(best),
        _written(contest.default.cost_to_match(best)[0], ".3g"),
        f"**{share_to_match(contest.default, best)}**",
        *(share_to_match(method, best) if method else "" for method in rivals),
    ]


def share_to_match(method: Method, best: Result) -> str:
    share = method.cost_to_match(best) / best.cost
    value, low, high = (_written(each, ".0%") for each in (share[0], *interval(share)))
    return value if value == low == high else f"{value} ({low} to {high})"


def _written(value: float, form: str) -> str:
    return "never" if math.isinf(value) else format(value, form)
