"""`foe collect`: ask every expert about every example, once."""

import asyncio
import logging
import math
import time
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path

from tqdm import tqdm

from experts.types import ExpertError, OutageError, Output, SetupError
from foe_service.config import Config
from foe_service.errors import InputError, suggestion
from foe_service.journal import Entry, Journal, open_journal
from foe_service.ledger import Ledger
from foe_service.pool import Pool, Result, start_pool

log = logging.getLogger(__name__)

# An expert is asked no more in this run after so many outages in a row, when it is down, or so many
# failures without one answer, when it is broken.
PATIENCE = 40


@dataclass
class Tally:
    spent: float = 0.0
    answers: Counter[str] = field(default_factory=Counter)
    failures: Counter[str] = field(default_factory=Counter)  # recorded as null
    outages: Counter[str] = field(default_factory=Counter)  # left absent
    missing: int = 0  # answers that a rerun would ask for
    capped: bool = False


def collect(
    config: Config,
    examples: Path,
    destination: Path,
    max_spend: float = math.inf,
    refresh: Collection[str] = (),
) -> Tally:
    live = [name for name, spec in config.experts.items() if spec.kind]
    if not live:
        raise config.error(("experts",), "no expert has a `kind`, so there is nobody to ask")
    for name in set(refresh) - set(live):
        raise InputError(
            f"--refresh: no expert with a `kind` is called {name!r}{suggestion(name, live)}"
        )
    ledger = Ledger(config, examples, destination)
    destination.parent.mkdir(parents=True, exist_ok=True)
    with open_journal(destination) as journal:
        ledger.resume(journal)
        wanted = {name: ledger.wanted(name, name in refresh) for name in live}
        pool = start_pool(config, (name for name in live if wanted[name]))
        with tqdm(total=sum(map(len, wanted.values())), unit="call", mininterval=1) as progress:
            run = Run(pool, ledger, journal, progress, max_spend, refresh)
            asyncio.run(run.ask_all({name: wanted[name] for name in pool}))
        ledger.write()
        # The journal of an unfinished refresh is what tells the new answers from the old.
        if not any(ledger.wanted(name, refresh=True) for name in refresh):
            journal.clear()
    run.tally.missing = sum(len(ledger.wanted(name, name in refresh)) for name in live)
    return run.tally


@dataclass
class Run:
    pool: Pool
    ledger: Ledger
    journal: Journal
    progress: tqdm
    max_spend: float
    refresh: Collection[str]
    tally: Tally = field(default_factory=Tally)
    fault: InputError | None = None
    dearest: dict[str, float] = field(default_factory=dict)  # the most that one output has cost
    down_for: Counter[str] = field(default_factory=Counter)  # outages in a row

    async def ask_all(self, work: dict[str, list[str]]) -> None:
        if self.max_spend < math.inf:
            # An output may report more than the configured price, so one call finds that out.
            work = await self._ask_first(work, dict.fromkeys(work, 1))
            # Each expert takes the same share of its questions, so that rows end up whole.
            total = sum(self._price(name) * len(keys) for name, keys in work.items())
            share = max(self.max_spend - self.tally.spent, 0) / total if total else 1
            counts = {name: int(len(keys) * min(share, 1) + 1e-9) for name, keys in work.items()}
            work = await self._ask_first(work, counts)
        await self._ask_first(work, {name: len(keys) for name, keys in work.items()})
        if self.fault:
            raise self.fault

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

        await asyncio.gather(*(work() for _ in range(spec.concurrency)))

    async def _ask_batch(self, name: str, keys: list[str]) -> None:
        reserved = self._price(name)
        if self.fault or self._given_up(name) or not (keys := self._reserve(keys, reserved)):
            return
        inputs = [self.ledger.questions[key].load_input() or "" for key in keys]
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
        timed = [_timed(result, latency_ms) for result in results]
        entries = [self._settle(name, reserved, *pair) for pair in zip(keys, timed, strict=True)]
        self.journal.append(filter(None, entries))
        self.progress.set_postfix_str(f"spent {self.tally.spent:.6g}", refresh=False)
        self.progress.update(len(keys))

    def _price(self, name: str) -> float:
        return self.dearest.get(name, self.pool[name].spec.cost.per_call)

    def _given_up(self, name: str) -> bool:
        broken = self.tally.failures[name] >= PATIENCE and not self.tally.answers[name]
        return broken or self.down_for[name] >= PATIENCE

    def _reserve(self, keys: list[str], each: float) -> list[str]:
        """As many as the cap allows, charged before the call so that calls in flight count."""
        left = self.max_spend * (1 + 1e-12) - self.tally.spent
        if each * len(keys) > left:
            self.tally.capped = True
            keys = keys[: int(left / each)] if left > 0 else []
        self.tally.spent += each * len(keys)
        return keys

    def _settle(self, name: str, reserved: float, key: str, result: Result) -> Entry | None:
        row, spec, tally = self.ledger.questions[key], self.pool[name].spec, self.tally
        output = result if isinstance(result, Output) else None
        tally.spent += spec.cost.of(output) - reserved
        self.dearest[name] = max(self._price(name), spec.cost.of(output))
        if isinstance(result, SetupError):
            self.fault = self.fault or row.error(f"expert {name}: {result}")
            return None
        if not output and tally.failures[name] + tally.outages[name] < 3:
            log.warning("%s:%d: expert %s failed: %s", row.path, row.line, name, result)
        if isinstance(result, OutageError):
            tally.outages[name] += 1
            self.down_for[name] += 1
            return None
        self.down_for[name] = 0
        (tally.answers if output else tally.failures)[name] += 1
        entry = Entry(key, name, spec.fingerprint or "", output, name in self.refresh)
        self.ledger.enter(entry)
        return entry


def _timed(result: Result, latency_ms: float) -> Result:
    if isinstance(result, Output) and result.latency_ms is None:
        return replace(result, latency_ms=latency_ms)
    return result
