"""Quality against cost, a panel for each set."""

from collections.abc import Iterable
from pathlib import Path

import matplotlib.pyplot as plt
from matplotlib.axes import Axes

from benchmarks.quality.contest.intervals import Result, interval
from benchmarks.quality.contest.run import BASELINES, Contest

DOCS = Path(__file__).parents[3] / "docs/reference"


def plot(contests: list[Contest], path: Path) -> None:
    rows = (len(contests) + 1) // 2
    figure, panels = plt.subplots(rows, 2, figsize=(10, 3.3 * rows + 0.8), layout="constrained")
    legend = {}
    for panel, contest in zip(panels.flat, contests, strict=False):
        _draw(panel, contest)
        handles, labels = panel.get_legend_handles_labels()
        legend |= zip(labels, handles, strict=True)
    for panel in panels.flat[len(contests) :]:
        panel.remove()
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=4)
    figure.savefig(path, dpi=100)
    plt.close(figure)


def _draw(panel: Axes, contest: Contest) -> None:
    scale, default = contest.unit.scale, contest.default.results
    best = contest.singles[contest.best]

    def places(results: Iterable[Result]) -> tuple[list[float], list[float]]:
        results = list(results)
        return [r.cost[0] for r in results], [scale * r.quality[0] for r in results]

    costs, qualities = places(default)
    lows, highs = zip(*(interval(scale * result.quality) for result in default), strict=True)
    panel.plot(costs, qualities, ".-", color="black", linewidth=2.2, label="foe-service", zorder=3)
    panel.fill_between(costs, lows, highs, color="black", alpha=0.08, linewidth=0)
    for name, method in contest.baselines.items():
        colour = f"C{BASELINES.index(name)}"
        panel.plot(*places(method.results), ".-", color=colour, linewidth=1, label=name)
    panel.plot(*places(contest.singles.values()), "x", color="grey", label="Single experts")
    panel.plot(*places([best]), "*", color="black", markersize=11, label="Best single expert")
    panel.axhline(scale * best.quality[0], color="grey", linestyle=":", linewidth=1)

    # The budgets of the table and the best expert, and not the long flat way to asking everyone.
    low, high = min(*lows, scale * best.quality[0]), max(*highs, scale * best.quality[0])
    right = 1.25 * max(*contest.entry.budgets, best.cost[0])
    panel.set(title=contest.name, xlabel="mean cost", ylabel=contest.unit.name)
    panel.set(xlim=(0, right), ylim=(low - (high - low) / 20, high + (high - low) / 15))
    panel.grid(alpha=0.25)
