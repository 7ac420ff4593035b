"""The live experts of a config: starting them, asking them, and keeping note of how they fare."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from experts.base_spec import Spec
from experts.meter import size_of
from experts.reader import Reader
from experts.types import Expert, ExpertError, Input, Options, OutageError, Output, SetupError
from foe_service.config import Config

log = logging.getLogger(__name__)

# Old timings are forgotten, so that an expert left out for being slow gets another chance.
LATENCY_MEMORY_S = 60

Result = Output | ExpertError | SetupError


@dataclass
class Member:
    spec: Spec
    expert: Expert
    reader: Reader
    calls: int = 0
    failures: int = 0
    overran: bool = False  # it has reported more tokens than are reserved for a call
    healthy: bool = True  # its last call succeeded
    timings: deque[tuple[float, float]] = field(default_factory=lambda: deque(maxlen=32))

    async def ask(self, inputs: Sequence[Input], options: Options | None = None) -> list[Result]:
        """One call for all the inputs. Raises ExpertError if it fails as a whole."""
        started = time.monotonic()
        self.calls += len(inputs)
        try:
            results = [self._aligned(result) for result in await self._in_time(inputs, options)]
        except ExpertError:
            self._note(failures=len(inputs))
            raise
        self._note(failures=sum(not isinstance(result, Output) for result in results))
        self.timings.append((now := time.monotonic(), (now - started) * 1000))
        for item, result in zip(inputs, results, strict=True):
            if isinstance(result, Output) and self.spec.cost.by_token and not self.overran:
                self._check_usage(item, options, result)
        return results

    def latency_ms(self) -> float | None:
        """What nine in ten recent calls stayed within."""
        since = time.monotonic() - LATENCY_MEMORY_S
        recent = sorted(ms for when, ms in self.timings if when > since)
        return recent[(len(recent) * 9 - 1) // 10] if recent else None

    async def _in_time(
        self, inputs: Sequence[Input], options: Options | None
    ) -> Sequence[Output | ExpertError]:
        timeout_s = self.spec.timeout_s * len(inputs)
        try:
            async with asyncio.timeout(timeout_s):
                return await self.expert.ask(inputs, options)
        except TimeoutError:
            self.timings.append((time.monotonic(), timeout_s * 1000))
            raise OutageError(f"no answer within {timeout_s:g} s") from None

    def _aligned(self, result: Output | ExpertError) -> Result:
        try:
            return self.reader.align(result) if isinstance(result, Output) else result
        except SetupError as error:
            return error

    def _check_usage(self, item: Input, options: Options | None, output: Output) -> None:
        if excess := self.spec.meter.under(options).exceeded_by(output, size_of(item, options)):
            self.overran = True
            log.warning(
                "%s %s, so a cap on cost may not hold; check its `max_output_tokens` and, for the "
                "`openai` kind, try the other `max_tokens_field`",
                *(getattr(self.spec, "model", "An expert"), excess),
            )

    def _note(self, failures: int) -> None:
        self.failures += failures
        self.healthy = not failures


Pool = dict[str, Member]


def start_pool(config: Config, names: Iterable[str]) -> Pool:
    pool = {}
    for name in names:
        spec, reader = config.experts[name], config.readers[name]
        try:
            pool[name] = Member(spec, spec.start(config.path.parent.resolve(), reader), reader)
        except SetupError as error:
            raise config.error(("experts", name), f"expert {name}: {error}") from error
    return pool
