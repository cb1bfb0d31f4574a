"""The RAM tier under `milepost serve`, in a folder that the user gives."""

import os

import pytest

from milepost.cli.serve import parse
from milepost.cli.sidecar import Sidecar
from milepost.config.errors import ConfigError
from milepost.store.io import ram_dir
from milepost.store.io.saved_folder import SavedFolder
from rig.dialogues import dialogue, extended
from rig.one_server import ONE_SLOT
from tests.state.scenes import eventually
from tests.store.weights import measured, slots_in, store_before, store_of
from tests.support.client import until
from tests.support.resuming import resumed_limit

CHAT = dialogue(300, 1200, 2)


async def test_a_conversation_is_saved_in_ram_and_resumes_from_the_disk_after_a_restart(ram, llama, tmp_path):
    engine = await llama("hybrid", *ONE_SLOT, "--slot-save-path", ram)
    async with store_before(engine, folder=tmp_path, ram_dir=ram) as client:
        await measured(client.proxy)
        await client.send(CHAT)
        await client.send(dialogue(60, 200, 1, seed=3))
        await until(lambda: any(not path.is_symlink() for path in ram.glob("staged-*")))
    assert not [*ram.iterdir()]
    assert any("marker" not in name for name in SavedFolder(slots_in(tmp_path)).files())  # for `milepost cache`

    async with store_before(engine, folder=tmp_path, ram_dir=ram) as client:
        await measured(client.proxy)
        assert (await client.send(extended(CHAT, 100))).read < resumed_limit(100)


@pytest.mark.parametrize(("before", "after"), [("whole", "ram"), ("pieces", "ram"), ("ram", "pieces")])
async def test_conversations_carry_over_when_the_folder_is_added_or_dropped(ram, llama, tmp_path, before, after):
    ways = {"whole": {"mounted": False}, "pieces": {}, "ram": {"ram_dir": ram}}
    for way, messages in ((before, CHAT), (after, extended(CHAT, 100))):
        engine = await llama("hybrid", *ONE_SLOT, "--slot-save-path", ways[way].get("ram_dir", slots_in(tmp_path)))
        async with store_before(engine, folder=tmp_path, **ways[way]) as client:
            await measured(client.proxy)
            served = await client.send(messages)
    assert served.read < resumed_limit(100)


async def test_a_backend_that_has_nothing_to_save_does_not_keep_another_from_saving_in_a_pause(ram, llama, tmp_path):
    engines = [await llama(kind, *ONE_SLOT, "-a", kind, "--slot-save-path", ram) for kind in ("hybrid", "attention")]
    async with store_before(*engines, folder=tmp_path, ram_dir=ram) as client:
        await measured(client.proxy, "gpu0")
        await measured(client.proxy, "gpu1")
        await client.send(CHAT, model="hybrid")
        await eventually(lambda: store_of(client.proxy).catalogue.files, seconds=60)


def test_what_a_crash_left_in_ram_is_deleted_and_the_users_own_files_are_not(ram, tmp_path):
    for name in ("scratch", "staged-0123456789abcdef.bin", "milepost-1f-a.bin", "staged-mine.bin", "notes.txt"):
        (ram / name).touch()
    (ram / "milepost-1f-marker.bin").symlink_to(tmp_path / "gone")
    with ram_dir.take_over(ram, tmp_path):
        assert {path.name for path in ram.iterdir()} == {"staged-mine.bin", "notes.txt"}


def test_neither_folder_serves_two_mileposts_at_once(ram, tmp_path):
    with ram_dir.take_over(ram / "one", tmp_path / "one"):
        (ram / "one" / "scratch").touch()
        with pytest.raises(ConfigError, match="--ram-dir: another Milepost"):
            ram_dir.take_over(ram / "one", tmp_path / "two")
        with pytest.raises(ConfigError, match="--checkpoint-dir: another Milepost"):
            ram_dir.take_over(ram / "two", tmp_path / "one")
        assert (ram / "one" / "scratch").exists()
    ram_dir.take_over(ram / "two", tmp_path / "one").close()


def test_a_folder_that_is_on_disk_or_missing_or_another_users_is_refused(ram, tmp_path, monkeypatch):
    with pytest.raises(ConfigError, match=r"--checkpoint-dir: cannot use .*No such file"):
        ram_dir.take_over(ram, tmp_path / "missing" / "tiers")
    monkeypatch.setattr(os, "geteuid", lambda: ram.stat().st_uid + 1)
    with pytest.raises(ConfigError, match="must belong to the user"):
        ram_dir.take_over(ram, tmp_path)
    monkeypatch.setattr(ram_dir, "is_in_ram", lambda _: False)
    with pytest.raises(ConfigError, match="not on a RAM file system"):
        ram_dir.take_over(ram, tmp_path)


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ([], "needs a --checkpoint-dir"),
        (["--checkpoint-dir", "./ram/"], "another folder"),
        (["--checkpoint-dir", "disk", "--redis", "redis://127.0.0.1"], "leave out --redis"),
    ],
)
def test_settings_that_leave_no_ram_tier_are_refused(flags, complaint):
    with pytest.raises(ConfigError, match=complaint):
        parse(["--backend", "127.0.0.1:8080", "--steer", "store", "--ram-dir", "ram", *flags])


def test_run_refuses_it_since_it_makes_its_own(tmp_path):
    with pytest.raises(ConfigError, match="makes its own"):
        Sidecar(["llama-server", "--port", "8080"], {"ram-dir": "ram"}, {"XDG_CACHE_HOME": str(tmp_path)})
