"""Hosting an expert for callers elsewhere, whatever carries their calls."""

import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from experts.core.errors import Failure, Fault, SetupError
from experts.core.expert import Expert, Outcome, Ticket, ask_within
from experts.core.parsing.parser import OutputParser
from experts.core.threads import Threads
from experts.core.types import Input, Options
from experts.factory import start_here
from experts.specs.base import Spec

RETRY_AFTER_S = 1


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

    @property
    def dead(self) -> bool:
        return self._expert is not None and not self._expert.alive

    async def load(self) -> None:
        """Off the event loop, which goes on answering. Raises SetupError."""
        expert = await Threads(1).run(self._start, Ticket())
        if self.spec.warm_up is not None:
            await self._warm(expert, self.spec.warm_up)
        self._expert = expert

    async def ask(
        self, inputs: Sequence[Input], options: Options | None = None, patience_s: float = math.inf
    ) -> Sequence[Outcome]:
        """`patience_s` is how long the caller lets the call wait for its turn."""
        if self._expert is None or not self.ready:
            raise Failure(
                Fault.OUTAGE,
                "the expert is not ready; wait until it has loaded",
                billed=False,
                retry=True,
                wait_s=RETRY_AFTER_S,
            )
        count, most = len(inputs), self.spec.max_queue
        if count > most:  # waiting would not help
            raise Failure(
                Fault.SETUP,
                f"{count} inputs are more than the `max_queue` of {most}",
                billed=False,
                certain=False,
            )
        if self.waiting + count > most:
            raise Failure.not_run(
                f"the expert's queue is full, at its `max_queue` of {most}; "
                "raise that, lower `concurrency`, or add replicas",
                RETRY_AFTER_S,
            )
        self.waiting += count
        try:
            # A caller that vanishes without hanging up must not hold its slot for ever.
            ticket = Ticket(timeout_s=self.spec.timeout_s * count)
            return await ask_within(self._expert, inputs, options, ticket, patience_s)
        finally:
            self.waiting -= count

    async def _warm(self, expert: Expert, text: str) -> None:
        try:
            (result,) = await ask_within(
                expert,
                [self.spec.as_probe(text, self._parser)],
                None,
                Ticket(timeout_s=self.spec.timeout_s),
            )
            if isinstance(result, Failure):
                raise result
        except Failure as error:
            raise SetupError(f"it failed on its `warm_up` text: {error}") from error
        self._parser.align(result)
