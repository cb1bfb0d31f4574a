"""What only state in Redis has to survive."""

import asyncio
import secrets
import signal

import pytest
import trustme

from milepost.state import wire
from milepost.state.changes import ResponseStored
from milepost.state.overrides import Override
from rig.redis_servers import RedisServer, sentinel_group
from rig.servers import free_port
from tests.state.scenes import candidate, eventually, files, finish, lease, load, new_ledger, serve, turn

pytestmark = pytest.mark.real

QUICK = {"claim_period": 1, "redis_timeout": 0.3}


def key(join, name):
    return f"{{{join.prefix}}}:{name}"


def warnings(log):
    return [record["event"] for record in log if record["log_level"] == "warning"]


def restores(state, request):
    plan = candidate(state, request, "slots").plan
    return plan is not None and plan.restore is not None


async def scripts_run(redis):
    stats = (await redis.call("INFO", "commandstats")).decode()
    return int(stats.partition("cmdstat_evalsha:calls=")[2].partition(",")[0])


async def test_an_uncontended_slot_costs_one_round_trip_and_a_batching_backend_none(redis, join):
    state = await join(redis.url)
    before = await scripts_run(redis)
    assert await state.acquire(turn("a"), candidate(state, turn("a"), "slots"))
    assert await scripts_run(redis) == before + 1
    with pytest.raises(StopIteration, match="Lease"):  # it ends without ever waiting
        state.acquire(turn("b"), candidate(state, turn("b"), "paged")).send(None)


async def test_a_claim_decided_before_another_replica_used_the_slot_is_refused(redis, join):
    one, other = await join(redis.url), await join(redis.url)
    await one.sync()
    answers = await asyncio.gather(
        *(s.acquire(turn(n), candidate(s, turn(n), "slots")) for s, n in ((one, "a"), (other, "b")))
    )
    assert sum(answer is not None for answer in answers) == 1
    assert load(one)["slots"] == load(other)["slots"] == 1


async def test_a_claim_outlives_its_period_while_its_replica_does(redis, join):
    one, other = await join(redis.url, **QUICK), await join(redis.url, **QUICK)
    granted = await lease(one, turn("a"), "slots")
    await asyncio.sleep(2.2)
    assert one.holds(granted)
    assert load(other)["slots"] == 1


async def test_a_replica_that_stalls_loses_its_claim_and_knows_it(redis, join):
    one, other = await join(redis.url, **QUICK), await join(redis.url, **QUICK)
    await serve(one, turn("b"), "slots")
    granted, thaw, step = await lease(one, turn("a"), "slots"), asyncio.Event(), one.follower._step

    async def stalled():
        await thaw.wait()
        await step()

    one.follower._step = stalled
    await eventually(lambda: load(other)["slots"] == 1)
    await eventually(lambda: load(other)["slots"] == 0)
    assert not one.holds(granted)
    thaw.set()
    await eventually(lambda: load(other)["slots"] == 1)  # its request is still running
    assert not one.holds(granted)
    finish(one, granted)
    await eventually(lambda: load(other)["slots"] == 0)
    assert files(other) == {}


async def test_a_client_that_leaves_while_redis_answers_leaves_no_claim(redis, join):
    state = await join(redis.url)
    await serve(state, turn("a"), "slots")
    asking = asyncio.create_task(state.acquire(turn("b"), candidate(state, turn("b"), "slots")))
    await asyncio.sleep(0)
    asking.cancel()
    await state.sync()
    await eventually(lambda: load(state)["slots"] == 0 and state.ledger.store.catalogue.tombstones)


