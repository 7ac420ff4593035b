"""What the planner loses by searching a shortlist of experts and not the whole graph.

The planner searches the subsets of its five most promising experts, and not the whole graph. It
measures what that loses, on pools small enough to search whole. A pool of more than 12 experts is
cut to its first 12. Each set runs at three cost weights, for a low, a middling and a high spend.

- **Path length.** The first 40 test rows are planned step by step. At each state, networkx solves
  the whole graph, of up to 4,096 nodes. The excess is the length of the planner's path less the
  shortest, in units of expected loss.
- **Quality and cost.** Every test row is replayed twice, once with pruning and once searching every
  subset. The difference in quality is paired, with its 95% interval. 0.01 is one point of accuracy;
  for `factuality` the unit is squared error.
"""

from dataclasses import dataclass, fields, replace
from pathlib import Path

import numpy as np

from benchmarks.sets import bundle_of, priced, records, table
from frugal.curve import Aims
from frugal.forecasters.gains import GainModel
from frugal.forecasters.lookahead import Lookahead
from frugal.graph import Graph
from frugal.limits import Limits
from frugal.planner import Planner, decide
from frugal.replay import Outcomes, Priced, replay
from fuser.arrays import Bools, Floats, chunks

SETS = ("simpleqa", "gsm8k", "winogrande", "mmlu-pro", "factuality", "cifar100")
MAX_EXPERTS = 12  # a larger pool is cut to its first so many
PLACES = (0.25, 0.5, 0.75)  # along the curve's points: a low, a middling and a high spend
SOLVED_ROWS = 40
HEADER = ["Set", "Experts", "States", "Shortest path found", "Mean excess", "Largest excess"]


class WholeGraph(GainModel):
    """The same forecast, with nobody pruned."""

    @classmethod
    def like(cls, model: GainModel) -> "WholeGraph":
        return cls(*(getattr(model, part.name) for part in fields(model)))

    def graph(
        self, candidates: Bools, weighted_costs: Floats, ready: Bools | None, size: int = 0
    ) -> Graph:
        return super().graph(
            candidates, weighted_costs, ready, max(int(candidates.sum(1).max()), 1)
        )


@dataclass(frozen=True)
class Unpruned(Lookahead):
    """The same network, searched over every subset."""

    def forecast(self, *given) -> WholeGraph:
        return WholeGraph.like(super().forecast(*given))


def run(data: Path) -> str:
    header = [*HEADER, "Quality, pruned less whole", "Cost, pruned over whole"]
    return table(header, [_compare(data / name) for name in SETS])


def _compare(folder: Path) -> list[str]:
    bundle = bundle_of(folder)
    rows, planner = priced(bundle, records(folder, "test")), bundle.folds.pooled
    asked = rows.examples.asked & (np.arange(len(bundle.names)) < MAX_EXPERTS)
    rows = replace(rows, examples=replace(rows.examples, asked=asked))
    points = bundle.operating_points.curve.points
    weights = np.array([points[int(place * len(points))].cost_weight for place in PLACES])
    excess = np.array(
        [
            e
            for i in range(SOLVED_ROWS)
            for w in weights
            for e in excesses(planner, rows.take([i]), w)
        ]
    )
    whole_planner = replace(planner, forecaster=Unpruned(planner.forecaster.network))
    parts = [
        replay(whole_planner, rows.take(p), Aims.planned(weights))
        for p in chunks(len(rows), 2**MAX_EXPERTS)
    ]
    pruned, whole = replay(planner, rows, Aims.planned(weights)), Outcomes.joined(parts)
    gaps = (pruned.quality - whole.quality).mean(0)
    return [
        folder.name,
        str(asked.any(0).sum()),
        str(len(excess)),
        f"{np.mean(excess < 1e-9):.1%}",
        f"{excess.mean():.5f}",
        f"{excess.max():.4f}",
        f"{gaps.mean():+.4f} ± {1.96 * gaps.std() / np.sqrt(len(gaps)):.4f}",
        f"{(pruned.cost.mean(1) / whole.cost.mean(1)).mean():.3f}",
    ]


def excesses(planner: Planner, row: Priced, cost_weight: float) -> list[float]:
    """At each step of one row: how much longer the chosen path is than networkx's shortest."""
    prices = row.prices[:, :, :1]
    found, asked = [], np.zeros_like(row.examples.asked)
    while (unasked := row.examples.asked & ~asked).any():
        state = planner.look(row.examples.evidence.take(slice(None), asked))
        steps = decide(state, Limits(np.array([cost_weight]), unasked, prices, prices))
        edges = cost_weight * row.price
        graph = WholeGraph.like(state.forecast).graph(unasked, edges, None)
        graph.loss[~state.answerable, 0] = np.inf  # with no output yet, it cannot stop
        shortest, _ = graph.solve_exactly(0, edges[:, graph.members[0]])
        assert steps.lengths.min() >= shortest - 1e-9
        found.append(max(steps.lengths.min() - shortest, 0))
        if not steps.ask.any():
            break
        asked |= steps.ask
    return found
