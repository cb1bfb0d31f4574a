"""Keys that are made and revoked at run time, and usage across replicas and restarts."""

import errno
import shutil
import socket
import stat
from contextlib import asynccontextmanager
from pathlib import Path

import pytest

from milepost.config import Tenant, User
from milepost.config.errors import ConfigError
from milepost.config.redis_url import read_redis_url
from milepost.private_files import replace_private
from milepost.state.overrides_file import read_overrides
from milepost.state.user_keys import made_keys
from rig.redis_servers import RedisServer, until
from tests.support.admin import admin
from tests.support.scripted import Scripted, proxying
from tests.support.wire import chat

ROOT = {"x-api-key": "root"}
FIXTURES = Path(__file__).parent.parent / "state" / "fixtures"


@asynccontextmanager
async def guarded(backend=None, **settings):
    async with proxying(backend or Scripted(), **{"require_key": True, "admin_key": "root", **settings}) as milepost:
        yield milepost


async def make_key(milepost, user, status=201, **more):
    return await admin(milepost, "POST", "keys", {"user": user, **more}, status, **ROOT)


async def status_with(milepost, key):
    return (await milepost.post(chat(), headers={"x-api-key": key})).status


async def requests_by_user(milepost):
    items = (await admin(milepost, "GET", "usage?by_day=false", **ROOT))["items"]
    return {item["user"]: item["requests"] for item in items}


async def test_a_made_key_outlives_a_restart_as_a_hash_and_revoking_the_last_lets_nobody_in(tmp_path, log):
    async with guarded(state_dir=tmp_path) as milepost:
        made = await make_key(milepost, "ann")
        assert await status_with(milepost, made["key"]) == 200
    stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    with pytest.raises(ConfigError, match="--require-key"):
        async with proxying(Scripted(), state_dir=tmp_path):
            pass
    async with guarded(state_dir=tmp_path) as milepost:
        (listed,) = (await admin(milepost, "GET", "keys", **ROOT))["items"]
        assert listed == {name: made[name] for name in ("id", "user", "tenant", "created")}
        assert await status_with(milepost, made["key"]) == 200
        assert await requests_by_user(milepost) == {"ann": 2}
        await admin(milepost, "DELETE", f"keys/{made['id']}", **ROOT)
        await admin(milepost, "DELETE", f"keys/{made['id']}", status=404, **ROOT)
    async with guarded(state_dir=tmp_path) as milepost:
        assert [await status_with(milepost, key) for key in (made["key"], "")] == [401, 401]
    assert made["key"][3:].encode() not in stored + repr(log).encode()
    assert made["id"] not in repr(log)
    assert [(line["event"], line["user"]) for line in log if line["event"].startswith("key ")] == [
        ("key made", "ann"),
        ("key revoked", "ann"),
    ]
    assert {stat.S_IMODE((tmp_path / name).stat().st_mode) for name in ("keys-0.json", "usage-0.json")} == {0o600}


async def test_a_key_of_the_settings_can_be_revoked_too_and_stays_so_until_it_is_changed(tmp_path):
    settings = {"require_key": False, "users": (User("ann", "old"),), "state_dir": tmp_path}
    async with guarded(**settings) as milepost:
        (listed,) = (await admin(milepost, "GET", "keys?user=ann", **ROOT))["items"]
        await admin(milepost, "DELETE", f"keys/{listed['id']}", **ROOT)
    async with guarded(**settings) as milepost:
        assert [await status_with(milepost, key) for key in ("old", "")] == [401, 401]
        milepost.proxy.update(users=(User("ann", "new"),))
        assert await status_with(milepost, "new") == 200


async def test_a_key_is_refused_where_it_would_mean_something_else_than_was_asked(monkeypatch):
    async with guarded(tenants=(Tenant("acme", "a"), Tenant("zeta", "z"))) as milepost:
        for user, more in (("", {}), ("a/b", {}), ("ann\n", {}), ("ann", {"tennant": "acme"})):
            await make_key(milepost, user, 400, **more)
        await make_key(milepost, "ann", 404, tenant="nobody")
        headers = {"x-api-key": (await make_key(milepost, "ann", tenant="acme"))["key"]}
        assert (await milepost.get("/v1/models", headers=headers)).status == 200
        milepost.proxy.update(tenants=(Tenant("zeta", "z"),))
        assert (await milepost.get("/v1/models", headers=headers)).status == 401

        monkeypatch.setattr("milepost.admin.keys.MAX_KEYS", 1)
        assert (await make_key(milepost, "bob", 409))["error"]["code"] == "too_many_keys"
        milepost.proxy.update(tenants=(), require_key=False)
        assert (await make_key(milepost, "bob", 409))["error"]["code"] == "keys_not_required"