async def test_with_no_redis_at_the_start_requests_go_on_and_are_shared_when_it_comes(launch, tmp_path, join, log):
    redis = RedisServer(folder=tmp_path)
    one, other = await join(redis.url, **QUICK), await join(redis.url, **QUICK)
    await serve(one, turn("a"), "paged")
    await serve(other, turn("b"), "paged")
    assert [(await serve(one, turn(name), "slots")).candidate.plan for name in "cd"] == [None, None]
    assert (one.status, candidate(one, turn("a", 2), "paged").reuse) == ("offline", 1504)
    await launch(redis)
    for state in (one, other):
        await eventually(lambda s=state: [candidate(s, turn(n, 2), "paged").reuse for n in "ab"] == [1504, 1504])
    assert warnings(log) == ["Redis cannot be used; routing from local knowledge"] * 2


async def test_the_first_replica_back_touches_no_file_while_the_others_return(launch, tmp_path, join):
    redis = RedisServer(folder=tmp_path)
    first = await join(redis.url, **QUICK)
    await launch(redis)
    await eventually(lambda: first.status == "shared")
    await serve(first, turn("a"), "slots")
    assert candidate(first, turn("b"), "slots").plan is None
    await eventually(lambda: candidate(first, turn("b"), "slots").plan)


async def test_a_frozen_redis_delays_one_claim_and_leaves_no_ghost(redis, join):
    one, other = await join(redis.url, redis_timeout=1), await join(redis.url, redis_timeout=1)
    for name in "ac":
        await serve(one, turn(name), "slots")
    redis.freeze()
    try:
        granted = await lease(one, turn("b"), "slots")
        assert (one.status, granted.candidate.plan) == ("offline", None)
        finish(one, granted)
    finally:
        redis.freeze(False)
    await eventually(lambda: one.status == other.status == "shared" and other.ledger.history.tally.total.requests == 3)
    await eventually(lambda: load(one) == load(other) == {"slots": 0, "paged": 0})
    await eventually(lambda: restores(other, turn("a", 2)))


@pytest.mark.parametrize("loss", ["flush", "restart", "log deleted", "wrong type", "snapshot damaged"])
async def test_after_a_loss_the_state_comes_back_and_restores_wait_one_period(redis, join, loss):
    one = await join(redis.url, **QUICK)
    for name in "ab":
        await serve(one, turn(name), "slots")
    running = await lease(one, turn("c"), "paged")
    one.record(Override("drain", "paged", 1.0, 1.0))
    await one.sync()
    if loss == "restart":
        await redis.stop(signal.SIGKILL)
        await redis.start()
    else:
        await redis.call(
            *{
                "flush": ["FLUSHALL"],
                "log deleted": ["DEL", key(join, "log")],
                "wrong type": ["SET", key(join, "replicas"), "x"],
                "snapshot damaged": ["SETRANGE", key(join, "snapshot"), 20, "garbage"],
            }[loss]
        )
    newcomer = await join(redis.url, **QUICK)
    await eventually(lambda: len(files(newcomer)) == 1 and load(newcomer)["paged"] == 1)
    await eventually(lambda: newcomer.ledger.store.quiet_until)
    assert not restores(newcomer, turn("a", 2))
    await eventually(lambda: restores(newcomer, turn("a", 2)))
    assert newcomer.ledger.overrides.value("drain", "paged")
    finish(one, running)
    await eventually(lambda: load(newcomer)["paged"] == 0)


async def test_files_from_a_state_folder_join_a_catalogue_that_lacks_them(redis, join):
    alone = await join(None)
    for name in "abc":
        await serve(alone, turn(name), "slots")
    empty, restarted = await join(redis.url), new_ledger()
    restarted.store.catalogue = alone.ledger.store.catalogue
    await join(redis.url, restarted)
    await eventually(lambda: len(files(empty)) == 2)


async def test_a_failover_loses_nothing(tmp_path, join):
    async with sentinel_group(tmp_path) as group:
        one, other = await join(group.url, redis_timeout=0.5), await join(group.url, redis_timeout=0.5)
        for name in "acd":
            await serve(one, turn(name), "slots")
        await group.fail_over()
        await serve(one, turn("b"), "paged")
        await eventually(lambda: candidate(other, turn("b", 2), "paged").reuse == 1504)
        assert len(files(other)) == 2


