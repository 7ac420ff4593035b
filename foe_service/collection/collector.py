"""`foe collect`: ask every expert about every example, once."""

import asyncio
import logging
import math
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from tqdm import tqdm

from experts.core.meter import Meter, size_of
from experts.core.types import OutageError, Output, SetupError
from foe_service.collection.journal import Entry, Journal, open_journal
from foe_service.collection.judge import JudgeQueue
from foe_service.collection.store import RecordStore
from foe_service.config.loader import JUDGE, Config
from foe_service.core.aio import run_alone
from foe_service.core.errors import InputError, shorten, suggestion
from foe_service.data.sources import Source
from foe_service.pool.payment import Account, Call, paid_attempts
from foe_service.pool.pool import Outcome, Pool, Ticket, start_pool

log = logging.getLogger(__name__)

# An expert is asked no more in this run after so many outages in a row, when it is down, or so many
# failures without one answer, when it is broken.
PATIENCE = 40


@dataclass
class Tally:
    """What one run spent, got and left undone."""

    spent: float = 0.0
    answers: Counter[str] = field(default_factory=Counter)
    failures: Counter[str] = field(default_factory=Counter)  # recorded, and of no use
    outages: Counter[str] = field(default_factory=Counter)  # left absent
    missing: int = 0  # answers that a rerun would ask for
    capped: bool = False


