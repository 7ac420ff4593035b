"""The plots, as SVG that takes its colours and its font from the page.

No name or label comes here: experts are numbered, and the page has the key. So no user's text can
be read as mathtext, lack a glyph or cover its neighbours.
"""

import io
import re
from collections.abc import Callable, Sequence

import numpy as np
from markupsafe import Markup
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from foe_service.evaluation.report.breakdowns import Coverage, Learning, Reliability
from foe_service.evaluation.report.findings import Findings
from foe_service.evaluation.report.units import Unit, number
from foe_service.evaluation.scores import Estimate, Score, Z

# Stand-ins, each replaced by the page's CSS variable of that name.
COLOURS = {
    name: f"#01020{place}"
    for place, name in enumerate(["ink", "soft", "rule", "paper", "blue", "orange"])
}
INK, SOFT, RULE, PAPER, BLUE, ORANGE = COLOURS.values()
STYLE = {
    "svg.fonttype": "none",
    "font.size": 10,
    "text.color": SOFT,
    "axes.labelcolor": SOFT,
    "axes.edgecolor": RULE,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": RULE,
    "lines.markeredgecolor": PAPER,
    **{f"axes.spines.{side}": False for side in ("top", "right", "left")},
    **{f"{axis}tick.color": SOFT for axis in "xy"},
    **{f"{axis}tick.major.size": 0 for axis in "xy"},
}
WIDE, NARROW, SMALL = (8.6, 4.4), (3.7, 4.0), (3.7, 2.8)  # inches
# Where an expert's number may go, in points from its dot. It takes the first place that is free.
BESIDE = [(12, 0), (-12, 0)]
ON_A_LINE = [(22, -12), (-22, 12), (-22, -12), (22, 12)]
MAX_ON_A_LINE = 6  # more lines than the best few's would tangle


def svg(draw: Callable[[Axes], None], size: tuple[float, float]) -> Markup:
    width, height = size
    # The salt makes ids repeatable. An id is a hash of what it names, so plots may share one.
    with style.context(["default", STYLE | {"svg.hashsalt": "foe"}]):
        figure = Figure(size, dpi=72)
        left, bottom = 0.55 / width, 0.48 / height
        draw(figure.add_axes((left, bottom, 1 - left - 0.1 / width, 1 - bottom - 0.08 / height)))
        # Long labels reach beyond the figure, where a printer would clip them.
        left, right = (72 * edge for edge in figure.get_tightbbox().intervalx)
        left, right = min(left - 4, 0), max(right + 4, 72 * width)
        figure.savefig(file := io.StringIO(), format="svg", transparent=True)
    text = file.getvalue().partition("</metadata>")[2]
    text = re.sub(r'<style.*?</style>| id="[\w.]+_\d+"', "", text)
    for name, colour in COLOURS.items():
        text = text.replace(colour, f"var(--{name})")
    box = f"{left:.0f} 0 {right - left:.0f} {72 * height:g}"
    return Markup(f'<svg aria-hidden="true" viewBox="{box}">{text}')


def curve(findings: Findings, unit: Unit, axes: Axes) -> None:
    """Costs are placed by their square root: prices differ a thousandfold, and may be zero."""
    evaluation = findings.evaluation

    def at(score: Score) -> tuple[float, float]:
        return max(score.cost, 0) ** 0.5, unit.value(score.quality)

    points = sorted(evaluation.curve, key=lambda point: point.cost)
    # A budget mixes two points, which is straight in cost and so bent on this scale.
    costs, *columns = np.array([(max(p.cost, 0), p.quality, Z * p.error) for p in points]).T
    roots = np.union1d(costs**0.5, np.linspace(costs[0] ** 0.5, costs[-1] ** 0.5, 40))
    band = map(Estimate, *(np.interp(roots**2, costs, column) for column in columns))
    _line(axes, roots.tolist(), list(band), unit)
    if findings.oracle:
        axes.axhline(unit.value(findings.oracle.mean), color=SOFT, linestyle=":")
    best = evaluation.baseline_score
    axes.axhline(unit.value(best.quality), color=ORANGE, linestyle="--", linewidth=1)
    experts = [at(evaluation.experts[name]) for name in findings.asked]
    axes.plot(*zip(*experts, strict=True), "o", color=SOFT, markersize=7)
    axes.plot(*at(evaluation.vote), "D", color=INK, markersize=8)
    axes.plot(*at(evaluation.all), "s", color=BLUE, markersize=7.5)
    axes.plot(*at(best), "o", color=ORANGE, markersize=12)
    axes.plot(*at(evaluation.policy), "*", color=BLUE, markersize=17)

    others = [at(score) for score in (evaluation.vote, evaluation.all, evaluation.policy)]
    reach = max(root for root, _ in [*experts, *others, at(points[-1])]) or 1
    axes.set_xlim(-0.05 * reach, 1.05 * reach)
    label_width = 14 + 7 * len(number(reach**2 / 10, 1))
    ticks = _round_costs(reach, gap=max(label_width, 34) / axes.bbox.width)
    axes.set_xticks(np.sqrt(ticks), map(number, ticks))
    axes.set_xlabel("Mean cost of a request (square-root scale)")
    _quality_axis(axes, unit)
    _number(axes, experts, others)


