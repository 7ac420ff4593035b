"""`foe collect`: ask every expert about every example, once."""

import asyncio
import logging
import math
import time
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from tqdm import tqdm

from experts.core.meter import Meter, size_of
from experts.core.types import ExpertError, OutageError, Output, SetupError
from foe_service.collection.journal import Entry, Journal, open_journal
from foe_service.collection.judge import JudgeQueue
from foe_service.collection.store import RecordStore
from foe_service.config.loader import JUDGE, Config
from foe_service.core.aio import run_alone
from foe_service.core.errors import InputError, shorten, suggestion
from foe_service.data.sources import Source
from foe_service.pool.pool import Outcome, Pool, start_pool

log = logging.getLogger(__name__)

# An expert is asked no more in this run after so many outages in a row, when it is down, or so many
# failures without one answer, when it is broken.
PATIENCE = 40


@dataclass
class Tally:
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
            run = Run(pool, queue or store, journal, progress, max_spend, refresh)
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
    run.tally.missing = sum(missing.values())
    return run.tally


@dataclass
class Run:
    pool: Pool
    store: RecordStore | JudgeQueue
    journal: Journal
    progress: tqdm
    max_spend: float
    refresh: Collection[str]
    tally: Tally = field(default_factory=Tally)
    fault: InputError | None = None
    # The most that one output has cost beyond its meter's worst case.
    overrun: dict[str, float] = field(default_factory=dict)
    sizes: dict[str, int] = field(default_factory=dict)
    down_for: Counter[str] = field(default_factory=Counter)  # outages in a row

    async def ask_and_judge(self, work: dict[str, list[str]], queue: JudgeQueue) -> None:
        unasked = {name: set(keys) for name, keys in work.items()}
        for rows in queue.rounds(work, lambda: self.max_spend - self.tally.spent):
            await self.ask_all({name: [k for k in rows if k in unasked[name]] for name in work})
            cases = queue.wanted(rows)
            self.progress.total += len(cases)
            await self.ask_all({JUDGE: cases})
            if self.tally.capped:
                break

    async def ask_all(self, work: dict[str, list[str]]) -> None:
        if self.max_spend < math.inf:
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
        share = max(self.max_spend - self.tally.spent, 0) / total if total else 1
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

    async def _ask_batch(self, name: str, keys: list[str], attempt: int = 1) -> None:
        if self.fault or self._given_up(name) or not (reserved := self._reserve(name, keys)):
            return
        keys = list(reserved)
        inputs = [self.store.questions[key].load_input() or "" for key in keys]
        started = time.monotonic()
        try:
            results = await self.pool[name].ask(inputs)
        except ExpertError as error:
            if len(keys) > 1 and not isinstance(error, OutageError):
                # One bad input must not cost the others their answers.
                for key in keys:
                    await self._ask_batch(name, [key])
                return
            results = [error] * len(keys)
        # A share of the batch's time is too little for a lone call, but a server soon learns that.
        # Too much it would never learn, because a deadline would keep it from asking.
        latency_ms = round((time.monotonic() - started) * 1000 / len(keys), 2)
        entries, waits_s = [], {}
        for key, result in zip(keys, results, strict=True):
            self._settle(name, key, reserved[key], result)
            if (wait_s := self.pool[name].spec.retry_in_s(result, attempt)) is None:
                entries.append(self._enter(name, key, _timed(result, latency_ms)))
            else:
                waits_s[key] = wait_s
        self.journal.append(filter(None, entries))
        self.progress.set_postfix_str(f"spent {self.tally.spent:.6g}", refresh=False)
        self.progress.update(len(entries))
        if waits_s:
            await asyncio.sleep(max(waits_s.values()))
            await self._ask_batch(name, list(waits_s), attempt + 1)

    def _size(self, key: str) -> int:
        if key not in self.sizes:
            self.sizes[key] = size_of(self.store.questions[key].input or "")
        return self.sizes[key]

    def _worst(self, name: str, key: str) -> float:
        return self.meters[name].worst(self._size(key)) + self.overrun.get(name, 0)

    @cached_property
    def meters(self) -> dict[str, Meter]:
        return {name: replica_set.spec.meter for name, replica_set in self.pool.items()}

    def _given_up(self, name: str) -> bool:
        broken = self.tally.failures[name] >= PATIENCE and not self.tally.answers[name]
        return broken or self.down_for[name] >= PATIENCE

    def _reserve(self, name: str, keys: list[str]) -> dict[str, float]:
        """As many as the cap allows, charged before the call so that calls in flight count."""
        left = self.max_spend * (1 + 1e-12) - self.tally.spent
        reserved = {}
        for key in keys:
            if (left := left - (worst := self._worst(name, key))) < 0:
                self.tally.capped = True
                break
            reserved[key] = worst
        self.tally.spent += math.fsum(reserved.values())
        return reserved

    def _settle(self, name: str, key: str, reserved: float, result: Outcome) -> None:
        meter, size = self.meters[name], self._size(key)
        cost = meter.charge(result, size)
        self.tally.spent += cost - reserved
        self.overrun[name] = max(self.overrun.get(name, 0), cost - meter.worst(size))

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
