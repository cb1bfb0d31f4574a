"""A damaged file never changes an answer, and kills an engine at most once."""

import signal

import pytest

from milepost.core.plan import Progress
from milepost.core.request import Usage
from milepost.state.changes import PlanEnded
from milepost.store.upkeep import syncing
from rig.dialogues import dialogue, extended
from rig.one_server import ONE_SLOT
from rig.router import Conversation, LlamaRouter
from tests.state.scenes import files, lease, serve, turn
from tests.store.test_store import fleet
from tests.store.weights import hide_process, last_request, measured, on_record, slots_in, store_before, store_of
from tests.support.client import client_of, until

CHAT, OTHER = dialogue(200, 1000, 2), dialogue(60, 200, 1, seed=3)


async def saved_file(client):
    await measured(client.proxy, quiet=False)
    for chat in (CHAT, OTHER):
        await client.send(chat)
    return max(store_of(client.proxy).catalogue.files.values(), key=lambda file: file.size)


async def test_an_engine_on_this_machine_has_its_files_checked_without_being_told_where_they_are(llama, tmp_path):
    engine = await llama("attention", *ONE_SLOT, "--slot-save-path", slots_in(tmp_path))
    async with store_before(engine, folder=tmp_path, mounted=False) as client:
        file = await saved_file(client)
        with (client.slots / file.name).open("r+b") as opened:
            opened.seek(file.size // 4)
            opened.write(bytes(10_000))
        assert (await client.send(extended(CHAT, 50))).reused < 10


@pytest.mark.parametrize("milepost_runs_on", [True, False])
@pytest.mark.parametrize("synced", [True, False])
async def test_another_host_s_file_outlasts_its_engine_only_if_the_host_had_time_to_sync_it(
    llama, tmp_path, monkeypatch, synced, milepost_runs_on
):
    hide_process(monkeypatch, vocabulary=128)
    monkeypatch.setattr(syncing, "SYNC_SECONDS", 0 if synced else 1e6)
    engine = await llama("attention", *ONE_SLOT, "--slot-save-path", slots_in(tmp_path))

    async def is_restored_after_the_crash(client):
        backend = client.proxy.context.fleet.backends["gpu0"]
        await until(lambda: backend.engine.info.instance not in ("", file.writer))
        await on_record(client.proxy, "answers")
        await client.send(extended(CHAT, 50))
        return "restore" in (await last_request(client)).steps

    async with store_before(engine, folder=tmp_path, mounted=False) as client:
        await on_record(client.proxy, "answers")
        file = await saved_file(client)
        await until(lambda: store_of(client.proxy).catalogue.files[file.name].synced == synced)
        if milepost_runs_on:
            await engine.stop(signal.SIGKILL)
            await engine.start()
            assert await is_restored_after_the_crash(client) == synced
            return
    await engine.stop(signal.SIGKILL)
    await engine.start()
    async with store_before(engine, folder=tmp_path, mounted=False) as client:
        assert await is_restored_after_the_crash(client) == synced


@pytest.mark.real
async def test_a_swap_on_another_host_s_router_is_no_crash_but_the_router_s_end_is(launch, tmp_path, monkeypatch):
    hide_process(monkeypatch, vocabulary=128)
    models = {"a": "hybrid", "b": "attention"}
    router = await launch(LlamaRouter(models, "--models-max", 1, "-c", 4096, *ONE_SLOT, folder=tmp_path))
    async with store_before(router, folder=tmp_path, mounted=False) as client:
        for model in "ab":
            await Conversation.begin(model, 300).turn(client.proxy.url, 100)
        await measured(client.proxy, "gpu0/b", quiet=False)
        store = store_of(client.proxy)
        assert store.backends["gpu0/a"].capabilities.group in {file.group for file in store.catalogue.files.values()}
        await router.stop()
        await until(lambda: not store.catalogue.files)


async def test_a_file_whose_restore_kills_the_engine_does_so_once_and_its_request_is_served(
    llama, tmp_path, monkeypatch
):
    hide_process(monkeypatch, vocabulary=128)
    monkeypatch.setattr(syncing, "SYNC_SECONDS", 0)
    engine = await llama("attention", *ONE_SLOT, "--slot-save-path", slots_in(tmp_path))
    async with store_before(engine, folder=tmp_path, mounted=False, backend_wait=60) as client:
        await on_record(client.proxy, "answers")
        file, catalogue = await saved_file(client), store_of(client.proxy).catalogue
        await until(lambda: catalogue.files[file.name].synced)
        with (client.slots / file.name).open("r+b") as opened:
            opened.truncate(file.size - 100)
        async with client_of(client.proxy.url) as http:
            sending = http.start({"messages": extended(CHAT, 50), "max_tokens": 1})
            await until(lambda: not engine.alive)
            await engine.start()
            assert (await sending).status == 200
        assert engine.alive
        assert all(other.tokens != file.tokens for other in catalogue.files.values())


@pytest.mark.parametrize(
    ("endings", "kept"),
    [([Usage()], False), ([Usage(output=1)], True), ([Usage(output=1)] * 2, False), ([Usage(reached=1600)] * 2, True)],
    ids=["broke in its prefill", "broke in its output", "broke twice", "cancelled twice"],
)
async def test_a_file_is_dropped_if_the_request_after_its_restore_breaks_off(endings, kept):
    state = fleet()
    for name in "ab":
        await serve(state, turn(name), "slots")
    (name,) = files(state)
    for usage in endings:
        state.ledger.backends["slots"].mirror.clear()
        granted = await lease(state, turn("a", 2), "slots")
        state.record(PlanEnded(granted.ticket, Progress(restored=True, complete=True)))
        state.release(granted, usage)
    assert (name in files(state)) == kept
