"""What `foe train` takes with default settings, and the planner's time beside the published one's.

Training includes the report. Numba's compiled loops should be cached already.
"""

from pathlib import Path

from benchmarks.performance.speed import time_requests
from benchmarks.quality.catalogue import SETS
from benchmarks.sets import PUBLISHED, records, table, train


def run(data: Path) -> str:
    trained = {name: train(data / name) for name in SETS}
    each = [[name, f"{own.seconds:.0f}", f"{own.peak_gb:.2f}"] for name, own in trained.items()]
    cifar = data / "cifar100"
    rows = records(cifar, "test")
    ours, calls = time_requests(train(cifar).bundle, rows[:1000], budget=3)
    theirs, their_calls = time_requests(train(cifar, *PUBLISHED).bundle, rows[:60], budget=3)
    planning = [
        ["Default", f"{calls:.1f}", f"{ours:.2f}", "1"],
        ["Published `knn` planner", f"{their_calls:.1f}", f"{theirs:.1f}", f"{theirs / ours:.0f}"],
    ]
    return "\n\n".join(
        [
            table(["Set", "Training s", "Peak GB"], each),
            "The planners side by side, on `cifar100` at `budget` 3:",
            table(["Planner", "Calls", "Mean ms", "Ratio"], planning),
        ]
    )
