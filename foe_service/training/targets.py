"""From records to a task: what each row's truth is, and which task class reads it."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from typing import Any, cast

import numpy as np

from experts.core.tasks import TASKS
from foe_service.bundle.bundle import Truth
from foe_service.config.loader import Config
from foe_service.config.settings import Settings
from foe_service.core.errors import InputError
from foe_service.data.labels import fair_sample
from foe_service.data.records import Record
from foe_service.training.roster import samples_in
from foe_service.training.text_metrics import FROM_0_TO_1, load_metric
from fuser.roster import Roster
from fuser.tasks.base import Outputs, Task
from fuser.tasks.class_weights import ClassWeights
from fuser.tasks.classification import ClassificationTask, MultipleChoiceTask
from fuser.tasks.extraction import ExtractionTask
from fuser.tasks.generation import GenerationTask
from fuser.tasks.multilabel import MultilabelTask
from fuser.tasks.regression import RegressionTask
from fuser.tasks.signals import Cues
from fuser.tasks.similarity import telling_key_terms

log = logging.getLogger(__name__)


def check_fuser_suits(config: Config, fuser: str | None) -> None:
    tasks = [f"`{name}`" for name, kind in TASKS.items() if fuser and kind.own_fuser == fuser]
    if tasks and config.settings.kind.own_fuser != fuser:
        raise InputError(f"the fuser {fuser!r} is only for the task {' or '.join(tasks)}")


def labelled(
    records: Sequence[Record], config: Config, names: Sequence[str], truth: Truth
) -> list[Record]:
    """Return the records with their truth as `target`: for `generate`, each text's quality."""
    if truth.metric is None:
        for record in records:
            if record.target is None:
                hint = (
                    record.hint("target")
                    + "; pick rows to label with `foe label`, or name a `reference` to agree with"
                )
                raise record.error(f"this row has no `target` to learn from or to judge by{hint}")
        return list(records)
    metric, rows, unscored = load_metric(truth.metric, config, truth.by_reference), [], 0
    for record in records:
        said = {n: o for n, o in (record.outputs or {}).items() if n in config.calls}
        scores = {n: float(metric(n, o, record)) for n, o in said.items() if o and o.usable}
        kept = {n: o for n, o in said.items() if not math.isnan(scores.get(n, 0))}
        unscored += len(said) - len(kept)
        rows.append(
            replace(record, outputs=kept, target=tuple(scores.get(n, math.nan) for n in names))
        )
    if unscored:
        log.warning("%d outputs have no `score`", unscored)
    return rows


def fit_task(config: Config, records: Sequence[Record], rows: Sequence[Outputs]) -> Task:
    settings, columns = config.settings, len(config.calls)
    # Each sample's column is shown all the samples of its expert, so that they share its scales.
    orders = Roster(samples_in(config)).rotations(columns)
    rotated = [
        {k: row[j] for k, j in enumerate(o.tolist()) if j in row} for o in orders for row in rows
    ]
    targets = [
        tuple(np.take(r.target, order)) if settings.metric else r.target
        for order in orders
        for r in records
    ]
    try:
        task = FITTERS[settings.task](settings, rotated, targets, columns)
    except InputError as error:
        raise InputError(f"{records[0].path}: {error}, so there is nothing to learn") from None

    if settings.class_weights and isinstance(task, ClassificationTask | MultilabelTask):
        fair = compress(records, fair_sample(records))
        counts = task.counts(task.truth([record.target for record in fair] or targets))
        task = replace(task, weights=ClassWeights.fit(settings.class_weights, task.labels, counts))
    if isinstance(task, ClassificationTask):
        right = [
            [row[k].answer == target if k in row else math.nan for k in range(columns)]
            for row, target in zip(rotated, targets, strict=True)
        ]
        return replace(task, cues=Cues.fit(rotated, np.array(right, float), len(rows)))
    if isinstance(task, GenerationTask):
        qualities, inputs = np.array(targets), [record.input for record in records]
        key_terms = None if task.short else telling_key_terms(rows, inputs, qualities[: len(rows)])
        return replace(task, cues=Cues.fit(rotated, qualities, len(rows)), key_terms=key_terms)
    return task


def _classify(
    settings: Settings, rows: Sequence[Outputs], targets: list[Any], experts: int
) -> Task:
    _require_variety(targets)
    return ClassificationTask.fit(settings.labels, rows, experts)


def _choose(settings: Settings, rows: Sequence[Outputs], targets: list[Any], experts: int) -> Task:
    return MultipleChoiceTask.fit(settings.labels, rows, experts)


def _regress(settings: Settings, rows: Sequence[Outputs], targets: list[Any], experts: int) -> Task:
    _require_variety(targets)
    return RegressionTask.fit(rows, targets, experts, settings.loss_range)


def _generate(
    settings: Settings, rows: Sequence[Outputs], targets: list[Any], experts: int
) -> Task:
    qualities = np.array(targets)
    if np.nanmin(qualities) == (best := np.nanmax(qualities)):
        raise InputError(f"every text gets {best:g} from the metric `{settings.metric}`")
    short = settings.metric == "exact_match" or settings.answer_pattern is not None
    loss_range = settings.loss_range or (1.0 if settings.metric in FROM_0_TO_1 else None)
    return GenerationTask.fit(rows, qualities, short, loss_range)


def _multilabel(
    settings: Settings, rows: Sequence[Outputs], targets: list[Any], experts: int
) -> Task:
    _require_variety(targets)
    return MultilabelTask.fit(settings.labels, rows, targets, experts)


def _extract(settings: Settings, rows: Sequence[Outputs], targets: list[Any], experts: int) -> Task:
    _require_variety(targets)
    # It reads only the kind of evidence that it encodes.
    return cast(Task, ExtractionTask.fit(settings.json_schema or {}, rows, targets, experts))


def _require_variety(targets: list[Any]) -> None:
    if all(target == targets[0] for target in targets):
        raise InputError(f"every `target` is {targets[0]!r}")


FITTERS = {
    "classify": _classify,
    "choose": _choose,
    "regress": _regress,
    "generate": _generate,
    "multilabel": _multilabel,
    "extract": _extract,
}
