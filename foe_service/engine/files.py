"""Answering the rows of a file: in order, a conversation turn by turn, and within the budget."""

import asyncio
from collections.abc import Iterator, Sequence

from experts.core.meter import Size
from foe_service.core.aio import AT_ONCE
from foe_service.core.policy import Policy
from foe_service.data.conversations import turns_of
from foe_service.data.records import Record
from foe_service.engine.conversations import History, Turn, first_history
from foe_service.engine.engine import Engine
from foe_service.engine.request import Result
from frugal.steering import Allowance

FEWEST_AT_ONCE = 8
INSTANT_S = 1e-6  # between turns that have no times, so that each has its own


class FileRun:
    """One pass over some rows. What a row gets depends only on the groups before its own."""

    def __init__(
        self, engine: Engine, records: Sequence[Record], policy: Policy, steer: bool = True
    ) -> None:
        self._engine, self._records, self._policy = engine, records, policy
        self._turns = turns_of(records)
        self._histories: dict[int, History] = {}  # by row
        self._allowance = (
            Allowance(policy.budget, len(records)) if steer and policy.budget else None
        )

    def groups(self) -> Iterator[range]:
        """Give the rows to answer at once. Under a budget, the last groups are small."""
        start, count = 0, len(self._records)
        while start < count:
            size = AT_ONCE
            if self._allowance:
                size = min(max((count - start) // 4, FEWEST_AT_ONCE), AT_ONCE)
            yield range(start, min(start + size, count))
            start += size

    async def answer(self, group: range) -> list[Result]:
        aim = self._allowance.aim if self._allowance else None
        tasks: dict[int, asyncio.Task[Result]] = {}
        for row in group:
            previous = tasks.get(self._turns.previous.item(row))
            tasks[row] = asyncio.create_task(self._answer_row(row, previous, aim))
        results = await asyncio.gather(*tasks.values())
        if self._allowance:
            self._allowance.note([(r.state.terms.point.cost, r.state.spent) for r in results])
        return results

    async def answer_all(self) -> list[Result]:
        return [result for group in self.groups() for result in await self.answer(group)]

    async def _answer_row(
        self, row: int, previous: asyncio.Task[Result] | None, aim: float | None
    ) -> Result:
        if previous:
            await previous
        record, turn = self._records[row], self._turn_of(row)
        result = await self._engine.predict_record(record, self._policy, turn, aim)
        if turn:
            self._histories[row] = turn.ended(dict.fromkeys(result.state.counted()))
        return result

    def _turn_of(self, row: int) -> Turn | None:
        """Place a recorded row in its conversation, whose clock starts at its first row."""
        record, turns = self._records[row], self._turns
        if record.outputs is None or record.input is None:
            return None
        previous = turns.previous.item(row)
        history = self._histories.get(previous) if previous < row else None
        now = history.time + turns.gap_s.item(row) + INSTANT_S if history else 0
        size = Size.of(record.input, record.options)
        first = first_history("", size, record.options, turns.is_opening.item(row), now)
        return Turn.after(history, size, first)
