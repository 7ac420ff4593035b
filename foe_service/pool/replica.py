"""One of the interchangeable ways to ask an expert: its slots for calls, and its circuit breaker.

So many failures in a row open the breaker. If an input may have caused any of them, the replica
stays in service until a probe has failed too. Once it is down, one trial call is admitted after
each wait, the waits growing longer, until a call succeeds.
"""

import asyncio
import logging
import math
import time
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field

from experts.core.errors import Failure, Fault
from experts.core.expert import Expert, Outcome, Ticket, ask_within
from experts.core.types import Input, Options

log = logging.getLogger(__name__)


MAX_DOUBLINGS = 4
MAX_MISSED_PINGS = 2


@dataclass
class Health:
    """Counts a replica's failures, and says whether to call it."""

    name: str
    max_failures: int
    first_wait_s: float
    failures: int = 0  # in a row
    doubtful: int = 0  # of those, the ones that an input may have caused
    trials: int = 0  # since it opened
    next_trial: float = 0.0
    opened_at: float = 0.0
    answered_at: float = -math.inf  # when its last answer came
    worked_at: float = -math.inf  # when the latest call that it answered began
    unreachable: bool = False  # it went down on a ping, and a ping can bring it back
    answers_pings: bool = False
    missed_pings: int = 0  # in a row
    paid_probes: int = 0  # that failed, since its last answer
    cause: str = ""  # of its last failure

    @property
    def is_open(self) -> bool:
        return self.failures >= self.max_failures

    @property
    def is_down(self) -> bool:
        return self.is_open and not self.doubtful

    @property
    def is_due(self) -> bool:
        """It is in order, or its wait for a trial is over."""
        return not self.is_open or time.monotonic() >= self.next_trial

    @property
    def admits(self) -> bool:
        return not self.failures or self.is_due or not self.is_down

    def note_call(self) -> None:
        if self.is_open:
            self.trials += 1
            self._wait()

    def note_answer(self, started: float) -> None:
        self.answered_at, self.worked_at = time.monotonic(), max(self.worked_at, started)
        self.paid_probes = self.missed_pings = 0
        self.close()

    def note_failure(self, error: Failure, on_probe: bool = False) -> None:
        if not error.counts_against_expert:
            return
        was_down = self.is_down
        self.failures, self.cause = self.failures + 1, error.summary
        if on_probe:
            self.doubtful = 0
        elif not was_down and (error.billed or not error.certain):
            self.doubtful += 1
        if self.failures == self.max_failures:
            self.opened_at = time.monotonic()
            self._wait()
        if self.is_down and not was_down:
            log.warning("a replica of %s is down: %s", self.name, error.summary)

    def excuse(self) -> None:
        """One of its failures has turned out to be the input's fault."""
        if self.doubtful:
            self.failures, self.doubtful = self.failures - 1, self.doubtful - 1

    def note_ping(self, is_up: bool) -> None:
        """Take it out of service after several missed pings in a row, or bring it back.

        A replica that answers calls, and has never answered a ping, is not judged by pings.
        """
        self.answers_pings |= is_up
        self.missed_pings = 0 if is_up else self.missed_pings + 1
        is_judged = self.answers_pings or self.answered_at == -math.inf
        if is_up and self.unreachable:
            self.close()
        elif is_judged and self.missed_pings >= MAX_MISSED_PINGS:
            if not self.is_down:
                self.cause = "it fails its health check"
                log.warning("a replica of %s is down: %s", self.name, self.cause)
            self.failures, self.doubtful = max(self.failures, self.max_failures), 0
            self.unreachable = True
            self.next_trial = self.next_trial or time.monotonic() + self.first_wait_s

    def close(self) -> None:
        if self.is_down:
            log.warning("a replica of %s is back", self.name)
        self.failures = self.doubtful = self.trials = 0
        self.unreachable, self.next_trial = False, 0.0

    def _wait(self) -> None:
        wait_s = self.first_wait_s * 2 ** min(self.trials, MAX_DOUBLINGS)
        self.next_trial = time.monotonic() + wait_s


@dataclass(eq=False)
class Replica:
    """One copy of an expert, behind a breaker and a limit on calls."""

    expert: Expert
    health: Health
    slots: int  # for calls in flight
    _taken: int = 0
    _waiting: OrderedDict[asyncio.Future[bool], None] = field(default_factory=OrderedDict)
    _in_flight: list[float] = field(default_factory=list)  # when each began, oldest first

    @property
    def silence_s(self) -> float:
        """How long it has had a call and has answered none."""
        if not self._in_flight:
            return 0.0
        return time.monotonic() - max(self._in_flight[0], self.health.answered_at)

    @property
    def busy(self) -> int:
        """The calls that have a slot or wait for one."""
        return self._taken + len(self._waiting)

    def take_slot(self) -> bool:
        """An expert with a queue of its own takes every call, and so never waits for the next."""
        if is_free := self._taken < self.slots or self.expert.has_queue:
            self._taken += 1
        return is_free

    async def wait_for_slot(self, within_s: float) -> bool:
        """In the order of arrival. A slot passes straight from one call to the next."""
        loop = asyncio.get_running_loop()
        self._waiting[turn := loop.create_future()] = None
        timer = loop.call_later(within_s, lambda: None if turn.done() else turn.set_result(False))
        try:
            return await turn
        except asyncio.CancelledError:
            if not turn.cancelled() and turn.result():
                self.release()
            raise
        finally:
            timer.cancel()
            self._waiting.pop(turn, None)

    def release(self) -> None:
        while self._waiting:
            if not (turn := self._waiting.popitem(last=False)[0]).done():
                turn.set_result(True)
                return
        self._taken -= 1

    async def ask(
        self, inputs: Sequence[Input], options: Options | None, ticket: Ticket, stall_s: float
    ) -> Sequence[Outcome] | Failure:
        """An error alone is that of the whole call.

        Callers may all hang up before the time limit, so a call that is given up after `stall_s` of
        silence counts as a failure too.
        """
        self._in_flight.append(started := time.monotonic())
        health = self.health
        if ticket.uses_breakers and self.expert.slots:
            was_down = health.is_down  # so this is a trial call
            ticket.is_barred = lambda: health.is_down and not was_down
        try:
            return await ask_within(self.expert, inputs, options, ticket, ticket.start_by - started)
        except Failure as error:
            return error
        except asyncio.CancelledError:
            silent_s = time.monotonic() - max(started, ticket.active_at, health.answered_at)
            if silent_s > stall_s and not (ticket.queued and self.expert.slots):
                health.note_failure(Failure(Fault.TIMEOUT, "it has stalled"))
            raise
        finally:
            self._in_flight.remove(started)
