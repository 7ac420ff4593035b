"""Concurrent calls share a request, and each keeps its own outcome and deadline."""

import asyncio
import time

import pytest

from experts.core.errors import Failure, Fault
from experts.core.expert import Expert, Ticket
from experts.core.types import Options, Output
from experts.remote import joining
from experts.remote.joining import JoiningClient


class Server(Expert):
    """Echoes its inputs once `open` is set. "bad" fails alone, and "poison" fails its request."""

    def __init__(self, most=99):
        self.requests, self.given_up, self.most, self.open = [], [], most, asyncio.Event()
        self.open.set()

    async def ask(self, inputs, options=None, ticket=None):
        self.requests.append(list(inputs))
        self.ticket = ticket
        try:
            await self.open.wait()
        except asyncio.CancelledError:
            self.given_up.append(list(inputs))
            raise
        if "poison" in inputs or len(inputs) > self.most:
            raise Failure(Fault.OUTAGE, "HTTP 500", certain=False)
        return [Failure(Fault.INPUT, "no") if i == "bad" else Output(label=i) for i in inputs]


async def labels(client, items, ticket=None):
    said = await asyncio.gather(*(client.ask([item], None, ticket) for item in items))
    return [each.label if isinstance(each, Output) else None for (each,) in said]


@pytest.fixture(autouse=True)
def endless_linger(monkeypatch):
    monkeypatch.setattr(joining, "LINGER_S", 3600)
    monkeypatch.setattr(joining, "RETRY_LARGER_S", 3600)


def test_a_lone_call_goes_at_once_and_those_that_come_meanwhile_go_together():
    async def scene():
        server.open.clear()
        asking = []
        for item in ["first", "a", "bad", "b"]:
            asking.append(asyncio.create_task(labels(client, [item])))
            await asyncio.sleep(0.01)
        server.open.set()
        return await asyncio.gather(*asking)

    client = JoiningClient(server := Server(), 8)
    assert asyncio.run(scene()) == [["first"], ["a"], [None], ["b"]]
    assert server.requests == [["first"], ["a", "bad", "b"]]


def test_a_request_is_bounded_in_inputs_and_in_length():
    items = [*"abcde", "x" * joining.MAX_CHARACTERS]
    assert asyncio.run(labels(JoiningClient(server := Server(), 3), items)) == items
    assert list(map(len, server.requests)) == [3, 2, 1]


def test_an_input_that_fails_its_request_fails_alone():
    client = JoiningClient(Server(), 8)
    assert asyncio.run(labels(client, ["a", "poison", "b"])) == ["a", None, "b"]
    assert client.client.max_inputs > 8


def test_a_server_that_takes_no_batch_is_soon_sent_none():
    client = JoiningClient(server := Server(most=1), 8)
    for _ in range(3):
        server.requests.clear()
        assert asyncio.run(labels(client, "abcd")) == list("abcd")
    assert server.requests == [["a"], ["b"], ["c"], ["d"]]

    server.most, client._retry_at = 99, 0
    asyncio.run(labels(client, "abcd"))
    assert server.requests[-1] == list("abcd")


def test_one_callers_deadline_is_not_that_of_the_whole_request():
    async def scene():
        hurried = Ticket(start_by=time.monotonic() + 100)
        await asyncio.gather(labels(client, "x", hurried), labels(client, "ab"))

    client = JoiningClient(server := Server(), 8)
    asyncio.run(scene())
    assert (server.requests, server.ticket.patience_s) == ([["x", "a", "b"]], float("inf"))


def test_a_call_waits_for_a_busy_server_only_a_share_of_its_time():
    async def scene():
        server.open.clear()
        asking = []
        for item, time_s in ("first", 3600), ("patient", 3600), ("hurried", 2):
            ticket = Ticket(start_by=time.monotonic() + time_s)
            asking.append(asyncio.create_task(labels(client, [item], ticket)))
            await asyncio.sleep(0.01)
        async with asyncio.timeout(30):
            while len(server.requests) < 2:
                await asyncio.sleep(0.01)
        server.open.set()
        await asyncio.gather(*asking)

    client = JoiningClient(server := Server(), 8)
    asyncio.run(scene())
    assert server.requests == [["first"], ["hurried", "patient"]]


def test_a_call_in_a_hurry_or_with_settings_goes_alone():
    async def scene():
        hurried = labels(client, "xy", Ticket(start_by=time.monotonic() + joining.FIRST_GUESS_S))
        await asyncio.gather(hurried, labels(client, "ab"), client.ask(["z"], Options({"seed": 1})))

    client = JoiningClient(server := Server(), 8, reads_options=True)
    asyncio.run(scene())
    assert sorted(server.requests) == [["a", "b"], ["x"], ["y"], ["z"]]


@pytest.mark.parametrize("leaving", [1, 2])
def test_a_request_is_given_up_only_when_all_its_callers_have_left(leaving):
    async def scene():
        server.open.clear()
        calls = [asyncio.create_task(client.ask([item])) for item in "ab"]
        await asyncio.sleep(0.01)
        for call in calls[:leaving]:
            call.cancel()
        await asyncio.sleep(0.01)
        server.open.set()
        return await asyncio.gather(*calls[leaving:])

    client = JoiningClient(server := Server(), 8)
    assert asyncio.run(scene()) == [[Output(label="b")]][: 2 - leaving]
    assert server.given_up == [["a", "b"]][: leaving - 1]
