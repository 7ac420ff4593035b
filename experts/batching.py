"""Dynamic batching for a model on this machine.

One batch runs at a time, on a thread. Whatever arrives meanwhile forms the next batches, so an
idle model adds no wait. A batch that raises is halved until the bad input stands alone.
"""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby
from typing import NamedTuple

from experts.types import ExpertError, Input, Options, Output

Model = Callable[[Sequence[Input]], Sequence[Output]]


class _Entry(NamedTuple):
    input: Input
    options: Options | None
    future: asyncio.Future[Output | ExpertError]


class BatchedExpert:
    """`adapt` gives the model that honours a caller's options. Without it, they change nothing."""

    def __init__(
        self, model: Model, batch_size: int, adapt: Callable[[Options], Model] | None = None
    ) -> None:
        self._model = model
        self._adapt = adapt
        self._batch_size = batch_size
        self._thread = ThreadPoolExecutor(1)
        self._waiting: list[_Entry] = []
        self._runner: asyncio.Task[None] | None = None

    async def ask(
        self, inputs: Sequence[Input], options: Options | None = None
    ) -> list[Output | ExpertError]:
        loop = asyncio.get_running_loop()
        entries = [
            _Entry(item, options if self._adapt else None, loop.create_future()) for item in inputs
        ]
        self._waiting += entries
        if self._runner is None or self._runner.done():
            self._runner = loop.create_task(self._drain())
        return await asyncio.gather(*(entry.future for entry in entries))

    async def _drain(self) -> None:
        while self._waiting:
            # Inputs of like length share a batch, which saves padding.
            queue, self._waiting = (
                sorted(self._waiting, key=lambda e: (repr(e.options), len(e.input))),
                [],
            )
            for options, group in groupby(queue, key=lambda entry: entry.options):
                alike = list(group)
                for start in range(0, len(alike), self._batch_size):
                    await self._answer(alike[start : start + self._batch_size], options)

    async def _answer(self, entries: list[_Entry], options: Options | None) -> None:
        batch = [entry for entry in entries if not entry.future.done()]
        inputs = [entry.input for entry in batch]
        loop = asyncio.get_running_loop()
        results = await loop.run_in_executor(self._thread, self._run, inputs, options)
        for entry, result in zip(batch, results, strict=True):
            if not entry.future.done():
                entry.future.set_result(result)

    def _run(self, inputs: Sequence[Input], options: Options | None) -> list[Output | ExpertError]:
        try:
            model = self._adapt(options) if self._adapt and options else self._model
            return list(model(inputs)) if inputs else []
        except Exception as error:
            if len(inputs) == 1:
                return [ExpertError(f"{type(error).__name__}: {error}")]
        half = len(inputs) // 2
        return self._run(inputs[:half], options) + self._run(inputs[half:], options)
