"""Choosing the fuser by cross-validation, and teaching it with unlabelled rows.

Every candidate is judged on the same rows twice: with all their outputs, and with a random subset.
Candidates are listed plainest first, and a later one must win by a standard error to replace an
earlier one, and by two to replace the best single expert: a stacker that wins narrowly in
validation often loses afterwards.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from fuser.arrays import Array, Bools, Floats, chunks, in_parallel, pick, standard_errors
from fuser.evidence import Evidence
from fuser.fuser import CrossFit, Fuser, Scorer
from fuser.scorers.confusion import Confusion
from fuser.scorers.neighbours import Neighbours
from fuser.scorers.neural import Agreement, ByPart, Gate, Mlp
from fuser.scorers.simple import Linear, Single, Vote, qualities_alone
from fuser.tasks.base import Examples, Task
from fuser.tasks.classification import ClassificationTask
from fuser.tasks.generation import GenerationTask
from fuser.tasks.parts import PartsTask
from fuser.tasks.regression import RegressionTask

FOLDS = 4
MAX_JUDGED_PER_FOLD = 4000
CLEAR_ROUTING = 2  # standard errors, by which reading the input must lift the curve
MANY_LABELS = 8  # with fewer, `gate` learns the experts' confusions well enough
MAX_WIDTH = 4000  # experts × answers, past which a network that reads every answer isn't tried

SCORERS: dict[str, type[Scorer]] = {
    kind.name: kind
    for kind in (Single, Vote, Linear, Agreement, Confusion, Gate, Mlp, Neighbours, ByPart)
}
READ_INPUT = (Agreement, Confusion, Gate, ByPart)


@dataclass
class Candidate:
    """One kind of fuser, with its folds and its losses so far."""

    kind: type[Scorer]
    examples: Examples
    taught: Sequence[Examples] = ()  # for each fold, if it trains on more than the other folds
    scorers: list[Scorer] = field(default_factory=list)
    scores: list[Floats] = field(default_factory=list)  # for each fold's judged rows
    calibration: Floats = field(default_factory=lambda: np.zeros(0))
    losses: Floats = field(default_factory=lambda: np.zeros(0))

    @property
    def name(self) -> str:
        return self.kind.name + ("+input" if self.examples.evidence.input_features.size else "")

    def fusers(self, task: Task) -> tuple[Fuser, ...]:
        return tuple(Fuser(task, scorer, self.calibration) for scorer in self.scorers)

    def lead_over(self, other: "Candidate") -> float:
        """Return how far ahead it is, in standard errors of the paired difference."""
        return float(standard_errors(other.losses - self.losses))


def choose_fuser(
    task: Task,
    examples: Examples,
    seed: int,
    name: str | None = None,
    prices: Floats | None = None,
) -> tuple[CrossFit, dict[str, float]]:
    """Return the winner's folds, and each candidate's loss. `examples` must be in random order.

    `prices`, one for each expert, bear on whether the input is worth reading.
    """
    prices = np.ones(examples.evidence.experts) if prices is None else prices
    subsets = examples.evidence.random_subsets(slice(None), np.random.default_rng([seed, 1]))
    candidates = _candidates(task, examples, name, prices)
    # Half of the folds are enough to see who is hopeless.
    _run_folds(task, candidates, range(FOLDS // 2), subsets, seed)
    losses = {candidate.name: float(candidate.losses.mean()) for candidate in candidates}
    leader = min(candidates, key=lambda candidate: losses[candidate.name])
    candidates = [candidate for candidate in candidates if leader.lead_over(candidate) < 2]
    _run_folds(task, candidates, range(FOLDS // 2, FOLDS), subsets, seed)
    winner = candidates[0]
    for candidate in candidates[1:]:
        if candidate.lead_over(winner) > (2 if winner.kind is Single else 1):
            winner = candidate
    return CrossFit(winner.examples, winner.fusers(task)), losses


def _candidates(
    task: Task, examples: Examples, name: str | None, prices: Floats
) -> list[Candidate]:
    evidence = examples.evidence
    kinds: list[type[Scorer]] = [Single, Vote]
    if isinstance(task, RegressionTask):
        kinds.append(Linear)
    kinds.append(Agreement)
    if name is not None:
        kinds = [SCORERS[name]]
    elif isinstance(task, PartsTask):
        kinds.append(ByPart)
    elif _can_learn_answers(task, evidence):
        if isinstance(task, ClassificationTask) and evidence.width >= MANY_LABELS:
            kinds.append(Confusion)
        kinds += [Gate, Mlp, Neighbours]
    if evidence.input_features.size and _input_routes(task, examples, prices):
        # A planner learns from its fuser's beliefs, and those about a text may hold nothing else.
        if name is None and isinstance(task, GenerationTask):
            kinds = [kind for kind in kinds if kind in READ_INPUT]
        return [Candidate(kind, examples) for kind in kinds]
    blind = replace(examples, evidence=evidence.without_input_features())
    sighted = [kind for kind in kinds if kind in READ_INPUT and evidence.input_features.size]
    return [Candidate(k, blind) for k in kinds] + [Candidate(k, examples) for k in sighted]


def _can_learn_answers(task: Task, evidence: Evidence) -> bool:
    """Return whether to try fusers that read each answer. They would learn each sample apart."""
    is_narrow = evidence.experts * evidence.width <= MAX_WIDTH
    return task.answers_recur and is_narrow and not evidence.roster.samples


def _input_routes(task: Task, examples: Examples, prices: Floats) -> bool:
    """Return whether choosing one expert by the input lifts the cross-validated curve.

    A planner needs that for its first choice, even where outputs tell the fuser all it needs.
    """
    from sklearn.linear_model import RidgeCV
    from sklearn.model_selection import cross_val_predict

    rows = examples.take(slice(FOLDS * MAX_JUDGED_PER_FOLD))
    quality = qualities_alone(task, rows)
    model = RidgeCV(alphas=[1, 30, 1000])
    expected = cross_val_predict(model, rows.evidence.input_features, quality, cv=FOLDS)
    expected, gains = expected.reshape(quality.shape), np.zeros(len(rows))
    # From a cost weight at which money hardly counts, to one at which little else does.
    for cost_weight in np.geomspace(0.01, 100, 25) * quality.std() / (prices.max() or 1):
        worth = quality - cost_weight * prices
        chosen = (expected - cost_weight * prices).argmax(1)
        gains += pick(worth, chosen) - worth[:, worth.mean(0).argmax()]
    return bool(standard_errors(gains) > CLEAR_ROUTING)


def _run_folds(
    task: Task, candidates: list[Candidate], folds: range, subsets: Bools, seed: int
) -> None:
    """Fit and score these folds, then judge each candidate on all of its folds so far."""

    def fit(job: tuple[Candidate, int]) -> tuple[Scorer, Floats]:
        candidate, fold = job
        examples = candidate.examples
        if fold < len(candidate.scorers):
            scorer = candidate.scorers[fold]
        else:
            outside = np.arange(len(examples)) % FOLDS != fold
            others = candidate.taught[fold] if candidate.taught else examples.take(outside)
            scorer = candidate.kind.fit(task, others, np.random.default_rng([seed, 2, fold]))
        evidence = _judged(examples, range(fold, fold + 1), subsets).evidence
        return scorer, _scores(task, scorer, evidence)

    jobs = [(candidate, fold) for candidate in candidates for fold in folds]
    for (candidate, fold), (scorer, scores) in zip(jobs, in_parallel(fit, jobs), strict=True):
        candidate.scorers[fold : fold + 1] = [scorer]
        candidate.scores.append(scores)
    for candidate in candidates:
        judged = _judged(candidate.examples, range(folds.stop), subsets)
        scores = np.concatenate(candidate.scores)
        candidate.calibration = task.calibrate(scores, judged.evidence, judged.truth)
        belief = task.believe(scores, judged.evidence, candidate.calibration)
        candidate.losses = task.loss(belief, judged.truth).reshape(-1, 2).mean(1)


def _judged(examples: Examples, folds: range, subsets: Bools) -> Examples:
    """Return the folds' rows, each twice in a row: whole, then with its subset of experts."""
    own = [np.arange(fold, len(examples), FOLDS)[:MAX_JUDGED_PER_FOLD] for fold in folds]
    rows = np.concatenate(own).repeat(2)
    asked = subsets[rows]
    asked[::2] = True
    return Examples(examples.evidence.take(rows, asked), examples.truth[rows], asked)


