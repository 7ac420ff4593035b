"""`asyncio.timeout` for a plain `with`, at a third of its cost. A request sets several."""

import asyncio
import math
import time
from collections.abc import Callable


class TimeLimit:
    """Raises TimeoutError out of its block when the time is up, or when told to `expire`."""

    __slots__ = ("_cancels", "_restarted", "_seconds", "_task", "_timer", "expired")

    def __init__(self, seconds: float, restarted: Callable[[], float] | None = None) -> None:
        """`restarted` says when, on the monotonic clock, the time began to count anew."""
        loop = asyncio.get_running_loop()
        task = asyncio.current_task(loop)
        assert task is not None
        self._task, self._cancels, self.expired = task, task.cancelling(), False
        self._seconds, self._restarted = seconds, restarted
        self._timer = loop.call_later(seconds, self._ring)

    def _ring(self) -> None:
        since = self._restarted() if self._restarted else -math.inf
        if (left_s := since + self._seconds - time.monotonic()) > 0:
            self._timer = self._task.get_loop().call_later(left_s, self._ring)
        else:
            self.expire()

    def expire(self) -> None:
        """Only while its block is running."""
        if not self.expired:
            self.expired = True
            self._task.cancel()

    def stop_clock(self) -> None:
        self._timer.cancel()

    def __enter__(self) -> "TimeLimit":
        return self

    def __exit__(self, kind: type[BaseException] | None, *raised: object) -> None:
        self._timer.cancel()
        is_ours = self.expired and self._task.uncancel() <= self._cancels
        if is_ours and kind is asyncio.CancelledError:
            raise TimeoutError
