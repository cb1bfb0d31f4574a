"""Backends on one folder get each other's conversations, in whatever order saves and probes happen to come."""

import asyncio

import pytest

from milepost.engines.llamacpp.driver import LlamaDriver
from milepost.engines.slots.weights import has_kind
from milepost.store.upkeep.turns import Turns
from rig.dialogues import dialogue, extended
from rig.one_server import ONE_SLOT
from tests.store.weights import group_of, hide_process, last_request, measured, slots_in, store_before
from tests.support.admin import admin
from tests.support.client import until

CHAT, OTHER = dialogue(200, 1000, 2), dialogue(60, 200, 1, seed=3)


@pytest.fixture
def may_probe(monkeypatch):
    """The names of the backends that are probed without a request waiting for it. At first there is none."""
    names = set()
    monkeypatch.setattr(Turns, "_is_quiet", lambda turns: turns.backend.name in names and not turns.is_wanted())
    return names


@pytest.fixture
def two_engines(llama, tmp_path):
    def start(kind):
        return asyncio.gather(*(llama(kind, *ONE_SLOT, "--slot-save-path", slots_in(tmp_path)) for _ in range(2)))

    return start


async def send_to(client, name, chat):
    """Serve a chat on one backend, and return how much of it was cached."""
    ledger = client.proxy.context.state.ledger
    decide = ledger.decide
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ledger, "decide", lambda request, _, **options: decide(request, [name], **options))
        await client.send(chat)
    return (await last_request(client)).cached


async def identified(client):
    await until(lambda: group_of(client.proxy, "gpu0") and group_of(client.proxy, "gpu1"))


def is_one_group(client):
    return group_of(client.proxy, "gpu0").id == group_of(client.proxy, "gpu1").id


@pytest.mark.parametrize("kind", ["hybrid", "attention"])
async def test_a_file_that_is_being_written_while_two_groups_become_one_is_restored(
    two_engines, may_probe, tmp_path, monkeypatch, kind
):
    save = LlamaDriver.save

    async def save_during_the_merge(driver, slot, name):
        if "marker" not in name:
            may_probe.add("gpu1")
            await until(lambda: is_one_group(client))
            may_probe.clear()
        return await save(driver, slot, name)

    async with store_before(*await two_engines(kind), folder=tmp_path) as client:
        await identified(client)
        monkeypatch.setattr(LlamaDriver, "save", save_during_the_merge)
        for chat in (CHAT, OTHER):
            await send_to(client, "gpu0", chat)
        assert await send_to(client, "gpu1", extended(CHAT, 50)) > 900
        if kind == "attention":  # and it is known to resume anywhere
            await send_to(client, "gpu1", OTHER)
            assert await send_to(client, "gpu0", extended(CHAT[:2], 50, seed=7)) > 400


async def test_a_backend_that_is_drained_and_stopped_before_any_probe_leaves_its_conversations_to_the_other(
    two_engines, may_probe, tmp_path, monkeypatch
):
    monkeypatch.setattr("milepost.admin.backends.SAVE_SECONDS", 0)
    leaving, staying = await two_engines("hybrid")
    async with store_before(staying, leaving, folder=tmp_path) as client:
        await identified(client)
        await send_to(client, "gpu1", CHAT)
        await admin(client.proxy, "POST", "backends/gpu1/drain")
        store = client.proxy.context.state.ledger.store
        await until(lambda: store.catalogue.files and len(store.backends["gpu0"].capabilities.prospects) == 2)
        await leaving.stop()
        assert not may_probe
        assert await send_to(client, "gpu0", extended(CHAT, 50)) > 900


@pytest.mark.parametrize("known_by", ["files", "answers"])
async def test_a_drain_ends_the_probes_without_which_the_other_backend_could_never_restore_its_files(
    llama, tmp_path, monkeypatch, known_by
):
    monkeypatch.setattr(Turns, "_is_quiet", lambda turns: is_probed(turns.backend) and not turns.is_wanted())
    if known_by == "answers":
        hide_process(monkeypatch, vocabulary=256)
    (other_path := tmp_path / "link").symlink_to(slots_in(tmp_path))  # so only a trial shows that the folder is one
    staying = await llama("hybrid", *ONE_SLOT, "--slot-save-path", slots_in(tmp_path))
    leaving = await llama("hybrid", *ONE_SLOT, "--slot-save-path", other_path)
    async with store_before(staying, leaving, folder=tmp_path) as client:
        await identified(client)
        await until(lambda: has_kind(group_of(client.proxy, "gpu0").fingerprints, known_by))
        await measured(client.proxy, "gpu0")
        await send_to(client, "gpu1", CHAT)
        assert (await admin(client.proxy, "POST", "backends/gpu1/drain"))["state"] == "drained"
        await leaving.stop()
        assert await send_to(client, "gpu0", extended(CHAT, 50)) > 900


def is_probed(backend):
    """The leaving backend is as if too busy for a probe, until it is drained."""
    return backend.name == "gpu0" or backend.draining
