"""What each learnt mechanism earns: cross-validation on `train`, with it and without it.

It measures what five mechanisms earn: cues, key terms, token caps, samples and the paired test. It
reads `train` alone, and never `test`.

Each set is cross-validated in three folds, with the seeds 0 and 1. Each fold is trained with every
mechanism, and again without one. Both bundles then answer the rows that the fold left out. A
mechanism is measured on the sets where training on all of `train` takes it up. The paired test
needs no second training, and is measured on eight sets.

- Any lead: The quality with the mechanism, less that without it. It is in percentage points, or for
  `translation` in its score.
- Any cost or loss: That with the mechanism, as a share of that without it.
- Lead at equal cost: The mean lead over the set's four budgets, at what the bundle without the
  mechanism spends. The budgets are those of the quality tables, and 0.0001, 0.0003, 0.001 and 0.003
  for `bfcl`. "By seed" gives it for each seed.
- Default, Any budget: Under the default policy, and under a `budget` too large to bind.
- Fuser's loss: What fusers are chosen by. It counts wrong confidence as well as wrong answers.
- Runs changed: The training runs in which the test changed the points that a budget can use.

The second look is for the leads that lie near the noise. It fits only the fuser `gate`, without
input features, with six new seeds, and judges it on its own folds. It uses the same rows, so it
rules out a lucky seed but not lucky rows.

Intervals are 95%, from a paired bootstrap over the rows. They leave out most of the variation
between training runs. That variation is large for the default policy's cost: where the curve is
flat, noise decides which point is the default. With this many intervals, one or two may miss zero
by chance.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from unittest.mock import patch

import numpy as np

from benchmarks.quality.catalogue import SETS
from benchmarks.quality.contest.intervals import Bootstrap, Result, interval
from benchmarks.quality.contest.methods import Method
from benchmarks.quality.contest.split import clusters_of, in_every_order
from benchmarks.quality.contest.units import UNITS, Unit, unit_of
from benchmarks.sets import priced, records, table
from foe_service.config.loader import Config, load_config
from foe_service.data.records import Record
from foe_service.training import pipeline, targets
from foe_service.training.truth import choose_truth
from frugal.curve import Curve, Point, aims
from frugal.replay import replay
from fuser.arrays import Floats
from fuser.network import one_thread_each
from fuser.tasks.replies import ReplyReader
from fuser.tasks.signals import CUES

FOLDS, SEEDS = 3, (0, 1)
BUDGETS = {name: entry.budgets for name, entry in SETS.items()}
BUDGETS["bfcl"] = (0.0001, 0.0003, 0.001, 0.003)
PAIRED_TEST_SETS = (
    *("simpleqa", "bfcl", "math500", "gsm8k"),
    *("translation", "winogrande", "routellm-gsm8k", "banking"),
)
# Leads that are near the noise get a second look, with new seeds and only the fuser trained.
SECOND_LOOK = {
    "simpleqa": ("Cues", "A reply's wording", "Key terms"),
    "bfcl": ("A reply's wording",),
}
SECOND_FUSER, SECOND_SEEDS = "gate", range(2, 8)


@contextmanager
def _without_cues(names: tuple[str, ...], config: Config) -> Iterator[Config]:
    """Leave out these, and the wording."""
    kept = {name: read for name, read in CUES.items() if name not in names}
    with patch.dict(CUES, kept, clear=True), patch.object(ReplyReader, "fit", return_value=None):
        yield config


@contextmanager
def _without_key_terms(config: Config) -> Iterator[Config]:
    with patch.object(targets, "telling_key_terms", return_value=None):
        yield config


@contextmanager
def _with_setting(setting: dict, config: Config) -> Iterator[Config]:
    experts = {name: spec.model_copy(update=setting) for name, spec in config.experts.items()}
    yield replace(config, experts=experts)


@dataclass(frozen=True)
class Mechanism:
    """How to train without a mechanism, and the sets on which training takes it up."""

    removed: Callable[[Config], AbstractContextManager[Config]]
    sets: tuple[str, ...]


MECHANISMS = {
    "Cues": Mechanism(partial(_without_cues, tuple(CUES)), ("simpleqa", "bfcl", "math500")),
    "A reply's wording": Mechanism(
        partial(_without_cues, ()), ("simpleqa", "bfcl", "gsm8k", "routellm-gsm8k")
    ),
    "Key terms": Mechanism(_without_key_terms, ("simpleqa",)),
    "Token caps": Mechanism(partial(_with_setting, {"cut_off": False}), ("simpleqa", "bfcl")),
    "Samples": Mechanism(partial(_with_setting, {"samples": 1}), ("math500",)),
}


@dataclass(frozen=True)
class Fold:
    """One training run, and how its operating points fare on the rows that it left out."""

    curve: Curve
    unit: Unit
    clusters: list[str]  # for each row
    outcomes: dict[tuple, Floats]  # by `_key_of` a point

    def at(self, point: Point) -> Floats:
        """Return [2, rows]: each row's quality and cost at this point."""
        return self.outcomes[_key_of(point)]

    def by_default(self) -> Floats:
        return self.at(self.curve.default)

    def asking_everyone(self) -> Floats:
        return self.at(self.curve.everyone)

    def at_budget(self, budget: float) -> Floats:
        cheaper, costlier, share = self.curve.around(budget)
        return (1 - share) * self.at(cheaper) + share * self.at(costlier)

    def without_paired_test(self) -> "Fold":
        points = tuple(replace(point, justified=True) for point in self.curve.points)
        singles = tuple(replace(point, justified=True) for point in self.curve.singles)
        return replace(self, curve=Curve(points, singles))


