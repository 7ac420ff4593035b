"""The recorded sets: the budgets that each is measured at, and what the default should reach."""

from dataclasses import dataclass

ALL = None  # in place of a budget: ask everyone
Targets = dict[float | None, float]  # the least quality at each budget, in the tables' unit


@dataclass(frozen=True)
class Entry:
    """What the benchmarks need to know of a set, beyond its files."""

    budgets: tuple[float, ...]
    floors: Targets
    goals: Targets
    # Rows whose ids are the same up to this character are not independent of each other.
    cluster_mark: str | None = None


OVERSPEND = 0.05  # the share by which the mean cost may pass a target's budget

CLASSIFICATION = {
    "cifar100": Entry((2, 3, 4, 4.5), {3: 94.5, 4.5: 97.2, ALL: 98.3}, {4: 98.0}),
    "faces": Entry((2.5, 5, 10, 15), {5: 74.0, 10: 79.0, ALL: 80.3}, {7.5: 79.5}),
    "reviews": Entry((0.4, 0.75, 1.25, 1.75), {0.75: 93.2, 1.75: 95.8, ALL: 96.2}, {1.25: 95.7}),
    "speech": Entry((5, 10, 20, 25), {10: 95.0, 25: 97.1, ALL: 97.5}, {20: 97.4}),
}
LANGUAGE = {
    "mmlu-pro": Entry((35, 50, 70, 150), {35: 54.5, 70: 62.6, ALL: 63.6}, {50: 63.0, ALL: 66.0}),
    "gsm8k": Entry((15, 30, 60, 120), {30: 94.0, 60: 95.5, ALL: 96.4}, {25: 95.5}),
    "simpleqa": Entry(
        (0.005, 0.01, 0.02, 0.05), {0.01: 67.8, 0.02: 69.8}, {0.015: 71.0, ALL: 74.0}
    ),
    "winogrande": Entry((1, 2, 4, 5), {2: 78.3, 4: 81.2}, {5: 83.4}),
    "math500": Entry((2, 3, 4.5, 8), {4.5: 94.0}, {3: 95.0}, cluster_mark="-"),
    "factuality": Entry((20, 40, 65, 130), {65: 0.79, ALL: 0.81}, {40: 0.80}, cluster_mark=":"),
    "translation": Entry((1, 3, 6), {ALL: -1.10}, {ALL: -0.85}),
}
MULTILABEL = {"pascal": Entry((6, 10, 16, 21), {6: 76.0, 16: 81.0, ALL: 81.8}, {10: 81.0})}
SETS = CLASSIFICATION | MULTILABEL | LANGUAGE


@dataclass(frozen=True)
class Unlabelled:
    """The accuracy that the default must reach when it has a reference and no labels."""

    reference: str
    budget: float
    floor: float  # in percent


UNLABELLED = {
    "reviews": Unlabelled("google", 1.75, 95.2),
    "gsm8k": Unlabelled("mistral-large-2", 30, 94.5),
}
FEW_LABELS = {"cifar100": (4, 92.0), "faces": (10, 74.0)}  # a budget, and the floor there
MIN_ACCURACY = {"faces": (0.9, 0.72), "speech": (0.99, 0.85)}  # and the floor on the share answered
