import asyncio
import random
from types import SimpleNamespace

import pytest

from foe_service.pool.replica import Health, Replica


@pytest.mark.parametrize("seed", range(20))
def test_slots_go_in_order_and_none_is_lost_whoever_gives_up(seed):
    replica = Replica(SimpleNamespace(has_queue=False), Health("a", 3, 1), slots=3)
    rng = random.Random(seed)
    running, admitted, most = set(), [], 0

    async def call(number):
        nonlocal most
        if replica.take_slot() or await replica.wait_for_slot(rng.choice([0, 60, 60])):
            admitted.append(number)
            running.add(number)
            most = max(most, len(running))
            try:
                for _ in range(rng.randrange(1, 6)):
                    await asyncio.sleep(0)
            finally:
                running.remove(number)
                replica.release()

    async def crowd():
        calls = [asyncio.create_task(call(number)) for number in range(60)]
        await asyncio.sleep(0)
        assert replica.busy == 60
        while left := [each for each in calls if not each.done()]:
            rng.choice(left[:6]).cancel()  # also in the very turn in which it is handed a slot
            for _ in range(rng.randrange(1, 4)):
                await asyncio.sleep(0)

    asyncio.run(crowd())
    assert (most, replica.busy, admitted) == (3, 0, sorted(admitted))
    assert len(admitted) > 3
    assert [replica.take_slot() for _ in range(4)] == [True, True, True, False]
