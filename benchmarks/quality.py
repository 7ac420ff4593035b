"""Quality against cost on every recorded set, beside the baselines."""

import sys
from dataclasses import dataclass
from pathlib import Path

import matplotlib.pyplot as plt

from benchmarks import baselines
from benchmarks.methods import Method, Result, interval
from benchmarks.sets import Trained, records, table, train

PLOT = Path(__file__).parents[1] / "docs" / "curves.png"
BUDGETS = {
    "cifar100": [2, 3, 4, 4.5],
    "faces": [2.5, 5, 10, 15],
    "reviews": [0.4, 0.75, 1.25, 1.75],
    "speech": [5, 10, 20, 25],
}
PUBLISHED = ("--fuser", "neighbours", "--planner", "knn")


@dataclass
class Contest:
    name: str
    trained: Trained
    default: Method
    curves: dict[str, Method]
    everyone: dict[str, Result]
    singles: dict[str, Result]


def run(data: Path) -> str:
    contests = [_hold(data / name) for name in BUDGETS]
    _plot(contests)
    return "\n\n".join(map(_report, contests))


def _hold(folder: Path) -> Contest:
    trained = train(folder)
    known, test = (baselines.Split(trained.bundle, records(folder, s)) for s in ("train", "test"))
    published = train(folder, *PUBLISHED).bundle
    print(f"Running the baselines on {folder.name}", file=sys.stderr)
    curves = {
        "Published `knn` planner": Method.of_bundle(published, test.records),
        "Best fixed subset": baselines.fixed_subset(known, test),
        "Confidence cascade": baselines.cascade(known, test),
        "Input-only router": baselines.router(known, test),
    }
    everyone = {
        "Vote": baselines.vote(known, test),
        "Logistic stacker": baselines.logistic_stacker(known, test),
        "Published MLP": baselines.published_mlp(known, test),
    }
    singles = {name: test.alone(k) for k, name in enumerate(trained.bundle.names)}
    default = Method.of_bundle(trained.bundle, test.records)
    return Contest(folder.name, trained, default, curves, everyone, singles)


def _report(contest: Contest) -> str:
    default, budgets = contest.default, BUDGETS[contest.name]
    everyone = default.frontier[-1]

    def own(result: Result) -> str:
        low, high = interval(result.quality)
        spread = 100 * (high - low) / 2
        return f"**{100 * result.quality.mean():.1f}** ± {spread:.1f} at {result.cost.mean():.3g}"

    def rival(result: Result | None) -> str:
        if result is None:
            return ""
        low, high = _lead(default, result)
        return f"{100 * result.quality.mean():.1f} ({100 * low:+.1f} to {100 * high:+.1f})"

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
        f"{n} {100 * r.quality.mean():.1f} at {r.cost.mean():.3g}"
        for n, r in contest.singles.items()
    )
    trained = contest.trained
    return (
        f"### {contest.name}\n\n"
        + table(["", *(f"Budget {budget:g}" for budget in budgets), "Everyone"], rows)
        + f"\n\nAlone: {', '.join(alone)}.\n\n"
        f"Of the baselines' {len(points)} operating points, these beat the default at equal cost "
        f"beyond noise: {'; '.join(wins) or 'none'}. Training chose the fuser "
        f"`{trained.bundle.training['fuser']}`, and took {trained.seconds:.0f} s and "
        f"{trained.peak_gb:.2f} GB. There are {len(everyone.cost):,} test rows."
    )


def _lead(default: Method, rival: Result) -> tuple[float, float]:
    return interval(default.at_cost(rival.cost.mean()).quality - rival.quality)


def _plot(contests: list[Contest]) -> None:
    rows = (len(contests) + 1) // 2
    figure, panels = plt.subplots(rows, 2, figsize=(10, 3.3 * rows + 0.6), layout="constrained")

    def places(results):
        return [r.cost.mean() for r in results], [100 * r.quality.mean() for r in results]

    for panel, contest in zip(panels.flat, contests, strict=False):
        costs, qualities = places(contest.default.frontier)
        panel.plot(costs, qualities, color="black", linewidth=2.2, label="foe-service", zorder=3)
        for name, method in contest.curves.items():
            panel.plot(*places(method.frontier), ".-", linewidth=1, label=name.replace("`", ""))
        for (name, result), marker in zip(contest.everyone.items(), "s^D", strict=True):
            panel.plot(*places([result]), marker, fillstyle="none", label=name)
        panel.plot(*places(contest.singles.values()), "x", color="grey", label="Single experts")
        span = max(qualities) - min(qualities)
        panel.set(title=contest.name, xlabel="mean cost", ylabel="accuracy (%)")
        panel.set_ylim(min(qualities) - span / 20, max(qualities) + span / 15)
        panel.grid(alpha=0.25)
    figure.legend(*panels.flat[0].get_legend_handles_labels(), loc="outside lower center", ncols=5)
    figure.savefig(PLOT, dpi=100)
