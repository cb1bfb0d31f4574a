"""Admission as clients and operators see it, on a server whose cache holds two of their prompts."""

import asyncio

import pytest

from milepost.config import Tenant
from milepost.config.redis_url import read_redis_url
from rig.redis_servers import RedisServer
from tests.support.client import until
from tests.support.scripted import Scripted, answer, proxying
from tests.support.wire import chat, prose


def held_until(release):
    async def script(call):
        await release.wait()
        return await answer(call)

    return script


def small_cache():
    return Scripted(cache_tokens=9_000, prefill_rate=10)


async def fill(milepost, server, release, **options):
    """Start two requests that the server does not answer before `release` is set."""
    server.then(held_until(release), held_until(release))
    running = [asyncio.create_task(milepost.post(chat(prose(name)), **options)) for name in ("aa", "bb")]
    await until(lambda: len(server.calls) == 2)
    return running


async def test_a_stream_that_waits_for_admission_gets_heartbeats_and_shows_in_the_metrics():
    release = asyncio.Event()
    async with proxying(server := small_cache(), heartbeat=0.02) as milepost:
        running = await fill(milepost, server, release)
        async with milepost.open(chat(prose("cc"), stream=True)) as response:
            assert (await response.content.readany()).startswith(b":")
            assert await milepost.metric("waiting_by_reason", reason="admission") == 1
            assert len(server.calls) == 2
            release.set()
            assert b"[DONE]" in await response.content.read()
        await asyncio.gather(*running)
        assert await milepost.metric("wait_seconds_count", reason="admission") == 1


@pytest.mark.parametrize(
    "limit", [{"admission_wait": 0.1}, {"admission_wait": 0}, {"queue_timeout": 0.2}, {"max_queue": 0}]
)
async def test_admission_never_outlasts_its_limit_or_fails_a_request(limit):
    release = asyncio.Event()
    async with proxying(server := small_cache(), **limit) as milepost:
        running = await fill(milepost, server, release)
        assert (await milepost.post(chat(prose("cc")))).status == 200
        release.set()
        await asyncio.gather(*running)


async def test_a_tenant_with_many_waiting_delays_another_by_one_round():
    tenants, release = (Tenant("ann", "key-a"), Tenant("bob", "key-b")), asyncio.Event()
    server = Scripted(cache_tokens=9_000, prefill_rate=10, tenants=("ann", "bob"))
    async with proxying(server, tenants=tenants) as milepost:
        queue = milepost.proxy.context.queue
        requests = await fill(milepost, server, release, headers={"x-api-key": "key-a"})
        for number, key in enumerate(["key-a"] * 4 + ["key-b"], 1):
            requests.append(asyncio.create_task(milepost.post(chat(prose(f"{number}x")), headers={"x-api-key": key})))
            await until(lambda number=number: len(queue) == number)
        assert [each.request.origin.tenant for each in queue.waiting()] == ["ann", "ann", "bob", "ann", "ann"]
        release.set()
        assert {result.status for result in await asyncio.gather(*requests)} == {200}


@pytest.mark.real
async def test_replicas_admit_by_the_same_live_sessions(launch, tmp_path):
    redis, release = read_redis_url((await launch(RedisServer(folder=tmp_path))).url), asyncio.Event()
    async with proxying(server := small_cache(), redis=redis) as one, proxying(server, redis=redis) as other:
        requests = await fill(one, server, release)
        await until(lambda: len(other.proxy.context.state.ledger.leases) == 2)
        requests.append(asyncio.create_task(other.post(chat(prose("cc")))))
        await until(lambda: [each.reason for each in other.proxy.context.queue.waiting()] == ["admission"])
        release.set()
        assert {result.status for result in await asyncio.gather(*requests)} == {200}
