import asyncio
import sys
import threading
from threading import Barrier

import numpy as np
import pytest

from experts.core.errors import Failure, SetupError
from experts.core.expert import Ticket, ask_within
from experts.core.types import Output
from experts.python import FunctionExpert, load_function


def ask(function, inputs=("a",)):
    return asyncio.run(FunctionExpert(function, 1).ask(inputs))


async def echo(inputs):
    await asyncio.sleep(0)
    return inputs


class Client:
    async def __call__(self, inputs):
        return inputs


@pytest.mark.parametrize("function", [list, echo, Client(), lambda inputs: echo(inputs)])
def test_plain_and_async_functions(function):
    assert ask(function, ["a", "b"]) == [Output(label="a"), Output(label="b")]


def test_plain_functions_run_side_by_side_and_leave_the_loop_free():
    meeting = Barrier(3, timeout=60)

    def predict(inputs):
        meeting.wait()
        return inputs

    async def scene():
        expert = FunctionExpert(predict, 2)
        calls = expert.ask(["a"]), expert.ask(["b"]), asyncio.to_thread(meeting.wait)
        return (await asyncio.gather(*calls))[:2]

    assert asyncio.run(scene()) == [[Output(label="a")], [Output(label="b")]]


def test_a_function_cannot_change_what_other_experts_get():
    inputs = [[1.0, 2.0]]
    assert ask(lambda rows: [rows[0].pop()], inputs) == [Output(label="2")]
    assert inputs == [[1.0, 2.0]]


@pytest.mark.parametrize(
    ("returned", "meant"),
    [
        (np.array([3]), Output(label="3")),
        (np.array(["cat"]), Output(label="cat")),
        ([np.True_], Output(label="true")),
        (
            [{"label": np.float64(1), "confidence": np.float32(0.5)}],
            Output(label="1", confidence=0.5),
        ),
        ([{"probs": {np.int64(0): np.float32(0.25)}}], Output(probs={"0": 0.25})),
        ([{"label": "a", "embedding": np.ones(2)}], Output(label="a", embedding=[1, 1])),
    ],
)
def test_numpy_values_become_plain_ones(returned, meant):
    assert repr(ask(lambda inputs: returned)) == repr([meant])


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (None, "returned None"),
        ({}, "output: an output needs `probs`, `label`"),
        ({"label": "a", "certainty": 0.5}, "certainty"),
        ({"probs": {"a": float("nan")}}, "probs.a"),
        ({"probs": {"a": 7}}, "probs.a"),
        (float("nan"), "label"),
        (np.array([0.2, 0.8]), "label"),
    ],
)
def test_a_bad_output_fails_alone(bad, cause):
    good, failure = ask(lambda inputs: ["a", bad], ["x", "y"])
    assert good == Output(label="a")
    assert isinstance(failure, Failure)
    assert cause in str(failure)


@pytest.mark.parametrize("returned", [None, "a", b"a", {"a"}, {"label": "a"}, np.array(1), []])
def test_anything_but_one_output_for_each_input_fails_the_call(returned):
    with pytest.raises(Failure, match="returned"):
        ask(lambda inputs: returned)


class APIConnectionError(Exception):
    """As HTTP libraries name theirs."""


class StatusError(Exception):
    status_code = 401


@pytest.mark.parametrize(
    ("raised", "fault", "certain"),
    [
        (ValueError, "input", False),
        *((kind, "outage", False) for kind in (KeyError, SystemExit, StopIteration)),
        (TimeoutError, "timeout", True),
        *((kind, "outage", True) for kind in (APIConnectionError, MemoryError)),
        (StatusError, "set-up", True),
    ],
)
def test_an_exception_says_whose_fault_it_seems(raised, fault, certain):
    def predict(inputs):
        raise raised

    with pytest.raises(Failure, match=raised.__name__) as caught:
        ask(predict)
    assert (caught.value.fault, caught.value.certain, not caught.value.billed) == (
        fault,
        certain,
        False,
    )


def test_hung_threads_are_replaced_up_to_a_limit_and_a_call_behind_them_never_runs(monkeypatch):
    monkeypatch.setattr("experts.core.threads.MAX_REPLACED", 2)
    release, ran = threading.Event(), []

    def predict(inputs):
        ran.extend(inputs)
        return [release.wait(60)] if inputs == ["hang"] else inputs

    async def scenario():
        expert = FunctionExpert(predict, 1)
        for _ in range(3):
            assert (await expert.ask(["good"]))[0].label == "good"
            with pytest.raises(Failure, match="no answer within"):
                await ask_within(expert, ["hang"], None, Ticket(timeout_s=0.2))
        with pytest.raises(Failure, match="waited too long"):
            await ask_within(expert, ["behind"], None, Ticket(timeout_s=0.2))
        assert not expert.alive
        release.set()
        assert (await expert.ask(["good"]))[0].label == "good"
        assert expert.alive

    asyncio.run(scenario())
    assert "behind" not in ran


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    files = {
        "experts.py": "from word_list import WORD\ndef predict(): return WORD",
        "word_list.py": "WORD = 'mine'",
        "own_package/__init__.py": "WORD = 'mine'",
        "own_package/rules.py": "from . import WORD\ndef predict(): return WORD",
        "typo.py": "def predict(:",
        "script.py": "raise SystemExit('usage')",
    }
    (tmp_path / "own_package").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    return tmp_path


@pytest.mark.parametrize(
    "call",
    ["experts:predict", "./experts.py:predict", "own_package.rules:predict", "experts:WORD.strip"],
)
def test_functions_are_found_beside_the_config(folder, call):
    assert load_function(call, folder)() == "mine"
    assert sys.modules["experts"].python.FunctionExpert is FunctionExpert


def test_functions_are_found_among_installed_modules(folder):
    assert load_function("numpy:argmax", folder) is np.argmax


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        ("experts.predict", "module:function"),
        ("experts:predikt", r"experts\.py has no function 'predikt'"),
        ("nowhere:predict", "No module named 'nowhere'"),
        ("typo:predict", r"SyntaxError.*typo\.py, line 1"),
        ("script:predict", "SystemExit: usage"),
    ],
)
def test_a_function_that_cannot_be_loaded(folder, call, cause):
    with pytest.raises(SetupError, match=cause):
        load_function(call, folder)
