"""The live calls of one step of a request."""

import logging
import time
from dataclasses import replace

from experts.core.expert import Ticket
from experts.core.types import Input, Options, Output
from foe_service.engine.request import Attempt, Decision, Request
from foe_service.pool.monitor import FailedCall
from foe_service.pool.payment import Account, Call, paid_attempts
from foe_service.pool.pool import Pool

log = logging.getLogger(__name__)


class CallRound:
    """The experts that are asked side by side, out of what is left of `max_cost`."""

    def __init__(
        self, pool: Pool, item: Input, request: Request, decision: Decision, uses_breakers: bool
    ) -> None:
        self.failures: list[FailedCall] = []
        self._pool = pool
        self._input = item
        self._request = request
        self._account = Account(request.money_left, request.limit)
        start_by = time.monotonic() + request.time_left_ms / 1000
        self._tickets: dict[int, Ticket] = {}
        self._attempts: dict[int, list[Attempt]] = {}
        for expert in decision.ask:
            self._tickets[expert], self._attempts[expert] = Ticket(start_by, uses_breakers), []
        self._levels = decision.ask
        self._options = request.options
        if request.options and request.options.on_text:
            # An expert's text goes straight to the caller only if it is sure to be the answer.
            is_answer = decision.final and "tools" not in request.options.features
            self._send = request.options.on_text
            self._options = replace(request.options, on_text=self._relay if is_answer else None)

    async def ask(self, expert: int) -> None:
        estimate, ticket = self._request.estimate, self._tickets[expert]
        sample, options = self._request.resolver.bundle.samples[expert], self._options
        replica_set, cap = self._pool[sample.expert], self._token_cap(expert)
        if cap or (options and sample.number > 1):
            options = (options or Options()).for_call(sample.number, cap)
        reserve = estimate.reserves.item(expert, self._levels[expert])
        call = Call(self._input, estimate.size, estimate.meters[expert].capped(cap), reserve)
        async for (receipt,) in paid_attempts(replica_set, [call], self._account, ticket, options):
            outcome = receipt.outcome
            output = outcome if isinstance(outcome, Output) else None
            attempt = Attempt(expert, output, receipt.cost, receipt.took_s, token_cap=cap)
            if receipt.cost > reserve * (1 + 1e-9):
                message = "%s cost %g, more than was reserved; that is reserved from now on"
                log.warning(message, replica_set.name, receipt.cost)
            if isinstance(outcome, Output):
                self._attempts[expert].append(attempt.as_capped() if cap else attempt)
                continue
            log.warning(
                "expert %s failed (%s): %s", replica_set.name, outcome.fault, outcome.summary
            )
            self.failures.append(FailedCall(replica_set, outcome, receipt.started))
            if outcome.billed or not receipt.retried:
                self._attempts[expert].append(replace(attempt, ran=outcome.billed))

    def close(self) -> list[Attempt]:
        """Every attempt so far. Calls that are running are charged, and none starts later."""
        attempts = []
        for expert, ticket in self._tickets.items():
            ticket.cancel()
            attempts += self._attempts[expert]
            if ticket.started is not None and not ticket.queued:
                cap, took_s = self._token_cap(expert), time.monotonic() - ticket.started
                cost = self._request.estimate.charge(expert, None, cap)
                attempts.append(Attempt(expert, None, cost, took_s, token_cap=cap))
            elif not self._attempts[expert]:
                attempts.append(Attempt(expert, None, 0.0, ran=False))
        return attempts

    def _token_cap(self, expert: int) -> int | None:
        return self._request.estimate.token_cap(expert, self._levels[expert])

    def _relay(self, piece: str) -> None:
        """Once the caller has some of a text, no retry may write another."""
        self._request.streamed = True
        for ticket in self._tickets.values():
            ticket.cancel()
        self._send(piece)
