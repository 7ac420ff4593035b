"""Answering many rows: several at a time, with the results in the rows' order."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Iterable
from itertools import islice
from typing import TypeVar

T = TypeVar("T")

AT_ONCE = 64  # rows of a file or a batch


async def in_order(jobs: Iterable[Awaitable[T]]) -> AsyncIterator[T]:
    remaining = iter(jobs)
    while group := list(islice(remaining, AT_ONCE)):
        for result in await asyncio.gather(*group):
            yield result
