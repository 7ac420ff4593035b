import asyncio
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from threading import Event

import pytest
from hypothesis import given
from hypothesis import strategies as st

from experts.core.errors import Failure, SetupError
from experts.core.types import Options, Output
from experts.local.batching import BatchedExpert, Prepared, next_batch
from tests.support.failures import DOWN, sort_of
from tests.support.servers import eventually


@dataclass(eq=False)
class Plain:
    """A function as a model, which counts an input's characters as its tokens."""

    run: Callable

    def prepare(self, inputs):
        return [Prepared(item, len(item)) for item in inputs]

    def __call__(self, batch):
        return self.run(batch)


class Echo(Plain):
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
    assert model.batches == [["ccc", "aaaa"], ["b", "dd"], ["eeeee"]]


def test_the_next_inputs_are_prepared_while_a_batch_runs_but_only_so_many():
    model, prepared = Echo(), []
    model.prepare = lambda inputs: prepared.extend(inputs) or Plain.prepare(model, inputs)
    expert = BatchedExpert(model, 1, max_prepared=2)

    async def scene():
        asking = asyncio.create_task(expert.ask(["hold", *"abcde"]))
        await asyncio.to_thread(eventually, lambda: model.holding.is_set() and len(prepared) > 2)
        meanwhile = list(prepared)
        model.released.set()
        return meanwhile, len(await asking)

    assert asyncio.run(scene()) == (["hold", "a", "b"], 6)


def test_a_bad_input_fails_alone():
    first, bad, *rest = asyncio.run(BatchedExpert(Echo(), 8).ask(["one", "bad", "two", "six"]))
    assert [output.label for output in (first, *rest)] == ["one", "two", "six"]
    assert isinstance(bad, Failure)
    assert str(bad) == "ValueError: cannot read it"
    assert bad.summary == "ValueError"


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


@given(st.lists(st.integers(0, 50), min_size=1), st.integers(1, 9), st.integers(1, 200))
def test_a_batch_holds_the_oldest_and_its_nearest_within_both_bounds(lengths, size, tokens):
    batch = next_batch(lengths, size, tokens)
    assert 0 in batch
    assert len(set(batch)) == len(batch) <= size
    assert batch == [0] or len(batch) * max(lengths[i] for i in batch) <= tokens
    gaps = [abs(length - lengths[0]) for length in lengths]
    assert sorted(gaps[i] for i in batch) == sorted(gaps)[: len(batch)]
    if len(lengths) <= size and len(lengths) * max(lengths) <= tokens:
        assert len(batch) == len(lengths)


def test_a_batch_ends_before_it_is_mostly_padding():
    lengths = [10] * 20 + [100]
    assert len(next_batch(lengths, 99, 10**6)) == 21
    assert len(next_batch(lengths, 99, 10**6, max_padding=1000)) == 20


def test_a_stream_of_short_inputs_does_not_starve_a_long_one():
    model = Echo()
    expert = BatchedExpert(model, 2, max_batch_tokens=4)

    async def stream():
        for _ in range(10):
            await expert.ask(["a"])

    async def scene():
        await asyncio.gather(stream(), stream(), expert.ask(["a long one"]), stream(), stream())

    asyncio.run(scene())
    assert model.batches[1] == ["a long one"]


def test_only_callers_with_the_same_options_share_a_batch():
    model = Echo()
    expert = BatchedExpert(model, 8, adapt=lambda options: model)

    async def scene():
        caps = {"a": 1, "b": 2, "c": 1}
        await asyncio.gather(*(expert.ask([k], Options({}, cap)) for k, cap in caps.items()))

    asyncio.run(scene())
    assert model.batches == [["a", "c"], ["b"]]


def test_an_input_that_cannot_be_counted_fails_alone():
    nothing, good = asyncio.run(BatchedExpert(Echo(), 8).ask([None, "a"]))
    assert (nothing.summary, good.label) == ("TypeError", "a")


def test_a_batch_too_big_for_memory_is_split_after_its_tensors_are_freed():
    held, held_at_recovery = weakref.WeakSet(), []

    def model(inputs):
        held.add(tensor := Echo())
        if len(inputs) > 2:
            raise MemoryError
        return tensor(inputs)

    expert = BatchedExpert(Plain(model), 8, recover=lambda: held_at_recovery.append(len(held)))
    assert [output.label for output in asyncio.run(expert.ask("abcdefgh"))] == list("abcdefgh")
    assert held_at_recovery == [0, 0, 0]
    assert expert.alive


def raising(error):
    def fail(*_):
        raise error

    return fail


@pytest.mark.parametrize(
    "fault",
    [
        {"model": raising(SystemExit("secret"))},
        {"model": raising(asyncio.CancelledError())},
        {"model": lambda inputs: []},
        {"model": raising(RuntimeError()), "recover": raising(RuntimeError("secret"))},
    ],
)
def test_a_dead_loop_fails_every_waiter_and_stays_dead(fault, caplog):
    expert = BatchedExpert(batch_size=2, **fault | {"model": Plain(fault["model"])})
    results = asyncio.run(expert.ask("abcde"))
    expert.model = Echo()
    results += asyncio.run(expert.ask("f"))
    assert [sort_of(result) for result in results] == [DOWN] * 6
    assert not expert.alive
    assert "stopped for good" in caplog.text
    assert "secret" not in caplog.text


@pytest.mark.parametrize("model", [Echo(), Plain(lambda inputs: [])])
def test_a_failed_warm_up_is_a_setup_error(model):
    with pytest.raises(SetupError, match="failed its warm-up"):
        BatchedExpert(model, 8).warm_up("bad")
