"""One run of `collect`: sharing the money out among the experts, and journalling what they say."""

import asyncio
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import chain

from tqdm import tqdm

from experts.core.types import Output
from foe_service.collection.asker import Asker
from foe_service.collection.journal import Entry, Journal
from foe_service.collection.judge import JudgeQueue
from foe_service.collection.table import Cell, RecordTable
from foe_service.config.loader import JUDGE
from foe_service.core.constants import ROUNDING
from foe_service.data.conversations import previous_turns
from foe_service.pool.payment import Account
from foe_service.pool.pool import Pool

Wanted = Mapping[str, Mapping[str, list[Cell]]]  # by expert, and then by question
Work = dict[str, list[list[Cell]]]  # each expert's questions in turn, as the samples they lack


@dataclass
class Collected:
    """What one run spent, got and left undone. An expert's counts are over all its samples."""

    spent: float = 0.0
    answers: Counter[str] = field(default_factory=Counter)
    failures: Counter[str] = field(default_factory=Counter)  # recorded, and of no use
    outages: Counter[str] = field(default_factory=Counter)  # left absent
    missing: int = 0  # answers that a rerun would ask for
    capped: bool = False
    stopped: dict[str, str] = field(default_factory=dict)  # why an expert was asked no more


class Run:
    """One pass of asking experts side by side, under one cap on spend."""

    def __init__(
        self,
        pool: Pool,
        records: RecordTable,
        queue: JudgeQueue | None,
        journal: Journal,
        progress: tqdm,
        max_spend: float,
        refresh: Collection[str],
    ) -> None:
        table = queue or records
        self._records, self._table, self._journal = records, table, journal
        self._waiting: dict[str, list[Cell]] = defaultdict(list)  # readers' cells, for their drafts
        self._stages = [*records.config.stages, [JUDGE] if queue else []]
        self._progress, self._refresh = progress, refresh
        self._account = Account(max_spend * ROUNDING)
        previous = previous_turns(table.questions)
        self._askers = {
            name: Asker(
                expert,
                table.questions,
                self._account,
                self._enter,
                table.has_answers(name),
                previous,
            )
            for name, expert in pool.items()
        }

    @property
    def _money_left(self) -> float:
        return max(self._account.left, 0)

    async def ask(self, wanted: Wanted) -> None:
        await self._ask_all({name: list(own.values()) for name, own in wanted.items()})
        await self._finish(wanted)

    async def ask_and_judge(self, wanted: Wanted, queue: JudgeQueue) -> None:
        judged = set[str]()

        async def judge(rows: list[str] | None) -> None:
            cases = [case for case in queue.wanted(rows) if case not in judged]
            judged.update(cases)
            self._progress.total += len(cases)
            await self._ask_all({JUDGE: [[Cell(case, JUDGE)] for case in cases]} if cases else {})

        for rows in queue.rounds(set(chain(*wanted.values())), lambda: self._money_left):
            await self._ask_all(
                {n: [own[k] for k in rows if k in own] for n, own in wanted.items()}
            )
            await judge(rows)
            if self._account.refused:
                break
        await self._finish(wanted)
        await judge(None)  # the texts that came only on asking again
        await self._finish(self._askers.keys() & {JUDGE})

    def tally(self, missing: int) -> Collected:
        askers = self._askers.items()
        return Collected(
            spent=self._account.spent,
            answers=+Counter({name: asker.answers for name, asker in askers}),
            failures=+Counter({name: asker.abstentions for name, asker in askers}),
            outages=+Counter({name: len(asker.left) for name, asker in askers}),
            missing=missing,
            capped=self._account.refused,
            stopped={name: asker.stopped for name, asker in askers if asker.stopped},
        )

    async def _ask_all(self, work: Work) -> None:
        if self._account.cap < math.inf:
            # Rounds grow from one row, since what a call really costs, and how often a batch has to
            # be asked again, shows only in the asking.
            work, rows = await self._ask_first(work, dict.fromkeys(work, 1)), 1
            while any((counts := self._shares(work, rows := 2 * rows)).values()):
                work = await self._ask_first(work, counts)
        await self._ask_first(work, {name: len(own) for name, own in work.items()})

    def _shares(self, work: Work, max_rows: int) -> dict[str, int]:
        """Each expert takes the same share of its questions, so that rows end up whole."""
        work = {name: [] if self._askers[name].stopped else own for name, own in work.items()}
        total = sum(self._askers[name].worst(b) for name, own in work.items() for b in chain(*own))
        longest = max([1, *map(len, work.values())])
        share = self._money_left / total if total else 1
        if share < 2:  # half of the money is kept for asking again
            share = min(max(share / 2, min(share, 1 / longest)), max_rows / longest)
        return {name: int(len(own) * min(share, 1) + 1e-9) for name, own in work.items()}

    async def _ask_first(self, work: Work, counts: dict[str, int]) -> Work:
        """Ask each expert so many of its questions, side by side. Returns those left."""
        first = {name: list(chain(*own[: counts[name]])) for name, own in work.items()}
        if self._account.cap < math.inf:
            self._account.spare = self._spare(first)
        for stage in self._stages:
            own = {name: self._ready(name, first[name]) for name in stage if name in first}
            await asyncio.gather(*(self._askers[name].ask(cells) for name, cells in own.items()))
        self._raise_config_error()
        return {name: own[counts[name] :] for name, own in work.items()}

    def _ready(self, name: str, cells: list[Cell]) -> list[Cell]:
        """Return the cells that can be asked now, and keep the others for the end."""
        if not self._askers[name].expert.spec.reads:
            return cells
        is_ready = {cell: self._records.is_ready(cell, name in self._refresh) for cell in cells}
        self._waiting[name] += [cell for cell in cells if not is_ready[cell]]
        return [cell for cell in cells if is_ready[cell]]

    def _spare(self, work: Mapping[str, list[Cell]]) -> float:
        """Return what each call in flight may borrow, once all of these have their reservation."""
        each = [(self._askers[name], cells) for name, cells in work.items()]
        reserved = sum(asker.worst(cell) for asker, cells in each for cell in cells)
        at_once = sum(min(len(cells), asker.expert.spec.max_concurrency) for asker, cells in each)
        return max(self._money_left - reserved, 0) / max(at_once, 1)

    async def _finish(self, names: Iterable[str]) -> None:
        """Let each stage end. Its last tries may give drafts that the next has waited for."""
        names = set(names)
        for stage in self._stages:
            await asyncio.gather(*(self._finish_one(name) for name in stage if name in names))
        self._raise_config_error()

    async def _finish_one(self, name: str) -> None:
        if waiting := self._waiting.pop(name, None):
            await self._askers[name].ask(self._ready(name, waiting))
        await self._askers[name].finish()

    def _raise_config_error(self) -> None:
        for asker in self._askers.values():
            if asker.config_error:
                raise asker.config_error

    def _enter(self, name: str, outputs: Mapping[Cell, Output | None]) -> None:
        mark, refreshed = self._askers[name].expert.spec.fingerprint or "", name in self._refresh
        entries = [Entry(*cell, mark, output, refreshed) for cell, output in outputs.items()]
        for entry in entries:
            self._table.enter(entry)
        if entries:
            self._journal.append(entries)
        self._progress.set_postfix_str(f"spent {self._account.spent:.6g}", refresh=False)
        self._progress.update(len(entries))
        if self._askers[name].config_error:  # the config must be mended, so the whole run ends
            for asker in self._askers.values():
                asker.stopped = asker.stopped or "the run has ended"
