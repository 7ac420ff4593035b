"""A replica's health: a circuit breaker that bad inputs cannot trip.

So many failures in a row open the breaker. If an input may have caused any of them, the replica
stays in service until a probe has failed too. Once it is down, one trial call is admitted after
each wait, the waits growing longer, until a call succeeds.
"""

import logging
import math
import time
from dataclasses import dataclass

from experts.core.errors import Failure

log = logging.getLogger(__name__)

MAX_DOUBLINGS = 4


@dataclass
class Health:
    """Counts a replica's failures, and says whether to call it."""

    name: str
    max_failures: int
    first_wait_s: float
    failures: int = 0  # in a row
    doubtful: int = 0  # of those, the ones that an input may have caused
    trials: int = 0  # since it opened
    next_trial: float = 0.0
    opened_at: float = 0.0
    answered_at: float = -math.inf  # when its last answer came
    worked_at: float = -math.inf  # when the latest call that it answered began
    unreachable: bool = False  # it went down on a ping, and a ping can bring it back
    answers_pings: bool = False
    paid_probes: int = 0  # that failed, since its last answer

    @property
    def is_open(self) -> bool:
        return self.failures >= self.max_failures

    @property
    def is_down(self) -> bool:
        return self.is_open and not self.doubtful

    @property
    def is_due(self) -> bool:
        """It is in order, or its wait for a trial is over."""
        return not self.is_open or time.monotonic() >= self.next_trial

    @property
    def admits(self) -> bool:
        return not self.failures or self.is_due or not self.is_down

    def note_call(self) -> None:
        if self.is_open:
            self.trials += 1
            self._wait()

    def note_answer(self, started: float) -> None:
        self.answered_at, self.worked_at = time.monotonic(), max(self.worked_at, started)
        self.paid_probes = 0
        self.close()

    def note_failure(self, error: Failure, on_probe: bool = False) -> None:
        if not error.counts_against_expert:
            return
        was_down = self.is_down
        self.failures += 1
        if on_probe:
            self.doubtful = 0
        elif not was_down and (error.billed or not error.certain):
            self.doubtful += 1
        if self.failures == self.max_failures:
            self.opened_at = time.monotonic()
            self._wait()
        if self.is_down and not was_down:
            log.warning("a replica of %s is down: %s", self.name, error.summary)

    def excuse(self) -> None:
        """One of its failures has turned out to be the input's fault."""
        if self.doubtful:
            self.failures, self.doubtful = self.failures - 1, self.doubtful - 1

    def note_ping(self, is_up: bool) -> None:
        """A replica that answers calls, and has never answered a ping, is not judged by pings."""
        self.answers_pings |= is_up
        if is_up and self.unreachable:
            self.close()
        elif not is_up and (self.answers_pings or self.answered_at == -math.inf):
            if not self.is_down:
                log.warning("a replica of %s is down: it fails its health check", self.name)
            self.failures, self.doubtful = max(self.failures, self.max_failures), 0
            self.unreachable = True
            self.next_trial = self.next_trial or time.monotonic() + self.first_wait_s

    def close(self) -> None:
        if self.is_down:
            log.warning("a replica of %s is back", self.name)
        self.failures = self.doubtful = self.trials = 0
        self.unreachable, self.next_trial = False, 0.0

    def _wait(self) -> None:
        wait_s = self.first_wait_s * 2 ** min(self.trials, MAX_DOUBLINGS)
        self.next_trial = time.monotonic() + wait_s
