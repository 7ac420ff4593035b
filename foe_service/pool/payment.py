"""Paying for calls, for requests, audits and `collect` alike: reserve, call, settle, and retry.

Invariant: what is settled, plus a reservation for every call in flight or waiting to be retried, is
within the account's cap. A call that never starts costs nothing. One that reports no usage is
charged an estimate, and the rest of its reservation stays set aside in that account.

An expert with no token cap has no small worst case. Beyond its reservation, such a call borrows
what its longest reply would cost, or as much of that as there is. If that falls short, the call
goes with the largest token cap that the money affords.
"""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import NamedTuple, Protocol

from experts.core.errors import Failure, Fault
from experts.core.expert import Outcome, Ticket
from experts.core.meter import Meter, Size
from experts.core.types import Input, Options, Output
from foe_service.core.constants import ROUNDING
from foe_service.pool import tracing
from foe_service.pool.pool import ReplicaSet


class Limit(Protocol):
    """A cap that is shared with others, and so takes time to reserve from."""

    @property
    def refusal(self) -> Exception | None: ...

    async def reserve(self, amount: float) -> bool: ...

    def borrow(self, amount: float) -> AbstractAsyncContextManager[float]:
        """Hold as much of this amount as there is, for the time of one call."""
        ...

    def settle(self, reserved: float, cost: float) -> None: ...


@dataclass(slots=True)
class Account:
    """Money under a cap of its own, and perhaps under a shared one."""

    cap: float
    limit: Limit | None = None
    spare: float = math.inf  # the most that one call may borrow, so that others can be made too
    spent: float = 0.0  # with the reservations that are still open
    doubt: float = 0.0  # what was reserved beyond the charges that are only estimates
    refused: bool = False  # a reservation did not fit

    @property
    def left(self) -> float:
        return self.cap - self.spent - self.doubt

    def reserve(self, amount: float) -> bool:
        if self.spent + self.doubt + amount > self.cap:
            self.refused = True
            return False
        self.spent += amount
        return True

    @asynccontextmanager
    async def borrow(self, wanted: float) -> AsyncIterator[float]:
        """Hold as much of this amount as both caps allow, for the time of one call."""
        own = max(min(wanted, self.spare, self.left), 0)
        self.spent += own
        try:
            async with self.limit.borrow(own) if self.limit and own else nullcontext(own) as held:
                yield held
        finally:
            self.spent -= own


@dataclass(eq=False, slots=True)
class PricedInput:
    """One input for one expert, and what it may cost."""

    input: Input
    size: Size
    meter: Meter
    reserved: float = 0.0  # what a plan has set aside for it, if any; and then what was reserved

    @property
    def bound(self) -> int:
        return self.size.most_tokens

    @property
    def most(self) -> float:
        return self.meter.worst(self.bound, self.meter.longest)


class Receipt(NamedTuple):
    """One settled attempt at a call."""

    call: PricedInput
    outcome: Outcome
    cost: float
    is_estimated: bool
    started: float
    took_s: float
    in_failed_batch: bool  # several inputs failed as a whole, so this one may be sound
    is_cut_by_limit: bool  # by the token cap that the money afforded
    is_overrun: bool  # it cost more than its worst case
    retried: bool = False

    @property
    def doubt(self) -> float:
        """How much more than its estimate it may have cost."""
        return max(self.call.reserved - self.cost, 0) if self.is_estimated else 0.0


