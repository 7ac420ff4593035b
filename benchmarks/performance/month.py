"""A month of traffic, written straight into a store's tables, since serving it would take hours."""

import json
import random
import time
from collections.abc import Mapping, Sequence

from foe_service.store import schema
from foe_service.store.accounts import AUDITS, Amounts, Measure, Total, Transaction, day_of
from foe_service.store.address import Address
from foe_service.store.database import Store

MONTH_S = 30 * 86_400
KEYS = ("search", "support", "billing", "research")
ROUTES = {"foe": 0.9, "coder": 0.0999, "rare": 0.0001}  # each one's share of the requests
TURNS = 5  # of a conversation
AUDIT_EVERY = 10
ASKED = 2  # experts, by a request itself
INPUT_BYTES = 200
BATCH = 10_000

Outputs = Mapping[str, dict]  # by expert, as in a line of records


def fill(store: str, count: int, outputs: Sequence[Outputs], prices: Mapping[str, float]) -> None:
    """The requests take these outputs in turn, and the month ends now."""
    rng, began = random.Random(0), time.time() - MONTH_S

    def request(number: int, amounts: Amounts) -> dict:
        moment, key = began + MONTH_S * number / count, rng.choice(KEYS)
        (route,) = rng.choices(list(ROUTES), list(ROUTES.values()))
        day, audited = day_of(moment), number % AUDIT_EVERY == 0
        said, asked = outputs[number // AUDIT_EVERY % len(outputs)], rng.sample(list(prices), ASKED)
        kept = {name: said[name] for name in (prices if audited else asked)}
        for name in kept:
            payer = key if name in asked else AUDITS
            amounts[Total(route, payer, day, Measure.SPEND, name)] += prices[name]
        amounts[Total(route, key, day, Measure.REQUESTS)] += 1
        amounts[Total(route, key, day, Measure.BASELINE)] += max(prices.values())
        amounts[Total(route, key, day, Measure.COMPARED)] += audited
        amounts[Total(route, key, day, Measure.AGREEMENT)] += audited
        record = {"input": rng.randbytes(INPUT_BYTES // 2).hex(), "outputs": kept}
        return {
            "id": rng.randbytes(10).hex(),
            "time": moment,
            "route": route,
            "key": key,
            "conversation": schema.conversation_digest(str(number // TURNS)),
            "confidence": rng.uniform(0.3, 1),
            "disagreed": rng.random() < 0.05 if audited else None,
            "cost": sum(prices[name] for name in asked),
            "audited": audited,
            "record": json.dumps(record),
        }

    with Store.open(Address.of(store), create=True) as opened:
        for start in range(0, count, BATCH):
            with opened.writing() as connection:
                transaction = Transaction(connection)
                numbers = range(start, min(start + BATCH, count))
                rows = [request(number, transaction.amounts) for number in numbers]
                connection.execute(schema.requests.insert(), rows)
                transaction.write_amounts()
        if opened.address.url:  # PostgreSQL would have done so by itself during a real month
            with opened.engine.connect().execution_options(
                isolation_level="AUTOCOMMIT"
            ) as connection:
                connection.exec_driver_sql("VACUUM ANALYZE")
