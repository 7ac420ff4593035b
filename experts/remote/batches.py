"""What the protocols that take a whole batch in one request share."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Generic, TypeVar

from experts.core.errors import Failure, Fault, SetupError
from experts.core.expert import Expert, Outcome, Ticket
from experts.core.types import Input, Options, Output

Row = TypeVar("Row")


class BatchClient(Expert, Generic[Row]):
    """One bad input gets its whole batch refused, so a refused batch is halved to find it."""

    @abstractmethod
    def row(self, item: Input) -> Row | Failure:
        """The input as the server takes it."""

    @abstractmethod
    async def send(self, rows: Sequence[Row]) -> Sequence[Output]:
        """One request. Raises a Failure if it fails."""

    async def ask(
        self, inputs: Sequence[Input], options: Options | None = None, ticket: Ticket | None = None
    ) -> list[Outcome]:
        rows = [self.row(item) for item in inputs]
        sound = [row for row in rows if not isinstance(row, Failure)]
        results = iter(await self._answer(sound, is_whole=True) if sound else [])
        return [row if isinstance(row, Failure) else next(results) for row in rows]

    async def _answer(self, rows: Sequence[Row], is_whole: bool = False) -> Sequence[Outcome]:
        try:
            return await self.send(rows)
        except SetupError as error:  # the labels do not fit the model
            return [Failure(Fault.SETUP, str(error))] * len(rows)
        except Failure as error:
            if error.fault is not Fault.INPUT and error.may_be_input and is_whole and len(rows) > 1:
                raise  # asking again may cost money, so that is for the caller to decide
            if len(rows) == 1 or error.fault is not Fault.INPUT:
                return [error] * len(rows)
        half = len(rows) // 2
        outcomes = [*await self._answer(rows[:half]), *await self._answer(rows[half:])]
        if all(isinstance(each, Output) and not each.input_truncated for each in outcomes):
            self.max_inputs = min(self.max_inputs, len(rows) - half)  # only their number was wrong
        return outcomes
