"""The default beside the FoE paper's planner and fuser, and a linear stacker.

These tables set the default beside the FoE paper's own methods. The brackets give the default's
lead at equal cost. It trains a second bundle for each set.

- The `knn` planner is `--fuser neighbours --planner knn`, with the paper's neighbour counts. Its
  cost weight is calibrated as the default's is. It always starts with the best single expert, and
  the budgets that it cannot meet are left out.
- The paper's MLP and a linear stacker read every expert's output. The stacker is logistic
  regression for labels, and ridge regression otherwise. Their penalties are chosen on a quarter of
  `train`.
"""

from pathlib import Path

from benchmarks.quality.catalogue import CLASSIFICATION, SETS
from benchmarks.quality.contest.baselines.stackers import linear_stacker, published_mlp
from benchmarks.quality.contest.methods import replayed
from benchmarks.quality.contest.run import read_splits
from benchmarks.quality.contest.units import unit_of
from benchmarks.sets import PUBLISHED, bundle_of, table, train

NAMES = (*CLASSIFICATION, "mmlu-pro", "gsm8k", "factuality", "translation")


def run(data: Path) -> str:
    lines = [_lines(data / name) for name in NAMES]
    planners = [line for own, _ in lines for line in own]
    return "\n\n".join(
        [
            table(["Set", "Budget", "Default", "Published `knn` planner"], planners),
            table(
                ["Set", "Default, asking everyone", "Linear stacker", "Published MLP"],
                [fusers for _, fusers in lines],
            ),
        ]
    )


def _lines(folder: Path) -> tuple[list[list[str]], list[str]]:
    bundle, published = bundle_of(folder), train(folder, *PUBLISHED).bundle
    (known, test), unit = read_splits(bundle, folder), unit_of(bundle)
    default, everyone = replayed(bundle, test)
    theirs, _ = replayed(published, read_splits(published, folder)[1])
    planners = [
        [
            folder.name,
            f"{budget:g}",
            unit.at_cost(default.at_budget(budget)),
            f"{unit(rival.quality[0])} ({unit.span(default.lead_over(rival))})",
        ]
        for budget in SETS[folder.name].budgets
        if (rival := theirs.at_budget(budget))
    ]
    stackers = (stacker(bundle, known, test) for stacker in (linear_stacker, published_mlp))
    cells = (f"{unit(r.quality[0])} ({unit.span(everyone.quality - r.quality)})" for r in stackers)
    return planners, [folder.name, unit.at_cost(everyone), *cells]
