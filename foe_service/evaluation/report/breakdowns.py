"""Who is good at what: each expert's quality on each group of rows."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from foe_service.evaluation.estimate import MIN_TO_COMPARE, Estimate
from foe_service.evaluation.evaluate import EvaluationRun
from foe_service.evaluation.report.units import number
from fuser.arrays import Floats, chunks
from fuser.evidence import Evidence
from fuser.tasks.base import Task
from fuser.tasks.classification import ClassificationTask
from fuser.tasks.parts import PartsTask
from fuser.tasks.regression import RegressionTask

MAX_GROUPS, MAX_EXPERTS, MIN_ROWS = 20, 12, 5
AGREEMENT = ("Agree least", "In between", "Agree most")

Grouping = Literal["domain", "class", "target", "agreement"]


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
    by, names, order = _grouping(run)
    firsts = [sample.number == 1 for sample in run.bundle.samples]
    counts = Counter(np.array(names, object)[run.rows.examples.asked[:, firsts].any(1)])
    shown = [name for name, rows in counts.most_common(MAX_GROUPS) if rows >= MIN_ROWS]
    if len(shown) < 2:
        return None
    groups = [_group(run, alone, name, names) for name in order if name in shown]
    leads = Counter(group.leader for group in groups)
    chosen = sorted(ranked, key=lambda name: (name != ranked[0], -leads[name]))[:MAX_EXPERTS]
    return Skills(by, groups, len(counts) - len(shown), [n for n in ranked if n in chosen])


def _grouping(run: EvaluationRun) -> tuple[Grouping, list[str], Sequence[str]]:
    """What rows are grouped by, each row's group, and the groups in order."""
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
    """[rows]: how far the experts agree."""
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
