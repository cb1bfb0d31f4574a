"""The key of a backend that was added through the admin API is stored sealed, and every replica can still use it."""

import json
from contextlib import asynccontextmanager

import pytest
from redis.asyncio import Redis

from milepost.app import serving
from milepost.config import BackendSettings, Settings
from milepost.config.redis_url import read_redis_url
from milepost.state.backend_keys import MAX_IDENTITIES, SEALED, load_keyring
from milepost.state.overrides import Override
from rig.engines import EntryCache, PlainEngine
from tests.support.admin import admin, key_of
from tests.support.client import until

KEY = "the-backends-own-key"


@pytest.fixture
async def replica(redis, tmp_path):
    """`async with replica("one")` runs a Milepost on the test's Redis, with a state folder of that name."""

    @asynccontextmanager
    async def start(folder, **more):
        given = {"redis": read_redis_url(redis.url), "redis_timeout": 5, "state_dir": tmp_path / folder, **more}
        async with serving(Settings((BackendSettings(first.url, "first"),), port=0, **given)) as proxy:
            await proxy.ready()
            yield proxy

    async with PlainEngine(EntryCache()) as first, PlainEngine(EntryCache()) as added:
        start.table = {"url": added.url, "name": "added", "key": KEY}
        yield start


async def has_the_key(proxy):
    backends = proxy.context.fleet.backends
    await until(lambda: "added" in backends)
    return backends["added"].client.credentials == {"Authorization": f"Bearer {KEY}"}


async def everything_in(redis):
    async with Redis.from_url(redis.url) as client:
        [log], [snapshot] = await client.keys("*:log"), await client.keys("*:snapshot")
        return repr([await client.xrange(log), await client.get(snapshot)])


async def test_replicas_that_share_no_secret_all_get_a_key_that_redis_never_holds(replica, redis, tmp_path):
    async with replica("one") as one, replica("two") as two:
        await admin(one, "POST", "backends", replica.table, 201)
        assert await has_the_key(two)
        async with replica("late") as late:
            assert await has_the_key(late)
    async with replica("two") as alone:
        assert await has_the_key(alone)
    stored = await everything_in(redis)
    assert SEALED in stored
    assert KEY not in stored + (tmp_path / "one/orders-0.json").read_text()


async def test_a_new_replica_with_the_same_admin_key_needs_no_other_and_one_without_it_waits(replica):
    async with replica("one", admin_key="shared") as one:
        await admin(one, "POST", "backends", replica.table, 201, **key_of(one))
    async with replica("stranger", admin_key="another") as stranger:
        assert "added" not in stranger.context.fleet.backends
    async with replica("new", admin_key="shared") as new:
        assert await has_the_key(new)


async def test_a_key_outlives_a_change_of_the_admin_key(replica):
    async with replica("one", admin_key="old") as one:
        await admin(one, "POST", "backends", replica.table, 201, **key_of(one))
    async with replica("one", admin_key="new") as again:
        assert await has_the_key(again)


async def test_a_key_that_an_older_release_left_in_the_orders_is_used_and_never_reaches_redis(replica, redis, tmp_path):
    orders = tmp_path / "one/orders-0.json"
    orders.parent.mkdir()
    order = {"kind": "member", "subject": "added", "value": json.dumps(replica.table), "at": 1.0}
    orders.write_text(json.dumps({"version": 2, "orders": [order]}))
    async with replica("one") as one:
        assert await has_the_key(one)
    assert KEY not in await everything_in(redis) + orders.read_text()


async def test_a_key_that_an_older_replica_shares_is_used_and_sealed(replica):
    async with replica("one") as one:
        state = one.context.state
        state.record(Override("member", "added", json.dumps(replica.table), 1.0))
        assert await has_the_key(one)
        assert KEY not in state.ledger.overrides.value("member", "added")


async def test_a_password_in_a_url_is_refused_before_anything_is_stored(replica, redis):
    async with replica("one") as one:
        await admin(one, "POST", "backends", {"url": f"http://user:{KEY}@127.0.0.1:1"}, 400)
        await admin(one, "POST", "backends", {"url": f"http://127.0.0.1:1/?key={KEY}"}, 400)
        assert not one.context.state.ledger.overrides.of("member")


def test_a_sealed_key_opens_only_for_its_own_url_and_its_list_is_bounded(tmp_path):
    keyring = load_keyring(tmp_path, None)
    stored = keyring.sealed({"url": "http://127.0.0.1:1", "key": KEY})
    assert keyring.opened(stored)["key"] == KEY
    assert keyring.opened(stored | {"url": "http://127.0.0.1:2"}) is None
    crowded = stored | {SEALED: {f"{number:064x}": "" for number in range(2 * MAX_IDENTITIES)} | stored[SEALED]}
    assert len(keyring.sealed(crowded)[SEALED]) == MAX_IDENTITIES
