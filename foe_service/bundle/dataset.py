"""From a file of records to the arrays that training and evaluation work on."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from heapq import nlargest
from pathlib import Path
from typing import Any, Self

import numpy as np

from experts.chat.common import without
from experts.core.chat import Usage
from experts.core.meter import BYTES_PER_TOKEN, Meter, Size
from experts.core.types import Output
from foe_service.config.loader import STUDENT, Config
from foe_service.core.errors import InputError
from foe_service.data.conversations import turns_of
from foe_service.data.records import Record, read_records
from foe_service.data.sources import Source
from foe_service.data.traffic import fair_traffic
from foe_service.data.unread import report_unread
from frugal.conversations import Turns
from fuser.arrays import Bools, Floats
from fuser.evidence import Evidence
from fuser.input_measures import Query
from fuser.roster import Roster
from fuser.student import Guess
from fuser.tasks.base import Examples, Outputs, Task
from fuser.tasks.classification import MAX_LABELS_KEPT

UNCHANGED_SHARE = 0.95
QUOTING_BYTES = 20  # around a draft, with its expert's name


@dataclass(frozen=True)
class Dataset:
    """Encoded records, with what each call reported of its cost."""

    examples: Examples
    reported: Floats  # [rows, experts, Usage]; NaN where not given
    size: Floats  # [rows]: the most tokens that the input makes; 0 where there is none
    lengths: Floats  # [rows, 2]: the bytes of the input, and of its tools and format
    missing: Bools  # [rows, experts]: never asked, though a live request could ask it
    written: Floats  # [rows, experts]: the bytes of each reply; NaN where they were not kept
    turns: Turns

    def __len__(self) -> int:
        return len(self.examples)

    def take(self, rows: Any) -> Self:
        tables = self.reported[rows], self.size[rows], self.lengths[rows], self.missing[rows]
        return type(self)(
            self.examples.take(rows), *tables, self.written[rows], self.turns.take(rows)
        )

    @cached_property
    def usual_bytes(self) -> float:
        """The mean length of the inputs, which stands in for one that is not given."""
        return float(self.lengths[self.size > 0, 0].mean()) if self.size.any() else 0.0

    @cached_property
    def draft_bytes(self) -> Floats:
        """[rows, experts]: about how long the drafts were that each read."""
        roster = self.examples.evidence.roster
        if not roster.reads:
            return np.zeros(self.written.shape)
        return (self.written + QUOTING_BYTES) @ roster.drafts.T

    def lengths_or(self, usual_bytes: float) -> Floats:
        return np.where(self.size[:, None] > 0, self.lengths, [usual_bytes, 0])

    def usage(self, column: int, meter: Meter, usual_bytes: float) -> Any:
        """Return an expert's `Usage` in arrays of [rows, 1], with estimates where it gave none."""
        tokens = self.lengths_or(usual_bytes).sum(1, keepdims=True) / BYTES_PER_TOKEN
        tokens = tokens + self.draft_bytes[:, column, None] / BYTES_PER_TOKEN / meter.copies
        reported = self.reported[:, column].T[:, :, None]
        return meter.completed(reported, tokens, self.written[:, column, None])

    def changed(self, change: Callable[[Evidence], Evidence]) -> Self:
        return replace(
            self, examples=replace(self.examples, evidence=change(self.examples.evidence))
        )

    def where_able(self, able: Bools) -> Self:
        """An expert who cannot take a row's request leaves no gap in it."""
        return replace(self, missing=self.missing & able)

    def reading(self, input_features: Floats) -> Self:
        return self.changed(partial(replace, input_features=input_features))

    def under(self, roster: Roster) -> Self:
        """With its columns known as samples, and its calls open to being cut off."""
        tokens = self.reported[:, :, 2] if roster.token_caps else None
        evidence = replace(self.examples.evidence, roster=roster)
        return replace(
            self, examples=replace(self.examples, evidence=evidence, output_tokens=tokens)
        )

    def costliest(self) -> Self:
        """The rows on which each expert reported its most money, input tokens and output tokens."""
        beyond_size = self.reported[:, :, :4] - self.size[:, None, None] * [0, 1, 0, 0]
        return self.take(np.unique(np.nan_to_num(beyond_size, nan=-1e300).argmax(0)))

    @classmethod
    def encode(cls, records: Sequence[Record], names: Sequence[str], task: Task) -> Self:
        """As yet without input features."""
        outputs, blind = [usable(record, names) for record in records], np.zeros((len(records), 0))
        asked = np.array([[name in (r.outputs or ()) for name in names] for r in records])
        truth = task.truth([record.target for record in records], outputs)
        reported = np.full((*asked.shape, len(Usage._fields)), np.nan)
        written = np.zeros(asked.shape)
        for row, record in enumerate(records):
            for expert, output in enumerate(map((record.outputs or {}).get, names)):
                if output:
                    reported[row, expert] = output.usage
                    written[row, expert] = output.bytes_written
        size, lengths = np.zeros(len(records)), np.zeros((len(records), 2))
        for row, record in enumerate(records):
            if (item := record.input) is not None:
                size[row], *lengths[row] = Size.of(item, record.options)
        evidence = task.encode(outputs, blind, [record.input for record in records])
        examples = Examples(evidence, truth, asked)
        return cls(examples, reported, size, lengths, ~asked, written, turns_of(records))


