"""How well some ways of answering did, as JSON and as a table."""

from dataclasses import asdict, dataclass, field
from typing import Any, Self

import numpy as np

from frugal.curve import Point
from fuser.arrays import Floats

PERCENTAGES = ("accuracy", "exact_match", "domain")


@dataclass(frozen=True)
class Score:
    """The mean quality, cost and calls of one way of answering."""

    quality: float  # for `regress`, minus the mean squared error
    error: float  # the standard error of `quality`
    cost: float
    calls: float
    measures: dict[str, float | None] = field(default_factory=dict)  # for `regress`

    @classmethod
    def of_rows(cls, quality: Floats, cost: Floats, calls: Any) -> Self:
        error = quality.std() / np.sqrt(len(quality))
        return cls(float(quality.mean()), float(error), float(cost.mean()), float(np.mean(calls)))

    @classmethod
    def of_point(cls, point: Point) -> Self:
        return cls(point.quality, point.error, point.cost, point.calls)

    def to_json(self) -> dict[str, Any]:
        fields = asdict(self)
        measures = fields.pop("measures")
        return fields | measures


def regression_measures(values: Floats, truth: Floats) -> dict[str, float | None]:
    from scipy.stats import pearsonr, spearmanr

    varies = np.ptp(values) > 1e-9 * np.ptp(truth) > 0
    return {
        "rmse": float(np.sqrt(np.mean((values - truth) ** 2))),
        "pearson": float(pearsonr(values, truth)[0]) if varies else None,
        "spearman": float(spearmanr(values, truth)[0]) if varies else None,
    }


def aligned(rows: list[list[str]]) -> str:
    """A table with its first column to the left, and the others to the right."""
    first, *rest = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = ("  ".join([row[0].ljust(first), *map(str.rjust, row[1:], rest)]) for row in rows)
    return "\n".join(line.rstrip() for line in lines)


@dataclass(frozen=True)
class Evaluation:
    """A policy's score, beside its baselines and the curve."""

    rows: int
    metric: str
    experts: dict[str, Score]  # each alone, on the rows where it was asked
    best_expert: str  # the one that training favours
    vote: Score
    all: Score
    policy: Score
    policy_name: str
    curve: list[Score]

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {
            "experts": {name: score.to_json() for name, score in self.experts.items()},
            "curve": [score.to_json() for score in self.curve],
            **{key: getattr(self, key).to_json() for key in ("vote", "all", "policy")},
        }

    def table(self) -> str:
        lines = {
            f"best single expert ({self.best_expert})": self.experts[self.best_expert],
            "vote": self.vote,
            "everyone fused": self.all,
            self.policy_name: self.policy,
        }
        heads = ["RMSE", "Pearson", "Spearman"] if self.all.measures else [self.metric, "95%"]
        rows = [["", *heads, "cost", "calls"]]
        rows += [
            [name, *self._cells(s), f"{s.cost:.4g}", f"{s.calls:.2f}"] for name, s in lines.items()
        ]
        return aligned(rows)

    def _cells(self, score: Score) -> list[str]:
        if score.measures:
            values = (score.measures[key] for key in ("rmse", "pearson", "spearman"))
            return ["" if value is None else f"{value:#.3g}" for value in values]
        form = ".1%" if self.metric in PERCENTAGES else ".3f"
        return [f"{score.quality:{form}}", f"± {1.96 * score.error:{form}}"]
