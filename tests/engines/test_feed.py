"""KV events over real ZeroMQ sockets."""

import random

import pytest

from milepost.engines.kv_events import subscriber
from rig.engines import PagedCache, SglangEngine, VllmEngine
from rig.engines.caches.base import Task
from rig.engines.publisher import Publisher
from rig.simulated import rigged
from tests.support.client import until


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(subscriber, "QUIET_MS", 50)


def churn(engine, rng, requests=30):
    """Work that Milepost does not see, enough to evict."""
    for _ in range(requests):
        task = Task((rng.randrange(3),) * 64 + (rng.randrange(20),) * rng.randrange(200))
        engine.cache.end(task, engine.cache.begin(task), ())


async def log_of(rig, name="A"):
    backend = rig.proxy.context.fleet.backends[name]
    await until(lambda: backend.engine.feed)
    await rig.engines[name].publisher.subscribed()
    return backend.engine.feed.log


async def agreed(log, engine):
    def blocks(group):
        return {name % 2**64 for name in log.index.tiers.get(("GPU", group), ())}

    await until(lambda: log.next == engine.publisher.sent)
    assert engine.cache.blocks
    assert (blocks(0), blocks(1), log.complete) == (set(engine.cache.blocks), engine.cache.states, True)


@pytest.mark.parametrize(
    ("kind", "arrays", "hybrid"),
    [(VllmEngine, False, False), (VllmEngine, True, True), (SglangEngine, False, False), (SglangEngine, True, False)],
)
async def test_the_index_matches_the_engine_after_drops_replay_and_a_restart(kind, arrays, hybrid):
    publisher, rng = Publisher(arrays=arrays), random.Random(1)
    engine = kind(PagedCache(1_000, hybrid=hybrid), publisher=publisher)
    async with rigged(engine) as rig:
        churn(engine, rng)  # before the subscription takes hold
        log = await log_of(rig)
        await agreed(log, engine)

        for publisher.muted in (True, False):  # a gap, which the next batch shows
            churn(engine, rng)
        await agreed(log, engine)

        publisher.muted = True  # the last batches, which nothing shows
        churn(engine, rng)
        await agreed(log, engine)

        await engine.__aexit__()
        await until(lambda: not log.index.tiers)
        await engine.__aenter__()
        churn(engine, rng, 200)  # past the old sequence number
        await agreed(log, engine)
        assert log.losses == 0


@pytest.mark.parametrize("unqueued", [slice(100, 120), slice(100, -1)], ids=["its middle", "all but its end"])
async def test_what_the_engine_drops_of_a_long_replay_is_asked_for_again(unqueued, monkeypatch):
    monkeypatch.setattr(subscriber, "QUIET_MS", 600_000)  # so that only the live batch sets a replay off
    monkeypatch.setattr(subscriber, "REPLAY_TIMEOUT_MS", 60_000)
    publisher = Publisher()
    publisher.unqueued = unqueued
    async with rigged(VllmEngine(PagedCache(), publisher=publisher)) as rig:
        log = await log_of(rig)
        await until(lambda: log.connected)
        for publisher.muted in [True] * 250 + [False]:
            publisher.publish([])
        await until(lambda: log.next == publisher.sent)
        assert (log.losses, log.complete) == (0, True)


@pytest.mark.parametrize("options", [{"replays": False}, {"buffer": 2}])
async def test_a_gap_that_cannot_be_replayed_leaves_no_stale_block(options):
    publisher, rng = Publisher(**options), random.Random(2)
    engine = VllmEngine(PagedCache(1_000), publisher=publisher)
    async with rigged(engine) as rig:
        log = await log_of(rig)
        for publisher.muted in (False, True, False):
            churn(engine, rng)
        await until(lambda: log.next == publisher.sent)
        assert not log.complete
        assert set(log.index.tiers.get(("GPU", 0), ())) <= set(engine.cache.blocks)


@pytest.mark.parametrize("kind", [VllmEngine, SglangEngine])
async def test_events_show_what_other_clients_cached_and_evicted(kind):
    engines = [kind(PagedCache(4_000), publisher=Publisher()) for _ in "AB"]
    first, second, third = [list(range(length)) for length in (1_504, 2_000, 2_500)]  # ids need no tokenizer
    async with rigged(*engines) as rig:

        def complete(prompt, salt):
            return rig.chat([], path="/v1/completions", prompt=prompt, cache_salt=salt)

        logs = [await log_of(rig, name) for name in "AB"]
        body = {"prompt": first, "cache_salt": "tenant"}
        await rig.http.post(f"{engines[1].url}/v1/completions", json=body)
        await agreed(logs[1], engines[1])
        hit = await complete(second, "tenant")
        assert (hit.backend, hit.predicted, hit.reused) == ("B", 1_504, 1_504)

        await agreed(logs[1], engines[1])
        other_tenant = await complete(second, "other")
        assert (other_tenant.predicted, other_tenant.reused) == (0, 0)

        engines[1].wipe()
        await until(lambda: logs[1].next == engines[1].publisher.sent)
        assert (await complete(third, "tenant")).predicted == 0


async def test_events_can_be_turned_off():
    async with rigged((VllmEngine(PagedCache(), publisher=Publisher()), {"kv_events": False})) as rig:
        assert rig.proxy.context.fleet.backends["A"].engine.event_source is None
