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
from dataclasses import dataclass
from queue import SimpleQueue
from threading import Thread
from typing import Any, TypeVar

from experts.core.errors import Failure
from experts.core.expert import Ticket

T = TypeVar("T")

GRACE_S = 1  # native code, such as torch, can abort if Python exits in the middle of a call
MAX_REPLACED = 64  # hung threads that keep their memory until the process ends


@dataclass(eq=False, slots=True)
class _Job:
    """Whoever pops its `work` has it: a thread, to run it, or its caller, to call it off."""

    work: list[Callable[[], Any]]
    ticket: Ticket
    future: asyncio.Future[Any]
    started: float = math.inf
    done: bool = False
    replaced: bool = False  # it hung, and another thread has taken the place of its own

    def claim(self) -> Callable[[], Any] | None:
        try:
            return self.work.pop()
        except IndexError:
            return None


Jobs = SimpleQueue[_Job | None]


class Threads:
    """Daemon threads that share a queue of jobs. One that hangs is replaced, up to a limit."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._jobs: Jobs = SimpleQueue()
        self._threads: list[Thread] = []
        self._hung: list[_Job] = []
        for _ in range(count):
            self._add_thread()
        weakref.finalize(self, self._jobs.put, None)
        atexit.register(_finish, self._jobs, self._threads)

    @property
    def all_hung(self) -> bool:
        return sum(not job.done for job in self._hung) >= self._count + MAX_REPLACED

    async def run(self, work: Callable[[], T], ticket: Ticket) -> T:
        """Run the work on a thread. If it is cancelled while it waits for one, it never runs."""
        loop = asyncio.get_running_loop()
        ticket.queued = True
        job = _Job([work], ticket, loop.create_future())
        self._jobs.put(job)
        try:
            return await job.future
        except asyncio.CancelledError:
            # Claiming also frees its inputs, which would pile up behind a hung call.
            ticket.queued = job.claim() is not None
            if not ticket.queued and not job.done and ticket.timeout_s < math.inf:
                ran_s = max(time.monotonic() - job.started, 0)
                loop.call_later(ticket.timeout_s - ran_s, self._replace, job)
            raise

    def _replace(self, job: _Job) -> None:
        self._hung = [each for each in (*self._hung, job) if not each.done]
        if len(self._hung) <= MAX_REPLACED and not job.done:
            job.replaced = True
            self._add_thread()

    def _add_thread(self) -> None:
        self._threads[:] = [thread for thread in self._threads if thread.is_alive()]
        self._threads.append(Thread(target=_work, args=[self._jobs], daemon=True))
        self._threads[-1].start()


def on_a_passing_thread(work: Callable[[], T]) -> T:
    """For work whose thread should not outlive it."""
    future: Future[T] = Future()
    thread = Thread(target=lambda: _settle(future, *_outcome(work)), daemon=True)
    thread.start()
    thread.join()
    return future.result()


def _finish(jobs: Jobs, threads: list[Thread]) -> None:
    jobs.put(None)
    deadline = time.monotonic() + GRACE_S
    for thread in threads:
        thread.join(deadline - time.monotonic())


def _work(jobs: Jobs) -> None:
    while (job := jobs.get()) is not None:
        _run(job)
        if job.replaced:  # it has returned after all, so this is a thread too many
            return
        del job
    jobs.put(None)  # for the next thread


def _run(job: _Job) -> None:
    if not job.ticket.may_start():
        _report(job, None, Failure.not_run("it was called off in the expert's queue"))
    elif work := job.claim():
        job.ticket.left_queue = job.started = time.monotonic()
        job.ticket.queued = False
        outcome, job.done = _outcome(work), True
        _report(job, *outcome)


def _report(job: _Job, result: Any, error: BaseException | None) -> None:
    with suppress(RuntimeError):  # its loop has closed
        job.future.get_loop().call_soon_threadsafe(_settle, job.future, result, error)


def _outcome(work: Callable[[], T]) -> tuple[T | None, BaseException | None]:
    try:
        return work(), None
    except StopIteration:  # asyncio cannot carry this one, and would never wake the caller
        return None, RuntimeError("StopIteration")
    except BaseException as error:
        return None, error


def _settle(
    future: Future[Any] | asyncio.Future[Any], result: Any, error: BaseException | None
) -> None:
    if future.cancelled():
        return
    if error is None:
        future.set_result(result)
    else:
        future.set_exception(error)
