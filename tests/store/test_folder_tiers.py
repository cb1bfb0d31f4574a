"""Rows and states are written once wherever Milepost can use the engine's folder, on real engines."""

import os
from contextlib import AsyncExitStack

import aiohttp
import pytest

from milepost.config.redis_url import read_redis_url
from milepost.store.backend import StoreBackend
from milepost.store.budget import IN_PIECES
from milepost.store.io import folder_tiers
from rig.dialogues import dialogue, extended
from rig.folders import folder_size
from rig.one_server import ONE_SLOT
from rig.redis_servers import RedisServer
from rig.same_answers import LEAST_NOISE, MARGIN, difference, first_token
from tests.store.weights import last_request, measured, slots_in, store_before, store_of
from tests.support.client import until
from tests.support.resuming import resumed_limit

CHAT, OTHER = dialogue(300, 1200, 2), dialogue(60, 200, 1, seed=3)


@pytest.fixture(autouse=True)
def every_save_is_worth_it(monkeypatch):
    for price in ("save_seconds", "restore_seconds"):
        monkeypatch.setattr(StoreBackend, price, lambda *_: 0.0)


def in_pieces(client):
    return {file.hash == IN_PIECES for file in store_of(client.proxy).catalogue.files.values()}


async def displace(client, chat=CHAT):
    await client.settled()  # a probe leaves alone a slot whose contents it does not know
    await measured(client.proxy)
    for messages in (chat, OTHER):
        await client.send(messages)


@pytest.mark.parametrize("kind", ["hybrid", "window", "attention"])
async def test_files_that_are_built_and_cut_after_a_restart_give_a_cold_engine_s_answers(llama, tmp_path, kind):
    engine = await llama(kind, *ONE_SLOT, "--slot-save-path", slots_in(tmp_path))
    cold, chat = await llama(kind, *ONE_SLOT), CHAT
    async with store_before(engine, folder=tmp_path) as client:
        for turn in range(2):
            await displace(client, chat := extended(chat, 700, seed=turn))
        assert in_pieces(client) == {True}
    assert [path.name for path in slots_in(tmp_path).glob("*.bin") if "marker" not in path.name] == []

    async with store_before(engine, folder=tmp_path) as client, aiohttp.ClientSession() as http:
        await measured(client.proxy)
        for messages in (extended(chat[:-2], 50, seed=7), extended(chat, 50)):
            await client.send(OTHER)
            before = await engine.tokens_read()
            answer = await first_token(http, client.proxy.url, messages, max_tokens=2)
            assert await engine.tokens_read() - before < resumed_limit(50)
            wanted = await first_token(http, cold.url, messages, max_tokens=2)
            assert difference(answer, wanted) <= MARGIN * LEAST_NOISE


async def test_replicas_restore_each_other_s_saves_and_leave_no_piece_behind(llama, launch, tmp_path):
    engine = await llama("hybrid", *ONE_SLOT, "--slot-save-path", slots_in(tmp_path))
    redis = read_redis_url((await launch(RedisServer(folder=tmp_path))).url)
    async with AsyncExitStack() as stack:
        clients = [
            await stack.enter_async_context(store_before(engine, folder=tmp_path, redis=redis, redis_timeout=10))
            for _ in "ab"
        ]
        for client in clients:
            await measured(client.proxy)
        await until(lambda: store_of(client.proxy).quiet_until < client.proxy.context.clock())
        chat = CHAT
        await clients[0].send(chat)
        for turn in range(4):
            saver, restorer = clients[turn % 2], clients[1 - turn % 2]
            await saver.send(OTHER)
            chat = extended(chat, 300, seed=turn)
            assert (await restorer.send(chat)).read < resumed_limit(300)
            assert "restore" in (await last_request(restorer)).steps
        assert in_pieces(clients[0]) == {True}
        for client in clients:
            client.proxy.update(prompt_cache=0)
        await clients[0].proxy.context.maintenance.relieve("critical")
        await until(lambda: not folder_size(slots_in(tmp_path) / "milepost-tiers"))


@pytest.mark.parametrize("obstacle", ["another user", "an old build", "a budget for one copy", "no folder of its own"])
async def test_what_cannot_be_split_stays_a_whole_file_and_is_restored(llama, tmp_path, monkeypatch, obstacle):
    slots = slots_in(tmp_path)
    engine = await llama("attention", *ONE_SLOT, "--slot-save-path", slots, old=obstacle == "an old build")
    if obstacle == "another user":
        monkeypatch.setattr(folder_tiers, "can_use_private_files", lambda _: False)
    if obstacle == "no folder of its own":
        (slots / "milepost-tiers").touch()
    async with store_before(engine, folder=tmp_path) as client:
        await measured(client.proxy)
        if obstacle == "a budget for one copy":
            (group,) = store_of(client.proxy).catalogue.groups.values()
            tokens = (await client.send(CHAT)).prompt
            client.proxy.update(prompt_cache_budget=group.sizes.at_most(int(1.9 * tokens), 0))
        for messages in (CHAT, OTHER):
            await client.send(messages)
        largest = max(store_of(client.proxy).catalogue.files.values(), key=lambda file: file.size)
        assert os.lstat(slots / largest.name).st_size == largest.size
        assert (await client.send(extended(CHAT, 50))).read < resumed_limit(50)


async def test_a_whole_file_is_restored_and_its_conversation_goes_on_in_pieces(llama, tmp_path):
    engine = await llama("hybrid", *ONE_SLOT, "--slot-save-path", slots_in(tmp_path))
    async with store_before(engine, folder=tmp_path, mounted=False) as client:
        await displace(client)
    async with store_before(engine, folder=tmp_path) as client:
        await measured(client.proxy)
        (whole,) = (name for name, file in store_of(client.proxy).catalogue.files.items() if file.tokens > 1000)
        assert (await client.send(extended(CHAT, 700))).read < resumed_limit(700)
        await client.send(OTHER)
        assert True in in_pieces(client)
        assert not (client.slots / whole).exists()


async def test_files_that_a_catalogue_has_lost_are_deleted_and_another_milepost_s_are_not(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(folder_tiers, "UNLISTED_SECONDS", 0)
    engine = await llama("hybrid", *ONE_SLOT, "--slot-save-path", slots_in(tmp_path))
    manifests = slots_in(tmp_path) / "milepost-tiers" / "manifests"
    async with store_before(engine, folder=tmp_path, state_dir=tmp_path / "another") as client:
        await displace(client)
    others = {*manifests.iterdir()}
    async with store_before(engine, folder=tmp_path, state_dir=None) as client:
        await displace(client, dialogue(300, 1200, 2, seed=5))
    lost = {*manifests.iterdir()} - others
    async with store_before(engine, folder=tmp_path, state_dir=None) as client:
        await displace(client, dialogue(300, 1200, 2, seed=6))
        await until(lambda: lost.isdisjoint(manifests.iterdir()))
    assert lost
    assert others <= {*manifests.iterdir()}
