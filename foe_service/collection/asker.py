"""Asking one expert about many examples, and storing only what is true of them."""

import asyncio
import logging
import sys
from collections import deque
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

from tqdm import tqdm

from experts.core.calls import Call
from experts.core.drafts import with_drafts
from experts.core.errors import Failure, Fault
from experts.core.expert import Ticket
from experts.core.inputs import is_chat
from experts.core.meter import Size
from experts.core.types import Input, Options, Output
from foe_service.collection.table import Cell
from foe_service.collection.triage import Triage
from foe_service.core.errors import InputError
from foe_service.data.records import Record
from foe_service.data.unread import why_unread
from foe_service.pool.payment import Account, PricedInput, Receipt, paid_attempts
from foe_service.pool.pool import ReplicaSet

log = logging.getLogger(__name__)

PATIENCE = 40  # failures in a row before the expert is probed, or rows without one answer
MAX_LOGGED = 3
WASTE = 0.1  # of its calls, the share that may go to batches that one input fails

Save = Callable[[str, Mapping[Cell, Output | None]], None]  # an expert's name, and its answers


@dataclass
class Asker:
    """One expert's part of a run. Its samples share its batches, its limits and its fate."""

    expert: ReplicaSet
    questions: Mapping[str, Record]
    account: Account
    save: Save
    has_answered: bool  # in an earlier run
    previous: Mapping[str, str]  # the turn before each question that continues a conversation
    answers: int = 0
    abstentions: int = 0
    left: set[Cell] = field(default_factory=set)  # failed, and not stored
    stopped: str | None = None  # why it is asked no more in this run
    config_error: InputError | None = None

    def __post_init__(self) -> None:
        self._meter, self._triage = self.expert.spec.meter, Triage()
        self._queue: deque[Cell] = deque()
        self._alone: deque[Cell] = deque()
        self._later_turns: dict[str, list[Cell]] = {}  # by the question that they wait for
        self._sizes: dict[str, Size] = {}
        self._unreadable: dict[str, Output] = {}  # by the question on which it has abstained
        self._failed_batches = self._logged = 0
        self._probing = asyncio.Lock()
        self._last_error: Failure | None = None

    def worst(self, cell: Cell) -> float:
        meter = self._meter.under(self._options(cell))
        return meter.worst(self._size(cell.key).most_tokens) + self.expert.overrun

    async def ask(self, cells: Collection[Cell] = ()) -> None:
        """Ask side by side, but a conversation turn by turn, so that a provider's cache serves."""
        keys = {cell.key for cell in cells} if self.expert.spec.takes_options else set()
        for cell in cells:
            if (before := self.previous.get(cell.key, "")) in keys:
                self._later_turns.setdefault(before, []).append(cell)
            else:
                self._queue.append(cell)
        await asyncio.gather(*(self._work() for _ in range(self.expert.spec.max_concurrency)))

    async def finish(self) -> None:
        """No row is left to show whether the last failures were their inputs' fault: probes do."""
        for _ in range(2):
            if self._triage.suspects and not self.stopped:
                if (error := await self._probe()) and (self.answers or self.has_answered):
                    self._alone += self._triage.probe_failed(error)
                await self.ask()
        blamed = self._triage.blamed
        self.abstentions += len(blamed)
        self.left -= blamed
        self.save(self.expert.name, dict.fromkeys(sorted(blamed)))

    async def _work(self) -> None:
        while (self._alone or self._queue) and not self.stopped:
            size = self.expert.spec.batch_size
            if self._failed_batches:
                size = min(size, int(WASTE * self.answers / self._failed_batches) + 1)
            source, size = (self._alone, 1) if self._alone else (self._queue, size)
            batch = [source.popleft()]
            options = self._options(batch[0])
            while source and len(batch) < size and self._options(source[0]) == options:
                batch.append(source.popleft())
            await self._ask_batch(batch)
            async with self._probing:
                await self._stop_if_broken()

    async def _ask_batch(self, cells: list[Cell]) -> None:
        keys = {cell.key for cell in cells}
        inputs = {key: self._with_drafts(key, self.questions[key].load_input()) for key in keys}
        ticket, options = Ticket(), self._options(cells[0])
        calls = {
            PricedInput(inputs[b.key], self._size(b.key), self._meter.under(options)): b
            for b in cells
        }
        async for receipts in paid_attempts(self.expert, [*calls], self.account, ticket, options):
            final = {calls[r.call]: r for r in receipts if not r.retried}
            if receipts[0].in_failed_batch and _may_be_one_input(receipts[0]):
                self._failed_batches += 1
                self._alone += final
            else:
                self._enter(final, len(receipts))
            if self.stopped:
                ticket.cancel()
        for key in inputs:
            self._queue.extendleft(self._later_turns.pop(key, []))

    def _enter(self, receipts: Mapping[Cell, Receipt], batch_size: int) -> None:
        outputs = {}
        # Failures first, so that the answers of the same call count as evidence about them.
        for cell, receipt in sorted(
            receipts.items(), key=lambda e: isinstance(e[1].outcome, Output)
        ):
            if isinstance(outcome := receipt.outcome, Failure):
                self._note_failure(cell, outcome, receipt.started)
                continue
            self._alone += self._triage.answered(cell, receipt.started)
            if receipt.is_cut_by_limit:  # the next run, with more money, gets the whole reply
                self.account.refused = True
                continue
            self.left.discard(cell)
            self.answers += outcome.usable
            self.abstentions += not outcome.usable
            if not outcome.usable:
                self._unreadable[cell.key] = outcome
            # A share of the batch's time is too little for a lone call, but a server soon learns
            # that. Too much it would never learn, because a deadline would keep it from asking.
            outputs[cell] = outcome.timed(receipt.took_s / batch_size)
        self.save(self.expert.name, outputs)

    def _note_failure(self, cell: Cell, error: Failure, started: float) -> None:
        if error.fault is Fault.BAD_OUTPUT:
            message = f"expert {self.expert.name}: {error.detail}"
            self.config_error = self.config_error or self.questions[cell.key].error(message)
            self.stopped = message
            return
        if cell not in self.left:
            self._log(cell, str(error))
        self.left.add(cell)
        self._last_error = error
        self._triage.failed(cell, error, started)

    async def _stop_if_broken(self) -> None:
        error, streak = self._last_error, self._triage.streak
        if len(self._unreadable) >= PATIENCE and not self.answers:
            cause = why_unread(next(iter(self._unreadable.values())))
            self.stopped = (
                f"no answer can be read from its first {self.abstentions} replies: {cause}"
            )
        if self.stopped or not error or streak < (1 if error.fault is Fault.SETUP else PATIENCE):
            return
        if (error.fault is Fault.SETUP and error.certain) or not await self._works():
            self.stopped = str(error)

    async def _works(self) -> bool:
        """Bad rows often stand together, so rows from far ahead are tried before a probe."""
        for share in (1, 0.5):
            if self._queue and self._triage.streak:
                cell = self._queue[place := int(share * (len(self._queue) - 1))]
                del self._queue[place]
                await self._ask_batch([cell])
        return not self._triage.streak or not await self._probe()

    async def _probe(self) -> Failure | None:
        """Ask about an input that is in no row, so that no stored answer is paid for again."""
        item: Input = self.expert.spec.warm_up or self.expert.parser.task.sample
        usual = self.expert.control or next(iter(self.questions.values())).input
        if isinstance(usual, list) and not is_chat(usual):
            item = [1.0] * len(usual)
        item = self.expert.spec.as_probe(item, self.expert.parser)
        call = PricedInput(item, Size.of(item), self._meter)
        failure = Failure.not_run("the cap affords no probe")
        async for (receipt,) in paid_attempts(self.expert, [call], self.account, Ticket()):
            if isinstance(receipt.outcome, Output) or receipt.outcome.fault is Fault.BAD_OUTPUT:
                self._alone += self._triage.answered(None, receipt.started)
                return None
            failure = receipt.outcome
        return failure

    def _log(self, cell: Cell, cause: str) -> None:
        if (logged := self._logged) < MAX_LOGGED:
            row, self._logged = self.questions[cell.key], logged + 1
            with tqdm.external_write_mode(sys.stderr):
                log.warning("%s:%d: expert %s failed: %s", row.path, row.line, cell.name, cause)

    def _with_drafts(self, key: str, item: Input | None) -> Input:
        reads, said = self.expert.spec.reads, self.questions[key].outputs or {}
        drafts = {name: output for name in reads if (output := said.get(name))}
        return with_drafts(item or "", drafts) if reads else item or ""

    def _size(self, key: str) -> Size:
        if key not in self._sizes or self.expert.spec.reads:  # whose drafts may have come since
            row = self.questions[key]
            self._sizes[key] = Size.of(self._with_drafts(key, row.input), row.options)
        return self._sizes[key]

    def _options(self, cell: Cell) -> Options | None:
        options = self.questions[cell.key].options if self.expert.spec.takes_options else None
        return Call.named(cell.name).options(options)


def _may_be_one_input(receipt: Receipt) -> bool:
    error = receipt.outcome
    return isinstance(error, Failure) and (error.fault is Fault.TIMEOUT or error.may_be_input)