async def paid_attempts(
    expert: ReplicaSet,
    calls: Sequence[PricedInput],
    account: Account,
    ticket: Ticket,
    options: Options | None = None,
) -> AsyncIterator[list[Receipt]]:
    """Give the receipts of each attempt. The calls that the account affords go as one batch."""

    def reserve(call: PricedInput) -> bool:
        own = call.meter.least(call.bound) if call.reserved else call.meter.worst(call.bound)
        call.reserved = max(call.reserved, own + expert.overrun)
        return account.reserve(call.reserved)

    calls, attempt = list(takewhile(reserve, calls)), 1
    while calls:
        with tracing.call_span(expert.name, expert.spec):
            receipts = await _attempt(expert, calls, account, ticket, options)
            if tracing.is_traced():
                tracing.note(sum(r.cost for r in receipts), [r.outcome for r in receipts])
        if not receipts:
            return
        calls, wait_s = [], 0.0
        for place, receipt in enumerate(receipts):
            own_s = _retry_in_s(expert, receipt, attempt, options)
            in_time = own_s is not None and time.monotonic() + own_s < ticket.start_by
            if in_time and reserve(receipt.call):
                calls.append(receipt.call)
                wait_s = max(wait_s, own_s or 0)
                receipts[place] = receipt._replace(retried=True)
        yield receipts
        attempt += 1
        if calls:
            await asyncio.sleep(wait_s)


async def _attempt(
    expert: ReplicaSet,
    calls: Sequence[PricedInput],
    account: Account,
    ticket: Ticket,
    options: Options | None,
) -> list[Receipt]:
    """Make the reserved calls once, and settle them. There are no receipts if none started."""
    reserved = sum([call.reserved for call in calls])
    if account.limit and not await account.limit.reserve(reserved):
        account.spent -= reserved
        return []
    wanted = 0.0
    if calls[0].meter.ceiling and (account.limit or account.cap < math.inf):
        wanted = max(sum(call.most + expert.overrun for call in calls) - reserved, 0)
    async with account.borrow(wanted) if wanted else nullcontext(0.0) as borrowed:
        cap = None
        if borrowed < wanted:
            share = borrowed / len(calls) - expert.overrun
            cap = min(call.meter.largest_cap(call.reserved + share, call.bound) for call in calls)
            options = replace(options or Options(), max_output_tokens=cap)
            ticket.max_cost = reserved + borrowed
        try:
            outcomes = await expert.ask([call.input for call in calls], options, ticket)
            is_whole = False
        except Failure as failure:
            outcomes, is_whole = [failure] * len(calls), len(calls) > 1
        account.spent -= reserved
        if ticket.started is None:
            return []
        started, ticket.started = max(ticket.started, ticket.left_queue), None
        took_s = time.monotonic() - started
        receipts = []
        for call, outcome in zip(calls, outcomes, strict=True):
            meter = (
                call.meter.capped(cap) if cap and cap < call.meter.max_output_tokens else call.meter
            )
            is_late = isinstance(outcome, Failure) and outcome.fault is Fault.TIMEOUT
            written = expert.written_by(ticket) if is_late else ticket.written
            cost, is_estimated = meter.charge(outcome, call.size, written)
            beyond = cost - meter.worst(call.bound, cap or meter.longest)
            is_overrun = beyond > expert.overrun + cost * (ROUNDING - 1) and cost > call.reserved
            expert.overrun = max(expert.overrun, beyond)
            is_cut = bool(cap and isinstance(outcome, Output) and outcome.truncated)
            receipts.append(
                Receipt(
                    call, outcome, cost, is_estimated, started, took_s, is_whole, is_cut, is_overrun
                )
            )
        cost = sum([receipt.cost for receipt in receipts])
        account.spent += cost
        account.doubt += sum([receipt.doubt for receipt in receipts])
        if account.limit:
            account.limit.settle(reserved, cost)
    return receipts


def _retry_in_s(
    expert: ReplicaSet, receipt: Receipt, attempt: int, options: Options | None
) -> float | None:
    failure = receipt.outcome
    if isinstance(failure, Output):
        return None
    if receipt.in_failed_batch and failure.may_be_input:  # one input would fail them all again
        return None
    is_callers_job = options and options.is_direct and "retries" not in expert.spec.model_fields_set
    if is_callers_job and failure.transcript:  # its own client retries, as it did before
        return None
    return expert.spec.retry_in_s(failure, attempt)
