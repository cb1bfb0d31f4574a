import asyncio
import secrets
import threading
import time
from contextlib import AsyncExitStack, asynccontextmanager

import pytest

from milepost.config import Settings
from milepost.config.redis_url import read_redis_url
from milepost.state.local import State
from milepost.state.redis.shared import shared
from rig.redis_servers import RedisServer, cluster, sentinel_group
from tests.state.scenes import enrol, new_ledger


@asynccontextmanager
async def _topology(name, folder):
    if name == "cluster":
        async with cluster(folder) as url:
            yield url
    elif name == "sentinel":
        async with sentinel_group(folder) as group:
            yield group.url
    else:
        async with RedisServer(folder=folder, program=f"{name}-server") as server:
            yield server.url


REAL = [pytest.param(name, marks=pytest.mark.real) for name in ("redis", "valkey", "sentinel", "cluster")]


@pytest.fixture(scope="module", params=["local", *REAL])
def topology(request, tmp_path_factory):
    """A URL, or None for state in the process. The servers outlive each test's event loop, so they have their own."""
    if request.param == "local":
        yield None
        return
    loop, servers = asyncio.new_event_loop(), _topology(request.param, tmp_path_factory.mktemp("redis"))
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    try:
        yield asyncio.run_coroutine_threadsafe(servers.__aenter__(), loop).result()
        asyncio.run_coroutine_threadsafe(servers.__aexit__(None, None, None), loop).result()
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


@pytest.fixture
async def redis(launch, tmp_path):
    return await launch(RedisServer(folder=tmp_path))


@pytest.fixture
async def join():
    """`await join(url)` gives a replica's state, warm, with the backends of `scenes.enrol`."""
    prefix = secrets.token_hex(4)
    async with AsyncExitStack() as stack:

        async def start(url, ledger=None, **settings):
            ledger = ledger or new_ledger()
            state = State(ledger, time.time)
            if url:
                settings = Settings((), **{"redis_prefix": prefix, "redis_timeout": 2, **settings})
                state = await stack.enter_async_context(shared(read_redis_url(url), settings, ledger, time.time))
            enrol(state)
            await state.sync()
            return state

        start.prefix = prefix
        yield start
