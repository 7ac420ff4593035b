"""The live experts of a config: starting them, asking them, and keeping note of how they fare."""

import logging
import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

from experts import factory
from experts.core.errors import Failure, Fault, SetupError
from experts.core.expert import Expert, Outcome, Ticket
from experts.core.meter import BYTES_PER_TOKEN, LIKELY_REPLY, Size
from experts.core.parsing.parser import OutputParser
from experts.core.types import Input, Options, Output
from experts.specs.base import Spec
from foe_service.config.loader import Config
from foe_service.pool.replica import Health, Replica

log = logging.getLogger(__name__)

# Old timings are forgotten, so that an expert left out for being slow gets another chance.
LATENCY_MEMORY_S = 60
REFUSAL_MEMORY_S = 600  # and so is a refusal of tools, which a restarted server may take
CONCURRENCY = 256  # for each replica, unless it has a long queue or the config says otherwise
STALL_S, STALL_TIMES = 1, 10  # silence beyond both this and so many usual answers is a stall

TERMS = ("cost", "cut_off", "samples", "supports", "domain")  # no started expert reads these

Start = Callable[[Config, str], list[Expert]]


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
    control: Input | None = None  # an input that it is known to answer, to probe it with
    control_s: float = 0.0  # how long that took
    failed_alone: bool = False  # it has failed on an input that another expert answered
    usual_s: float = math.inf  # how long its last answer took
    usual_reply: float = LIKELY_REPLY  # a fading mean of its output tokens
    refused_tools_at: float = -math.inf
    timings: deque[tuple[float, float]] = field(default_factory=lambda: deque(maxlen=32))

    def on_terms_of(self, spec: Spec) -> "ReplicaSet | None":
        """The same replicas under other prices or abilities. None if it has to start anew."""
        if type(spec) is not type(self.spec) or any(
            value != getattr(self.spec, key) for key, value in spec if key not in TERMS
        ):
            return None
        if spec == self.spec:
            return self
        factor = spec.meter.worst(0) / (self.spec.meter.worst(0) or math.inf) or 1
        return replace(self, spec=spec, overrun=self.overrun * factor)

    @property
    def admits(self) -> bool:
        return self.replicas[0].health.admits or any(r.health.admits for r in self.replicas)

    @property
    def is_down(self) -> bool:
        return all(replica.health.is_down for replica in self.replicas)

    @property
    def misses_pings(self) -> bool:
        return any(replica.health.unreachable for replica in self.replicas)

    @property
    def refuses_tools(self) -> bool:
        return time.monotonic() < self.refused_tools_at + REFUSAL_MEMORY_S

    @property
    def has_spare_slot(self) -> bool:
        """A call could start now, and leave a slot free unless there is only one."""
        return any(replica.busy < max(replica.slots - 1, 1) for replica in self.replicas)

    @property
    def stall_s(self) -> float:
        return max(STALL_S, STALL_TIMES * self.usual_s)

    @property
    def probe_input(self) -> Input:
        """Unless it is the `control`, the expert may be right to refuse it."""
        item = self.control or self.spec.warm_up or self.parser.task.sample
        return self.spec.as_probe(item, self.parser)

    @property
    def alive(self) -> bool:
        return any(replica.expert.alive for replica in self.replicas)

    async def ask(
        self,
        inputs: Sequence[Input],
        options: Options | None = None,
        ticket: Ticket | None = None,
    ) -> list[Outcome]:
        """One call for all the inputs. Raises Failure if it fails as a whole.

        There are no results if no replica had a slot for it on the ticket's terms.
        """
        started = time.monotonic()
        for feature in ("tools", "response_format"):  # any that it is asked without is not needed
            if options and feature not in options.needs and not self.spec.honours(feature):
                options = options.without(feature)
        outcome = await self._ask_any(inputs, options, ticket or Ticket())
        took_s, whole = time.monotonic() - started, isinstance(outcome, Failure)
        if outcome and (not whole or took_s >= self.spec.timeout_s):
            self.timings.append((started + took_s, took_s * 1000))
        if isinstance(outcome, Failure):
            self.failures += len(inputs) * outcome.counts_against_expert
            raise outcome
        for item, result in zip(inputs, outcome, strict=False):
            if isinstance(result, Output):
                self.usual_s = took_s
                self._note_answer(item, options, result)
            else:
                self.failures += result.counts_against_expert
                self.refused_tools_at = started if result.refuses_tools else self.refused_tools_at
        return outcome

    def written_by(self, ticket: Ticket) -> float:
        """Estimate the bytes of a reply that was given up: what came, or else a usual reply's."""
        return ticket.written or self.usual_reply * BYTES_PER_TOKEN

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
    ) -> list[Outcome] | Failure:
        """The least busy replica answers, or the next if it turns the call away unread."""
        ticket.timeout_s = self.spec.timeout_s * len(inputs)
        outcome: list[Outcome] | Failure = []
        for replica in self._in_order() if len(self.replicas) > 1 else self.replicas:
            if not replica.take_slot():
                wait_s = min(self.spec.timeout_s, ticket.start_by - time.monotonic())
                if not await replica.wait_for_slot(max(wait_s, 0)):
                    break
            try:
                is_out = ticket.uses_breakers and not replica.health.admits
                if is_out or (started := time.monotonic()) >= ticket.start_by:
                    continue
                ticket.started = ticket.started or started
                self.calls += 0 if outcome else len(inputs)
                replica.health.note_call()
                said = await replica.ask(inputs, options, ticket, self.stall_s)
            finally:
                replica.release()
            outcome = said if isinstance(said, Failure) else list(map(self.aligned, said))
            results = [outcome] if isinstance(outcome, Failure) else outcome
            if Output in map(type, results):
                replica.health.note_answer(started)
                break
            # A direct caller gets the provider's error itself, and is left to try again.
            is_relayed = options and options.is_direct and len(self.replicas) == 1
            if isinstance(results[0], Failure) and not (is_relayed and results[0].transcript):
                replica.health.note_failure(results[0])
            if not all(map(_was_turned_away, results)):
                break
        return outcome

    def _in_order(self) -> list[Replica]:
        """The least busy first, of those in order or else of those that may still be."""
        self.replicas.rotate()
        chosen = [replica for replica in self.replicas if replica.health.is_due]
        chosen = chosen or [replica for replica in self.replicas if replica.health.admits]
        return sorted(chosen or self.replicas, key=lambda replica: replica.busy)

    def aligned(self, result: Outcome) -> Outcome:
        try:
            return self.parser.align(result) if isinstance(result, Output) else result
        except SetupError as error:
            summary = "its output does not fit the task or the labels"
            return Failure(Fault.BAD_OUTPUT, summary, str(error), certain=False)

    def _note_answer(self, item: Input, options: Options | None, output: Output) -> None:
        # The quickest makes the cheapest probe.
        if self.control is None or self.usual_s < self.control_s / 2:
            sample = self.parser.task.sample if self.spec.takes_any_text else None
            self.control, self.control_s = self.spec.warm_up or sample or item, self.usual_s
        if output.output_tokens is not None:
            self.usual_reply += (output.output_tokens - self.usual_reply) / min(
                max(self.calls, 1), 50
            )
        if self.warned or not self.spec.cost.by_token:
            return
        bound = Size.of(item, options).most_tokens
        if excess := self.spec.meter.under(options).exceeded_by(output, bound):
            self.warned = True
            log.warning("A cap on cost may not hold: %s %s", self.name, excess)


def _was_turned_away(outcome: Outcome) -> bool:
    if isinstance(outcome, Output) or outcome.billed:
        return False
    return outcome.retry or outcome.fault is Fault.NOT_RUN


Pool = dict[str, ReplicaSet]


def start_replicas(config: Config, name: str) -> list[Expert]:
    return factory.start_replicas(config.experts[name], name, config.folder, config.parsers[name])


def _replica(name: str, spec: Spec, expert: Expert) -> Replica:
    slots = spec.concurrency or expert.slots or max(CONCURRENCY, spec.max_queue // 4)
    return Replica(expert, Health(name, spec.breaker_failures, spec.breaker_wait_s), slots)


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