def _scores(task: Task, scorer: Scorer, evidence: Evidence) -> Floats:
    parts = chunks(len(evidence), evidence.numbers_per_row)
    return np.concatenate([scorer.scores(task, evidence.take(part)) for part in parts])


def self_train(
    teachers: CrossFit, rows: Examples, is_known: Bools, seed: int, name: str | None
) -> CrossFit:
    """Learn from unlabelled rows too. `rows` are the teachers' own, and then the unlabelled ones.

    Where `is_known`, a row keeps its own truth.

    A fuser that has heard every expert is far more often right than one that has heard a few. So
    the teachers label the rest, and a student learns from both what to make of a few outputs. Each
    fold's teacher never saw that fold's labels, so the student can be judged on them. It is kept
    unless it is worse there.
    """
    task, labelled = teachers.task, teachers.examples
    if not labelled.evidence.input_features.size:
        rows = replace(rows, evidence=rows.evidence.without_input_features())
    truths = np.stack([_labelled_by(teacher, rows, is_known) for teacher in teachers.fusers])
    fold_of = np.arange(len(rows)) % FOLDS
    taught = [replace(rows, truth=truths[fold]).take(fold_of != fold) for fold in range(FOLDS)]

    kinds: list[type[Scorer]] = [Agreement]
    if name:
        kinds = [SCORERS[name]]
    elif isinstance(task, PartsTask):
        kinds.append(ByPart)
    elif _can_learn_answers(task, rows.evidence):
        kinds.append(Gate)
    scorers = [fuser.scorer for fuser in teachers.fusers]
    teacher = Candidate(type(scorers[0]), labelled, scorers=scorers)
    students = [Candidate(kind, labelled, taught) for kind in kinds]
    subsets = labelled.evidence.random_subsets(slice(None), np.random.default_rng([seed, 1]))
    _run_folds(task, [teacher, *students], range(FOLDS), subsets, seed)
    best = min(students, key=lambda student: student.losses.mean())
    winner = teacher if teacher.lead_over(best) > 0.5 else best
    return CrossFit(replace(rows, truth=truths[fold_of, np.arange(len(rows))]), winner.fusers(task))


def _labelled_by(teacher: Fuser, rows: Examples, is_known: Bools) -> Array:
    parts = chunks(len(rows), rows.evidence.numbers_per_row)
    truth = np.concatenate([teacher.task.as_truth(teacher(rows.evidence.take(p))) for p in parts])
    truth[is_known] = rows.truth[is_known]
    return truth