def queries_in(records: Iterable[Record]) -> Iterator[Query]:
    return ((record.load_input(), record.options) for record in records)


def with_guesses(records: Sequence[Record], guesses: Sequence[Guess | None]) -> list[Record]:
    """Give the rows this student's outputs, in place of any that an earlier one left there."""
    rows = []
    for record, guess in zip(records, guesses, strict=True):
        outputs = without(record.outputs or {}, STUDENT)
        if guess and not guess.is_strange:
            outputs[STUDENT] = guess.output
        rows.append(
            replace(record, outputs=outputs, fingerprints=without(record.fingerprints, STUDENT))
        )
    return rows


def usable(record: Record, names: Sequence[str]) -> Outputs:
    outputs = record.outputs or {}
    return {
        k: output for k, name in enumerate(names) if (output := outputs.get(name)) and output.usable
    }


def read_collected(source: Source, config: Config) -> list[Record]:
    if not source.path.exists() and Path(f"{source.path}.journal").exists():
        raise InputError(f"{source.path}: `foe collect` has not finished it; run that again")
    records = []
    for record in read_records(replace(source, audited_only=True), config):
        if record.outputs is None:
            raise record.error(f"this row has no `outputs`; {_how_to_get_outputs(config)}")
        record.outputs = {name: o and _trimmed(o) for name, o in record.outputs.items()}
        records.append(record)
    if not records:
        raise InputError(f"{source.path}: there are no records in it")
    report_unread(records, config)
    return fair_traffic(records, config)


def _how_to_get_outputs(config: Config) -> str:
    fix = "run `foe collect` on the examples first"
    if config.wants_student:
        fix += ". A few hundred will do: `foe train` takes other labelled rows with --examples"
    return fix


def _trimmed(output: Output) -> Output:
    """Drop what encoding will drop, early: a thousand probabilities an output would fill memory."""
    if output.reasoning and output.output_tokens is not None:
        output = replace(output, reasoning="")
    if output.probs is None or len(output.probs) <= MAX_LABELS_KEPT:
        return output
    least = nlargest(MAX_LABELS_KEPT, output.probs.values())[-1]
    named = set(output.labels or ())
    kept = {k: p for k, p in output.probs.items() if (p >= least and p > 0) or k in named}
    return replace(output, probs=kept)


def telling_fingerprint(marks: Iterable[str | None], current: str | None) -> str | None:
    """Return the commonest, but not the current one if more than a few rows are of another."""
    counts = Counter(filter(None, marks))
    if current and current in counts and counts[current] < UNCHANGED_SHARE * counts.total():
        del counts[current]
    return counts.most_common(1)[0][0] if counts else None
