"""Each `milepost run` finds its own files and nobody else's, and loses none without need."""

import os
import shlex
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from milepost.cli.folder_owner import FILE_NAME
from milepost.cli.model_folder import ModelFolder
from milepost.cli.sidecar import Sidecar
from milepost.config import GIB, MIB
from milepost.core.entry import Entry
from milepost.core.slot_files import SlotFile
from milepost.engines.launch import Keying
from milepost.state.wire import StateFolder
from milepost.store.changes import CatalogueContents
from milepost.store.upkeep import catalogue_format
from rig.make_models import model_path
from rig.run_server import RunServer, llama_command
from tests.cli.test_run import turn, usage
from tests.support.client import client_of
from tests.support.prompts import prompt, text
from tests.support.supervised import script

OWNERS = [
    {},
    {"api-key": "one"},
    {"api-key": "two"},
    {"tenant": ["ann=one"]},
    {"tenant": ["bob=one"]},
    {"tenant": ["ann=one"], "api-key": "two"},
]


def start(flags=None, engine_flags=""):
    homes = {"XDG_CACHE_HOME": str(Path.cwd()), "XDG_CONFIG_HOME": str(Path.cwd())}
    return Sidecar(shlex.split(f"llama-server -m a.gguf {engine_flags}"), flags or {}, homes)


def folder_of(*arguments):
    """Start and stop, and return the folder that was used."""
    sidecar = start(*arguments)
    sidecar.close()
    return sidecar.folder.path


def as_release_0_2_left(*folders):
    for folder in folders:
        (folder / FILE_NAME).unlink()


def test_runs_with_different_keys_each_have_a_folder_whatever_the_order_of_their_starts():
    folders = [folder_of(flags) for flags in OWNERS]
    assert len(set(folders)) == len(OWNERS)
    assert [folder_of(flags) for flags in reversed(OWNERS)] == folders[::-1]
    assert [folder.name.removeprefix(folders[0].name) for folder in folders] == ["", "-2", "-3", "-4", "-5", "-6"]


def test_neither_the_source_of_a_key_nor_the_order_of_tenants_nor_the_port_matters():
    assert folder_of({"api-key": "one"}) == folder_of({}, "--api-key one --port 1 -c 4096")
    assert folder_of({"tenant": ["a=one", "b=two"]}) == folder_of({"tenant": ["b=two", "a=one"]})


@pytest.mark.parametrize("commands", [("--port 1", "--port 2"), ("-c 1024", "-c 2048")])
def test_two_runs_with_one_key_find_their_own_folders_in_either_order(commands):
    together = [start({}, command) for command in commands]
    for sidecar in together:
        sidecar.close()
    for command, sidecar in zip(commands[::-1], together[::-1], strict=True):
        assert folder_of({}, command) == sidecar.folder.path


def test_a_folder_follows_a_key_that_a_reload_has_changed():
    sidecar = start({"api-key": "old"})
    sidecar.settings.api_key = "new"
    sidecar.folder.claim(sidecar.owner(sidecar.settings))
    sidecar.close()
    assert folder_of({"api-key": "old"}) != sidecar.folder.path == folder_of({"api-key": "new"})


def test_the_only_folder_of_an_older_release_goes_to_the_first_run_that_serves_and_never_to_tenants():
    old = folder_of()
    as_release_0_2_left(old)
    assert folder_of({"tenant": ["ann=one"]}) != old
    assert folder_of({"api-key": "never-served"}) == old
    sidecar = start({"api-key": "one"})
    sidecar.folder.claim(sidecar.owner(sidecar.settings))
    sidecar.close()
    assert folder_of({"api-key": "two"}) != old == folder_of({"api-key": "one"})


def test_folders_that_an_older_release_may_have_swapped_go_to_nobody_and_nor_does_one_with_a_damaged_record():
    *old, damaged = [folder_of(flags) for flags in OWNERS[:3]]
    as_release_0_2_left(*old)
    (damaged / FILE_NAME).write_text("")
    assert not {folder_of(flags) for flags in OWNERS[:3]} & {*old, damaged}


