"""A circuit breaker: it keeps calls away from a replica that is down, and finds out when it is up.

Closed, it admits every call. So many failures in a row open it. It then admits one trial call after
each wait, the waits growing longer, until a call succeeds.
"""

import time
from dataclasses import dataclass

MAX_DOUBLINGS = 4


@dataclass
class Breaker:
    """Counts a replica's failures, and says whether to call it."""

    max_failures: int
    first_wait_s: float
    failures: int = 0  # in a row
    trials: int = 0  # since it opened
    next_trial: float = 0.0

    @property
    def is_open(self) -> bool:
        return self.failures >= self.max_failures

    @property
    def admits(self) -> bool:
        return not self.is_open or time.monotonic() >= self.next_trial

    def note_call(self) -> None:
        if self.is_open:
            self.trials += 1
            self._wait()

    def note_success(self) -> None:
        self.failures = self.trials = 0

    def note_failure(self) -> None:
        self.failures += 1
        if self.failures == self.max_failures:
            self._wait()

    def _wait(self) -> None:
        wait_s = self.first_wait_s * 2 ** min(self.trials, MAX_DOUBLINGS)
        self.next_trial = time.monotonic() + wait_s
