"""Dynamic batching for a model on this machine.

One batch runs at a time, on a thread. Whatever arrives meanwhile forms the next batches, so an
idle model adds no wait. A batch that raises is halved until the bad input stands alone.
"""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from experts.types import ExpertError, Input, Output

Model = Callable[[Sequence[Input]], Sequence[Output]]


class BatchedExpert:
    def __init__(self, model: Model, batch_size: int) -> None:
        self._model = model
        self._batch_size = batch_size
        self._thread = ThreadPoolExecutor(1)
        self._waiting: list[tuple[Input, asyncio.Future[Output | ExpertError]]] = []
        self._runner: asyncio.Task[None] | None = None

    async def ask(self, inputs: Sequence[Input]) -> list[Output | ExpertError]:
        loop = asyncio.get_running_loop()
        futures = [loop.create_future() for _ in inputs]
        self._waiting += zip(inputs, futures, strict=True)
        if self._runner is None or self._runner.done():
            self._runner = loop.create_task(self._drain())
        return await asyncio.gather(*futures)

    async def _drain(self) -> None:
        loop = asyncio.get_running_loop()
        while self._waiting:
            # Inputs of like length share a batch, which saves padding.
            queue, self._waiting = sorted(self._waiting, key=lambda entry: len(entry[0])), []
            for start in range(0, len(queue), self._batch_size):
                batch = [e for e in queue[start : start + self._batch_size] if not e[1].done()]
                inputs = [item for item, _ in batch]
                results = await loop.run_in_executor(self._thread, self._run, inputs)
                for (_, future), result in zip(batch, results, strict=True):
                    if not future.done():
                        future.set_result(result)

    def _run(self, inputs: Sequence[Input]) -> list[Output | ExpertError]:
        try:
            return list(self._model(inputs)) if inputs else []
        except Exception as error:
            if len(inputs) == 1:
                return [ExpertError(f"{type(error).__name__}: {error}")]
        half = len(inputs) // 2
        return self._run(inputs[:half]) + self._run(inputs[half:])
