"""Paying for calls, for requests and `collect` alike: reserve, call, settle, and retry.

Invariant: what is settled, plus a reservation for every call in flight or waiting to be retried, is
within the account's cap. A call that never starts costs nothing.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import NamedTuple, Protocol

from experts.core.errors import Failure
from experts.core.expert import Outcome, Ticket
from experts.core.meter import Meter
from experts.core.types import Input, Options
from foe_service.pool.pool import ReplicaSet


class Limit(Protocol):
    """A cap that is shared with others, and so takes time to reserve from."""

    @property
    def refusal(self) -> Exception | None: ...

    async def reserve(self, amount: float) -> bool: ...

    def settle(self, reserved: float, cost: float) -> None: ...


@dataclass(slots=True)
class Account:
    """Money under a cap of its own, and perhaps under a shared one."""

    cap: float
    limit: Limit | None = None
    spent: float = 0.0  # with the reservations that are still open
    refused: bool = False  # a reservation did not fit

    def reserve(self, amount: float) -> bool:
        if self.spent + amount > self.cap:
            self.refused = True
            return False
        self.spent += amount
        return True


@dataclass(eq=False, slots=True)
class PricedInput:
    """One input for one expert, and what it may cost."""

    input: Input
    size: int
    meter: Meter
    reserved: float = 0.0  # the least to reserve, and then what was
    worst: float = field(init=False)  # by its meter

    def __post_init__(self) -> None:
        self.worst = self.meter.worst(self.size)


class Receipt(NamedTuple):
    """One settled attempt at a call."""

    call: PricedInput
    outcome: Outcome
    cost: float
    started: float
    took_s: float
    in_failed_batch: bool  # several inputs failed as a whole, so this one may be sound
    retried: bool


async def paid_attempts(
    expert: ReplicaSet,
    calls: Sequence[PricedInput],
    account: Account,
    ticket: Ticket,
    options: Options | None = None,
) -> AsyncIterator[list[Receipt]]:
    """The receipts of each attempt. The calls that the account affords go as one batch."""

    def reserve(call: PricedInput) -> bool:
        call.reserved = max(call.reserved, call.worst + expert.overrun)
        return account.reserve(call.reserved)

    calls, attempt = list(takewhile(reserve, calls)), 1
    while calls:
        reserved = sum([call.reserved for call in calls])
        if account.limit and not await account.limit.reserve(reserved):
            account.spent -= reserved
            return
        try:
            outcomes, whole = await expert.ask([c.input for c in calls], options, ticket), False
        except Failure as error:
            outcomes, whole = [error] * len(calls), len(calls) > 1
        account.spent -= reserved
        if (started := ticket.started) is None:
            return
        started, ticket.started, now = max(started, ticket.left_queue), None, time.monotonic()
        costs = [c.meter.charge(o, c.size) for c, o in zip(calls, outcomes, strict=True)]
        account.spent += sum(costs)
        if account.limit:
            account.limit.settle(reserved, sum(costs))
        receipts, again, wait_s = [], [], 0.0
        for call, outcome, cost in zip(calls, outcomes, costs, strict=True):
            expert.overrun, retried = max(expert.overrun, cost - call.worst), False
            # One input may have failed its whole batch, and would again.
            if isinstance(outcome, Failure) and not (whole and outcome.may_be_input):
                own_s = expert.spec.retry_in_s(outcome, attempt)
                if own_s is not None and now + own_s < ticket.start_by and reserve(call):
                    again.append(call)
                    retried, wait_s = True, max(wait_s, own_s)
            receipts.append(Receipt(call, outcome, cost, started, now - started, whole, retried))
        yield receipts
        calls, attempt = again, attempt + 1
        if calls:
            await asyncio.sleep(wait_s)
