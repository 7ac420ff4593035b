"""Threads for the user's code, which may hang.

Python waits at exit for every thread of a ThreadPoolExecutor, so one call that timed out would keep
a finished command, or a stopped server, alive for ever. These get a moment, no more.
"""

import asyncio
import atexit
import math
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from queue import SimpleQueue
from threading import Thread
from typing import Any, TypeVar

from experts.core.calls import current_ticket

T = TypeVar("T")
Jobs = SimpleQueue[dict[Future[Any], Callable[[], Any]] | None]  # an entry holds one job at most

GRACE_S = 1  # native code, such as torch, can abort if Python exits in the middle of a call
MAX_REPLACED = 64  # hung threads that keep their memory until the process ends
_ONE_TOO_MANY: dict[Future[Any], Callable[[], Any]] = {}


class Threads:
    """Daemon threads that share a queue of jobs. One that hangs is replaced, up to a limit."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._jobs: Jobs = SimpleQueue()
        self._threads: list[Thread] = []
        self._hung: set[Future[Any]] = set()
        for _ in range(count):
            self._add_thread()
        weakref.finalize(self, self._jobs.put, None)
        atexit.register(_finish, self._jobs, self._threads)

    @property
    def all_hung(self) -> bool:
        return len(self._hung) >= self._count + MAX_REPLACED

    async def run(self, job: Callable[[], T], hung_after_s: float = math.inf) -> T:
        """A job that is cancelled while it waits for a thread never runs."""
        future: Future[T] = Future()
        ticket, loop, started = current_ticket(), asyncio.get_running_loop(), time.monotonic()

        def start() -> T:
            nonlocal started
            ticket.queued, started = False, time.monotonic()
            return job()

        ticket.queued = True
        self._jobs.put(entry := {future: start})
        try:
            return await asyncio.wrap_future(future)
        except asyncio.CancelledError:
            ticket.queued = future.cancel()
            if future.running() and hung_after_s < math.inf:
                loop.call_later(started + hung_after_s - time.monotonic(), self._replace, future)
            raise
        finally:
            entry.clear()  # or the inputs of every call would pile up behind a hung one

    def _replace(self, future: Future[Any]) -> None:
        if future.done():
            return
        self._hung.add(future)
        future.add_done_callback(self._hung.discard)
        if len(self._hung) <= MAX_REPLACED:
            self._add_thread()
            # If it returns after all, there is a thread too many.
            future.add_done_callback(lambda _: self._jobs.put(_ONE_TOO_MANY))

    def _add_thread(self) -> None:
        self._threads[:] = [thread for thread in self._threads if thread.is_alive()]
        self._threads.append(Thread(target=_work, args=[self._jobs], daemon=True))
        self._threads[-1].start()


def on_a_passing_thread(job: Callable[[], T]) -> T:
    """For work whose thread should not outlive it."""
    future: Future[T] = Future()
    thread = Thread(target=_settle, args=[future, job], daemon=True)
    thread.start()
    thread.join()
    return future.result()


def _finish(jobs: Jobs, threads: list[Thread]) -> None:
    jobs.put(None)
    deadline = time.monotonic() + GRACE_S
    for thread in threads:
        thread.join(deadline - time.monotonic())


def _work(jobs: Jobs) -> None:
    while (entry := jobs.get()) is not None:
        if entry is _ONE_TOO_MANY:
            return
        with suppress(KeyError):
            _settle(*entry.popitem())
    jobs.put(None)  # for the next thread


def _settle(future: Future[T], job: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(job())
        except StopIteration:  # asyncio cannot carry this one, and would never wake the caller
            future.set_exception(RuntimeError("StopIteration"))
        except BaseException as error:
            future.set_exception(error)
