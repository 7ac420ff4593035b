"""Quality against cost: the table that `train` ends with, and `foe eval`."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from foe_service.bundle import Bundle
from foe_service.dataset import Dataset
from foe_service.policy import Policy
from foe_service.records import Record
from foe_service.scores import Evaluation, Score, regression_measures
from foe_service.service import Service, in_order
from foe_service.tasks import labelled, quality_name
from frugal.calibration import curve_of
from frugal.curve import aims
from frugal.replay import Outcomes, Priced, replay
from fuser.arrays import Array, Floats, chunks
from fuser.task import Task
from fuser.values import Values

log = logging.getLogger(__name__)


def cross_validated(bundle: Bundle) -> Evaluation:
    """As training measured it: each row is answered by models that did not train on it."""
    curve = bundle.calibration.curve
    rows = bundle.tariff(bundle.own_config()).apply(bundle.trained)
    outcomes = bundle.folds.replay(rows, *aims([curve.default, curve.everyone]))
    default, everyone = (_replayed(bundle.task, rows, outcomes, place) for place in (0, 1))
    return Evaluation(
        len(rows),
        bundle.training["quality"],
        *_baselines(bundle, rows),
        all=everyone,
        policy=replace(default, cost=curve.default.cost),
        policy_name="default policy",
        curve=[Score.of_point(point) for point in curve.points],
    )


async def evaluate(service: Service, records: Sequence[Record], policy: Policy) -> Evaluation:
    bundle, offer, config = service.bundle, service.offer, service.config
    metric = config.settings.metric or bundle.settings["metric"]
    config = replace(config, settings=config.settings.model_copy(update={"metric": metric}))
    service.check_records(records, policy)
    # `predict` might answer with a text that has no score, so such a row cannot be judged.
    known, pairs = (
        config.experts.keys(),
        zip(labelled(records, config, bundle.names), records, strict=True),
    )
    whole = [row for row, raw in pairs if known & set(raw.outputs or ()) <= set(row.outputs or ())]
    if not whole:
        raise records[0].error("every row has an output without a `score`, so none can be judged")
    if len(whole) < len(records):
        log.warning("%d rows are left out for it", len(records) - len(whole))
    records = whole
    rows = offer.tariff.apply(Dataset.encode(records, bundle.names, bundle.task, bundle.sketch))
    if not rows.examples.asked.any():
        raise records[0].error(f"no row has an output of {', '.join(bundle.names)}")
    rates = np.array([point.rate for point in offer.curve.points])
    outcomes = replay(bundle.folds.pooled, rows, rates)
    given = policy.model_dump(exclude_defaults=True).items()
    return Evaluation(
        len(rows),
        quality_name(config, records),
        *_baselines(bundle, rows),
        all=_replayed(bundle.task, rows, outcomes, -1),
        policy=await _served(service, records, rows, policy),
        policy_name=", ".join(k if v is True else f"{k} {v:g}" for k, v in given)
        or "default policy",
        curve=[Score.of_point(point) for point in curve_of(rates, outcomes).points],
    )


async def _served(
    service: Service, records: Sequence[Record], rows: Priced, policy: Policy
) -> Score:
    task, truth = service.bundle.task, rows.examples.truth
    predictions = [p async for p in in_order(service.predict_record(r, policy) for r in records)]
    belief = np.stack([p.decision.belief for p in predictions])
    quality = np.where([p.answered for p in predictions], task.quality(belief, truth), task.worst)
    calls = [len(p.request.attempts) for p in predictions]
    score = Score.of_rows(quality, np.array([p.cost for p in predictions]), calls)
    if isinstance(task, Values):
        score.measures["coverage"] = float(np.mean(abs(belief[:, 0] - truth) <= belief[:, 1]))
    return _measured(score, task, belief[:, 0], truth)


def _replayed(task: Task, rows: Priced, outcomes: Outcomes, place: int) -> Score:
    score = Score.of_rows(outcomes.quality[place], outcomes.cost[place], outcomes.calls[place])
    return _measured(score, task, outcomes.value[place], rows.examples.truth)


def _baselines(bundle: Bundle, rows: Priced) -> tuple[dict[str, Score], str, Score]:
    """Each expert, the name of the best, and their vote."""
    task, examples = bundle.task, rows.examples
    experts = {}
    for k, asked in enumerate(examples.asked.T):
        if asked.any():
            belief, truth = task.alone(examples.evidence, k)[asked], examples.truth[asked]
            score = Score.of_rows(task.quality(belief, truth), rows.charge[asked, k], 1)
            experts[bundle.names[k]] = _measured(score, task, belief[:, 0], truth)
    best = max((e for e in bundle.experts if e.name in experts), key=lambda expert: expert.merit)

    parts = map(examples.evidence.take, chunks(len(rows), examples.evidence.numbers_per_row))
    belief = np.concatenate([task.believe(task.vote(part), part, np.zeros(0)) for part in parts])
    quality = np.where(
        examples.evidence.answerable, task.quality(belief, examples.truth), task.worst
    )
    vote = Score.of_rows(quality, (rows.charge * examples.asked).sum(1), examples.asked.sum(1))
    return experts, best.name, _measured(vote, task, belief[:, 0], examples.truth)


def _measured(score: Score, task: Task, values: Floats, truth: Array) -> Score:
    if not isinstance(task, Values):
        return score
    return replace(score, measures=regression_measures(values, truth) | score.measures)
