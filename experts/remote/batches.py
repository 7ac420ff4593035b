"""What the protocols that take a whole batch in one request share."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Generic, TypeVar

from experts.core.errors import ExpertError
from experts.core.types import Expert, Input, Options, Output

Row = TypeVar("Row")


class BatchClient(Expert, Generic[Row]):
    """One bad input gets its whole batch refused, so a refused batch is halved to find it."""

    @abstractmethod
    def row(self, item: Input) -> Row | ExpertError:
        """The input as the server takes it."""

    @abstractmethod
    async def send(self, rows: Sequence[Row]) -> Sequence[Output]:
        """One request. Raises an ExpertError if it fails."""

    async def ask(
        self, inputs: Sequence[Input], options: Options | None = None
    ) -> list[Output | ExpertError]:
        rows = [self.row(item) for item in inputs]
        sound = [row for row in rows if not isinstance(row, ExpertError)]
        results = iter(await self._answer(sound, is_whole=True) if sound else [])
        return [row if isinstance(row, ExpertError) else next(results) for row in rows]

    async def _answer(
        self, rows: Sequence[Row], is_whole: bool = False
    ) -> Sequence[Output | ExpertError]:
        try:
            return await self.send(rows)
        except ExpertError as error:
            if error.fault != "input" and error.may_be_input and is_whole and len(rows) > 1:
                raise  # asking again may cost money, so that is for the caller to decide
            if len(rows) == 1 or error.fault != "input":
                return [error] * len(rows)
        half = len(rows) // 2
        return [*await self._answer(rows[:half]), *await self._answer(rows[half:])]
