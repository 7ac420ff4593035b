"""Quality against cost on recorded sets, beside the baselines."""

import sys
from dataclasses import dataclass
from pathlib import Path

import matplotlib.pyplot as plt

from benchmarks.quality import baselines
from benchmarks.quality.methods import Method, Result, interval
from benchmarks.sets import PUBLISHED, records, table, train

DOCS = Path(__file__).parents[2] / "docs/reference"


@dataclass(frozen=True)
class Unit:
    """How a set's quality is shown."""

    name: str
    scale: int
    digits: int

    def __call__(self, value: float, sign: str = "") -> str:
        return f"{self.scale * value:{sign}.{self.digits}f}"


UNITS = {
    "accuracy": Unit("accuracy (%)", 100, 1),
    "exact_match": Unit("exact match (%)", 100, 1),
    "RMSE": Unit("Pearson's r", 1, 3),
    "score": Unit("mean score", 1, 2),
}


@dataclass
class Contest:
    """Every method's results on one set."""

    name: str
    budgets: list[float]
    unit: Unit
    fuser: str
    default: Method
    curves: dict[str, Method]
    everyone: dict[str, Result]
    singles: dict[str, Result]


def run_contests(data: Path, budgets: dict[str, list[float]], plot: str) -> str:
    contests = [_hold(data / name, budgets[name]) for name in budgets]
    _plot(contests, DOCS / plot)
    return "\n\n".join(map(_report, contests))


def _hold(folder: Path, budgets: list[float]) -> Contest:
    bundle = train(folder).bundle
    known, test = (baselines.Split(bundle, records(folder, split)) for split in ("train", "test"))
    published = train(folder, *PUBLISHED).bundle
    print(f"Running the baselines on {folder.name}", file=sys.stderr)
    curves = {
        "Published `knn` planner": Method.of_bundle(published, test.records),
        "Best fixed subset": baselines.fixed_subset(known, test),
        "Confidence cascade": baselines.cascade(known, test),
        "Input-only router": baselines.router(known, test),
    }
    stacker = "Ridge stacker" if known.truth.dtype.kind == "f" else "Logistic stacker"
    everyone = {
        "Vote": baselines.vote(known, test),
        stacker: baselines.linear_stacker(known, test),
        "Published MLP": baselines.published_mlp(known, test),
    }
    singles = {name: test.alone(k) for k, name in enumerate(bundle.names)}
    default, unit = Method.of_bundle(bundle, test.records), UNITS[bundle.training["quality"]]
    fuser = bundle.training["fuser"] + "+input" * bundle.training["reads_input"]
    return Contest(folder.name, budgets, unit, fuser, default, curves, everyone, singles)


def _report(contest: Contest) -> str:
    default, budgets, unit = contest.default, contest.budgets, contest.unit
    everyone = default.frontier[-1]

    def own(result: Result) -> str:
        low, high = interval(result.quality)
        mean, spread = unit(result.quality.mean()), unit((high - low) / 2)
        return f"**{mean}** ± {spread} at {result.cost.mean():.3g}"

    def rival(result: Result | None) -> str:
        if result is None:
            return ""
        low, high = _lead(default, result)
        return f"{unit(result.quality.mean())} ({unit(low, '+')} to {unit(high, '+')})"

    rows = [["**Default**", *(own(default.at_budget(budget)) for budget in budgets), own(everyone)]]
    for name, method in contest.curves.items():
        rows.append([name, *(rival(method.at_budget(budget)) for budget in budgets), ""])
    rows += [
        [name, *[""] * len(budgets), rival(result)] for name, result in contest.everyone.items()
    ]

    points = [(name, r) for name, method in contest.curves.items() for r in method.frontier]
    points += [*contest.everyone.items(), *contest.singles.items()]
    wins = [f"{name} at {r.cost.mean():.3g}" for name, r in points if _lead(default, r)[1] < 0]
    alone = (
        f"{n} {unit(r.quality.mean())} at {r.cost.mean():.3g}" for n, r in contest.singles.items()
    )
    return (
        f"### {contest.name}\n\n"
        + table(["", *(f"Budget {budget:g}" for budget in budgets), "Everyone"], rows)
        + f"\n\nAlone: {', '.join(alone)}.\n\n"
        f"Of the baselines' {len(points)} operating points, these beat the default at equal cost "
        f"beyond noise: {'; '.join(dict.fromkeys(wins)) or 'none'}. Training chose the fuser "
        f"`{contest.fuser}`. There are {len(everyone.cost):,} test rows."
    )


def _lead(default: Method, rival: Result) -> tuple[float, float]:
    return interval(default.at_cost(rival.cost.mean()).quality - rival.quality)


def _plot(contests: list[Contest], path: Path) -> None:
    rows = (len(contests) + 1) // 2
    figure, panels = plt.subplots(rows, 2, figsize=(10, 3.3 * rows + 0.6), layout="constrained")

    def places(contest, results):
        return [r.cost.mean() for r in results], [
            contest.unit.scale * r.quality.mean() for r in results
        ]

    for panel, contest in zip(panels.flat, contests, strict=False):
        costs, qualities = places(contest, contest.default.frontier)
        panel.plot(costs, qualities, color="black", linewidth=2.2, label="foe-service", zorder=3)
        for name, method in contest.curves.items():
            panel.plot(
                *places(contest, method.frontier), ".-", linewidth=1, label=name.replace("`", "")
            )
        for (name, result), marker in zip(contest.everyone.items(), "s^D", strict=True):
            panel.plot(*places(contest, [result]), marker, fillstyle="none", label=name)
        panel.plot(
            *places(contest, contest.singles.values()), "x", color="grey", label="Single experts"
        )
        span = max(qualities) - min(qualities)
        panel.set(title=contest.name, xlabel="mean cost", ylabel=contest.unit.name)
        panel.set_ylim(min(qualities) - span / 20, max(qualities) + span / 15)
        panel.grid(alpha=0.25)
    figure.legend(*panels.flat[0].get_legend_handles_labels(), loc="outside lower center", ncols=5)
    figure.savefig(path, dpi=100)
