"""A call's time limit, and whether the call ever ran."""

import asyncio
import math
import time
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass

from experts.core.errors import ExpertError, LateError, NotRunError
from experts.core.types import Expert, Input, Options, Output

# The share of its time that a call may wait in a worker. The rest is for saying that it never ran.
QUEUE_SHARE = 0.8


@dataclass(slots=True)
class Ticket:
    """The terms on which a call may start. Its owner can cancel it, and see whether it has."""

    start_by: float = math.inf  # on the monotonic clock
    heeds_breakers: bool = False
    started: float | None = None  # when it was handed to the expert, while it is in flight
    queued: bool = False  # the expert holds it in a queue, and has run none of it
    timeout_s: float = math.inf
    left_queue: float = -math.inf  # when it got a slot of the expert's own; its time counts anew
    is_barred: Callable[[], bool] = bool  # by something that has happened since it was handed over

    def cancel(self) -> None:
        self.start_by = -math.inf

    def may_start(self) -> bool:
        return time.monotonic() < self.start_by and not self.is_barred()

    @property
    def patience_s(self) -> float:
        """How long a queue in another process may hold the call."""
        return QUEUE_SHARE * max(min(self.timeout_s, self.start_by - time.monotonic()), 0)


_TICKET: ContextVar[Ticket] = ContextVar("ticket")


def current_ticket() -> Ticket:
    """For an expert that has a queue: the ticket of the call that it is taking."""
    return _TICKET.get(None) or Ticket()


async def ask_within(
    expert: Expert,
    inputs: Sequence[Input],
    options: Options | None,
    ticket: Ticket,
    patience_s: float = math.inf,
) -> Sequence[Output | ExpertError]:
    """Ask the expert. Give up after `timeout_s`, or after `patience_s` if it is still queued."""
    loop = asyncio.get_running_loop()
    began = time.monotonic()
    timer: asyncio.TimerHandle

    def check() -> None:
        nonlocal timer
        end = max(began, ticket.left_queue) + ticket.timeout_s
        if ticket.queued:
            end = min(end, began + patience_s)
        if end > time.monotonic():
            timer = loop.call_later(end - time.monotonic(), check)
        else:
            timeout.reschedule(0)

    token = _TICKET.set(ticket)
    ticket.queued = False
    timer = loop.call_later(min(ticket.timeout_s, patience_s), check)
    try:
        async with asyncio.timeout(None) as timeout:
            return await expert.ask(inputs, options)
    except TimeoutError:
        if ticket.queued:
            raise NotRunError("it waited too long in the expert's queue") from None
        raise LateError(f"no answer within {ticket.timeout_s:g} s") from None
    finally:
        _TICKET.reset(token)
        timer.cancel()
