import asyncio
from threading import Event

from experts.batching import BatchedExpert
from experts.types import ExpertError, Output


class Echo:
    """Answers with the input, and holds any batch with "hold" in it until released."""

    def __init__(self):
        self.batches, self.holding, self.released = [], Event(), Event()

    def __call__(self, inputs):
        self.batches.append(list(inputs))
        if "hold" in inputs:
            self.holding.set()
            self.released.wait(60)
        if "bad" in inputs:
            raise ValueError("cannot read it")
        return [Output(label=item) for item in inputs]


def test_like_lengths_share_a_batch_and_answers_keep_their_order():
    model, inputs = Echo(), ["aaaa", "b", "ccc", "dd", "eeeee"]
    outputs = asyncio.run(BatchedExpert(model, 2).ask(inputs))
    assert [output.label for output in outputs] == inputs
    assert model.batches == [["b", "dd"], ["ccc", "aaaa"], ["eeeee"]]


def test_a_bad_input_fails_alone():
    first, bad, *rest = asyncio.run(BatchedExpert(Echo(), 8).ask(["one", "bad", "two", "six"]))
    assert [output.label for output in (first, *rest)] == ["one", "two", "six"]
    assert isinstance(bad, ExpertError)
    assert str(bad) == "ValueError: cannot read it"


def test_callers_who_wait_share_a_batch_without_those_who_left():
    model = Echo()
    expert = BatchedExpert(model, 8)

    async def scene():
        running = asyncio.create_task(expert.ask(["hold"]))
        await asyncio.to_thread(model.holding.wait, 60)
        one, waiting, two = (asyncio.create_task(expert.ask([item])) for item in "axb")
        await asyncio.sleep(0)  # they join the queue
        running.cancel()
        waiting.cancel()
        model.released.set()
        return await one + await two

    assert asyncio.run(scene()) == [Output(label="a"), Output(label="b")]
    assert model.batches == [["hold"], ["a", "b"]]