async def test_a_key_and_its_revocation_are_on_disk_before_they_are_answered(tmp_path, monkeypatch):
    monkeypatch.setattr("milepost.private_files.INTERVAL", 3600)
    async with guarded(state_dir=tmp_path) as milepost:
        made = await make_key(milepost, "ann")
        assert len(made_keys(read_overrides(tmp_path / "keys-0.json"))) == 1
        await admin(milepost, "DELETE", f"keys/{made['id']}", **ROOT)
        assert made_keys(read_overrides(tmp_path / "keys-0.json")) == []


async def test_a_revocation_that_met_a_full_disk_is_written_once_there_is_room(tmp_path, monkeypatch):
    failures = []

    def full_at_first(path, data):
        if path.name == "keys-0.json" and not failures:
            failures.append(path)
            raise OSError(errno.ENOSPC, "No space left on device")
        replace_private(path, data)

    async with guarded(state_dir=tmp_path) as milepost:
        made = await make_key(milepost, "ann")
    monkeypatch.setattr("milepost.state.overrides_file.replace_private", full_at_first)
    async with guarded(state_dir=tmp_path) as milepost:
        await admin(milepost, "DELETE", f"keys/{made['id']}", **ROOT)
        assert failures
    async with guarded(state_dir=tmp_path) as milepost:
        assert await status_with(milepost, made["key"]) == 401


async def test_without_its_redis_a_replica_asks_for_patience_with_a_key_that_another_may_have_made():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        async with guarded(redis=read_redis_url(f"redis://127.0.0.1:{closed.getsockname()[1]}")) as milepost:
            kept, revoked = await make_key(milepost, "ann"), await make_key(milepost, "bob")
            assert not (await admin(milepost, "DELETE", f"keys/{revoked['id']}", **ROOT))["shared"]
            keys = (kept["key"], revoked["key"], "mp-of-another-replica", "wrong")
            assert [await status_with(milepost, key) for key in keys] == [200, 401, 503, 401]


async def test_the_stored_keys_open_in_later_releases(tmp_path):
    shutil.copy(FIXTURES / "keys-2.json", tmp_path / "keys-0.json")
    async with guarded(state_dir=tmp_path, tenants=(Tenant("acme", "a"),), users=(User("bob", "leaked"),)) as milepost:
        answers = [await milepost.get("/v1/models", headers={"x-api-key": key}) for key in ("mp-sample", "leaked")]
    assert [answer.status for answer in answers] == [200, 401]


@pytest.mark.real
async def test_replicas_agree_on_keys_and_usage_through_restarts_and_the_loss_of_redis(launch, tmp_path):
    redis = await launch(RedisServer(folder=tmp_path))

    def replica(name):
        return guarded(redis=read_redis_url(redis.url), redis_timeout=30, state_dir=tmp_path / name)

    async with replica("one") as one:
        async with replica("other") as other:
            ann, bob = await make_key(one, "ann"), await make_key(other, "bob")
            statuses = [await status_with(milepost, made["key"]) for milepost in (other, one) for made in (ann, bob)]
            assert statuses == [200] * 4
            await admin(one, "DELETE", f"keys/{ann['id']}", **ROOT)

            async def is_refused():
                return (await other.get("/v1/models", headers={"x-api-key": ann["key"]})).status == 401

            await until(is_refused)
        await admin(one, "DELETE", f"keys/{bob['id']}", **ROOT)
        async with replica("other") as other:  # its own file still has that key
            assert await status_with(other, bob["key"]) == 401
            cy = await make_key(other, "cy")
            assert await status_with(other, cy["key"]) == 200
        assert await requests_by_user(one) == {"ann": 2, "bob": 2, "cy": 1}

    await redis.call("FLUSHALL")
    async with replica("new") as new:
        async with replica("one"):
            pass
        assert await requests_by_user(new) == {"ann": 2, "bob": 2, "cy": 1}
        assert [await status_with(new, made["key"]) for made in (bob, cy)] == [401, 200]
