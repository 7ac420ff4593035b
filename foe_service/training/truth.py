"""Choosing what counts as a right answer, and giving each row its truth by that choice."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import compress
from statistics import median
from typing import Any

from experts.core.errors import SetupError
from experts.core.parsing.answers import is_same, is_worked, json_in
from experts.core.types import Output
from foe_service.bundle.bundle import MODEL_LABELLED, Truth
from foe_service.config.loader import Config
from foe_service.core.errors import InputError
from foe_service.data.judging import judge_mark
from foe_service.data.labels import fair_sample
from foe_service.data.records import Record
from foe_service.data.traffic import as_correction
from foe_service.training.rows import MIN_ROWS
from foe_service.training.text_metrics import GRADED, words_in

log = logging.getLogger(__name__)

LONG_WORDS = 12  # answers of this length are hardly ever equal


def choose_truth(
    config: Config, records: Sequence[Record], by_reference: bool | None = None
) -> Truth:
    """Choose from what the rows hold, unless `by_reference` has been settled already."""
    if by_reference is None:
        by_reference = _needs_reference(config, records)
    if not (by_reference or needs_no_label(config)):
        _refuse_only_corrections(config, records)
    settings = config.settings
    metric = None if settings.kind.quality else _metric_for(config, records, by_reference)
    name = metric or settings.kind.quality or ""
    if by_reference and settings.kind.answer == "number":
        name += " from the reference"
    elif by_reference:
        name = f"agreement by {metric}" if metric in GRADED else "agreement"
    elif metric == "recorded":
        marks = (key for record in records for key in record.fingerprints)
        name = MODEL_LABELLED if any(key.startswith(judge_mark("")) for key in marks) else "score"
    if settings.class_weights:
        name = f"{'balanced' if settings.class_weights == 'balanced' else 'weighted'} {name}"
    return Truth(by_reference, metric, name)


def with_truth(truth: Truth, config: Config, records: Sequence[Record]) -> Sequence[Record]:
    """Return the rows that quality can be measured on, and warn of the others."""
    rows, unlabelled = split_by_truth(truth, config, records)
    if unlabelled:
        log.warning("%d rows have no fair `target` or `score`, and are left out", len(unlabelled))
    if not (fair := list(compress(rows, fair_sample(rows)))):
        raise rows[0].error("every labelled row was picked in doubt, so none is fit to measure on")
    if len(fair) < len(rows):
        log.warning("%d rows were picked in doubt, and are left out", len(rows) - len(fair))
    return fair


def split_by_truth(
    truth: Truth, config: Config, records: Sequence[Record]
) -> tuple[Sequence[Record], list[Record]]:
    """Return the rows that have a truth, and those that could only be learnt from without one."""
    labelled = [record for record in records if is_labelled(record, config)]
    if not truth.by_reference:
        if not labelled or needs_no_label(config):
            return records, []
        others = (record for record in records if not is_labelled(record, config))
        return labelled, [_with_correction(record, truth) for record in others]
    pairs = zip(records, fair_sample(records), strict=True)
    records = [record if is_fair else as_correction(record) for record, is_fair in pairs]
    rows = list(filter(None, (_by_reference(record, config) for record in records)))
    if not rows:
        raise records[0].error(
            f"no row has a `target`, or an answer of the reference {config.reference!r} to stand in"
        )
    log.info("Quality is agreement with the reference, %s", config.reference)
    if overruled := sum(is_labelled(record, config) for record in records):
        log.info("On %d rows, a `target` or a `score` overrules it", overruled)
    if len(rows) < len(records):
        message = "%d rows are left out, for want of a sound answer of the reference"
        log.warning(message, len(records) - len(rows))
    return rows, []


def _refuse_only_corrections(config: Config, records: Sequence[Record]) -> None:
    corrections = sum(record.correction is not None for record in records)
    if corrections and not any(is_labelled(record, config) for record in records):
        raise InputError(
            f"{records[0].path}: its only labels are feedback on {corrections} of {len(records)} "
            "requests, which is no fair sample; pick rows to label with `foe label`, or name a "
            "`reference` to agree with"
        )


def _with_correction(record: Record, truth: Truth) -> Record:
    """Return an unlabelled row, with what feedback can teach of it."""
    if record.correction is None or truth.metric == "recorded":
        return record
    return replace(record, taught=replace(record, target=record.correction))


def needs_no_label(config: Config) -> bool:
    """Return whether the metric is `domain`, or a function of the user's."""
    metric = config.settings.metric or ""
    return metric == "domain" or ":" in metric


