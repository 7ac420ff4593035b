"""Telling which rows are one question, among the examples and the records of earlier runs."""

import logging
from collections import Counter, defaultdict, deque
from collections.abc import Container, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from experts.core.inputs import parts_of
from experts.core.parsing.answers import canonical
from experts.core.types import Options
from foe_service.core.inputs import digest
from foe_service.data.judging import judge_mark
from foe_service.data.records import Record

log = logging.getLogger(__name__)


def key_of(row: Record, folder: Path) -> str:
    """Rows with the same id, input and settings are one question, and share their outputs."""
    options = row.options or Options()
    settings = options.sampling, options.features, options.max_output_tokens
    item = list(parts_of(row.input).items()) or row.input_from(folder)  # a pair has an order
    return digest(row.id, item, *(settings if any(settings) else ())).hex()


def bare_key_of(row: Record, folder: Path) -> str:
    """The key in a journal from a release that sent no settings."""
    return key_of(replace(row, options=None), folder)


def as_asked(rows: Sequence[Record], asked: Container[str], folder: Path) -> list[Record]:
    """A chat that the experts have been shown with its answer stays so, and is not paid for again.

    Given the question alone, those outputs would pass for honest ones.
    """
    return [r.uncut if r.uncut and bare_key_of(r.uncut, folder) in asked else r for r in rows]


def questions_in(rows: Iterable[Record], folder: Path) -> dict[str, Record]:
    """Return the first row of each question. One that repeats it with other outputs gets an id."""
    questions: dict[str, Record] = {}
    repeats = Counter[str]()
    for row in rows:
        first = questions.setdefault(key := key_of(row, folder), row)
        known = first.outputs or {}
        if any(known.get(name, o) != o for name, o in (row.outputs or {}).items()):
            repeats[key] += 1
            row.id = f"{key[:12]}-{repeats[key] + 1}"
            first = questions.setdefault(key_of(row, folder), row)
        _merge(first, row)
        row.outputs, row.fingerprints = first.outputs, first.fingerprints
    return questions


def join(rows: list[Record], earlier: Iterable[Record], path: Path) -> dict[str, Record]:
    """Give `rows` all that the records in `path` hold. Returns those that are of no example."""
    by_id = {row.id: row for row in rows if row.id is not None}
    twins: dict[str, deque[Record]] = defaultdict(deque)
    for example in rows:
        twins[key_of(example, path.parent)].append(example)
    questions = {key: same[0] for key, same in twins.items()}
    others, overruled = {}, 0
    for record in earlier:
        if row := questions.get(key := key_of(record, path.parent)):
            if twins[key]:
                _check_answer_has_one_use(twins[key][0], record)
                overruled += _keep_notes(twins[key].popleft(), record)
            elif _notes(record) != _notes(row):  # one more row with this input, and no copy
                rows.append(replace(record, outputs=row.outputs, fingerprints=row.fingerprints))
            _merge(row, record)
        elif record.id in by_id:
            raise by_id[record.id].error(
                f"the id {record.id!r} has another input or other settings in "
                f"{record.path}:{record.line}; give the example a new id, or delete that line "
                "to have it asked again"
            )
        else:
            others[key] = record
            rows.append(record)
    if overruled:
        log.warning(
            "%d rows of %s differ from the examples, whose targets and other columns hold",
            *(overruled, path),
        )
    return others


def _check_answer_has_one_use(row: Record, earlier: Record) -> None:
    """As both the target and an expert's output, a chat's answer would make that expert perfect."""
    if row.uncut is None or row.uncut.target is not None:
        return
    ours, theirs = (
        (record.outputs or {}).keys() - record.fingerprints.keys() - set(row.uncut.outputs or ())
        for record in (row, earlier)
    )
    if row.target is not None and earlier.target != row.target and theirs:
        raise row.error(
            f"in {earlier.path}, its last message is an output and not the target; "
            f"pass --logged-as {min(theirs)} again, or name a new file"
        )
    said = {
        canonical(o.text or "") for name, o in (row.outputs or {}).items() if o and name in ours
    }
    if not theirs and earlier.target is not None and canonical(str(earlier.target)) in said:
        raise row.error(
            f"in {earlier.path}, its last message is the target and not an output; "
            "leave --logged-as out, or name a new file"
        )


def _notes(row: Record) -> dict[str, Any]:
    return row.extra | {"target": row.target, "domain": row.domain}


def _keep_notes(row: Record, earlier: Record) -> bool:
    """Keep what a user has added to the records. Says whether the example overrules any of it."""
    ours, theirs = _notes(row), _notes(earlier)
    kept = ours | {key: value for key, value in theirs.items() if ours.get(key) is None}
    overruled = any(value not in (None, kept[key]) for key, value in theirs.items())
    row.target, row.domain, row.extra = kept.pop("target"), kept.pop("domain"), kept
    return overruled


def _merge(row: Record, other: Record) -> None:
    """Give `row` the outputs of `other`, each with its fingerprint or its lack of one."""
    if row.outputs is None:
        row.outputs = {}
    for name, output in (other.outputs or {}).items():
        row.outputs[name] = output
        for key in (name, judge_mark(name)):
            if key in other.fingerprints:
                row.fingerprints[key] = other.fingerprints[key]
            else:
                row.fingerprints.pop(key, None)
