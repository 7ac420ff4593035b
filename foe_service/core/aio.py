"""Running coroutines: many in order, or from code that is not async, as in a notebook."""

import asyncio
import atexit
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable
from contextlib import ExitStack
from functools import cache
from itertools import islice
from typing import Any, TypeVar

from anyio.from_thread import BlockingPortal, start_blocking_portal

T = TypeVar("T")

AT_ONCE = 64  # rows of a file or a batch


def run_alone(work: Coroutine[Any, Any, T]) -> T:
    """On a loop of its own, so that however it ends, nothing that it started goes on."""
    if not _in_a_loop():
        return asyncio.run(work)
    with start_blocking_portal() as portal:
        return portal.call(lambda: work)


def run_shared(work: Callable[..., Awaitable[T]], *arguments: Any) -> T:
    """On one lasting loop, so that calls share connections, and threads share batches."""
    future = _portal(os.getpid()).start_task_soon(work, *arguments)
    try:
        return future.result()
    finally:
        future.cancel()  # after an interrupt, nothing more is spent


def _in_a_loop() -> bool:
    try:
        return asyncio.get_running_loop().is_running()
    except RuntimeError:
        return False


@cache
def _portal(process: int) -> BlockingPortal:
    """A forked process needs its own, having none of its parent's threads."""
    stack = ExitStack()
    atexit.register(lambda: stack.close() if os.getpid() == process else None)
    return stack.enter_context(start_blocking_portal())


async def in_order(jobs: Iterable[Awaitable[T]]) -> AsyncIterator[T]:
    remaining = iter(jobs)
    while group := list(islice(remaining, AT_ONCE)):
        for result in await asyncio.gather(*group):
            yield result
