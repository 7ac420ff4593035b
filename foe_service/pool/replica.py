"""One of the interchangeable ways to ask an expert: its slots for calls, and its health."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field

from experts.core.errors import Failure, Fault
from experts.core.expert import Expert, Outcome, Ticket, ask_within
from experts.core.types import Input, Options
from foe_service.pool.health import Health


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
            silent_s = time.monotonic() - max(started, ticket.left_queue, health.answered_at)
            if silent_s > stall_s and not (ticket.queued and self.expert.slots):
                health.note_failure(Failure(Fault.TIMEOUT, "it has stalled"))
            raise
        finally:
            self._in_flight.remove(started)
