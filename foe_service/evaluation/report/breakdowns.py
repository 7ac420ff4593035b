"""Quality broken down by group of rows, by confidence, by coverage and by training size."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from foe_service.evaluation.report.units import number
from foe_service.evaluation.runs import EvaluationRun
from foe_service.evaluation.scores import MIN_TO_ADVISE, MIN_TO_COMPARE, Estimate
from frugal.curve import DEFAULT_SLACK
from frugal.min_accuracy import is_right_or_wrong
from fuser.arrays import Floats, chunks, in_parallel
from fuser.evidence import Evidence
from fuser.fuser import CrossFit, Fuser
from fuser.network import one_thread_each
from fuser.scorers.neural import Agreement
from fuser.scorers.simple import Single, Vote
from fuser.tasks.base import Task
from fuser.tasks.classification import ClassificationTask
from fuser.tasks.generation import GenerationTask
from fuser.tasks.multilabel import MultilabelTask
from fuser.tasks.parts import PartsTask
from fuser.tasks.regression import RegressionTask

MAX_GROUPS, MAX_EXPERTS, MIN_ROWS = 20, 12, 5
AGREEMENT = ("Agree least", "In between", "Agree most")

Grouping = Literal["domain", "class", "target", "agreement"]

MAX_BINS, ROWS_PER_BIN = 8, 50

COVERAGE_SHARES = np.arange(10, 1, -1) / 10

TRAINING_SHARES = (1 / 4, 1 / 2, 1)
ENOUGH_JUDGED, MAX_JUDGED_PER_FOLD = 1000, 4000


@dataclass(frozen=True)
class Group:
    """The quality of each expert on one group of rows."""

    name: str
    rows: int
    policy: float
    experts: dict[str, float]  # of those who were asked about it
    leader: str
    stands_out: bool  # the leader beats the best single expert here by more than noise


@dataclass(frozen=True)
class Skills:
    """The table of groups against experts."""

    by: Grouping
    groups: list[Group]
    groups_left_out: int
    experts: list[str]  # those to show: whoever leads a group, and then the best


def skills(run: EvaluationRun, alone: Floats, ranked: Sequence[str]) -> Skills | None:
    """Measure each expert's quality on each group of rows."""
    by, names, order = _grouping(run)
    firsts = [sample.sample == 1 for sample in run.bundle.calls]
    counts = Counter(np.array(names, object)[run.rows.examples.asked[:, firsts].any(1)])
    shown = [name for name, rows in counts.most_common(MAX_GROUPS) if rows >= MIN_ROWS]
    if len(shown) < 2:
        return None
    groups = [_group(run, alone, name, names) for name in order if name in shown]
    leads = Counter(group.leader for group in groups)
    chosen = sorted(ranked, key=lambda name: (name != ranked[0], -leads[name]))[:MAX_EXPERTS]
    return Skills(by, groups, len(counts) - len(shown), [n for n in ranked if n in chosen])


def _grouping(run: EvaluationRun) -> tuple[Grouping, list[str], Sequence[str]]:
    """Return what rows are grouped by, each row's group, and the groups in order."""
    task, truth = run.bundle.task, run.rows.examples.truth
    domains = [domain or "(none)" for domain in run.domains]
    if sum(rows >= MIN_ROWS for rows in Counter(domains).values()) > 1:
        return "domain", domains, sorted(set(domains))
    if isinstance(task, ClassificationTask) and task.answers_recur:
        return "class", [task.labels[label] for label in truth], task.labels
    if isinstance(task, RegressionTask):
        quarter = np.quantile(truth, [0.25, 0.5, 0.75]).searchsorted(truth)
        spans = {q: _span(truth[quarter == q]) for q in np.unique(quarter)}
        return "target", [spans[q] for q in quarter], list(dict.fromkeys(spans.values()))
    evidence = run.rows.examples.evidence
    parts = map(evidence.take, chunks(len(evidence), evidence.numbers_per_row))
    backing = np.concatenate([_backing(task, part) for part in parts])
    low, high = np.quantile(backing, [1 / 3, 2 / 3])
    thirds = (backing > low).astype(int) + (backing >= high)
    # Where most rows tie at one end, both quantiles are there.
    thirds[backing == backing.min()], thirds[backing == backing.max()] = 0, 2
    return "agreement", [AGREEMENT[third] for third in thirds], AGREEMENT


def _backing(task: Task, evidence: Evidence) -> Floats:
    """Measure how far the experts agree on each row."""
    if not isinstance(task, PartsTask):
        return evidence.support.sum(1).max(1) / evidence.count[:, 0]
    both = evidence.seen[:, :, None] & evidence.seen[:, None]
    return (task.likeness(evidence) * both).sum((1, 2)) / evidence.count[:, 0] ** 2


def _span(values: Floats) -> str:
    return " to ".join(dict.fromkeys(number(end, 4) for end in (values.min(), values.max())))


def _group(run: EvaluationRun, alone: Floats, name: str, names: Sequence[str]) -> Group:
    rows = np.array([own == name for own in names])
    columns = {n: alone[rows, run.bundle.columns.index(n)] for n in run.evaluation.experts}
    experts = {n: float(np.nanmean(own)) for n, own in columns.items() if not np.isnan(own).all()}
    best = run.evaluation.best_expert
    leader = max(experts, key=lambda expert: (experts[expert], expert == best))
    gaps = columns[leader] - columns[best]
    gaps = gaps[~np.isnan(gaps)]
    stands_out = len(gaps) >= MIN_TO_COMPARE and Estimate.of(gaps).low > 0
    policy = float(run.answers.quality[rows].mean())
    return Group(name, int(rows.sum()), policy, experts, leader, stands_out)