def _key_of(point: Point) -> tuple:
    return point.cost_weight, point.first_expert, point.left_out


class CrossValidation:
    """The folds of one or more seeds, pooled. All copies of a row are resampled together."""

    def __init__(self, folds: list[Fold]) -> None:
        self.folds = folds
        self.unit = folds[0].unit
        self._bootstrap = Bootstrap([cluster for fold in folds for cluster in fold.clusters])

    def result(self, policy: Callable[[Fold], Floats]) -> Result:
        quality, cost = np.hstack([policy(fold) for fold in self.folds])
        return Result(self._bootstrap.mean(quality), self._bootstrap.mean(cost))

    def at_budget(self, budget: float) -> Result:
        return self.result(partial(Fold.at_budget, budget=budget))

    def lead_over(self, other: "CrossValidation", budgets: tuple[float, ...]) -> Floats:
        """Return the lead in quality at what `other` spends, as a mean over its budgets."""
        corners = sorted({point.cost for fold in self.folds for point in fold.curve.frontier})
        method = Method(corners, [self.at_budget(budget) for budget in corners])
        return np.mean([method.lead_over(other.at_budget(budget)) for budget in budgets], axis=0)


def run(data: Path) -> str:
    mechanisms = [
        _mechanism_line(data / name, mechanism)
        for mechanism, entry in MECHANISMS.items()
        for name in entry.sets
    ]
    leads = ["Lead at equal cost", "By seed", "Lead, asking everyone"]
    paired_test = [_paired_test_line(data / name) for name in PAIRED_TEST_SETS]
    policies = ["Default: lead", "Default: cost", "Any budget: lead", "Any budget: cost"]
    second_look = [
        _second_look_line(data / name, mechanism)
        for name, mechanisms in SECOND_LOOK.items()
        for mechanism in mechanisms
    ]
    return "\n\n".join(
        [
            table(["Mechanism", "Set", *leads, *policies[:2]], mechanisms),
            "A second look, at the fuser alone:",
            table(["Mechanism", "Set", leads[2], "Seeds ahead", "Fuser's loss"], second_look),
            "The paired test:",
            table(["Set", "Runs changed", *policies], paired_test),
        ]
    )


def _mechanism_line(folder: Path, mechanism: str) -> list[str]:
    def both(seeds: tuple[int, ...]) -> tuple[CrossValidation, CrossValidation]:
        return _cross_validate(folder, None, seeds), _cross_validate(folder, mechanism, seeds)

    budgets = BUDGETS[folder.name]
    whole, ablated = both(SEEDS)
    unit = whole.unit
    by_seed = [CrossValidation.lead_over(*both((seed,)), budgets)[0] for seed in SEEDS]
    everyone, _ = _compared(whole, ablated, Fold.asking_everyone)
    return [
        mechanism,
        folder.name,
        _lead(unit, whole.lead_over(ablated, budgets)),
        ", ".join(unit(lead, "+") for lead in by_seed),
        everyone,
        *_compared(whole, ablated, Fold.by_default),
    ]


def _second_look_line(folder: Path, mechanism: str) -> list[str]:
    ids = [row for seed in SECOND_SEEDS for row in fit_fuser(folder, None, seed)[0]]
    quality, loss = np.stack([fit_fuser(folder, None, seed)[1] for seed in SECOND_SEEDS], axis=1)
    ablated = np.stack([fit_fuser(folder, mechanism, seed)[1] for seed in SECOND_SEEDS], axis=1)
    leads = quality - ablated[0]  # [seeds, rows]
    mean = Bootstrap(ids).mean
    return [
        mechanism,
        folder.name,
        _lead(UNITS["accuracy"], mean(leads.ravel())),
        f"{(leads.mean(1) > 0).sum()} of {len(leads)}",
        _share(mean(loss.ravel()) / mean(ablated[1].ravel()), digits=1),
    ]


