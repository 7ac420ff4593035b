"""One set's table of quality at each budget.

A cell such as "88.5 ± 1.1 at 1.96" is the default's quality, half its interval, and its mean cost.
One such as "84.7 at 2.02 (+2.2 to +4.5)" is a baseline's quality and cost, and the interval of the
default's lead at that same cost. An empty cell is a budget that the method cannot meet. The last
note tests dozens of points at 95%, so expect an occasional win by chance.

To meet a budget, a method mixes the two of its points whose costs on `train` lie on either side.
The tables give the expectation of that mix, while `foe eval` draws a point for each row.
"""

from benchmarks.quality.contest.intervals import Result, interval
from benchmarks.quality.contest.methods import ROUNDING, Method
from benchmarks.quality.contest.run import ROUTER, Contest
from benchmarks.quality.contest.units import Unit
from benchmarks.sets import table


def beside(default: Method, rival: Result | None, unit: Unit) -> str:
    """A rival's quality and cost, and the default's lead at that cost."""
    if rival is None:
        return ""
    lead = unit.span(default.lead_over(rival))
    return f"{unit(rival.quality[0])} at {rival.cost[0]:.3g} ({lead})"


def report(contest: Contest) -> str:
    default, budgets, unit = contest.default, contest.entry.budgets, contest.unit
    own = [*map(default.at_budget, budgets), contest.everyone]
    best = contest.singles[contest.best]
    rows = [
        ["**Default**", *(f"**{unit.at_cost(r)}**" if r else "" for r in own)],
        [
            "Its lead over the best single",
            *(unit.span(r.quality - best.quality) if r else "" for r in own),
        ],
    ]
    for name, method in contest.baselines.items():
        rows.append([name, *(beside(default, method.at_budget(b), unit) for b in budgets), ""])
    lead = unit.span(contest.everyone.quality - contest.vote.quality)
    rows.append(["Vote", *[""] * len(budgets), f"{unit(contest.vote.quality[0])} ({lead})"])
    grouped = f", in {contest.clusters:,} clusters" if contest.clusters < contest.rows else ""
    return "\n\n".join(
        [
            f"### {contest.name}",
            f"The best single expert is {contest.best}: {unit.at_cost(best)}. There are "
            f"{contest.rows:,} test rows{grouped}. Training chose the fuser `{contest.fuser}`.",
            table(["", *(f"Budget {budget:g}" for budget in budgets), "Everyone"], rows),
            "\n".join(f"- {note}" for note in _notes(contest)),
        ]
    )


def _notes(contest: Contest) -> list[str]:
    def listed(results: dict[str, Result]) -> str:
        unit = contest.unit
        return ", ".join(f"{n} {unit(r.quality[0])} at {r.cost[0]:.3g}" for n, r in results.items())

    notes = [f"Alone: {listed(contest.singles)}."]
    if contest.majorities:
        notes.append(f"Majorities: {listed(contest.majorities)}.")
    if contest.signals:
        notes.append(f"The confidence cascade reads {' or '.join(contest.signals)}.")
    else:
        notes.append(
            "The set has no confidence signal, so that cascade moves on only from a missing answer."
        )
    if ROUTER not in contest.baselines:
        notes.append("The set has no inputs, so a router can do no better than random mixing.")

    points = [(name, r) for name, method in contest.baselines.items() for r in method.results]
    points += contest.singles.items()
    wins = dict.fromkeys(
        f"{name} at {result.cost[0]:.3g}"
        for name, result in points
        if interval(contest.default.lead_over(result))[1] < -ROUNDING
    )
    notes.append(
        f"Of the baselines' {len(points)} operating points, these beat the default at equal cost "
        f"beyond noise: {'; '.join(wins) or 'none'}."
    )
    return notes
