"""Threads for the user's code, which may hang.

Python waits at exit for every thread of a ThreadPoolExecutor, so one call that timed out would keep
a finished command, or a stopped server, alive for ever. These get a moment, no more.
"""

import asyncio
import atexit
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from queue import SimpleQueue
from threading import Thread
from typing import Any, TypeVar

T = TypeVar("T")
Jobs = SimpleQueue[dict[Future[Any], Callable[[], Any]] | None]  # an entry holds one job at most

GRACE_S = 1  # native code, such as torch, can abort if Python exits in the middle of a call


class Threads:
    """A fixed number of daemon threads that share a queue of jobs."""

    def __init__(self, count: int) -> None:
        self._jobs: Jobs = SimpleQueue()
        threads = [Thread(target=_work, args=[self._jobs], daemon=True) for _ in range(count)]
        for thread in threads:
            thread.start()
        weakref.finalize(self, self._jobs.put, None)
        atexit.register(_finish, self._jobs, threads)

    async def run(self, job: Callable[[], T]) -> T:
        """A job that is cancelled while it waits for a thread never runs."""
        future: Future[T] = Future()
        self._jobs.put(entry := {future: job})
        try:
            return await asyncio.wrap_future(future)
        finally:
            entry.clear()  # or the inputs of every call would pile up behind a hung one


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