def calibration(reliability: Reliability, unit: Unit, intervals: bool, axes: Axes) -> None:
    bins = reliability.bins
    places = [b.place if intervals else unit.value(b.place) for b in bins]
    _line(axes, places, [b.actual for b in bins], unit, marker="o")
    if intervals:
        axes.axhline(unit.value(reliability.claimed), color=SOFT, linestyle="--", linewidth=1)
    else:
        axes.axline((places[0], places[0]), slope=1, color=SOFT, linestyle="--", linewidth=1)
    axes.set_xlabel("Half the interval's width" if intervals else "Expected, from the confidence")
    axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(lambda x, _: number(x, 4) + ("" if intervals else unit.suffix))
    _quality_axis(axes, unit)


def abstention(coverages: Sequence[Coverage], unit: Unit, axes: Axes) -> None:
    _line(axes, [c.share for c in coverages], [c.quality for c in coverages], unit, marker="o")
    axes.xaxis.set_major_formatter(lambda share, _: f"{share:.0%}")
    axes.set_xlabel("Share of requests answered")
    _quality_axis(axes, unit)


def learning(found: Learning, unit: Unit, axes: Axes) -> None:
    doublings = np.log2(list(found.quality)).tolist()
    _line(axes, doublings, list(found.quality.values()), unit, marker="o")
    axes.set_xticks(doublings, [f"{rows:,}" for rows in found.quality])
    axes.set_xlabel("Rows fitted on")
    axes.margins(y=0.3)
    _quality_axis(axes, unit)


def _line(
    axes: Axes, places: Sequence[float], band: Sequence[Estimate], unit: Unit, marker: str = ""
) -> None:
    low, mean, high = np.array([list(map(unit.value, (e.low, e.mean, e.high))) for e in band]).T
    if unit.suffix:
        low, high = low.clip(0, 100), high.clip(0, 100)
    axes.fill_between(places, low, high, color=BLUE, alpha=0.16, linewidth=0)
    axes.plot(places, mean, color=BLUE, linewidth=2, marker=marker, markersize=7)


def _quality_axis(axes: Axes, unit: Unit) -> None:
    ticks, (low, high) = MaxNLocator(7, steps=[1, 2, 5, 10]), axes.get_ylim()
    least, most = (0, 100) if unit.suffix else (0, np.inf) if unit.is_error else (-np.inf, np.inf)
    places = np.round(ticks.tick_values(low, high), 12)
    axes.set_yticks(places[(places >= max(low, least)) & (places <= min(high, most))])
    axes.yaxis.set_major_formatter(lambda y, _: number(y, 4) + unit.suffix)


def _round_costs(reach: float, gap: float) -> list[float]:
    """Zero, and round costs whose roots are at least `gap` of the axis apart."""
    top, costs = int(np.floor(np.log10(reach**2))), list[float]()
    for cost in (lead * 10.0**power for power in range(top, top - 4, -1) for lead in (5, 2, 1)):
        room = costs[-1] ** 0.5 - gap * reach if costs else reach * 1.001
        if gap * reach <= cost**0.5 <= room:
            costs.append(cost)
    return [*costs, 0]


def _number(
    axes: Axes, experts: Sequence[tuple[float, float]], others: Sequence[tuple[float, float]]
) -> None:
    """Number the dots, best first. One in a crowd may find no room, and is still in the table."""
    axes.autoscale_view()
    taken = axes.transData.transform([*experts, *others])
    for rank, (expert, dot) in enumerate(zip(experts, taken, strict=False), 1):
        for place in BESIDE + ON_A_LINE * (rank <= MAX_ON_A_LINE):
            spot = dot + place
            if axes.bbox.contains(*spot) and not (abs(taken - spot) < (10.5, 9)).all(1).any():
                tie = {"arrowstyle": "-", "color": SOFT, "linewidth": 0.6, "shrinkA": 0}
                axes.annotate(
                    str(rank),
                    expert,
                    place,
                    textcoords="offset points",
                    ha="center",
                    va="center_baseline",
                    fontsize=8.5,
                    color=INK,
                    arrowprops=tie if place in ON_A_LINE else None,
                )
                taken = np.vstack([taken, spot - (2, 0), spot + np.array([2, 0])])
                break
