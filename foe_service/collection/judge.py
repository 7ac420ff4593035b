"""The judge's part of `collect`: it is asked like any expert, under the same cap and journal."""

import logging
import math
from collections import ChainMap
from collections.abc import Callable, Container, Iterable, Iterator

from foe_service.collection.journal import Entry, Journal
from foe_service.collection.table import RecordTable
from foe_service.config.loader import JUDGE
from foe_service.core.inputs import digest
from foe_service.data.judging import cases_in, judge_config, judge_mark, judged, judges_agreement
from foe_service.data.records import Record

log = logging.getLogger(__name__)


class JudgeQueue:
    """A record table with the judge's cases added to its questions."""

    def __init__(
        self, table: RecordTable, journal: Journal, refresh: bool, retry_nulls: bool
    ) -> None:
        self._agreement = judges_agreement(table.config, table.rows)
        self.config = judge_config(table.config, self._agreement)
        self.questions = ChainMap({}, table.questions)
        self._table = table
        self._refresh = refresh
        self._verdicts = {
            e.example: e
            for e in journal.entries()
            if e.expert == JUDGE and (e.output or not retry_nulls)
        }

    def enter(self, entry: Entry) -> None:
        if entry.expert == JUDGE:
            self._verdicts[entry.example] = entry
        else:
            self._table.enter(entry)

    def has_answers(self, expert: str) -> bool:
        if expert != JUDGE:
            return self._table.has_answers(expert)
        marks = (key for row in self._table.rows for key in row.fingerprints)
        return any(key.startswith(judge_mark("")) for key in marks)

    def wanted(self, rows: Iterable[str] | None = None) -> list[str]:
        """The cases of these rows, or of all, that the judge has yet to score."""
        wanted = {}
        for row, name, key in self._cases(rows):
            verdict = self._verdicts.get(key)
            if self._refresh:
                wanted[key] = not (verdict and verdict.refreshed)
            elif judge_mark(name) not in row.fingerprints:
                wanted[key] = not verdict
        return [key for key, is_open in wanted.items() if is_open]

    def rounds(self, unasked: Container[str], left: Callable[[], float]) -> Iterator[list[str]]:
        """Rows to ask about and then judge, so few at a time that the judge can still be paid."""
        rows = [key for key in self._table.questions if key in unasked or self.wanted([key])]
        done, costliest = 0, 0.0
        size = len(rows) if left() == math.inf else 1
        while batch := rows[done : done + size]:
            before = left()
            yield batch
            done += len(batch)
            costliest = max(costliest, (before - left()) / len(batch))
            size = max(1, int(min(done, left() / costliest / 2))) if costliest else done

    def fill_scores(self) -> None:
        stale, judge, read = 0, self.config.experts[JUDGE], self.config.parsers[JUDGE].align
        values = {key: read(e.output).value for key, e in self._verdicts.items() if e.output}
        highest = max(filter(None, values.values()), default=0)
        for row, name, key in self._cases(None):
            assert row.outputs is not None
            output, verdict, mark = row.outputs[name], self._verdicts.get(key), judge_mark(name)
            if output and verdict and (verdict.refreshed or mark not in row.fingerprints):
                row.outputs[name] = judged(output, values.get(key), judge, self._agreement, highest)
                row.fingerprints[mark] = verdict.fingerprint
            stale += row.fingerprints.get(mark) not in (None, judge.fingerprint)
        if stale:
            log.warning(
                "The judge has changed since %d of its scores; `--refresh judge` asks it again",
                stale,
            )

    def _cases(self, rows: Iterable[str] | None) -> Iterator[tuple[Record, str, str]]:
        """Each text's row, expert and case. A score that came from elsewhere is left alone."""
        questions = self._table.questions
        for row in questions.values() if rows is None else (questions[key] for key in rows):
            scored = {n for n, o in (row.outputs or {}).items() if o and o.score is not None}
            for name, case in cases_in(row, self._table.config, self._agreement):
                if name not in scored or judge_mark(name) in row.fingerprints:
                    key = digest(case).hex()
                    self.questions[key] = Record(input=case, path=row.path, line=row.line)
                    yield row, name, key