def _needs_reference(config: Config, records: Sequence[Record]) -> bool:
    """Return whether the reference stands in for labels. A few labels only correct it."""
    if config.reference is None or needs_no_label(config):
        return False
    labelled = [record for record in records if is_labelled(record, config)]
    return 2 * len(labelled) < len(records) and sum(fair_sample(labelled)) < MIN_ROWS


def _metric_for(config: Config, records: Sequence[Record], by_reference: bool) -> str:
    """Return the config's metric, or else the one that the records are made for."""
    metric = config.settings.metric
    if by_reference and metric not in GRADED:
        unlabelled = (record for record in records if record.target is None)
        is_judged = any(output.agrees is not None for output in _outputs_in(unlabelled))
        if not is_judged and metric != "exact_match":
            _refuse_long_answers(config, records)
        return "agreement" if is_judged else "exact_match"
    if metric not in (None, "agreement"):
        return str(metric)
    if any(output.score is not None for output in _outputs_in(records)):
        return "recorded"
    if targets := [record.target for record in records if record.target is not None]:
        is_short = config.settings.answer_pattern or all(map(is_worked, targets))
        return "exact_match" if is_short else "chrf"
    if any(record.domain is not None for record in records):
        return "domain"
    raise records[0].error(
        "there is nothing to learn from: give rows a `target` or a `domain`, or outputs a `score`, "
        "or name a `reference` to agree with, or name a `judge` in the config and collect again"
        + records[0].hint("target")
    )


def _outputs_in(records: Iterable[Record]) -> Iterator[Output]:
    return (output for record in records for output in (record.outputs or {}).values() if output)


def is_labelled(record: Record, config: Config) -> bool:
    is_scored = any(o and o.score is not None for o in (record.outputs or {}).values())
    return record.target is not None or (is_scored and config.settings.kind.answer == "text")


def _by_reference(record: Record, config: Config) -> Record | None:
    """Return the row with the reference's answer as its target, unless it has a fair label.

    Feedback changes only what the row teaches.
    """
    if record.target is not None:
        return _overruled(record, record.target)
    degraded = record.extra.get("degraded")
    if isinstance(degraded, list) and config.reference in degraded:
        return None
    said = (record.outputs or {}).get(config.reference or "")
    target = said and config.plain_parser.answer_of(said)
    if target is None:
        return None
    row = replace(record, target=target)
    return replace(row, taught=_after_feedback(row, config))


def _overruled(record: Record, target: Any) -> Record:
    """Return the row with this target, and without the judge's verdicts about another answer."""
    outputs = {name: o and replace(o, agrees=None) for name, o in (record.outputs or {}).items()}
    return replace(record, target=target, outputs=outputs)


def _after_feedback(row: Record, config: Config) -> Record | None:
    """Return the row as a caller's word on the served answer leaves it, if that changes it."""
    if row.correction is not None:
        return _overruled(row, row.correction)
    score, served = row.extra.get("feedback_score"), row.extra.get("answer")
    if not isinstance(score, int | float):
        return None
    if config.settings.kind.answer == "text":
        said = (row.outputs or {}).items()
        return replace(row, outputs={n: _rated(o, str(served), score, config) for n, o in said})
    if (parts := config.plain_parser.parts) and score == 1:  # only then was every part right
        with suppress(SetupError):  # there was no answer, or the config has changed since
            return replace(row, target=parts.target(served))
    if not parts and score >= 0.5 and served in config.settings.labels:
        return replace(row, target=served)
    return None


def _rated(output: Output | None, served: str, score: float, config: Config) -> Output | None:
    answer = config.plain_parser.answer_in_target(served)
    is_served = output and output.label and is_same(output.label, answer)
    return replace(output, score=score) if output and is_served else output


def _refuse_long_answers(config: Config, records: Sequence[Record]) -> None:
    """Stop where equality would count nearly every answer but the reference's as wrong."""
    said = ((record.outputs or {}).get(config.reference or "") for record in records)
    answers = [output.label for output in said if output and output.label]
    lengths = [len(words_in(answer)) * (json_in(answer) is None) for answer in answers]
    if lengths and median(lengths) >= LONG_WORDS:
        raise InputError(
            f"{records[0].path}: the answers of {config.reference} are long, so hardly any other "
            "will equal them. Name a `judge` in the config and run `foe collect`, or set "
            "`metric: chrf` to count likeness, or `metric: exact_match` if only equal ones agree"
        )
