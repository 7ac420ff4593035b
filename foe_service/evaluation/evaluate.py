"""Quality against cost: the table that `train` ends with, and `foe eval`."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from foe_service.bundle.bundle import Bundle, Truth
from foe_service.config.loader import Config
from foe_service.core.policy import Policy
from foe_service.data.abilities import able_for
from foe_service.data.conversations import in_conversations, turns_of
from foe_service.data.records import Record
from foe_service.engine.engine import Engine
from foe_service.engine.files import FileRun
from foe_service.engine.request import Result
from foe_service.engine.trained import TrainedRoute, draw_of
from foe_service.evaluation.scores import ClassScore, Evaluation, Score, regression_measures
from foe_service.training.targets import labelled
from foe_service.training.truth import choose_truth, with_truth
from frugal.calibration import Folds, curve_of
from frugal.curve import Curve, Point, aims
from frugal.planner import EVERYONE
from frugal.replay import Outcomes, Priced, replay
from fuser.arrays import Array, Bools, Floats, Ints, chunks
from fuser.fuser import CrossFit
from fuser.tasks.base import Task
from fuser.tasks.classification import ClassificationTask
from fuser.tasks.multilabel import MultilabelTask
from fuser.tasks.parts import PartsTask
from fuser.tasks.regression import RegressionTask

log = logging.getLogger(__name__)


DEFAULT_POLICY = "default policy"

Asked = tuple[int, ...] | None  # the experts asked, in order; None for everyone at once
MAX_LISTED = 5


@dataclass(frozen=True)
class Answers:
    """What one policy did with each row."""

    answered: Bools
    belief: Floats
    quality: Floats
    cost: Floats
    paths: list[Asked]
    levels: Ints  # [rows, experts]: of the token cap under which each was asked
    abstained: Bools


@dataclass(frozen=True)
class EvaluationRun:
    """An evaluation with the rows behind it, which a report looks into."""

    evaluation: Evaluation
    bundle: Bundle
    rows: Priced
    domains: Sequence[str | None]  # one for each row, or none at all
    answers: Answers
    folds: Folds  # planners that did not train on their rows
    config: Config
    curve: Curve  # that policies are met from
    draws: Floats | None = None  # of fresh rows, for a budget

    @property
    def default(self) -> Point:
        return self.curve.default


def cross_validate(bundle: Bundle, domains: Sequence[str | None] = ()) -> EvaluationRun:
    """As training measured it: each row is answered by models that did not train on it."""
    curve, config = bundle.operating_points.curve, bundle.own_config()
    rows = bundle.cost_model(config).apply(bundle.measured)
    outcomes = bundle.folds.replay(rows, aims([curve.default, curve.everyone]))
    default, everyone = (_replayed(bundle.task, rows, outcomes, place) for place in (0, 1))
    evaluation = Evaluation(
        len(rows),
        bundle.truth.name,
        *_baselines(bundle, rows),
        all=replace(everyone, cost=curve.everyone.cost),
        policy=replace(default, cost=curve.default.cost),
        policy_name=DEFAULT_POLICY,
        curve=[Score.of_point(point) for point in curve.frontier],
        reference=bundle.training["reference"],
        notes=training_notes(bundle, rows),
        currency=config.settings.currency,
    )
    turns = outcomes.turns[0]
    crossfit = CrossFit(rows.examples, tuple(planner.fuser for planner in bundle.folds.planners))
    cut = rows.examples.cut(every := np.arange(len(rows)), outcomes.levels[0])
    answers = Answers(
        answered=(rows.examples.evidence.seen & (turns > 0) & ~cut).any(1),
        belief=crossfit.belief(every, turns > 0, cut),
        levels=outcomes.levels[0],
        abstained=np.zeros(len(rows), bool),
        quality=outcomes.quality[0],
        cost=outcomes.cost[0],
        paths=[None if curve.default.cost_weight == EVERYONE else _in_order(row) for row in turns],
    )
    evaluation = replace(evaluation, classes=_classes(bundle.task, rows, answers))
    return EvaluationRun(evaluation, bundle, rows, domains, answers, bundle.folds, config, curve)


def _classes(task: Task, rows: Priced, answers: Answers) -> dict[str, ClassScore]:
    """Return the policy's recall and precision for each label."""
    if not (isinstance(task, ClassificationTask | MultilabelTask) and task.answers_recur):
        return {}
    truth, given = rows.examples.truth, answers.answered & ~answers.abstained
    is_true = truth if truth.ndim > 1 else truth[:, None] == np.arange(len(task.labels))
    is_said = task.chosen(answers.belief) & given[:, None]
    weights = task.weights.judging if task.weights else np.ones(len(task.labels))
    return {
        label: ClassScore.of(is_true[:, k], is_said[:, k], weights.item(k))
        for k, label in enumerate(task.labels)
    }


def _in_order(turns: Ints) -> Asked:
    return tuple(sorted(np.flatnonzero(turns).tolist(), key=turns.item))


