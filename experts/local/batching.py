"""Dynamic batching for a model on this machine.

One batch runs at a time, on a thread, and the next is formed only when it ends: an idle model adds
no wait. Each batch holds the input that has waited longest, so none starves, and those nearest to
it in length, so little is padding. A batch that raises is halved until it fits in memory or the
bad input stands alone. Any other failure ends the expert for good, and `alive` says so.
"""

import asyncio
import logging
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field

from experts.core.errors import Failure, Fault, SetupError, read_exception
from experts.core.expert import Expert, Outcome, Ticket
from experts.core.types import Input, Options, Output

log = logging.getLogger(__name__)

Model = Callable[[Sequence[Input]], Sequence[Output]]


@dataclass(eq=False)
class _Entry:
    """One input that waits for a batch."""

    input: Input
    options: Options | None
    future: asyncio.Future[Outcome]
    ticket: Ticket
    tokens: int | None = None  # counted on the model's thread


@dataclass(eq=False)
class BatchedExpert(Expert):
    """A model with a queue before it, from which batches are formed."""

    model: Model
    batch_size: int
    max_batch_tokens: float = float("inf")  # with padding; a longer input runs alone
    count_tokens: Callable[[Input], int] = len
    # Gives the model that honours a caller's options. Without it, they change nothing.
    adapt: Callable[[Options], Model] | None = None
    # Tidies the device after a failed batch, and raises if the device is lost.
    recover: Callable[[], None] = lambda: None
    thread: Executor = field(default_factory=lambda: ThreadPoolExecutor(1))

    def __post_init__(self) -> None:
        self._stopped = False
        self._waiting: list[_Entry] = []  # oldest first, with those that are running
        self._runner: asyncio.Task[None] | None = None

    @property
    def alive(self) -> bool:
        return not self._stopped

    def warm_up(self, sample: Input, options: Options | None = None) -> None:
        """On the model's own thread, since CUDA and OpenMP set themselves up for each thread."""
        try:
            (result,) = self.thread.submit(self._run, [sample], options).result()
        except Exception as error:
            raise SetupError(f"the model failed its warm-up: {error}") from error
        if isinstance(result, Failure):
            raise SetupError(f"the model failed its warm-up: {result}")

    async def ask(
        self, inputs: Sequence[Input], options: Options | None = None, ticket: Ticket | None = None
    ) -> list[Outcome]:
        if not self.alive:
            return [Failure(Fault.OUTAGE, "its model has stopped", billed=False) for _ in inputs]
        loop = asyncio.get_running_loop()
        ticket = ticket or Ticket()
        ticket.queued = True
        entries = [
            _Entry(item, options if self.adapt else None, loop.create_future(), ticket)
            for item in inputs
        ]
        # While a batch hangs, nothing else would let go of the inputs whose callers have left.
        self._waiting = [entry for entry in self._waiting if not entry.future.done()] + entries
        if self._runner is None or self._runner.done():
            self._runner = loop.create_task(self._drain())
        return await asyncio.gather(*(entry.future for entry in entries))

    async def _drain(self) -> None:
        loop = asyncio.get_running_loop()
        while waiting := [entry for entry in self._waiting if not entry.future.done()]:
            self._waiting = waiting.copy()
            answers = await loop.run_in_executor(self.thread, self._step, waiting)
            if isinstance(answers, Failure):
                self._stopped = True
                log.error("A model has stopped for good (%s); restart it", answers.summary)
                unrun = Failure(Fault.OUTAGE, "its model has stopped", billed=False)
                answers = {e: unrun if e.ticket.queued else answers for e in self._waiting}
            for entry, result in answers.items():
                if not entry.future.done():
                    entry.future.set_result(result)
        self._waiting = []

    def _step(self, waiting: list[_Entry]) -> dict[_Entry, Outcome] | Failure:
        try:
            alike = [entry for entry in waiting if entry.options == waiting[0].options]
            lengths = [self._tokens(entry) for entry in alike]
            batch = [alike[i] for i in next_batch(lengths, self.batch_size, self.max_batch_tokens)]
            for entry in batch:
                entry.ticket.queued = False
            results = self._run([entry.input for entry in batch], waiting[0].options)
            return dict(zip(batch, results, strict=True))
        except BaseException as error:  # even SystemExit, which would end the event loop
            return Failure(Fault.OUTAGE, type(error).__name__, str(error))

    def _tokens(self, entry: _Entry) -> int:
        if entry.tokens is None:
            entry.tokens = 0
            with suppress(Exception):  # the model will say what is wrong with it
                entry.tokens = self.count_tokens(entry.input)
        return entry.tokens

    def _run(self, inputs: Sequence[Input], options: Options | None) -> list[Outcome]:
        try:
            model = self.adapt(options) if self.adapt and options else self.model
            outputs: list[Outcome] = list(model(inputs))
        except Exception as error:
            failure = read_exception(error)
        else:
            if len(outputs) != len(inputs):
                raise RuntimeError(f"{len(outputs)} outputs for {len(inputs)} inputs")
            return outputs
        # Outside the `except`, whose traceback holds the failed attempt's tensors.
        self.recover()
        if len(inputs) == 1:
            return [failure]
        half = len(inputs) // 2
        return self._run(inputs[:half], options) + self._run(inputs[half:], options)


def next_batch(lengths: Sequence[int], batch_size: int, max_tokens: float) -> list[int]:
    """The indices of the first input and of its neighbours in length, shortest first."""
    batch, longest = [0], lengths[0]
    for i in sorted(range(1, len(lengths)), key=lambda i: abs(lengths[i] - lengths[0])):
        longest = max(longest, lengths[i])
        if len(batch) == batch_size or longest * (len(batch) + 1) > max_tokens:
            break
        batch.append(i)
    return sorted(batch, key=lengths.__getitem__)
