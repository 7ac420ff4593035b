"""The live experts of a config: starting them, asking them, and keeping note of how they fare."""

import logging
import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from experts import factory
from experts.core.meter import size_of
from experts.core.parser import OutputParser
from experts.core.types import (
    BusyError,
    Expert,
    ExpertError,
    Input,
    Options,
    Output,
    SetupError,
)
from experts.specs.base import Spec
from foe_service.config.loader import Config
from foe_service.pool.breaker import Breaker
from foe_service.pool.replica import Replica

log = logging.getLogger(__name__)

# Old timings are forgotten, so that an expert left out for being slow gets another chance.
LATENCY_MEMORY_S = 60
CONCURRENCY = 256  # for each replica, unless the config says otherwise
STALL_S, STALL_TIMES = 1, 10  # silence beyond both this and so many usual answers is a stall

Outcome = Output | ExpertError | SetupError
Start = Callable[[Config, str], list[Expert]]


@dataclass(slots=True)
class Ticket:
    """The terms on which a call may start. Its owner can cancel it, and see whether it has."""

    start_by: float = math.inf  # on the monotonic clock
    heeds_breakers: bool = False
    started: float | None = None  # while it is in flight

    def cancel(self) -> None:
        self.start_by = -math.inf


@dataclass
class ReplicaSet:
    """One expert: its replicas, and how its calls have fared."""

    name: str
    spec: Spec
    parser: OutputParser
    replicas: deque[Replica]
    calls: int = 0
    failures: int = 0
    warned: bool = False  # it has reported more tokens than are reserved for a call
    overrun: float = 0.0  # the most that a call has cost beyond its meter's worst case
    healthy: bool = True  # its last call succeeded
    usual_s: float = math.inf  # how long its last answer took
    timings: deque[tuple[float, float]] = field(default_factory=lambda: deque(maxlen=32))

    @property
    def admits(self) -> bool:
        return any(replica.breaker.admits for replica in self.replicas)

    @property
    def alive(self) -> bool:
        """False once a model in this process can never answer again."""
        return any(replica.expert.alive for replica in self.replicas)

    async def ask(
        self,
        inputs: Sequence[Input],
        options: Options | None = None,
        ticket: Ticket | None = None,
    ) -> list[Outcome]:
        """One call for all the inputs. Raises ExpertError if it fails as a whole.

        There are no results if no replica had a slot for it on the ticket's terms.
        """
        started = time.monotonic()
        outcome = await self._ask_any(inputs, options, ticket or Ticket())
        took_s, whole = time.monotonic() - started, isinstance(outcome, ExpertError)
        if outcome and (not whole or took_s >= self.spec.timeout_s):
            self.timings.append((started + took_s, took_s * 1000))
        if isinstance(outcome, ExpertError):
            self._note(failures=len(inputs))
            raise outcome
        if outcome:
            self._note(failures=sum(not isinstance(result, Output) for result in outcome))
            self.usual_s = took_s if self.healthy else self.usual_s
        for item, result in zip(inputs, outcome, strict=False):
            if isinstance(result, Output) and self.spec.cost.by_token and not self.warned:
                self._check_usage(item, options, result)
        return outcome

    def blame(self, since: float) -> None:
        """It failed on an input that another expert could answer, so the fault may be its own."""
        for replica in self.replicas:
            replica.blame(since)

    def latency_ms(self) -> float | None:
        """What nine in ten recent calls stayed within, or more if it has been silent for longer."""
        since = time.monotonic() - LATENCY_MEMORY_S
        recent = sorted(ms for when, ms in self.timings if when > since)
        usual_ms = recent[(len(recent) * 9 - 1) // 10] if recent else None
        silence_ms = min(replica.silence_s for replica in self.replicas) * 1000
        return max(usual_ms or 0, silence_ms) or None

    async def _ask_any(
        self,
        inputs: Sequence[Input],
        options: Options | None,
        ticket: Ticket,
    ) -> list[Outcome] | ExpertError:
        """The least busy replica answers, or the next if it turns the call away unread."""
        self.replicas.rotate()
        admitting = [replica for replica in self.replicas if replica.breaker.admits]
        limits_s = self.spec.timeout_s * len(inputs), max(STALL_S, STALL_TIMES * self.usual_s)
        outcome: list[Outcome] | ExpertError = []
        for replica in sorted(admitting or self.replicas, key=lambda replica: replica.busy):
            wait_s = min(self.spec.timeout_s, max(ticket.start_by - time.monotonic(), 0))
            if not await replica.acquire(wait_s):
                break
            try:
                is_out = ticket.heeds_breakers and not replica.breaker.admits
                if is_out or time.monotonic() >= ticket.start_by:
                    continue
                ticket.started = ticket.started or time.monotonic()
                self.calls += 0 if outcome else len(inputs)
                said = await replica.ask(inputs, options, *limits_s)
            finally:
                replica.release()
            outcome = said if isinstance(said, ExpertError) else list(map(self._aligned, said))
            replica.note(results := [outcome] if isinstance(outcome, ExpertError) else outcome)
            if not all(isinstance(result, BusyError) and result.unread for result in results):
                break
        return outcome

    def _aligned(self, result: Output | ExpertError) -> Outcome:
        try:
            return self.parser.align(result) if isinstance(result, Output) else result
        except SetupError as error:
            return error

    def _check_usage(self, item: Input, options: Options | None, output: Output) -> None:
        if excess := self.spec.meter.under(options).exceeded_by(output, size_of(item, options)):
            self.warned = True
            log.warning(
                "%s %s, so a cap on cost may not hold; check its `max_output_tokens` and, for the "
                "`openai` kind, try the other `max_tokens_field`",
                *(self.name, excess),
            )

    def _note(self, failures: int) -> None:
        self.failures += failures
        self.healthy = not failures


Pool = dict[str, ReplicaSet]


def start_replicas(config: Config, name: str) -> list[Expert]:
    return factory.start_replicas(config.experts[name], name, config.folder, config.parsers[name])


def _replica(name: str, spec: Spec, expert: Expert) -> Replica:
    # A call that waited for a thread instead would be charged, and timed, without having run.
    slots = spec.concurrency or expert.slots or CONCURRENCY
    return Replica(name, expert, Breaker(spec.breaker_failures, spec.breaker_wait_s), slots)


def start_pool(config: Config, names: Iterable[str], start: Start = start_replicas) -> Pool:
    pool = {}
    for name in names:
        spec = config.experts[name]
        try:
            experts = start(config, name)
        except SetupError as error:
            raise config.error(("experts", name), f"expert {name}: {error}") from error
        replicas = deque(_replica(name, spec, expert) for expert in experts)
        pool[name] = ReplicaSet(name, spec, config.parsers[name], replicas)
    return pool
