"""How figures are written."""

from dataclasses import dataclass

from benchmarks.quality.contest.intervals import Result, interval
from foe_service.bundle.bundle import Bundle
from fuser.arrays import Floats


@dataclass(frozen=True)
class Unit:
    """How a set's quality is shown."""

    name: str
    scale: int
    digits: int

    def __call__(self, value: float, sign: str = "") -> str:
        return f"{self.scale * value:{sign}z.{self.digits}f}"

    def with_margin(self, quality: Floats) -> str:
        low, high = interval(quality)
        return f"{self(quality[0])} ± {self((high - low) / 2)}"

    def at_cost(self, result: Result) -> str:
        return f"{self.with_margin(result.quality)} at {result.cost[0]:.3g}"

    def span(self, difference: Floats) -> str:
        low, high = interval(difference)
        return f"{self(low, '+')} to {self(high, '+')}"


UNITS = {
    "accuracy": Unit("accuracy (%)", 100, 1),
    "exact_match": Unit("exact match (%)", 100, 1),
    "Jaccard index": Unit("Jaccard index (%)", 100, 1),
    "RMSE": Unit("Pearson's r", 1, 3),
    "score": Unit("mean score", 1, 2),
}


def unit_of(bundle: Bundle) -> Unit:
    if bundle.training["quality"] == "score" and bundle.task.loss_range == 1:
        return Unit("mean score (%)", 100, 1)
    return UNITS[bundle.training["quality"]]
