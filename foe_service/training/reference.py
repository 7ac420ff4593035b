"""Without labels, the reference's answer stands in for each row's target."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from statistics import median
from typing import Any

from experts.core.errors import SetupError
from experts.core.parsing.answers import Parts, canonical, json_in
from experts.core.types import Output
from foe_service.config.loader import Config
from foe_service.data.labels import fair_sample
from foe_service.data.records import Record
from foe_service.training.rows import MIN_ROWS

log = logging.getLogger(__name__)

LONG_WORDS = 12  # answers of this length are hardly ever equal


def with_truth(config: Config, records: Sequence[Record]) -> Sequence[Record]:
    """The rows that can be judged."""
    rows, unlabelled = by_truth(config, records)
    if unlabelled:
        log.warning("%d rows have no `target` or `score`, and are left out", len(unlabelled))
    return rows


def by_truth(config: Config, records: Sequence[Record]) -> tuple[Sequence[Record], list[Record]]:
    """The rows with a truth, and the rest. A little feedback only corrects the reference."""
    metric = config.settings.metric or ""
    labelled = [record for record in records if is_labelled(record, config)]
    if metric == "domain" or ":" in metric or not (labelled or config.reference):
        return records, []
    is_enough = 2 * len(labelled) >= len(records) or sum(fair_sample(labelled, True)) >= MIN_ROWS
    if config.reference is None or is_enough:
        return labelled, [record for record in records if not is_labelled(record, config)]
    rows = [row for record in records if (row := _by_reference(record, config))]
    if not rows:
        raise records[0].error(
            f"no row has a `target`, or an answer of the reference {config.reference!r} to stand in"
        )
    log.info("Quality is agreement with the reference, %s", config.reference)
    if labelled:
        log.info("On %d rows, a `target` or a `score` overrules it", len(labelled))
    if left_out := len(records) - len(rows):
        log.warning("%d rows are left out, for want of a sound answer of the reference", left_out)
    if config.settings.kind.answer == "text" and metric in ("", "exact_match", "recorded"):
        _warn_of_long_answers(rows)
    return rows, []


def is_labelled(record: Record, config: Config) -> bool:
    is_scored = any(o and o.score is not None for o in (record.outputs or {}).values())
    return record.target is not None or (is_scored and config.settings.kind.answer == "text")


def _by_reference(record: Record, config: Config) -> Record | None:
    outputs = record.outputs or {}
    if record.target is not None:  # the judge's verdicts were about another answer
        outputs = {name: o and replace(o, agrees=None) for name, o in outputs.items()}
        return replace(record, outputs=outputs, by_reference=True)
    degraded = record.extra.get("degraded")
    if isinstance(degraded, list) and config.reference in degraded:
        return None
    parser = config.plain_parser
    target = (said := outputs.get(config.reference or "")) and parser.answer_of(said)
    score, served = record.extra.get("feedback_score"), record.extra.get("answer")
    if isinstance(score, int | float):  # a user's word on the answer that was served
        if config.settings.kind.answer == "text":
            outputs = {n: _rated(o, str(served), score, config) for n, o in outputs.items()}
        elif parser.parts:
            target = _rated_parts(target, served, score, parser.parts)
        elif served in config.settings.labels:
            target = served if score >= 0.5 else None if target == served else target
    if target is None:
        return None
    return replace(record, target=target, outputs=outputs, by_reference=True)


def _rated_parts(target: Any, served: Any, score: float, parts: Parts) -> Any:
    """Only a full score says that every part was right."""
    try:
        served = parts.target(served)
    except SetupError:  # there was no answer, or the config has changed since
        return target
    if score == 1:
        return served
    return None if score < 0.5 and target == served else target


def _rated(output: Output | None, served: str, score: float, config: Config) -> Output | None:
    answer = config.plain_parser.answer_in_target(served)
    is_same = output and output.label and canonical(output.label) == canonical(answer)
    return replace(output, score=score) if output and is_same else output


def _warn_of_long_answers(rows: Sequence[Record]) -> None:
    outputs = (output for row in rows for output in (row.outputs or {}).values() if output)
    lengths = [len(row.target.split()) for row in rows if json_in(row.target) is None]
    if lengths and median(lengths) >= LONG_WORDS and all(o.agrees is None for o in outputs):
        log.warning(
            "These answers are long, and agree only where they are equal. To count those that say "
            "the same in other words, name a `judge` in the config and run `foe collect`"
        )
