"""`foe collect`: ask every expert about every example, once."""

import asyncio
import logging
import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from tqdm import tqdm

from experts.core.types import Output
from foe_service.collection.asker import Asker
from foe_service.collection.journal import Entry, Journal, open_journal
from foe_service.collection.judge import JudgeQueue
from foe_service.collection.store import RecordStore
from foe_service.config.loader import JUDGE, Config
from foe_service.core.aio import run_alone
from foe_service.core.errors import InputError, suggestion
from foe_service.data.sources import Source
from foe_service.pool.payment import Account
from foe_service.pool.pool import Pool, start_pool

log = logging.getLogger(__name__)


@dataclass
class Tally:
    """What one run spent, got and left undone."""

    spent: float = 0.0
    answers: Counter[str] = field(default_factory=Counter)
    failures: Counter[str] = field(default_factory=Counter)  # recorded, and of no use
    outages: Counter[str] = field(default_factory=Counter)  # left absent
    missing: int = 0  # answers that a rerun would ask for
    capped: bool = False
    stopped: dict[str, str] = field(default_factory=dict)  # why an expert was asked no more


def collect(
    config: Config,
    examples: Source,
    destination: Path,
    max_spend: float = math.inf,
    refresh: Collection[str] = (),
    retry_nulls: bool = False,
) -> Tally:
    live = [name for name, spec in config.experts.items() if spec.kind]
    if not live and not config.judge:
        raise config.error(("experts",), "no expert has a `kind`, so there is nobody to ask")
    for name in set(refresh) - set(live) - ({JUDGE} if config.judge else set()):
        raise InputError(
            f"--refresh: no expert with a `kind` is called {name!r}{suggestion(name, live)}"
        )
    store = RecordStore(config, examples, destination)
    destination.parent.mkdir(parents=True, exist_ok=True)
    with open_journal(destination) as journal:
        store.resume(journal)
        if retry_nulls:
            store.forget_nulls(live)
        wanted = {name: store.wanted(name, name in refresh) for name in live}
        if needed := [name for name in live if wanted[name]]:
            log.info("Starting %s", ", ".join(needed))
        pool = start_pool(config, needed)
        queue = JudgeQueue(store, journal, JUDGE in refresh, retry_nulls) if config.judge else None
        if queue and (pool or queue.wanted()):
            pool |= start_pool(queue.config, [JUDGE])
        with tqdm(total=sum(map(len, wanted.values())), unit="call", mininterval=1) as progress:
            run = Run(pool, queue or store, journal, progress, max_spend, refresh)
            work = {name: keys for name, keys in wanted.items() if keys}
            run_alone(run.ask_and_judge(work, queue) if queue else run.ask(work))
        if queue:
            queue.fill_scores()
        store.write()
        missing = {name: len(store.wanted(name, name in refresh)) for name in live}
        missing |= {JUDGE: len(queue.wanted())} if queue else {}
        # The journal of an unfinished refresh is what tells the new answers from the old.
        if not any(missing[name] for name in refresh):
            journal.clear()
    return run.tally(sum(missing.values()))


class Run:
    """One pass of asking experts side by side, under one cap on spend."""

    def __init__(
        self,
        pool: Pool,
        store: RecordStore | JudgeQueue,
        journal: Journal,
        progress: tqdm,
        max_spend: float,
        refresh: Collection[str],
    ) -> None:
        self._store, self._journal, self._progress, self._refresh = (
            store,
            journal,
            progress,
            refresh,
        )
        self._account = Account(max_spend * (1 + 1e-12))
        self._askers = {
            name: Asker(
                expert, store.questions, self._account, self._enter, store.has_answers(name)
            )
            for name, expert in pool.items()
        }

    @property
    def _money_left(self) -> float:
        return max(self._account.cap - self._account.spent, 0)

    async def ask(self, work: dict[str, list[str]]) -> None:
        await self._ask_all(work)
        await self._finish(work)

    async def ask_and_judge(self, work: dict[str, list[str]], queue: JudgeQueue) -> None:
        unasked, judged = {name: set(keys) for name, keys in work.items()}, set[str]()

        async def judge(rows: list[str] | None) -> None:
            cases = [case for case in queue.wanted(rows) if case not in judged]
            judged.update(cases)
            self._progress.total += len(cases)
            await self._ask_all({JUDGE: cases} if cases else {})

        for rows in queue.rounds(work, lambda: self._money_left):
            await self._ask_all({name: [k for k in rows if k in unasked[name]] for name in work})
            await judge(rows)
            if self._account.refused:
                break
        await self._finish(work)
        await judge(None)  # the texts that came only on asking again
        await self._finish(self._askers.keys() & {JUDGE})

    def tally(self, missing: int) -> Tally:
        askers = self._askers.items()
        return Tally(
            spent=self._account.spent,
            answers=+Counter({name: asker.answers for name, asker in askers}),
            failures=+Counter({name: asker.abstentions for name, asker in askers}),
            outages=+Counter({name: len(asker.left) for name, asker in askers}),
            missing=missing,
            capped=self._account.refused,
            stopped={name: asker.stopped for name, asker in askers if asker.stopped},
        )

    async def _ask_all(self, work: dict[str, list[str]]) -> None:
        if self._account.cap < math.inf:
            # Rounds grow from one row, since what a call really costs, and how often a batch has to
            # be asked again, shows only in the asking.
            work, rows = await self._ask_first(work, dict.fromkeys(work, 1)), 1
            while any((counts := self._shares(work, rows := 2 * rows)).values()):
                work = await self._ask_first(work, counts)
        await self._ask_first(work, {name: len(keys) for name, keys in work.items()})

    def _shares(self, work: dict[str, list[str]], max_rows: int) -> dict[str, int]:
        """Each expert takes the same share of its questions, so that rows end up whole."""
        work = {name: [] if self._askers[name].stopped else keys for name, keys in work.items()}
        total = sum(self._askers[name].worst(key) for name, keys in work.items() for key in keys)
        longest = max([1, *map(len, work.values())])
        share = self._money_left / total if total else 1
        if share < 2:  # half of the money is kept for asking again
            share = min(max(share / 2, min(share, 1 / longest)), max_rows / longest)
        return {name: int(len(keys) * min(share, 1) + 1e-9) for name, keys in work.items()}

    async def _ask_first(
        self, work: dict[str, list[str]], counts: dict[str, int]
    ) -> dict[str, list[str]]:
        """Ask each expert so many of its questions, side by side. Returns those left."""
        await asyncio.gather(*(self._askers[n].ask(keys[: counts[n]]) for n, keys in work.items()))
        self._raise_misfit()
        return {name: keys[counts[name] :] for name, keys in work.items()}

    async def _finish(self, names: Iterable[str]) -> None:
        await asyncio.gather(*(self._askers[name].finish() for name in names))
        self._raise_misfit()

    def _raise_misfit(self) -> None:
        for asker in self._askers.values():
            if asker.misfit:
                raise asker.misfit

    def _enter(self, name: str, outputs: Mapping[str, Output | None]) -> None:
        mark, refreshed = self._askers[name].expert.spec.fingerprint or "", name in self._refresh
        entries = [Entry(key, name, mark, output, refreshed) for key, output in outputs.items()]
        for entry in entries:
            self._store.enter(entry)
        if entries:
            self._journal.append(entries)
        self._progress.set_postfix_str(f"spent {self._account.spent:.6g}", refresh=False)
        self._progress.update(len(entries))
        if self._askers[name].misfit:  # the config must be mended, so the whole run ends
            for asker in self._askers.values():
                asker.stopped = asker.stopped or "the run has ended"
