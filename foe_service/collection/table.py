"""The records that `collect` fills: the examples, all that earlier runs learnt, and their file."""

import logging
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from experts.core.calls import Call, samples_of
from experts.core.drafts import is_draft
from foe_service.collection.joining import as_asked, bare_key_of, join, questions_in
from foe_service.collection.journal import Entry, Journal
from foe_service.config.abilities import able_experts
from foe_service.config.loader import Config
from foe_service.core.errors import InputError
from foe_service.core.files import check_format, suffix_of, write_json_array, write_json_lines
from foe_service.data.chat_answers import SHOWN
from foe_service.data.judging import judge_mark
from foe_service.data.records import Record, read_records
from foe_service.data.sources import Source
from foe_service.data.tables.conversion import TABLES, open_table, write_table

log = logging.getLogger(__name__)


class Cell(NamedTuple):
    """A place for one output in the records."""

    key: str  # of its question
    name: str  # the expert's, or that of one of its samples


class RecordTable:
    """The rows being collected, and who has yet to answer each."""

    def __init__(self, config: Config, examples: Source, destination: Path) -> None:
        check_destination(destination, examples, config)
        self.config = config
        self.destination = destination
        self.rows = list(read_records(examples, config, align=False))
        if not self.rows:
            raise InputError(f"{examples.path}: there are no examples in it")
        for row in self.rows:
            row.require_input()
        check_chats_survive(destination, self.rows)
        self.questions: dict[str, Record] = {}
        self.others: dict[str, Record] = {}  # earlier records that are not among these examples
        self.refreshed: set[Cell] = set()
        self._able: dict[str, list[str]] = {}  # who may be asked each question that has settings

    def resume(self, journal: Journal) -> None:
        """Find the questions, and what is known of them."""
        path, entries = self.destination, list(journal.entries())
        earlier = []
        if path.exists():
            earlier = list(read_records(Source(path), self.config, align=False))
        asked = {entry.example for entry in entries}
        asked |= {bare_key_of(record, path.parent) for record in earlier if record.fingerprints}
        rows = as_asked(self.rows, asked, path.parent)
        shown = [row for row, example in zip(rows, self.rows, strict=True) if row is not example]
        if shown and not earlier:  # reading those has said so
            log.warning("%s:%d: %s", shown[0].path, shown[0].line, SHOWN)
        self.rows, self.questions = rows, questions_in(rows, path.parent)
        self.others = join(self.rows, earlier, path)
        self._enter_journal(entries)
        self._find_able()

    def _enter_journal(self, entries: Iterable[Entry]) -> None:
        with_settings = defaultdict(list)
        for key, row in (self.questions | self.others).items():
            with_settings[bare_key_of(row, self.destination.parent)].append(key)
        bare = 0
        for entry in entries:
            is_known = entry.example in self.questions or entry.example in self.others
            for key in [entry.example] if is_known else with_settings[entry.example]:
                bare += not is_known
                self.enter(replace(entry, example=key))
        if bare:
            log.warning(
                "%d answers in the journal were given without their rows' tools and settings, "
                "and are kept; `--refresh NAME` asks an expert again",
                bare,
            )

    def _find_able(self) -> None:
        live = [name for name, spec in self.config.experts.items() if spec.kind]
        for key, row in self.questions.items():
            try:
                if row.options and live:
                    self._able[key], row.options, _ = able_experts(self.config, live, row.options)
            except InputError as error:
                if not row.fingerprints:
                    raise row.error(str(error)) from None
                self._able[key] = []  # it has been collected, and stays as it is

    def unable(self, expert: str) -> int:
        """How many questions need what this expert does not support."""
        return sum(expert not in samples for samples in self._able.values())

    def enter(self, entry: Entry) -> None:
        if row := self.questions.get(entry.example) or self.others.get(entry.example):
            if row.outputs is None:
                row.outputs = {}
            row.outputs[entry.expert] = entry.output
            row.fingerprints[entry.expert] = entry.fingerprint
            row.fingerprints.pop(judge_mark(entry.expert), None)
            self._forget_readers(row, Cell(entry.example, entry.expert))
            if entry.expert == self.config.reference:
                _forget_verdicts(row)
            sample = self.config.calls.get(entry.expert)
            spec = sample and self.config.experts[sample.expert]
            if entry.refreshed and spec and spec.fingerprint == entry.fingerprint:
                self.refreshed.add(Cell(entry.example, entry.expert))

    def _forget_readers(self, row: Record, draft: Cell) -> None:
        """Drop the outputs that were made from an earlier draft."""
        for name in self._readers.get(draft.name, ()):
            (row.outputs or {}).pop(name, None)
            row.fingerprints.pop(name, None)
            row.fingerprints.pop(judge_mark(name), None)
            self.refreshed.discard(Cell(draft.key, name))

    @cached_property
    def _readers(self) -> dict[str, list[str]]:
        """By expert, the calls that need its output."""
        readers = defaultdict(list)
        for name, call in self.config.calls.items():
            for draft in self.config.drafts_of(call.expert):
                readers[draft].append(name)
        return readers

    def wanted(self, refresh: Collection[str]) -> dict[str, dict[str, list[Cell]]]:
        """For each live expert: the questions that it has yet to answer, and with which samples."""
        wanted: dict[str, dict[str, list[Cell]]] = {}
        for expert in chain(*self.config.stages):
            spec, names = self.config.experts[expert], self._names(expert)
            if not spec.kind:
                continue
            wanted[expert] = {}
            for key in self.questions:
                coming = [
                    draft
                    for draft in spec.reads
                    if Cell(key, draft) in wanted.get(draft, {}).get(key, ())
                ]
                cells = [Cell(key, name) for name in names if name in self._able.get(key, names)]
                cells = [cell for cell in cells if coming or self._lacks(cell, expert in refresh)]
                if cells and all(
                    draft in coming or self._has_draft(key, draft) for draft in spec.reads
                ):
                    wanted[expert][key] = cells
        return wanted

    def is_ready(self, cell: Cell, is_refreshed: bool) -> bool:
        """Return whether a wanted cell can be asked now. A reader's waits for its new drafts."""
        reads = self.config.experts[self.config.calls[cell.name].expert].reads
        return self._lacks(cell, is_refreshed) and all(self._has_draft(cell.key, d) for d in reads)

    def _lacks(self, cell: Cell, is_refreshed: bool) -> bool:
        if is_refreshed:
            return cell not in self.refreshed
        return cell.name not in (self.questions[cell.key].outputs or {})

    def _has_draft(self, key: str, name: str) -> bool:
        output = (self.questions[key].outputs or {}).get(name)
        return is_draft(
            output and (output if output.usable else self.config.parsers[name].align(output))
        )

    def has_answers(self, expert: str) -> bool:
        names = self._names(expert)
        return any((row.outputs or {}).get(name) for row in self.rows for name in names)

    def _names(self, expert: str) -> list[str]:
        return [sample.name for sample in samples_of(expert, self.config.experts[expert].samples)]

    def forget_nulls(self, experts: Collection[str]) -> None:
        """So that these experts, and the judge, are asked again where they failed."""
        names = {name for expert in experts for name in self._names(expert)}
        for row in self.questions.values():
            for name, output in list((row.outputs or {}).items()):
                if output is None and name in names and row.outputs:
                    del row.outputs[name]
                    row.fingerprints.pop(name, None)
                elif output and output.score is None and output.agrees is None:
                    row.fingerprints.pop(judge_mark(name), None)

    def write(self) -> None:
        write_records(self.destination, self.rows, self.config)
        for name, spec in self.config.experts.items():
            marks = (row.fingerprints.get(n) for n in self._names(name) for row in self.rows)
            if spec.kind and (stale := sum(mark not in (None, spec.fingerprint) for mark in marks)):
                log.warning(
                    "%s has changed since %d of its answers; `--refresh %s` asks it again",
                    *(name, stale, name),
                )