def _paired_test_line(folder: Path) -> list[str]:
    """The test only marks points of the curve, so taking it away needs no training."""
    tested = _cross_validate(folder, None, SEEDS)
    untested = CrossValidation([fold.without_paired_test() for fold in tested.folds])
    pairs = zip(tested.folds, untested.folds, strict=True)
    changed = sum(one.curve.frontier != other.curve.frontier for one, other in pairs)
    return [
        folder.name,
        f"{changed} of {len(tested.folds)}",
        *_compared(tested, untested, Fold.by_default),
        *_compared(tested, untested, partial(Fold.at_budget, budget=np.inf)),
    ]


def _compared(
    whole: CrossValidation, ablated: CrossValidation, policy: Callable[[Fold], Floats]
) -> tuple[str, str]:
    """Return the lead in quality under this policy, and the cost as a share of the ablated's."""
    ours, theirs = whole.result(policy), ablated.result(policy)
    return _lead(whole.unit, ours.quality - theirs.quality), _share(ours.cost / theirs.cost)


def _share(share: Floats, digits: int = 0) -> str:
    value, low, high = (f"{each:.{digits}%}" for each in (share[0], *interval(share)))
    return f"{value} ({low} to {high})"


def _lead(unit: Unit, lead: Floats) -> str:
    return f"{unit(lead[0], '+')} ({unit.span(lead)})"


def _cross_validate(folder: Path, without: str | None, seeds: tuple[int, ...]) -> CrossValidation:
    folds = [train_fold(folder, without, seed, fold) for seed in seeds for fold in range(FOLDS)]
    return CrossValidation(folds)


@cache
def train_fold(folder: Path, without: str | None, seed: int, fold: int) -> Fold:
    """Train on the other folds of `train`, and replay this one at every operating point."""
    print(f"Training on {folder.name}: {without=}, {seed=}, {fold=}", file=sys.stderr)
    config, rows = load_config(folder / "foe.yaml"), records(folder, "train")
    fold_of = np.random.default_rng(seed).permutation(len(rows)) % FOLDS
    known = [rows[i] for i in np.flatnonzero(fold_of != fold)]
    unseen = [rows[i] for i in np.flatnonzero(fold_of == fold)]
    unseen = in_every_order(unseen, list(config.calls.values()))
    removed = MECHANISMS[without].removed if without else nullcontext
    with removed(config) as changed:
        bundle = pipeline.train(changed, known, fuser=None, planner=None, seed=seed).bundle
    curve = bundle.operating_points.curve
    points = [*curve.points, *curve.singles, curve.default]
    replayed = replay(bundle.folds.pooled, priced(bundle, unseen), aims(points))
    outcomes = {
        _key_of(point): np.stack([quality, cost])
        for point, quality, cost in zip(points, replayed.quality, replayed.cost, strict=True)
    }
    return Fold(curve, unit_of(bundle), clusters_of(unseen, mark=None), outcomes)


@cache
def fit_fuser(folder: Path, without: str | None, seed: int) -> tuple[list[str], Floats]:
    """Return the rows' ids, and [2, rows]: their out-of-fold quality and loss, asking everyone."""
    print(f"Fitting the fuser on {folder.name}: {without=}, {seed=}", file=sys.stderr)
    config = load_config(folder / "foe.yaml")
    config = replace(config, settings=config.settings.model_copy(update={"read_input": False}))
    removed = MECHANISMS[without].removed if without else nullcontext
    with removed(config) as changed, one_thread_each():
        encoded = encode(changed, records(folder, "train"), seed)
        crossfit, _ = pipeline.fit_fuser(encoded, SECOND_FUSER, seed)
    task, examples = crossfit.task, crossfit.examples
    belief = crossfit.belief(np.arange(len(examples)), examples.asked)
    scores = np.stack([task.quality(belief, examples.truth), task.loss(belief, examples.truth)])
    return clusters_of(encoded.rows.labelled, mark=None), scores


def encode(config: Config, rows: Sequence[Record], seed: int) -> pipeline.Encoded:
    """Run the first stage of training on labelled rows."""
    truth = choose_truth(config, rows)
    config = truth.applied_to(config)
    return pipeline.encode(config, truth, pipeline.rows_of(config, truth, rows, seed), seed)
