"""Stopping a replica behind a balancer. `benchmarks.rolling_restart` does it behind real HAProxy."""

import asyncio
import signal
from contextlib import asynccontextmanager, suppress

import aiohttp
import pytest
from yarl import URL

from milepost.app import serving
from milepost.config import BackendSettings, Settings
from milepost.config.redis_url import read_redis_url
from milepost.gateway.http.draining import drain_times
from tests.support.client import Client, client_of
from tests.support.scripted import Scripted, sending
from tests.support.wire import DONE, chat, delta

REDIS = {"redis": read_redis_url("127.0.0.1")}


@pytest.mark.parametrize(
    ("settings", "terminated", "times"),
    [
        (REDIS, True, (10, 300)),
        (REDIS, False, (0, 25)),
        ({}, True, (0, 25)),
        (REDIS | {"drain_delay": 0, "drain_timeout": 0}, True, (0, 0)),
        ({"drain_delay": 30}, True, (30, 25)),
        ({"drain_delay": 30, "drain_timeout": 5}, False, (0, 5)),
    ],
)
def test_only_a_replica_that_is_terminated_is_slow_to_stop_by_default(settings, terminated, times):
    assert drain_times(Settings(**settings), terminated=terminated) == times


async def test_after_sigterm_it_is_unready_but_serves_while_ctrl_c_stops_it_at_once(milepost_process):
    async with Scripted() as x:
        flags = ("--backend", x.url, "--tokenizer", "estimate", "--drain-delay", "1h")
        terminated = await milepost_process(*flags)
        interrupted = await milepost_process(*flags)
        terminated.process.send_signal(signal.SIGTERM)
        interrupted.process.send_signal(signal.SIGINT)
        await asyncio.to_thread(interrupted.process.wait, 60)
        async with client_of(terminated.url) as milepost:
            while (await milepost.get("/readyz")).status == 200:  # noqa: ASYNC110 - another process
                await asyncio.sleep(0.01)
            served = await milepost.post(chat())
    assert (served.status, served.headers["Connection"]) == (200, "close")
    assert interrupted.process.returncode == 0


@asynccontextmanager
async def replica(backend):
    """Yield a Milepost, the event that terminates it, and the task that ends when it has stopped."""
    started, terminate = asyncio.get_running_loop().create_future(), asyncio.Event()
    backends = (BackendSettings(backend.url, "X"),)

    async def run():
        settings = Settings(backends, port=0, tokenizer="estimate", drain_delay=0.001, drain_timeout=120)
        async with serving(settings) as proxy:
            await proxy.ready()
            started.set_result(proxy)
            await terminate.wait()
            proxy.context.traffic.terminated = True

    running = asyncio.create_task(run())
    try:
        yield await started, terminate, running
    finally:
        running.cancel()


async def until_port_closes(url):
    with suppress(ConnectionError):
        while True:
            _, connection = await asyncio.open_connection("127.0.0.1", URL(url).port)
            connection.close()
            await asyncio.sleep(0.005)


async def test_once_its_port_has_closed_it_ends_its_replies_and_serves_each_open_connection_once_more(monkeypatch):
    monkeypatch.setattr("milepost.gateway.http.traffic.LAST_CALL_SECONDS", 0.001)
    async with (
        Scripted() as x,
        replica(x) as (proxy, terminate, running),
        client_of(proxy.url) as streaming,
        aiohttp.ClientSession(connector=aiohttp.TCPConnector(keepalive_timeout=600)) as keeping_alive,
    ):
        pausing = Client(proxy.url, keeping_alive)
        assert "Connection" not in (await pausing.post(chat())).headers
        x.then(sending(delta("a"), finish := asyncio.Event(), delta("b"), DONE))
        async with streaming.open(chat(stream=True)) as response:
            terminate.set()
            await until_port_closes(proxy.url)

            last = await pausing.post(chat())
            assert (last.status, last.headers["Connection"]) == (200, "close")
            with pytest.raises(aiohttp.ClientConnectorError):
                await pausing.post(chat())

            finish.set()
            assert await response.read() == delta("a") + delta("b") + DONE
        await running