async def evaluate(
    route: TrainedRoute, records: Sequence[Record], policy: Policy, truth: Truth | None = None
) -> EvaluationRun:
    """Replay the records under a policy, and beside that each expert alone and the whole curve."""
    bundle, resolver, config = route.bundle, route.resolver, route.config
    truth = truth or _truth_for(bundle, config, records)
    records = with_truth(truth, config, records)
    route.check_records(records, policy)
    records = _fully_scored(records, config, bundle, truth)
    records = [records[row] for rows in in_conversations(turns_of(records)) for row in rows]
    rows = resolver.cost_model.apply(bundle.encode(records, route.encoder))
    bundle = bundle.judging(rows.examples.truth)
    able = dict(zip(config.calls, able_for(config, records).T, strict=True))
    unable = np.zeros(len(records), bool)
    rows = replace(
        rows, missing=rows.missing & np.array([able.get(n, unable) for n in bundle.columns]).T
    )
    if not rows.examples.asked[:, : -1 if bundle.student else None].any():
        names = ", ".join(expert.name for expert in bundle.users_experts)
        raise records[0].error(f"no row has an output of {names}")
    wanted = aims([*resolver.curve.frontier, resolver.curve.everyone])
    outcomes = replay(bundle.folds.pooled, rows, wanted)
    given = policy.model_dump(exclude_defaults=True).items()
    served = await FileRun(Engine(route), records, policy).answer_all()
    answers = _answers(bundle.task, rows, served)
    evaluation = Evaluation(
        len(rows),
        truth.name,
        *_baselines(bundle, rows),
        all=_replayed(bundle.task, rows, outcomes, -1),
        policy=_served(bundle.task, rows, answers, served),
        policy_name=", ".join(k if v is True else f"{k} {v:g}" for k, v in given) or DEFAULT_POLICY,
        curve=[
            Score.of_point(point)
            for point in curve_of(wanted.cost_weights, outcomes, rows.turns).points[:-1]
        ],
        reference=config.reference,
        classes=_classes(bundle.task, rows, answers),
        notes=[*gap_notes(bundle, rows), *_abstention_notes(bundle.task, served)],
        currency=config.settings.currency,
    )
    domains, pooled = [record.domain for record in records], Folds((bundle.folds.pooled,))
    draws = np.array([draw_of(bundle, c.state.request.input, c.state.request.id) for c in served])
    terms = pooled, config, resolver.curve, draws
    return EvaluationRun(evaluation, bundle, rows, domains, answers, *terms)


def _truth_for(bundle: Bundle, config: Config, records: Sequence[Record]) -> Truth:
    """Choose by what the records hold, but measure labelled texts as training did."""
    if not (bundle.truth.by_reference or config.settings.metric):
        as_trained = choose_truth(bundle.truth.applied_to(config), records)
        if not as_trained.by_reference:
            return as_trained
    return choose_truth(config, records)


def _fully_scored(
    records: Sequence[Record], config: Config, bundle: Bundle, truth: Truth
) -> list[Record]:
    """Return the labelled rows, but for those that might be answered with an unscored text."""
    pairs = zip(labelled(records, config, bundle.columns, truth), records, strict=True)
    known = config.calls.keys()
    whole = [row for row, raw in pairs if known & set(raw.outputs or ()) <= set(row.outputs or ())]
    if not whole:
        raise records[0].error("every row has an output without a `score`, so none can be judged")
    if len(whole) < len(records):
        log.warning("%d rows are left out for it", len(records) - len(whole))
    return whole


def _answers(task: Task, rows: Priced, served: Sequence[Result]) -> Answers:
    calls = served[0].state.terms.calls
    answered = np.array([bool(c.state.outputs) for c in served])
    belief = np.stack([c.decision.belief for c in served])
    quality = np.where(answered, task.quality(belief, rows.examples.truth), task.worst)
    paths = [
        None if c.decision.stop == "all" else tuple(calls.column(a.call) for a in c.state.attempts)
        for c in served
    ]
    levels = np.zeros(rows.price.shape, int)
    for row, result in enumerate(served):
        for attempt in result.state.attempts:
            if attempt.call.token_cap:
                levels[row, calls.column(attempt.call)] = calls.level(attempt.call)
    cost, abstained = np.array([c.cost for c in served]), np.array([c.abstained for c in served])
    return Answers(answered, belief, quality, cost, paths, levels, abstained)


def _served(task: Task, rows: Priced, answers: Answers, served: Sequence[Result]) -> Score:
    belief, truth = answers.belief, rows.examples.truth
    calls = [len(c.state.attempts) for c in served]
    score = Score.of_rows(answers.quality, answers.cost, calls, rows.turns)
    if served[0].state.request.policy.min_accuracy is not None:
        given = answers.answered & ~answers.abstained
        quality = 1.0 * (answers.quality[given] == 1) if given.any() else np.zeros(1)
        own = Score.of_rows(quality, answers.cost, 0, rows.turns.take(given))
        return replace(score, quality=own.quality, error=own.error, answered=float(given.mean()))
    if isinstance(task, RegressionTask):
        score.measures["coverage"] = float(np.mean(abs(belief[:, 0] - truth) <= belief[:, 1]))
    return _measured(score, task, belief[:, 0], truth)


