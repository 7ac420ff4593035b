"""How well some ways of answering did, with the noise in that, as JSON and as a table.

Comparisons are paired: they take the mean of each row's difference.
"""

from dataclasses import asdict, dataclass, field, replace
from itertools import product
from textwrap import fill
from typing import Any, Self

import numpy as np
from scipy.special import stdtrit

from foe_service.core.errors import InputError
from foe_service.core.text_table import aligned
from frugal.conversations import Turns
from frugal.curve import Point
from fuser.arrays import Array, Bools, Floats

Z = 1.96  # standard errors either side, for 95%
CLEARLY = 3  # standard errors behind the best, at which a candidate could not have won
RESAMPLES, MAX_RESAMPLED = 2000, 2000  # the latter in rows
MIN_TO_COMPARE = 20  # on fewer rows, the margin itself can't be trusted
MIN_TO_ADVISE = 100  # on fewer rows, finding no difference says nothing
WEIGHTED = tuple(
    map(" ".join, product(["weighted", "balanced"], ["accuracy", "agreement", "Jaccard index"]))
)
PERCENTAGES = (
    "accuracy",
    "exact_match",
    "domain",
    "agreement",
    "Jaccard index",
    "field accuracy",
    *WEIGHTED,
)


@dataclass(frozen=True)
class Estimate:
    """A mean with its interval."""

    mean: float
    margin: float  # half the width of the 95% interval

    @classmethod
    def of(cls, values: Array) -> Self:
        """By Student's t."""
        spare = max(len(values) - 1, 1)
        return cls(float(values.mean()), float(stdtrit(spare, 0.975) * values.std() / spare**0.5))

    @classmethod
    def of_quality(cls, values: Array) -> Self:
        """Zeros and ones go by Agresti and Coull, so that a flawless few still have a margin."""
        if not _is_binary(values):
            return cls.of(values)
        rows = len(values) + Z**2
        centre = (values.sum() + Z**2 / 2) / rows
        return cls(float(values.mean()), float(Z * np.sqrt(centre * (1 - centre) / rows)))

    @classmethod
    def of_promise(cls, values: Array, errors: float = Z) -> Self:
        """Reach so many standard errors, on the far side of an interval that is not symmetric.

        A lucky sample lacks the rare bad rows, and so looks less noisy too. Wilson's interval
        allows for that in zeros and ones, and Johnson's correction for skew in other values.
        """
        rows, mean, spread = len(values), float(values.mean()), float(values.std())
        if _is_binary(values):
            shift = errors**2 * abs(mean - 0.5)
            reach = errors * np.sqrt(rows * spread**2 + errors**2 / 4)
            return cls(mean, float((shift + reach) / (rows + errors**2)))
        skew = abs(float(np.mean((values - mean) ** 3))) / spread**3 if spread else 0
        errors += skew * (2 * errors**2 + 1) / (6 * np.sqrt(rows))
        return cls(mean, float(errors * spread / np.sqrt(max(rows - 1, 1))))

    @classmethod
    def of_gain(cls, quality: Array, other: Array) -> Self:
        """Where most rows tie, the few that would differ may not have come up yet.

        So one full win and one full loss are added, as Bonett and Price do for zeros and ones.
        """
        both, gains = np.concatenate([quality, other]), quality - other
        unseen = 1 if _is_binary(both) else np.ptp(both) * np.mean(gains == 0) ** 2
        return cls(float(gains.mean()), cls.of(np.append(gains, [unseen, -unseen])).margin)

    @classmethod
    def of_ratio(cls, values: Array, others: Array) -> Self:
        ratio = float(values.mean() / others.mean())
        return cls(ratio, cls.of((values - ratio * others) / others.mean()).margin)

    def within(self, turns: Turns, values: Array) -> Self:
        """Widen the margin as far as the values of one conversation's turns are alike."""
        return type(self)(self.mean, self.margin * float(turns.widening(values)))

    @property
    def low(self) -> float:
        return self.mean - self.margin

    @property
    def high(self) -> float:
        return self.mean + self.margin


def errors_for_choice(candidates: Floats, unknown: int = 0) -> float:
    """Return how many standard errors an interval needs for the best of these, [candidates, rows].

    The winner owes part of its lead to luck. So the interval must hold for all at once that might
    have won: those that are not clearly behind it, and any `unknown` ones that have left no rows.
    This is Zrnic and Fithian's locally simultaneous inference, by a multiplier bootstrap.
    """
    known = candidates[:, :MAX_RESAMPLED]
    known = known[~np.isnan(known).all(1)]
    means = np.nanmean(known, axis=1, keepdims=True)
    noise = np.nan_to_num(known - means)
    best, root = means.argmax(), np.sqrt(noise.shape[1])
    is_close = (means[best] - means)[:, 0] <= CLEARLY * (noise - noise[best]).std(1) / root
    is_flat = noise.std(1) == 0  # as a flawless few are
    unknown += bool((is_close & is_flat).any())
    noise, rng = noise[is_close & ~is_flat], np.random.default_rng(0)
    if len(noise) + unknown < 2:
        return Z
    luck = noise / noise.std(1, keepdims=True) @ rng.standard_normal((noise.shape[1], RESAMPLES))
    luck = np.vstack([luck / root, rng.standard_normal((unknown, RESAMPLES))])
    return max(float(np.quantile(luck.max(0), 0.975)), Z)


def _is_binary(values: Array) -> bool:
    return bool(np.isin(values, (0, 1)).all())


