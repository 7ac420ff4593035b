"""One of the interchangeable ways to ask an expert: its slots for calls, and its health."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from experts.core.calls import Ticket, ask_within
from experts.core.errors import ExpertError, LateError
from experts.core.types import Expert, Input, Options, Output
from foe_service.pool.health import Health


@dataclass(eq=False)
class Replica:
    """One copy of an expert, behind a breaker and a limit on calls."""

    expert: Expert
    health: Health
    slots: int  # for calls in flight
    busy: int = 0  # calls that have a slot or wait for one
    _in_flight: list[float] = field(default_factory=list)  # when each began, oldest first
    _semaphore_of_loop: tuple[asyncio.AbstractEventLoop, asyncio.Semaphore] | None = None

    @property
    def silence_s(self) -> float:
        """How long it has had a call and has answered none."""
        if not self._in_flight:
            return 0.0
        return time.monotonic() - max(self._in_flight[0], self.health.answered_at)

    async def acquire(self, within_s: float) -> bool:
        slots = self._semaphore()
        self.busy += 1
        try:
            if not slots.locked():
                return await slots.acquire()
            async with asyncio.timeout(within_s):
                return await slots.acquire()
        except TimeoutError:
            self.busy -= 1
            return False
        except asyncio.CancelledError:
            self.busy -= 1
            raise

    def release(self) -> None:
        self.busy -= 1
        self._semaphore().release()

    async def ask(
        self, inputs: Sequence[Input], options: Options | None, ticket: Ticket, stall_s: float
    ) -> Sequence[Output | ExpertError] | ExpertError:
        """An error alone is that of the whole call.

        Callers may all hang up before the time limit, so a call that is given up after `stall_s` of
        silence counts as a failure too.
        """
        self._in_flight.append(started := time.monotonic())
        try:
            return await ask_within(self.expert, inputs, options, ticket, ticket.start_by - started)
        except ExpertError as error:
            return error
        except asyncio.CancelledError:
            if time.monotonic() - max(started, self.health.answered_at) > stall_s:
                self.health.note_failure(LateError("it has stalled"))
            raise
        finally:
            self._in_flight.remove(started)

    def _semaphore(self) -> asyncio.Semaphore:
        loop = asyncio.get_running_loop()
        if self._semaphore_of_loop is None or self._semaphore_of_loop[0] is not loop:
            self._semaphore_of_loop = loop, asyncio.Semaphore(self.slots)
        return self._semaphore_of_loop[1]