@dataclass(frozen=True)
class Bin:
    """Predictions that claimed about the same."""

    place: float  # the mean claim; for `regress`, the mean half-width of the intervals
    actual: Estimate


@dataclass(frozen=True)
class Reliability:
    """Claimed against actual quality, in all and by bin."""

    claimed: float
    actual: Estimate
    miss: float  # the mean distance of a bin from its claim
    bins: list[Bin]


def reliability(run: EvaluationRun) -> Reliability | None:
    """Compare the confidence that predictions claimed with what came true."""
    task, answers = run.bundle.task, run.answers
    if not answers.answered.any():
        return None
    belief, actual = answers.belief[answers.answered], answers.quality[answers.answered]
    place = claimed = task.confidence(belief)
    if isinstance(task, ClassificationTask | MultilabelTask) and task.weights:  # claims have none
        actual = task.unweighted(belief, run.rows.examples.truth[answers.answered])
    if isinstance(task, GenerationTask):
        place = claimed = task.worst + claimed * (task.best - task.worst)
    elif isinstance(task, RegressionTask):
        place = belief[:, 1]
        errors = abs(belief[:, 0] - run.rows.examples.truth[answers.answered])
        actual = (errors <= place).astype(float)

    count = int(np.clip(len(place) // ROWS_PER_BIN, 1, MAX_BINS))
    rounded = np.round(place / (abs(place).max() or 1), 4)  # equal claims stay in one bin
    own = np.quantile(rounded, np.arange(1, count) / count).searchsorted(rounded)
    members = [own == number for number in np.unique(own)]
    miss = sum(abs((claimed - actual)[rows].sum()) for rows in members) / len(place)
    bins = [Bin(float(place[rows].mean()), Estimate.of_quality(actual[rows])) for rows in members]
    return Reliability(float(claimed.mean()), Estimate.of_quality(actual), float(miss), bins)


@dataclass(frozen=True)
class Coverage:
    """The surest part of the rows."""

    share: float
    quality: Estimate


def coverages(run: EvaluationRun) -> list[Coverage]:
    """Measure the quality of the surest answers, by the share that is answered.

    Empty unless quality is all or nothing. Rows that are equally sure stay together.
    """
    answers = run.answers
    is_too_few = len(answers.quality) < MIN_TO_ADVISE
    has_parts = isinstance(run.bundle.task, PartsTask)
    if is_too_few or has_parts or not is_right_or_wrong(run.bundle.task, answers.quality):
        return []
    confidence = np.where(answers.answered, run.bundle.task.confidence(answers.belief), 0).round(6)
    thresholds = np.unique(np.quantile(confidence, 1 - COVERAGE_SHARES, method="lower"))
    parts = (1.0 * (answers.quality[confidence >= threshold] == 1) for threshold in thresholds)
    return [Coverage(len(part) / len(confidence), Estimate.of_quality(part)) for part in parts]


@dataclass(frozen=True)
class Learning:
    """A learning curve."""

    fuser: str
    quality: dict[int, Estimate]  # by the number of rows fitted on; empty if there are too few
    gains: list[Estimate]  # from each smaller number of rows to the largest

    def rose(self, since: int) -> bool:
        """Whether quality rose beyond noise, and by enough to see."""
        gain = self.gains[since]
        last = [*self.quality.values()][-1]
        return gain.low > 0 and gain.mean > DEFAULT_SLACK * abs(last.mean)


def learning_curve(crossfit: CrossFit, seed: int) -> Learning:
    """Fit the fuser again on fewer rows, and judge it out of fold."""
    task = crossfit.task
    examples = crossfit.examples
    folds = len(crossfit.fusers)
    chosen = type(crossfit.fusers[0].scorer)
    # These two learn next to nothing. What more rows could do is let a fuser that learns pass them.
    kind = Agreement if chosen in (Single, Vote) else chosen
    if len(examples) < 2 * MIN_TO_ADVISE:
        return Learning(kind.name, {}, [])
    fold_of = np.arange(len(examples)) % folds
    sizes = [int(share * np.count_nonzero(fold_of)) for share in TRAINING_SHARES]

    def judge(job: tuple[int, int]) -> Floats:
        size, fold = job
        scorer = crossfit.fusers[fold].scorer
        if size < sizes[-1] or kind is not chosen:
            fewer = examples.take(np.flatnonzero(fold_of != fold)[:size])
            scorer = kind.fit(task, fewer, np.random.default_rng([seed, 2, fold]))
        fuser = Fuser(task, scorer, np.zeros(0))
        own = np.flatnonzero(fold_of == fold)[:MAX_JUDGED_PER_FOLD]
        parts = (examples.take(own[p]) for p in chunks(len(own), examples.evidence.numbers_per_row))
        return np.concatenate([task.quality(fuser(part.evidence), part.truth) for part in parts])

    judged_folds = range(1 if len(examples) // folds >= ENOUGH_JUDGED else 2)
    with one_thread_each():
        judged = in_parallel(judge, [(size, f) for size in sizes for f in judged_folds])
    quality = np.concatenate(judged).reshape(len(sizes), -1)
    curve = dict(zip(sizes, map(Estimate.of_quality, quality), strict=True))
    gains = [Estimate.of_gain(quality[-1], fewer) for fewer in quality[:-1]]
    return Learning(kind.name, curve, gains)
