"""The stored requests that were not audited, but that can teach the student all the same."""

from dataclasses import replace

from foe_service.bundle.bundle import Truth
from foe_service.config.loader import Config
from foe_service.data.records import Record, read_records
from foe_service.data.sources import Source
from foe_service.monitoring.staleness import Staleness


def examples_in(store: Source, config: Config, truth: Truth, staleness: Staleness) -> list[Record]:
    """Return those with a caller's correction, or with the reference's answer if that is the truth.

    They are no fair sample, since the reference gets what the student finds hard. But those are the
    ones that it has most to learn from, and they have been paid for.
    """
    if not config.wants_student:
        return []
    examples = []
    for row in read_records(replace(store, audited_only=False), config):
        if row.extra["audited"]:
            continue
        target, reference = row.target, config.reference or ""
        said = (row.outputs or {}).get(reference) if truth.by_reference else None
        if target is None and said and not staleness.is_stale(row, reference):
            target = config.plain_parser.answer_of(said)
        if target is not None:
            examples.append(replace(row, target=target, outputs=None))
    return examples