def _forget_verdicts(row: Record) -> None:
    """They compared each text with an earlier answer of the reference."""
    for name, output in (row.outputs or {}).items():
        if row.outputs and output and output.agrees is not None:
            row.outputs[name] = replace(output, agrees=None)
            row.fingerprints.pop(judge_mark(name), None)


def check_destination(path: Path, examples: Source, config: Config) -> None:
    check_format(path)
    if suffix_of(path) == ".xlsx":
        raise InputError(f"{path}: xlsx is read, not written; name a .csv, which Excel opens")
    if not path.exists():
        return
    if not path.is_file():
        raise InputError(f"{path}: is not a file; name one, such as records.jsonl")
    if (examples.columns or examples.header) and examples.path.resolve() == path.resolve():
        raise InputError(f"{path}: writing to it would rename its columns; name a new file")
    if suffix_of(path) in TABLES and path.stat().st_size:
        table = open_table(path, Source(path).layout(config))
        if table.titled or not table.collected:
            raise InputError(
                f"{path}: this table is not as `collect` writes one, and writing to it would lose "
                "its layout; name a new file, which can start from this one as its examples"
            )


def check_chats_survive(path: Path, rows: Sequence[Record]) -> None:
    """A target holds less than the message that it came from, so the original must stay."""
    if any(row.uncut for row in rows) and rows[0].path.resolve() == path.resolve():
        raise InputError(
            f"{path}: writing to it would take the answers out of its chats; name a new file"
        )


def write_records(path: Path, rows: Sequence[Record], config: Config) -> None:
    records = (_ordered(row).to_json(path.parent) for row in rows)
    if suffix_of(path) in TABLES:
        write_table(path, list(records), Source(path).layout(config))
    else:
        (write_json_array if suffix_of(path) == ".json" else write_json_lines)(path, records)


def _ordered(row: Record) -> Record:
    """Answers arrive in any order; the file should not show it."""
    outputs = dict(sorted((row.outputs or {}).items(), key=lambda pair: Call.named(pair[0])))
    return replace(row, outputs=outputs, fingerprints=dict(sorted(row.fingerprints.items())))