def collect(
    config: Config,
    examples: Source,
    destination: Path,
    max_spend: float = math.inf,
    refresh: Collection[str] = (),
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
        wanted = {name: store.wanted(name, name in refresh) for name in live}
        if needed := [name for name in live if wanted[name]]:
            log.info("Starting %s", ", ".join(needed))
        pool = start_pool(config, needed)
        queue = JudgeQueue(store, journal, JUDGE in refresh) if config.judge else None
        if queue and (pool or queue.wanted()):
            pool |= start_pool(queue.config, [JUDGE])
        with tqdm(total=sum(map(len, wanted.values())), unit="call", mininterval=1) as progress:
            run = Run(
                pool, queue or store, journal, progress, Account(max_spend * (1 + 1e-12)), refresh
            )
            work = {name: keys for name, keys in wanted.items() if keys}
            run_alone(run.ask_and_judge(work, queue) if queue else run.ask_all(work))
        if queue:
            queue.fill_scores()
        store.write()
        missing = {name: len(store.wanted(name, name in refresh)) for name in live}
        missing |= {JUDGE: len(queue.wanted())} if queue else {}
        # The journal of an unfinished refresh is what tells the new answers from the old.
        if not any(missing[name] for name in refresh):
            journal.clear()
    spent, capped = run.account.spent, run.account.refused
    return replace(run.tally, spent=spent, capped=capped, missing=sum(missing.values()))


@dataclass
class Run:
    """One pass of asking experts, under one cap on spend."""

    pool: Pool
    store: RecordStore | JudgeQueue
    journal: Journal
    progress: tqdm
    account: Account
    refresh: Collection[str]
    tally: Tally = field(default_factory=Tally)
    fault: InputError | None = None
    sizes: dict[str, int] = field(default_factory=dict)
    down_for: Counter[str] = field(default_factory=Counter)  # outages in a row

    async def ask_and_judge(self, work: dict[str, list[str]], queue: JudgeQueue) -> None:
        unasked = {name: set(keys) for name, keys in work.items()}
        for rows in queue.rounds(work, lambda: self.account.cap - self.account.spent):
            await self.ask_all({name: [k for k in rows if k in unasked[name]] for name in work})
            cases = queue.wanted(rows)
            self.progress.total += len(cases)
            await self.ask_all({JUDGE: cases})
            if self.account.refused:
                break

    async def ask_all(self, work: dict[str, list[str]]) -> None:
        if self.account.cap < math.inf:
            # An output may report more than the configured price, so one call finds that out.
            work = await self._ask_first(work, dict.fromkeys(work, 1))
            # Calls often cost less than was reserved, which pays for another round.
            while any((counts := self._shares(work)).values()):
                work = await self._ask_first(work, counts)
        await self._ask_first(work, {name: len(keys) for name, keys in work.items()})
        if self.fault:
            raise self.fault

    def _shares(self, work: dict[str, list[str]]) -> dict[str, int]:
        """Each expert takes the same share of its questions, so that rows end up whole."""
        total = sum(self._worst(name, key) for name, keys in work.items() for key in keys)
        share = max(self.account.cap - self.account.spent, 0) / total if total else 1
        return {name: int(len(keys) * min(share, 1) + 1e-9) for name, keys in work.items()}

    async def _ask_first(
        self, work: dict[str, list[str]], counts: dict[str, int]
    ) -> dict[str, list[str]]:
        """Ask each expert so many of its questions, side by side. Returns those left."""
        await asyncio.gather(*(self._ask_expert(n, keys[: counts[n]]) for n, keys in work.items()))
        return {name: keys[counts[name] :] for name, keys in work.items()}

    async def _ask_expert(self, name: str, keys: list[str]) -> None:
        spec = self.pool[name].spec
        batches = (keys[i : i + spec.batch_size] for i in range(0, len(keys), spec.batch_size))

        async def work() -> None:
            for batch in batches:
                await self._ask_batch(name, batch)

        await asyncio.gather(*(work() for _ in range(spec.max_concurrency)))

    async def _ask_batch(self, name: str, keys: list[str]) -> None:
        if self.fault or self._given_up(name):
            return
        inputs = {key: self.store.questions[key].load_input() or "" for key in keys}
        calls = {Call(inputs[key], self._size(key), self.meters[name]): key for key in keys}
        ticket = Ticket()
        async for receipts in paid_attempts(self.pool[name], list(calls), self.account, ticket):
            if receipts[0].in_failed_batch and not isinstance(receipts[0].outcome, OutageError):
                # One bad input must not cost the others their answers.
                for receipt in receipts:
                    await self._ask_batch(name, [calls[receipt.call]])
                continue
            # A share of the batch's time is too little for a lone call, but a server soon learns
            # that. Too much it would never learn, because a deadline would keep it from asking.
            latency_ms = round(receipts[0].took_s * 1000 / len(receipts), 2)
            final = (
                (calls[r.call], _timed(r.outcome, latency_ms)) for r in receipts if not r.retried
            )
            entries = [self._enter(name, key, outcome) for key, outcome in final]
            self.journal.append(filter(None, entries))
            self.progress.set_postfix_str(f"spent {self.account.spent:.6g}", refresh=False)
            self.progress.update(len(entries))
            if self.fault or self._given_up(name):
                ticket.cancel()

    def _size(self, key: str) -> int:
        if key not in self.sizes:
            self.sizes[key] = size_of(self.store.questions[key].input or "")
        return self.sizes[key]

    def _worst(self, name: str, key: str) -> float:
        return self.meters[name].worst(self._size(key)) + self.pool[name].overrun

    @cached_property
    def meters(self) -> dict[str, Meter]:
        return {name: replica_set.spec.meter for name, replica_set in self.pool.items()}

    def _given_up(self, name: str) -> bool:
        broken = self.tally.failures[name] >= PATIENCE and not self.tally.answers[name]
        return broken or self.down_for[name] >= PATIENCE

    def _enter(self, name: str, key: str, result: Outcome) -> Entry | None:
        row, spec, tally = self.store.questions[key], self.pool[name].spec, self.tally
        output = result if isinstance(result, Output) else None
        if isinstance(result, SetupError):
            self.fault = self.fault or row.error(f"expert {name}: {result}")
            return None
        answered = output is not None and output.usable
        if not answered and tally.failures[name] + tally.outages[name] < 3:
            cause = f"no answer can be read from {shorten(output.text)}" if output else result
            log.warning("%s:%d: expert %s failed: %s", row.path, row.line, name, cause)
        if isinstance(result, OutageError):
            tally.outages[name] += 1
            self.down_for[name] += 1
            return None
        self.down_for[name] = 0
        (tally.answers if answered else tally.failures)[name] += 1
        entry = Entry(key, name, spec.fingerprint or "", output, name in self.refresh)
        self.store.enter(entry)
        return entry


def _timed(result: Outcome, latency_ms: float) -> Outcome:
    if isinstance(result, Output) and result.latency_ms is None:
        return replace(result, latency_ms=latency_ms)
    return result