def _abstention_notes(task: Task, served: Sequence[Result]) -> list[str]:
    unanswerable = ("; ".join(c.notes) for c in served if c.state.terms.threshold == np.inf)
    notes = [f"{note[0].upper()}{note[1:]}." for note in islice(filter(None, unanswerable), 1)]
    if isinstance(task, PartsTask) and served[0].state.request.policy.min_accuracy is not None:
        notes.append("The policy's figure is the share of its answers that are wholly right.")
    return notes


def _replayed(task: Task, rows: Priced, outcomes: Outcomes, place: int) -> Score:
    score = Score.of_rows(
        outcomes.quality[place], outcomes.cost[place], outcomes.calls[place], rows.turns
    )
    return _measured(score, task, outcomes.value[place], rows.examples.truth)


def _baselines(bundle: Bundle, rows: Priced) -> tuple[dict[str, Score], str, Score]:
    """Each expert, the name of the best, and their vote. A reader pays for its drafts too."""
    task, examples = bundle.task, rows.examples
    experts = {}
    for k, asked in enumerate((examples.asked & ~rows.stand_ins).T):
        if asked.any() and bundle.calls.at(k).sample == 1:
            belief, truth = task.alone(examples.evidence, k)[asked], examples.truth[asked]
            made = bundle.roster.with_drafts(np.arange(len(bundle.columns)) == k)
            cost, turns = rows.charge[asked] @ made, rows.turns.take(asked)
            score = Score.of_rows(task.quality(belief, truth), cost, made.sum(), turns)
            experts[bundle.columns[k]] = _measured(score, task, belief[:, 0], truth)
    best = max(
        (e for e in bundle.single_experts if e.name in experts),
        key=lambda expert: expert.solo_quality,
    )

    parts = map(examples.evidence.take, chunks(len(rows), examples.evidence.numbers_per_row))
    belief = np.concatenate([task.believe(task.vote(part), part, np.zeros(0)) for part in parts])
    belief = task.as_given(belief) if isinstance(task, ClassificationTask) else belief
    quality = np.where(
        examples.evidence.answerable, task.quality(belief, examples.truth), task.worst
    )
    vote = Score.of_rows(
        quality, (rows.charge * examples.asked).sum(1), examples.asked.sum(1), rows.turns
    )
    return experts, best.name, _measured(vote, task, belief[:, 0], examples.truth)


def _measured(score: Score, task: Task, values: Floats, truth: Array) -> Score:
    if not isinstance(task, RegressionTask):
        return score
    return replace(score, measures=regression_measures(values, truth) | score.measures)


def gap_notes(bundle: Bundle, rows: Priced) -> list[str]:
    """A call that was never made is a gap. One that failed is a fact about its expert."""
    asked, seen = rows.examples.asked, rows.examples.evidence.seen
    missing = [] if rows.missing is None else rows.missing.sum(0).tolist()
    notes = []
    if gaps := _listed(bundle.columns, missing):
        notes.append(
            f"Never asked, of {len(rows)} rows: {gaps}. Such an expert's own figures cover only "
            "its other rows. The rest cover all rows."
        )
    if failures := _listed(bundle.columns, (asked & ~seen & ~rows.stand_ins).sum(0).tolist()):
        notes.append(f"Asked, and gave nothing usable: {failures}. Those calls are charged.")
    return notes


def training_notes(bundle: Bundle, rows: Priced) -> list[str]:
    training, notes = bundle.training, gap_notes(bundle, rows)
    if uneven := _listed(bundle.columns, rows.stand_ins.sum(0).tolist()):
        notes.append(
            f"The rows with these gaps are unlike the others: {uneven}. Training assumes that the "
            "expert knows nothing there, so quality may be understated; `foe collect` fills "
            "the gaps."
        )
    if rows.gaps.any():
        notes.append(
            "Costs allow for the calls that were never made. Quality cannot, so it may be "
            "understated; `foe collect` fills the gaps."
        )
    if others := training["rows"] - training["measured_rows"]:
        notes.append(
            f"Quality is measured on {len(rows)} labelled rows. Training also learnt from {others} "
            "with no label, or not picked at random."
        )
    if unanswered := training["unanswered_rows"]:
        notes.append(f"No figure covers the {unanswered} rows on which no expert gave an answer.")
    return notes


def _listed(names: list[str], counts: list[int]) -> str:
    pairs = sorted((p for p in zip(counts, names, strict=False) if p[0]), key=lambda p: -p[0])
    listed = ", ".join(f"{name} on {count}" for count, name in pairs[:MAX_LISTED])
    return listed + (f", and {len(pairs) - MAX_LISTED} more" if len(pairs) > MAX_LISTED else "")
