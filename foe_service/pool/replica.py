"""One of the interchangeable ways to ask an expert: its slots for calls, and its health."""

import asyncio
import logging
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from experts.core.types import Expert, ExpertError, Input, Options, OutageError, Output
from foe_service.pool.breaker import Breaker

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Replica:
    """One copy of an expert, behind a breaker and a limit on calls."""

    name: str
    expert: Expert
    breaker: Breaker
    slots: int  # for calls in flight
    busy: int = 0  # calls that have a slot or wait for one
    answered_at: float = -math.inf
    failed_at: float = -math.inf  # in a way that the input may have caused
    _in_flight: list[float] = field(default_factory=list)  # when each began, oldest first
    _semaphore_of_loop: tuple[asyncio.AbstractEventLoop, asyncio.Semaphore] | None = None

    @property
    def silence_s(self) -> float:
        """How long it has had a call and has answered none."""
        if not self._in_flight:
            return 0.0
        return time.monotonic() - max(self._in_flight[0], self.answered_at)

    async def acquire(self, within_s: float) -> bool:
        slots = self._semaphore()
        self.busy += 1
        try:
            async with asyncio.timeout(within_s if slots.locked() else None):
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
        self, inputs: Sequence[Input], options: Options | None, timeout_s: float, stall_s: float
    ) -> Sequence[Output | ExpertError] | ExpertError:
        """An error alone is that of the whole call.

        Callers may all hang up before `timeout_s`, so a call that is given up after `stall_s` of
        silence counts against the breaker too.
        """
        self.breaker.note_call()
        self._in_flight.append(started := time.monotonic())
        outcome: Sequence[Output | ExpertError] | ExpertError
        try:
            async with asyncio.timeout(timeout_s):
                outcome = await self.expert.ask(inputs, options)
        except TimeoutError:
            outcome = OutageError(f"no answer within {timeout_s:g} s")
        except ExpertError as error:
            outcome = error
        except asyncio.CancelledError:
            if time.monotonic() - max(started, self.answered_at) > stall_s:
                self._judge(failed=True)
            raise
        finally:
            self._in_flight.remove(started)
        return outcome

    def note(self, results: Sequence[object]) -> None:
        if any(isinstance(result, Output) for result in results):
            self.answered_at = time.monotonic()
            self._judge(failed=False)
        elif any(isinstance(result, OutageError) for result in results):
            self._judge(failed=True)
        else:  # one caller's bad inputs must harm no other, so this waits for `blame`
            self.failed_at = time.monotonic()

    def blame(self, since: float) -> None:
        if self.answered_at < since <= self.failed_at:
            self._judge(failed=True)

    def _judge(self, failed: bool) -> None:
        was_open = self.breaker.is_open
        self.breaker.note_failure() if failed else self.breaker.note_success()
        if self.breaker.is_open != was_open:
            log.warning("a replica of %s is %s", self.name, "back" if was_open else "down")

    def _semaphore(self) -> asyncio.Semaphore:
        loop = asyncio.get_running_loop()
        if self._semaphore_of_loop is None or self._semaphore_of_loop[0] is not loop:
            self._semaphore_of_loop = loop, asyncio.Semaphore(self.slots)
        return self._semaphore_of_loop[1]
