"""Records that a gateway served, and which of them and of their labels are a fair sample.

A row or a label is *fair* if it was taken whatever the answer. Only fair ones measure, certify or
decide. Audits are fair. The outputs that a planner chose to get are not, and neither is feedback,
which people send mostly where an answer was wrong.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from foe_service.config.loader import Config
from foe_service.core.errors import InputError
from foe_service.core.inputs import digest
from foe_service.data.abilities import able_for
from foe_service.data.records import Record

log = logging.getLogger(__name__)

COMPLETED_SHARE = 0.95  # of the rows that `collect` has been through; an expert may fail on some
LABELLED_SHARE, MIN_LABELLED = 0.99, 20  # where callers label every request


def served_at(record: Record) -> str | None:
    """Return when it was served, if the row came from a store."""
    moment = record.extra.get("served_at")
    return moment if isinstance(moment, str) and "audited" in record.extra else None


def fair_traffic(records: list[Record], config: Config) -> list[Record]:
    """Leave out the served rows that are not fair, and make unfair targets corrections."""
    if not any(map(served_at, records)):
        return records
    if len({str(record.extra.get("route")) for record in records if served_at(record)}) > 1:
        message = "holds the requests of several routes; export one of them with --route"
        raise InputError(f"{records[0].path}: {message}")
    return _with_corrections_apart(_without_repeats(_without_partial(records, config)))


def _without_partial(records: list[Record], config: Config) -> list[Record]:
    """Keep the requests that were not audited only as far as `collect` has completed them.

    Beyond that, those that have every output are the hard ones.
    """
    unaudited = [r for r in records if served_at(r) and r.extra["audited"] is False]
    if not unaudited:
        return records
    recorded = {name for record in records for name in record.outputs or ()}
    lacks = [
        [n in recorded and n not in (r.outputs or ()) for n in config.calls] for r in unaudited
    ]
    is_whole = ~(able_for(config, unaudited) & lacks).any(1)
    shares = is_whole.cumsum() / np.arange(1, len(unaudited) + 1)
    completed = np.flatnonzero(shares >= COMPLETED_SHARE).max(initial=-1) + 1
    if completed < min(MIN_LABELLED, len(unaudited)):  # so few may be whole by chance
        completed = 0
    left_out = set(map(id, unaudited[completed:]))
    fix = "`foe collect` can complete them"
    if len(left_out) == len(records):
        raise InputError(
            f"{records[0].path}: its requests were not audited, and lack outputs; {fix}"
        )
    if left_out:
        log.warning("%d requests were not audited, and are left out; %s", len(left_out), fix)
    return [record for record in records if id(record) not in left_out]


def _without_repeats(records: list[Record]) -> list[Record]:
    """Keep one of the requests in which a key sent the same input, with a target if any has one."""
    kept: dict[object, Record] = {}
    for row in records:
        name: object = id(row)
        if served_at(row) and row.input is not None:
            name = digest(row.extra.get("key"), row.input, row.options and row.options.features)
        if kept.setdefault(name, row).target is None and row.target is not None:
            kept[name] = row
    if repeats := len(records) - len(kept):
        log.warning("%d requests repeat an earlier one of their key, and count once", repeats)
    return list(kept.values())


def _with_corrections_apart(records: list[Record]) -> list[Record]:
    unpicked = [record for record in records if served_at(record) and "picked" not in record.extra]
    if _are_all_labelled(unpicked):
        return records
    corrected = {id(record) for record in unpicked if record.target is not None}
    return [as_correction(row) if id(row) in corrected else row for row in records]


def _are_all_labelled(records: Sequence[Record]) -> bool:
    """Return whether they are, from the first label to the last, and those are most of them."""
    places = [place for place, record in enumerate(records) if record.target is not None]
    if len(places) < max(MIN_LABELLED, len(records) / 2):
        return len(places) == len(records)
    return len(places) >= LABELLED_SHARE * (places[-1] - places[0] + 1)


def as_correction(record: Record) -> Record:
    """Return the row without a label, but with its target kept to learn from."""
    extra = {key: value for key, value in record.extra.items() if key != "picked"}
    return replace(record, target=None, correction=record.target, extra=extra)
