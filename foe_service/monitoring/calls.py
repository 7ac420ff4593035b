"""The calls of one audit: to the experts that the request left out, and then to the judge."""

import asyncio
import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from experts.core.expert import Ticket
from experts.core.meter import size_of
from experts.core.types import Input, Options, Output
from foe_service.config.abilities import able_experts
from foe_service.data.judging import cases_in, judged, judges_agreement
from foe_service.data.records import Record
from foe_service.engine.request import Result
from foe_service.engine.runtime import Runtime
from foe_service.monitoring.entries import outputs_of
from foe_service.pool.payment import Account, Call, Limit, paid_attempts
from foe_service.pool.pool import ReplicaSet

LOOK_EVERY_S = 0.01


@dataclass
class AuditCalls:
    """Makes them, and keeps their accounts."""

    limit: Limit | None
    queues: Mapping[str, asyncio.Lock]  # by expert: audits wait their turn for a spare slot
    _accounts: list[tuple[str, Account]] = field(default_factory=list)

    async def complete(self, runtime: Runtime, result: Result) -> dict[str, Output] | None:
        """Every output that can be had, or None if the limit or the judge stands in the way."""
        request, config, pool = result.request, runtime.config, runtime.audit_pool
        item, outputs = request.input or "", outputs_of(request)
        options = request.options and replace(request.options, on_text=None)
        able, options = able_experts(config, pool, options)
        wanted = {name: config.samples[name] for name in able if name not in outputs}
        if self.limit:  # all or none, so that no money goes on half a row
            specs = (config.experts[sample.expert] for sample in wanted.values())
            worst = sum(spec.meter.under(options).worst(size_of(item, options)) for spec in specs)
            if not await self.limit.reserve(worst):
                return None
            self.limit.settle(worst, 0)
        said = await asyncio.gather(
            *(self._ask(pool[e], item, options and options.for_call(n)) for e, n in wanted.values())
        )
        outputs |= {name: output for name, output in zip(wanted, said, strict=True) if output}
        if runtime.judge:
            row = Record(input=item, outputs=dict(outputs), options=options)
            agreement, judge = judges_agreement(config), runtime.judge
            cases = dict(cases_in(row, config, agreement))
            distinct = list(dict.fromkeys(cases.values()))
            said = await asyncio.gather(*(self._ask(judge, case, None) for case in distinct))
            for name, case in cases.items():
                if verdict := said[distinct.index(case)]:
                    outputs[name] = judged(outputs[name], verdict.value, judge.spec, agreement)
                else:
                    return None  # unjudged, the text would pass for a disagreement
        return outputs

    def spend(self) -> dict[str, float]:
        spend: dict[str, float] = defaultdict(float)
        for name, account in self._accounts:
            spend[name] += account.spent
        return spend

    async def _ask(self, expert: ReplicaSet, item: Input, options: Options | None) -> Output | None:
        async with self.queues[expert.name]:
            while expert.admits and not expert.has_spare_slot:
                await asyncio.sleep(LOOK_EVERY_S)
        self._accounts.append((expert.name, account := Account(math.inf, self.limit)))
        call = Call(item, size_of(item, options), expert.spec.meter.under(options))
        ticket, output = Ticket(uses_breakers=True), None
        async for (receipt,) in paid_attempts(expert, [call], account, ticket, options):
            if isinstance(receipt.outcome, Output):
                output = receipt.outcome.timed(receipt.took_s)
        return output
