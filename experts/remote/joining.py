"""Joining concurrent calls to one server into one request, since a request costs more than a text.

A call to an idle server goes at once. Otherwise it waits for company until a request ends, and no
longer than LINGER_S. Each keeps its own outcome and its own deadline: a call is joined only with as
many as should be answered in time, and a request is given up only once all its callers have left.
"""

import asyncio
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from experts.core.errors import Failure, Fault
from experts.core.expert import Expert, Outcome, Ticket
from experts.core.types import Input, Options, Output

# A busy server would only queue the call. Any shorter, and a burst breaks up into small batches.
LINGER_S = 0.05
LINGER_SHARE = 0.25  # of its patience, for a call that is in a hurry
RETRY_LARGER_S = 30
MAX_CHARACTERS = 250_000  # in a request, which a server may limit to 2 MB
FIRST_GUESS_S = 0.05  # for one input
_NO_SETTINGS = Options()


class _Call(NamedTuple):
    """One caller's input, which waits to be sent."""

    input: Input
    ticket: Ticket
    patience_s: float
    outcome: asyncio.Future[Output | Exception]


@dataclass(eq=False)
class JoiningClient(Expert):
    """Stands before a client whose server answers each input of a request by itself."""

    client: Expert
    max_inputs: float
    reads_options: bool = False  # so that a call that has any goes alone
    _waiting: list[_Call] = field(default_factory=list)
    _requests: set[asyncio.Task[None]] = field(default_factory=set)
    _timer: asyncio.Handle | None = None
    _due_at: float = math.inf  # when the timer sends the calls that wait
    _each_s: float = FIRST_GUESS_S  # what the last request took for each of its inputs
    _retry_at: float = 0.0

    async def is_up(self) -> bool:
        return await self.client.is_up()

    async def ask(
        self, inputs: Sequence[Input], options: Options | None = None, ticket: Ticket | None = None
    ) -> Sequence[Outcome]:
        has_settings = self.reads_options and options not in (None, _NO_SETTINGS)
        if len(inputs) != 1 or self.max_inputs == 1 or has_settings:
            return await self.client.ask(inputs, options, ticket)
        loop, ticket = asyncio.get_running_loop(), ticket or Ticket()
        call = _Call(inputs[0], ticket, ticket.patience_s, loop.create_future())
        self._waiting.append(call)
        ticket.queued = True
        if not self._requests:
            self._send_within(0)
        elif len(self._waiting) < self._room_for(call):
            self._send_within(min(LINGER_S, LINGER_SHARE * call.patience_s))
        else:
            self._send_waiting()
        said = await call.outcome
        if isinstance(said, Exception) and not isinstance(said, Failure):
            raise said
        return [said]

    def _room_for(self, call: _Call) -> float:
        """Return how many inputs a request may hold, if this one is to be answered in time."""
        most = min(self.max_inputs, self.client.max_inputs)
        return max(min(most, call.patience_s / (2 * self._each_s)), 1)

    def _send_within(self, wait_s: float) -> None:
        if (due_at := time.monotonic() + wait_s) < self._due_at:
            self._stop_timer()
            self._timer = asyncio.get_running_loop().call_later(wait_s, self._send_waiting)
            self._due_at = due_at

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer, self._due_at = None, math.inf

    def _send_waiting(self) -> None:
        self._stop_timer()
        if time.monotonic() > self._retry_at:  # a refusal of a large batch may have been passing
            self.client.max_inputs, self._retry_at = math.inf, time.monotonic() + RETRY_LARGER_S
        calls, self._waiting = [call for call in self._waiting if not call.outcome.done()], []
        joined, characters = list[_Call](), 0
        for call in sorted(calls, key=lambda call: call.patience_s):
            characters += (length := len(str(call.input)))
            if joined and (
                len(joined) + 1 > self._room_for(joined[0]) or characters > MAX_CHARACTERS
            ):
                self._send(joined)
                joined, characters = [], length
            joined.append(call)
        if joined:
            self._send(joined)

    def _send(self, calls: list[_Call]) -> None:
        request, left = asyncio.create_task(self._answer(calls)), len(calls)
        self._requests.add(request)
        request.add_done_callback(self._ended)

        def leave(outcome: asyncio.Future[Output | Exception]) -> None:
            nonlocal left
            if outcome.cancelled() and not (left := left - 1):
                request.cancel()

        for call in calls:
            call.outcome.add_done_callback(leave)

    def _ended(self, request: asyncio.Task[None]) -> None:
        self._requests.discard(request)
        self._send_waiting()

    async def _answer(self, calls: list[_Call]) -> None:
        started, outcomes = time.monotonic(), list[Output | Exception]()
        most_patient = calls[-1].ticket  # or the server would drop them all at the first deadline
        for call in calls:
            call.ticket.queued = False
        try:
            outcomes += await self.client.ask([call.input for call in calls], None, most_patient)
        except Exception as error:
            outcomes = [error] * len(calls)
        finally:
            self._each_s = max((time.monotonic() - started) / len(calls), 1e-6)
        if len(calls) > 1 and all(map(_may_be_the_company, outcomes)):
            await self._answer_apart(calls)
            return
        for call, outcome in zip(calls, outcomes, strict=True):
            if not call.outcome.done():
                call.outcome.set_result(outcome)

    async def _answer_apart(self, calls: list[_Call]) -> None:
        """Ask about each alone. If all are then answered, the server takes no such batch."""
        staying = [call for call in calls if not call.outcome.done()]
        await asyncio.gather(*(self._answer([call]) for call in staying))
        if all(not c.outcome.cancelled() and isinstance(c.outcome.result(), Output) for c in calls):
            self.client.max_inputs = min(self.client.max_inputs, len(calls) // 2)


def _may_be_the_company(outcome: Output | Exception) -> bool:
    """Return whether an input may have failed for another in its request, or for their number."""
    if not isinstance(outcome, Failure):
        return False
    return not outcome.certain or (outcome.fault is Fault.SETUP and outcome.billed)
