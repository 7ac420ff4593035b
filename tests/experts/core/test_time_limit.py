import asyncio

import pytest

from experts.core.time_limit import TimeLimit


def test_only_the_limit_that_ran_out_raises_and_the_task_goes_on():
    async def nested():
        with TimeLimit(60) as outer:
            with pytest.raises(TimeoutError), TimeLimit(0):
                await asyncio.Event().wait()
            await asyncio.sleep(0)
        with pytest.raises(TimeoutError), TimeLimit(0), TimeLimit(60) as inner:
            await asyncio.Event().wait()
        return outer.expired, inner.expired, asyncio.current_task().cancelling()

    assert asyncio.run(nested()) == (False, False, 0)


def test_a_cancellation_that_comes_as_the_time_runs_out_is_not_swallowed():
    async def both():
        with TimeLimit(60) as limit:
            limit.expire()
            asyncio.current_task().cancel()
            await asyncio.sleep(0)

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(both())


def test_a_limit_that_is_stopped_or_left_does_nothing_later():
    async def stopped():
        with TimeLimit(0) as left:
            pass
        with TimeLimit(0) as limit:
            limit.stop_clock()
            await asyncio.sleep(0.01)
        return left.expired, limit.expired

    assert asyncio.run(stopped()) == (False, False)