async def test_values_that_cannot_be_read_are_skipped_with_one_warning(redis, join, log):
    state = await join(redis.url)
    for junk in (b"", b"\x01junk", b"\xff" * 40):
        head = await redis.call("HINCRBY", key(join, "meta"), "head", 1)
        await redis.call("XADD", key(join, "log"), f"{head}-0", "letter", junk)
    await serve(state, turn("a"), "paged")
    assert (state.status, warnings(log)) == ("shared", ["skipping damaged values in Redis"])
    assert candidate(await join(redis.url), turn("a", 2), "paged").reuse == 1504


async def test_a_later_release_s_state_is_never_overwritten(redis, join, log):
    await redis.call("HSET", key(join, "meta"), "version", wire.VERSION + 1)
    state = await join(redis.url)
    await serve(state, turn("a"), "slots")
    assert state.status == "offline"
    assert await redis.call("KEYS", "*") == [key(join, "meta").encode()]
    assert await redis.call("HGETALL", key(join, "meta")) == [b"version", b"%d" % (wire.VERSION + 1)]
    assert "a later release" in log[0]["cause"]


async def test_the_log_is_trimmed_and_every_key_expires(redis, join, monkeypatch):
    monkeypatch.setattr("milepost.state.redis.follower.MIN_LOG_BYTES", 4096)
    one = await join(redis.url)
    await serve(one, turn("a"), "slots")
    running = await lease(one, turn("b"), "slots")
    for _ in range(600):
        one.record(ResponseStored("r" * 2000, "paged"))
        await one.sync()
    assert await redis.call("XLEN", key(join, "log")) < 300
    assert all([await redis.call("TTL", name) > 0 for name in await redis.call("KEYS", "*")])
    newcomer = await join(redis.url)
    assert (len(files(newcomer)), load(newcomer)["slots"]) == (0, 1)
    finish(one, running)
    await eventually(lambda: len(files(newcomer)) == 1)
    assert candidate(newcomer, turn("b", 2), "slots").reuse >= 1510


@pytest.mark.parametrize("sizes", [[2 * 1024**2], [600_000] * 5, [8] * 600], ids=["one huge", "several large", "many"])
async def test_a_change_behind_more_than_one_exchange_carries_is_shared_with_them(redis, join, sizes):
    one, other = await join(redis.url, redis_timeout=60), await join(redis.url, redis_timeout=60)
    for size in sizes:
        one.record(ResponseStored(secrets.token_hex(size), "paged"))
    one.record(Override("drain", "paged", 1.0, 1.0))
    await one.sync()
    assert not one._replica.outbox
    await other.sync()
    assert other.ledger.overrides.value("drain", "paged")


async def test_prefixes_keep_deployments_apart(redis, join):
    await serve(await join(redis.url), turn("a"), "paged")
    assert candidate(await join(redis.url, redis_prefix="theirs"), turn("a", 2), "paged").reuse == 0


async def test_a_password_and_tls_are_used_and_the_password_is_never_logged(launch, tmp_path, join, log):
    authority, port = trustme.CA(), free_port()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem := tmp_path / "server.pem")
    tls = ("--tls-port", port, "--tls-cert-file", pem, "--tls-key-file", pem, "--tls-auth-clients", "no")
    await launch(RedisServer(*tls, "--requirepass", "s3cr/t@", folder=tmp_path))
    trusted = f"127.0.0.1:{port}?ca-file={tmp_path}/ca.pem"
    assert (await join(f"rediss://:s3cr%2Ft%40@{trusted}")).status == "shared"
    assert (await join(f"rediss://:s3cr-wrong@{trusted}")).status == "offline"
    assert (await join(f"rediss://:s3cr%2Ft%40@127.0.0.1:{port}")).status == "offline"
    assert "s3cr" not in str(log)
