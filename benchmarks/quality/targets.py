"""Whether the default reaches the floors and goals that the project has set itself."""

from pathlib import Path

from benchmarks.quality.catalogue import ALL, OVERSPEND, SETS
from benchmarks.quality.contest.intervals import Result, interval
from benchmarks.quality.contest.run import Contest, contests
from benchmarks.sets import table

MET = "met"


def run(data: Path) -> str:
    return report(contests(data, SETS))


def report(held: list[Contest]) -> str:
    header = ["Set", "Kind", "Budget", "Target", "Quality", "Mean cost", "Verdict"]
    return f"{summary(held)}\n\n{table(header, _lines(held))}"


def summary(held: list[Contest]) -> str:
    lines = _lines(held)
    floors, goals = ([line[-1] for line in lines if line[1] == kind] for kind in ("floor", "goal"))
    return (
        f"{floors.count(MET)} of {len(floors)} floors are met, "
        f"and {goals.count(MET)} of {len(goals)} goals."
    )


def _lines(held: list[Contest]) -> list[list[str]]:
    return [
        _line(contest, kind, budget, wanted)
        for contest in held
        for kind, targets in (("floor", contest.entry.floors), ("goal", contest.entry.goals))
        for budget, wanted in targets.items()
    ]


def _line(contest: Contest, kind: str, budget: float | None, wanted: float) -> list[str]:
    result, unit = contest.served[budget], contest.unit
    limit = None if budget is ALL else budget * (1 + OVERSPEND)
    return [
        contest.name,
        kind,
        "all" if budget is ALL else f"{budget:g}",
        unit(wanted / unit.scale),
        unit.with_margin(result.quality),
        mean_cost(result),
        verdict(result, wanted / unit.scale, limit),
    ]


def mean_cost(result: Result) -> str:
    low, high = interval(result.cost)
    return f"{result.cost[0]:.3g}" + f" ({low:.3g} to {high:.3g})" * (high - low > 1e-6 * high)


def verdict(result: Result, wanted: float, cost_limit: float | None) -> str:
    """By the unrounded figures."""
    faults = []
    if result.quality[0] < wanted - 1e-9:
        faults.append("short" if interval(result.quality)[1] < wanted else "short, within noise")
    if cost_limit is not None and result.cost[0] > cost_limit:
        faults.append("over budget")
    return "; ".join(faults) or MET