@dataclass(frozen=True)
class Score:
    """The mean quality, cost and calls of one way of answering."""

    quality: float  # for `regress`, minus the mean squared error
    error: float  # the standard error of `quality`
    cost: float
    calls: float
    measures: dict[str, float | None] = field(default_factory=dict)  # for `regress`
    answered: float | None = None  # under `min_accuracy`: the share of rows that `quality` covers

    @classmethod
    def of_rows(cls, quality: Floats, cost: Floats, calls: Any, turns: Turns) -> Self:
        error = Estimate.of_quality(quality).within(turns, quality).margin / Z
        return cls(float(quality.mean()), float(error), float(cost.mean()), float(np.mean(calls)))

    @classmethod
    def of_point(cls, point: Point) -> Self:
        return cls(point.quality, point.error, point.cost, point.calls)

    def widened(self, factor: float) -> Self:
        return replace(self, error=self.error * factor)

    def to_json(self) -> dict[str, Any]:
        fields = asdict(self)
        measures, answered = fields.pop("measures"), fields.pop("answered")
        return fields | measures | ({} if answered is None else {"answered": answered})


@dataclass(frozen=True)
class ClassScore:
    """How one label fared. A share is None where there is nothing to take it of."""

    rows: int  # that truly have it
    weight: float
    recall: float | None
    precision: float | None

    @classmethod
    def of(cls, is_true: Bools, is_said: Bools, weight: float) -> Self:
        recall = float(is_said[is_true].mean()) if is_true.any() else None
        precision = float(is_true[is_said].mean()) if is_said.any() else None
        return cls(int(is_true.sum()), weight, recall, precision)

    def cells(self) -> list[str]:
        shares = (
            "" if share is None else f"{share:.1%}" for share in (self.recall, self.precision)
        )
        return [str(self.rows), f"{self.weight:.3g}", *shares]


def regression_measures(values: Floats, truth: Floats) -> dict[str, float | None]:
    from scipy.stats import pearsonr, spearmanr

    varies = np.ptp(values) > 1e-9 * np.ptp(truth) > 0
    return {
        "rmse": float(np.sqrt(np.mean((values - truth) ** 2))),
        "pearson": float(pearsonr(values, truth)[0]) if varies else None,
        "spearman": float(spearmanr(values, truth)[0]) if varies else None,
    }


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
    reference: str | None = None
    notes: list[str] = field(default_factory=list)  # on what the figures cover
    currency: str | None = None
    classes: dict[str, ClassScore] = field(default_factory=dict)  # under the policy

    @property
    def baseline(self) -> str:
        """The expert to compare with: the reference, or else the best."""
        return str(self.reference if self.reference in self.experts else self.best_expert)

    @property
    def baseline_score(self) -> Score:
        return self.experts[self.baseline]

    @property
    def baseline_title(self) -> str:
        return "reference" if self.baseline == self.reference else "best single expert"

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {
            "experts": {name: score.to_json() for name, score in self.experts.items()},
            "classes": {label: asdict(score) for label, score in self.classes.items()},
            "curve": [score.to_json() for score in self.curve],
            **{key: getattr(self, key).to_json() for key in ("vote", "all", "policy")},
        }

    def shortfall(self, least: float) -> str | None:
        """In words, if the policy's quality is below this. For numbers, Pearson's r counts."""
        name, quality = self.metric, self.policy.quality
        if self.policy.measures:
            name, quality = "Pearson's r", self.policy.measures["pearson"] or 0.0
        if least > 1 and (self.policy.measures or self.metric in PERCENTAGES):
            raise InputError(f"--fail-below: {name} is at most 1, so give a share such as 0.95")
        return f"The {name} is {quality:.6g}, which is below {least:g}" if quality < least else None

    def table(self, lines: dict[str, Score] | None = None) -> str:
        """Of the policy beside its baselines, or of other scores in the same measure."""
        shows_classes = self.metric in WEIGHTED and not lines
        singles = {self.best_expert: "best single expert", self.baseline: self.baseline_title}
        lines = lines or {
            **{f"{title} ({name})": self.experts[name] for name, title in singles.items()},
            "vote": self.vote,
            "everyone fused": self.all,
            self.policy_name: self.policy,
        }
        heads = [self.metric, "Pearson", "Spearman"] if self.all.measures else [self.metric, "95%"]
        rows = [["", *heads, f"cost in {self.currency}" if self.currency else "cost", "calls"]]
        rows += [
            [name, *self._cells(s), f"{s.cost:.4g}", f"{s.calls:.2f}"] for name, s in lines.items()
        ]
        if any(score.answered is not None for score in lines.values()):
            shares = ("" if s.answered is None else f"{s.answered:.1%}" for s in lines.values())
            rows = [[*row, cell] for row, cell in zip(rows, ["answered", *shares], strict=True)]
        classes = [[self.policy_name, "rows", "weight", "recall", "precision"]]
        classes += [[label, *score.cells()] for label, score in self.classes.items()]
        tables = [rows, classes] if shows_classes else [rows]
        return "\n\n".join([*map(aligned, tables), *(fill(note, 100) for note in self.notes)])

    def _cells(self, score: Score) -> list[str]:
        if score.answered == 0:
            return ["", ""]
        if score.measures:
            values = (score.measures[key] for key in ("rmse", "pearson", "spearman"))
            return ["" if value is None else f"{value:#.3g}" for value in values]
        form = ".1%" if self.metric in PERCENTAGES else ".3f"
        return [f"{score.quality:{form}}", f"± {Z * score.error:{form}}"]