@pytest.mark.real
async def test_a_conversation_is_restored_under_its_own_key_and_under_no_other(launch, tmp_path):
    cached = []
    for key in ("one", "two", "one"):
        command = llama_command("-m", model_path("attention"), "-c", 8192, "--api-key", key)
        run = await launch(RunServer(command, folder=tmp_path))
        async with client_of(run.url) as client:
            cached.append((await usage(client, turn(), headers={"x-api-key": key}))[1])
        await run.press_ctrl_c()
    assert cached[:2] == [0, 0]
    assert cached[2] > 1000


def idle_folder(root, *names):
    """Make another model's folder with a file of 100 bytes for each name, the oldest first."""
    folder = ModelFolder(root, "idle")
    folder.close()
    for age, name in enumerate(names):
        (folder.path / f"milepost-0-{name}.bin").write_bytes(bytes(100))
        os.utime(folder.path / f"milepost-0-{name}.bin", (age, age))
    return folder.path


@pytest.mark.real
async def test_a_command_that_never_serves_deletes_nothing(tmp_path):
    idle = idle_folder(tmp_path / "cache/milepost/models", "a", "b", "c")
    with pytest.raises(RuntimeError, match="exited"):
        await RunServer(llama_command("--version"), "--prompt-cache-budget", 300, folder=tmp_path).start()
    assert len(list(idle.glob("*.bin"))) == 3


@pytest.mark.real
async def test_nothing_is_deleted_while_the_model_has_not_loaded(launch, tmp_path):
    idle = idle_folder(tmp_path / "cache/milepost/models", "a", "b", "c")
    flags = "--engine", "llama.cpp", "--prompt-cache-budget", 300
    run = await launch(RunServer(script("exec sleep 600"), *flags, folder=tmp_path, ready_path="/healthz"))
    await run.press_ctrl_c()
    assert len(list(idle.glob("*.bin"))) == 3


def test_an_idle_models_pinned_file_goes_last(tmp_path):
    idle = idle_folder(tmp_path, "pinned", "old", "new")
    pinned = SlotFile("milepost-0-pinned.bin", "0", Entry(prompt(text("a", 64)), 0.0), 100, 1, pinned_until=1e18)
    catalogue = StateFolder(CatalogueContents((), (pinned,), ()), {}, {})
    (idle / "catalogue.msgpack").write_bytes(catalogue_format.dump(catalogue))
    ModelFolder(tmp_path, "running").share_of(200)
    assert [path.name for path in idle.glob("*.bin")] == [pinned.name]


@pytest.mark.parametrize(("flags", "budgets"), [({}, [MIB, 2 * GIB, 2 * GIB]), ({"prompt-cache-budget": 9}, [9] * 3)])
def test_the_default_budget_recovers_when_a_full_disk_is_freed(flags, budgets, monkeypatch):
    disk = SimpleNamespace(free=0)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: disk)
    sidecar = start(flags)
    found = [sidecar.settings.prompt_cache_budget]
    for disk.free in (8 * GIB, 0):
        found.append(sidecar.own_budget(trim=True))
    assert found == budgets


def test_a_deleted_folder_is_made_again_and_is_still_nobody_elses():
    sidecar = start()
    shutil.rmtree("milepost")
    sidecar.prepare_again(sidecar.settings, Keying.CAUTIOUS)
    assert sidecar.folder.path.is_dir()
    assert folder_of() != sidecar.folder.path


def test_a_draft_that_a_crash_has_left_goes_at_the_next_start():
    (draft := folder_of() / "orders-0.json.k3x_9abc.draft").touch()
    assert folder_of() == draft.parent
    assert not draft.exists()


def test_folders_that_cannot_be_used_are_passed_over(monkeypatch):
    broken = folder_of()
    (broken / "lock").unlink()
    (broken / "lock").mkdir()  # nobody can open this, as nobody but its owner can open another user's
    foreign = folder_of()
    assert foreign != broken
    monkeypatch.setattr(os, "geteuid", lambda: foreign.stat().st_uid + 1)
    assert folder_of() not in (broken, foreign)
