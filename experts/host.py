"""Hosting an expert for callers elsewhere, whatever carries their calls."""

import asyncio
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from experts.core.parser import OutputParser
from experts.core.threads import Threads
from experts.core.types import (
    BusyError,
    Expert,
    ExpertError,
    Input,
    Options,
    OutageError,
    Output,
    SetupError,
)
from experts.factory import start_here
from experts.specs.base import Spec

RETRY_AFTER_S = 1


class TurnedAway(BusyError):
    """The host itself refused the call, being full or not ready."""

    def __init__(self, summary: str) -> None:
        super().__init__(summary, RETRY_AFTER_S, unread=True)


class Host:
    """An expert behind a bounded queue. It can be asked, and refuses, before it is loaded."""

    def __init__(self, spec: Spec, folder: Path, parser: OutputParser) -> None:
        self.spec = spec
        self.waiting = 0  # inputs taken and not yet answered
        self._start = partial(start_here, spec, folder, parser)
        self._parser = parser
        self._expert: Expert | None = None

    @property
    def ready(self) -> bool:
        return self._expert is not None and self._expert.alive

    async def load(self) -> None:
        """Off the event loop, which goes on answering. Raises SetupError."""
        expert = await Threads(1).run(self._start)
        if self.spec.warm_up is not None:
            await self._warm(expert, self.spec.warm_up)
        self._expert = expert

    async def ask(
        self, inputs: Sequence[Input], options: Options | None = None
    ) -> Sequence[Output | ExpertError]:
        if self._expert is None or not self.ready:
            raise TurnedAway("the expert is not ready")
        count, most = len(inputs), self.spec.max_queue
        if count > most:  # waiting would not help
            raise ExpertError(
                f"{count} inputs are more than the `max_queue` of {most}", unread=True
            )
        if self.waiting + count > most:
            raise TurnedAway(f"the expert's queue is full, at its `max_queue` of {most}")
        self.waiting += count
        try:
            return await self._in_time(self._expert, inputs, options)
        finally:
            self.waiting -= count

    async def _warm(self, expert: Expert, text: str) -> None:
        try:
            (result,) = await self._in_time(expert, [text], None)
            if isinstance(result, ExpertError):
                raise result
        except ExpertError as error:
            raise SetupError(f"it failed on its `warm_up` text: {error}") from error
        self._parser.align(result)

    async def _in_time(
        self, expert: Expert, inputs: Sequence[Input], options: Options | None
    ) -> Sequence[Output | ExpertError]:
        """A caller that vanishes without hanging up must not hold its slot for ever."""
        timeout_s = self.spec.timeout_s * len(inputs)
        try:
            async with asyncio.timeout(timeout_s):
                return await expert.ask(inputs, options)
        except TimeoutError:
            raise OutageError(f"no answer within {timeout_s:g} s") from None
