"""Dynamic batching for a model on this machine.

Inputs are prepared on one thread, as by tokenising them, while a batch runs on another. The next
batch is formed only when that ends: an idle model adds no wait. Each batch holds the input that has
waited longest, so none starves, and those nearest to it in length, so little is padding. A batch
that raises is halved until it fits in memory or the bad input stands alone. Any other failure ends
the expert for good, and `alive` says so.
"""

import asyncio
import logging
import os
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple, Protocol, TypeVar

from experts.core.errors import Failure, Fault, SetupError, read_exception
from experts.core.expert import Expert, Outcome, Ticket
from experts.core.types import Input, Options, Output

log = logging.getLogger(__name__)

T = TypeVar("T")

PREPARED_AT_ONCE = 1024


class Prepared(NamedTuple):
    """An input in the form that its model runs on."""

    data: Any
    tokens: int  # that it takes of a batch


class Model(Protocol):
    """What runs a batch, in two steps. Either raises if any of its inputs is bad."""

    def prepare(self, inputs: Sequence[Input]) -> Sequence[Prepared]: ...

    def __call__(self, batch: Sequence[Any], /) -> Sequence[Output]:
        """Answer, given each input's prepared `data`."""
        ...


@dataclass(eq=False, slots=True)
class _Call:
    """One caller's inputs, and their outcomes so far."""

    options: Options | None
    ticket: Ticket
    outcomes: list[Any]
    unanswered: int
    done: asyncio.Future[None]


@dataclass(eq=False, slots=True)
class _Entry:
    """One input that waits for a batch."""

    call: _Call
    place: int
    data: Any  # the input, until it has been prepared
    tokens: int = 0
    is_taken: bool = False

    def settle(self, outcome: Outcome) -> None:
        call = self.call
        call.outcomes[self.place], call.unanswered = outcome, call.unanswered - 1
        if not (call.unanswered or call.done.done()):
            call.done.set_result(None)


