"""Setting the wall clock changes nothing for the requests in progress."""

import asyncio
import time

import pytest

from milepost import clock
from milepost.clock import SteadyClock
from tests.support.client import until
from tests.support.scripted import Scripted, answer, proxying, sending
from tests.support.wire import chat


@pytest.fixture
def set_wall_clock(monkeypatch):
    real = time.time
    monkeypatch.setattr(clock.now, "_offset", clock.now._offset)  # so that a jump does not outlast the test
    return lambda seconds: monkeypatch.setattr(time, "time", lambda: real() + seconds)


@pytest.mark.parametrize("jump", [-3600, 3600])
async def test_queued_requests_are_served_after_the_wall_clock_jumps(set_wall_clock, jump):
    backend, release = Scripted(slots=1), asyncio.Event()
    backend.then(sending(release, answer))
    async with proxying(backend, heartbeat=0.01) as milepost:
        started = [milepost.start(chat(f"{number}")) for number in range(3)]
        await milepost.metric_reaches("waiting", 2)
        set_wall_clock(jump)
        async with milepost.open(chat("after", stream=True)) as later:
            assert await later.content.readline() == b": waiting\n"
            release.set()
            assert b"[DONE]" in await later.read()
        assert [(await request).status for request in started] == [200] * 3
        assert 0 < await milepost.metric("wait_seconds_sum") < 600


async def test_an_idle_proxy_catches_up_with_a_wall_clock_that_is_ahead(set_wall_clock):
    async with proxying(Scripted(), heartbeat=0.01) as milepost:
        set_wall_clock(3600)
        await until(lambda: milepost.proxy.context.clock() > time.time() - 600)


def test_it_never_goes_back(set_wall_clock):
    steady = SteadyClock()
    before = steady()
    set_wall_clock(-3600)
    steady.catch_up()
    assert steady() >= before
