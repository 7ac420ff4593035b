"""The interface of an expert, and the time limit on one call to it."""

import asyncio
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from experts.core.errors import Failure, Fault
from experts.core.types import Input, Options, Output

# The share of its time that a call may wait in a worker. The rest is for saying that it never ran.
QUEUE_SHARE = 0.8

Outcome = Output | Failure


@dataclass(slots=True)
class Ticket:
    """What the caller and the expert know of one call: when it may start, and how far it has come.

    The caller sets the first group of fields. The expert sets the last, perhaps on its own thread.
    """

    start_by: float = math.inf  # on the monotonic clock, as all these times are
    uses_breakers: bool = False
    timeout_s: float = math.inf
    max_cost: float = math.inf  # what its token cap allows, where a limit has set that
    is_barred: Callable[[], bool] = bool  # by a breaker that has opened while it was queued
    started: float | None = None  # when it was handed to the expert, while it is in flight

    queued: bool = False  # the expert holds it in a queue, and has run none of it
    left_queue: float = -math.inf
    heard_at: float = -math.inf  # when the last of its reply came, if that comes piece by piece
    written: int = 0  # the bytes of it so far

    @property
    def active_at(self) -> float:
        """When it last made progress. Its time limit counts from then."""
        return max(self.left_queue, self.heard_at)

    def cancel(self) -> None:
        self.start_by = -math.inf

    def may_start(self) -> bool:
        return time.monotonic() < self.start_by and not self.is_barred()

    @property
    def patience_s(self) -> float:
        """How long a queue in another process may hold the call."""
        return QUEUE_SHARE * max(min(self.timeout_s, self.start_by - time.monotonic()), 0)


class Expert(Protocol):
    """One model, as all callers see it."""

    slots: int | None = None  # how many calls it can run at once, if it has a limit of its own
    has_queue: bool = False  # it can be handed more calls than that, and keeps to its slots itself
    max_inputs: float = math.inf  # in one call, as far as its server has shown

    @property
    def alive(self) -> bool:
        """False while only a restart would let it answer."""
        return True

    async def ask(
        self, inputs: Sequence[Input], options: Options | None = None, ticket: Ticket | None = None
    ) -> Sequence[Outcome]:
        """Return one outcome for each input, in order. Raises a Failure if the whole call fails."""
        ...

    async def is_up(self) -> bool:
        """Return whether it can be reached, without running the model."""
        return self.alive


async def ask_within(
    expert: Expert,
    inputs: Sequence[Input],
    options: Options | None,
    ticket: Ticket,
    patience_s: float = math.inf,
) -> Sequence[Outcome]:
    """Ask the expert. Give up after `timeout_s` of silence, or `patience_s` in its queue."""
    ticket.queued, ticket.written = False, 0
    watchdog = _Watchdog(ticket, patience_s)
    try:
        async with watchdog.timeout:
            return await expert.ask(inputs, options, ticket)
    except TimeoutError:
        if ticket.queued:
            raise Failure.not_run("it waited too long in the expert's queue") from None
        raise Failure(Fault.TIMEOUT, f"no answer within {ticket.timeout_s:g} s") from None
    finally:
        watchdog.timer.cancel()


class _Watchdog:
    """Lets its timeout expire once a call has been silent, or in a queue, for too long."""

    def __init__(self, ticket: Ticket, patience_s: float) -> None:
        self.timeout = asyncio.Timeout(None)
        self._ticket, self._patience_s, self._began = ticket, patience_s, time.monotonic()
        self._check_in(min(ticket.timeout_s, patience_s))

    def _check_in(self, delay_s: float) -> None:
        self.timer = asyncio.get_running_loop().call_later(delay_s, self._check)

    def _check(self) -> None:
        ticket = self._ticket
        end = max(self._began, ticket.active_at) + ticket.timeout_s
        if ticket.queued:
            end = min(end, self._began + self._patience_s)
        if end > time.monotonic():
            self._check_in(end - time.monotonic())
        else:
            self.timeout.reschedule(0)
