"""The first request after a restart finds its saved conversation, although the engine's tokenizer is slow to load."""

import asyncio

from milepost.app import serving
from milepost.config import BackendSettings, Settings
from milepost.prompts import loading
from rig.dialogues import dialogue, extended
from rig.one_server import ONE_SLOT, Rig
from tests.store.weights import last_request, measured, slots_in

CHAT = dialogue(200, 1000, 2)


async def test_a_request_that_comes_before_the_engine_s_tokenizer_has_loaded_is_restored(llama, tmp_path, monkeypatch):
    engine = await llama("hybrid", *ONE_SLOT, "--slot-save-path", slots_in(tmp_path))
    settings = Settings((BackendSettings(engine.url, "gpu0"),), port=0, steer="store", state_dir=tmp_path / "state")
    async with serving(settings) as proxy:
        await proxy.ready()
        await measured(proxy)
        await Rig(engine, proxy, tmp_path).send(CHAT)
    await engine.restart()

    asked, load, wait = asyncio.Event(), loading.Loader._load_engine, loading.Loader.wait

    async def load_once_asked(loader):
        await asked.wait()
        return await load(loader)

    async def ask(loader):
        asked.set()
        await wait(loader)

    monkeypatch.setattr(loading.Loader, "_load_engine", load_once_asked)
    monkeypatch.setattr(loading.Loader, "wait", ask)
    monkeypatch.setattr(loading, "_WAIT_SECONDS", 0)  # as on a machine so busy that this is over at once
    monkeypatch.setattr(loading, "_ENGINE_WAIT_SECONDS", 600)
    async with serving(settings) as proxy:
        client = Rig(engine, proxy, tmp_path)
        await client.send(extended(CHAT, 50))
        assert asked.is_set()
        assert (await last_request(client)).cached > 900