@dataclass(eq=False)
class BatchedExpert(Expert):
    """A model with a queue before it, from which batches are formed."""

    model: Model
    batch_size: int
    max_batch_tokens: float = float("inf")  # with padding; a longer input runs alone
    max_padding: float = float("inf")  # in tokens, beyond which two batches are quicker than one
    max_prepared: int = 10**6  # of the inputs that wait, since that form may be large
    # Gives the model that honours a caller's options. Without it, they change nothing.
    adapt: Callable[[Options], Model] | None = None
    # Tidies the device after a failed batch, and raises if the device is lost.
    recover: Callable[[], None] = lambda: None
    thread: Executor = field(default_factory=lambda: ThreadPoolExecutor(1))

    def __post_init__(self) -> None:
        self._stopped = False
        self._raw: list[_Entry] = []  # oldest first, as is the next
        self._ready: list[_Entry] = []
        self._preparer: asyncio.Task[None] | None = None
        self._runner: asyncio.Task[None] | None = None

    @property
    def alive(self) -> bool:
        return not self._stopped

    def warm_up(self, sample: Input, options: Options | None = None) -> None:
        """Run it on the model's own thread, since CUDA and OpenMP set themselves up for each."""
        try:
            prepare = self._model(options).prepare
            (prepared,) = _preparing_thread(os.getpid()).submit(prepare, [sample]).result()
            (result,) = self.thread.submit(self._run, [prepared.data], options).result()
        except Exception as error:
            raise SetupError(f"the model failed its warm-up: {error}") from error
        if isinstance(result, Failure):
            raise SetupError(f"the model failed its warm-up: {result}")

    async def ask(
        self, inputs: Sequence[Input], options: Options | None = None, ticket: Ticket | None = None
    ) -> list[Outcome]:
        if not (self.alive and inputs):
            return [_unrun() for _ in inputs]
        ticket, done = ticket or Ticket(), asyncio.get_running_loop().create_future()
        ticket.queued = True
        call = _Call(
            options if self.adapt else None, ticket, [None] * len(inputs), len(inputs), done
        )
        self._raw += [_Entry(call, place, item) for place, item in enumerate(inputs)]
        self._go_on()
        try:
            await done
        except asyncio.CancelledError:  # while a batch hangs, nothing else would let go of these
            self._raw, self._ready = _wanted(self._raw), _wanted(self._ready)
            self._go_on()
            raise
        return call.outcomes

    def _go_on(self) -> None:
        """Start each stage that is idle and has work."""
        has_room = len(self._ready) < self.max_prepared
        if self._raw and has_room and (self._preparer is None or self._preparer.done()):
            self._preparer = asyncio.create_task(self._prepare_all())
        if self._ready and (self._runner is None or self._runner.done()):
            self._runner = asyncio.create_task(self._run_all())

    async def _prepare_all(self) -> None:
        while self._raw and (room := self.max_prepared - len(self._ready)) > 0:
            first, options = self._raw[: min(room, PREPARED_AT_ONCE)], self._raw[0].call.options
            entries = [entry for entry in first if entry.call.options == options]
            self._raw[: len(first)] = [entry for entry in first if entry.call.options != options]
            results = await self._on(_preparing_thread(os.getpid()), self._prepare, entries)
            for entry, result in zip(entries, results, strict=True):
                if isinstance(result, Failure) or self._stopped:
                    entry.settle(result if isinstance(result, Failure) else _unrun())
                elif not entry.call.done.done():
                    entry.data, entry.tokens = result
                    self._ready.append(entry)
            self._go_on()

    async def _run_all(self) -> None:
        while self._ready:
            alike = [e for e in self._ready if e.call.options == self._ready[0].call.options]
            bounds = self.batch_size, self.max_batch_tokens, self.max_padding
            places = next_batch([entry.tokens for entry in alike], *bounds)
            batch = [alike[place] for place in places]
            for entry in batch:
                entry.is_taken = True
            self._ready = _wanted(self._ready)
            self._go_on()
            results = await self._on(self.thread, self._run, batch)
            for entry, result in zip(batch, results, strict=True):
                entry.settle(result)

    async def _on(
        self, thread: Executor, stage: Callable[..., Sequence[T]], entries: list[_Entry]
    ) -> Sequence[T | Failure]:
        """Run a stage on its thread. If that itself breaks, stop for good."""

        def guarded() -> Sequence[T] | Failure:
            for entry in entries:
                entry.call.ticket.queued &= not entry.is_taken
            try:
                return stage([entry.data for entry in entries], entries[0].call.options)
            except BaseException as error:  # even SystemExit, which would end the event loop
                return Failure(Fault.OUTAGE, type(error).__name__, str(error))

        results = await asyncio.get_running_loop().run_in_executor(thread, guarded)
        if not isinstance(results, Failure):
            return results
        log.error("A model has stopped for good (%s); restart it", results.summary)
        unrun, self._raw, self._ready, self._stopped = self._raw + self._ready, [], [], True
        for entry in unrun:
            entry.settle(_unrun())
        return [results] * len(entries)

    def _model(self, options: Options | None) -> Model:
        return self.adapt(options) if self.adapt and options else self.model

    def _prepare(
        self, inputs: Sequence[Input], options: Options | None
    ) -> list[Prepared | Failure]:
        return _halving(lambda some: self._model(options).prepare(some), inputs, lambda: None)

    def _run(self, batch: Sequence[Any], options: Options | None) -> list[Outcome]:
        return _halving(lambda some: self._model(options)(some), batch, self.recover)


@cache
def _preparing_thread(process: int) -> Executor:
    """Return the one that all of a process's models share, since each would get an OpenMP team."""
    return ThreadPoolExecutor(1)


def _halving(
    step: Callable[[Sequence[Any]], Sequence[T]], items: Sequence[Any], recover: Callable[[], None]
) -> list[T | Failure]:
    """Run a step on all the items, or else on each half of them."""
    try:
        results: list[T | Failure] = list(step(items))
    except Exception as error:
        failure = read_exception(error)
    else:
        if len(results) != len(items):
            raise RuntimeError(f"{len(results)} outputs for {len(items)} inputs")
        return results
    recover()  # outside the `except`, whose traceback holds the failed attempt's tensors
    if len(items) == 1:
        return [failure]
    half = len(items) // 2
    return _halving(step, items[:half], recover) + _halving(step, items[half:], recover)


def _wanted(entries: list[_Entry]) -> list[_Entry]:
    return [entry for entry in entries if not (entry.is_taken or entry.call.done.done())]


def _unrun() -> Failure:
    return Failure(Fault.OUTAGE, "its model has stopped", billed=False)


def next_batch(
    lengths: Sequence[int], batch_size: int, max_tokens: float, max_padding: float = float("inf")
) -> list[int]:
    """Return the indices of the first input and of its neighbours in length, shortest first."""
    batch, longest, real = [0], lengths[0], lengths[0]
    for i in sorted(range(1, len(lengths)), key=lambda i: abs(lengths[i] - lengths[0])):
        longest, real = max(longest, lengths[i]), real + lengths[i]
        padded = longest * (len(batch) + 1)
        if len(batch) == batch_size or padded > max_tokens or padded - real > max_padding:
            break
        batch.append(i)
    return sorted(batch, key=lengths.__getitem__)
