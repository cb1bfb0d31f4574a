"""The disk tier in the engine's own folder, alone and beside other processes."""

import asyncio
import os
import shutil

import pytest

from milepost.core.protocols import StepFailed
from milepost.store.io import idle, shared_folder
from rig.folders import folder_size
from tests.store.io.test_faults import before_each_step
from tests.support.toy_files import ROW, STATE, A, B, C, ToyFolder, files_in, ids, toy_file

FIRST = toy_file(ids(600), [100, 596])
SECOND = toy_file(ids(900), [896])
UNRELATED = toy_file(ids(600, branch_at=0), [100, 596])


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.fixture
async def one(tmp_path):
    async with ToyFolder(tmp_path, shared=True) as opened:
        yield opened


@pytest.fixture
async def other(tmp_path):
    async with ToyFolder(tmp_path, shared=True) as opened:
        yield opened


def links(folder):
    return [path for path in folder.ram.iterdir() if path.is_symlink()]


def piece_count(folder):
    return len(files_in(folder.disk / "pieces"))


async def test_a_quick_return_gets_the_engine_s_own_file_and_a_later_one_a_built_file(one):
    one.linger(25)
    await one.save(A, FIRST)
    await one.wait(24)
    assert one.written["rows"] == 600 * ROW
    async with one.stage(A) as staged:
        assert not staged.built
        assert not (one.ram / staged.name).readlink().is_absolute()
    await one.wait(1)
    assert (links(one), one.temporary_bytes) == ([], 0)
    assert await one.load(A) == FIRST
    assert one.temporary_bytes == len(FIRST)


@pytest.mark.parametrize("is_flushed", [True, False])
@pytest.mark.parametrize("damage", [os.unlink, lambda path: os.truncate(path, 10)])
async def test_a_damaged_temporary_file_is_never_restored(one, damage, is_flushed):
    one.linger(25)
    await one.save(A, FIRST)
    if is_flushed:
        await one.flush()
    damage(links(one)[0].resolve())
    if is_flushed:
        assert await one.load(A) == FIRST
    else:
        with pytest.raises(StepFailed):
            await one.load(A)


async def test_temporary_files_count_against_the_disk_budget_at_every_step(one, monkeypatch):
    budget, sizes = 3 * len(FIRST) + 12_000, []  # two conversations with their manifests, and one file
    one.limit_disk(budget)
    one.linger(25)
    with before_each_step(monkeypatch, lambda: sizes.append(folder_size(one.ram))):
        for name, data in ((A, FIRST), (B, UNRELATED)):
            await one.save(name, data)
            await one.wait(0)
        assert [await one.load(name) for name in (A, B)] == [FIRST, UNRELATED]
        await one.settle()
    assert 3 * len(FIRST) - 6_000 < max(sizes) <= budget


async def test_a_build_waits_for_the_room_that_another_restore_is_using(one):
    one.ram_budget = len(FIRST)
    for name, data in ((A, FIRST), (B, UNRELATED)):
        await one.save(name, data)
    async with one.stage(B):
        loading = asyncio.create_task(one.load(A))
        while not one._room.lock.locked():  # noqa: ASYNC110
            await asyncio.sleep(0)
    assert await loading == FIRST


async def test_a_conversation_goes_on_through_another_process_which_writes_only_what_is_new(one, other):
    await one.save(A, FIRST)
    await one.flush()
    await other.save(B, SECOND, replaces=A)
    await other.flush()
    assert (other.written["rows"], other.written["states"]) == ((900 - 512) * ROW, 2 * STATE)
    assert await one.load(B, 599) == toy_file(ids(596), [100])
    assert one.names == {B}


async def test_a_restore_waits_for_the_process_that_is_still_splitting_its_file(one, other, monkeypatch):
    await one.save(A, FIRST)
    await one.flush()
    await one.save(B, SECOND, replaces=A)
    asked, is_announced, loop = asyncio.Event(), other.shared.is_announced, asyncio.get_running_loop()

    def watched(name):
        answer = is_announced(name)
        loop.call_soon_threadsafe(asked.set)
        return answer

    monkeypatch.setattr(other.shared, "is_announced", watched)
    loading = asyncio.create_task(other.load(B))
    await asked.wait()
    await one.flush()
    assert await loading == toy_file(ids(900), [600, 896])


async def test_a_piece_stays_while_any_process_s_manifest_lists_it(one, other):
    for folder, name in ((one, A), (other, B)):
        await folder.save(name, FIRST)
        await folder.flush()
    await other.wait(0)
    await one.unlink(A)
    assert await other.load(B) == FIRST
    await other.unlink(B)
    assert piece_count(one) == 0


async def test_pieces_that_another_process_has_yet_to_list_are_left_alone_until_they_are_stale(one, other, monkeypatch):
    await one.save(A, FIRST)
    await one._disk.write_some(one._files[A], 2)
    await other.tidy()
    assert piece_count(one) == 2
    monkeypatch.setattr(shared_folder, "MAX_UNLISTED_SECONDS", -60)
    await other.tidy()
    assert piece_count(one) == 0
    await one.flush()
    assert await other.load(A) == FIRST


async def test_a_process_that_holds_the_lock_for_good_costs_the_others_no_save(one, other, monkeypatch):
    monkeypatch.setattr(shared_folder, "LOCK_TIMEOUT", 0)
    await one.save(A, FIRST)
    with other.shared.lock():
        with pytest.raises(StepFailed, match="locked"):
            await one.flush()
        assert await one.load(A) == FIRST
    await one.flush()
    assert await other.load(A) == FIRST


async def test_a_kill_at_any_step_leaves_the_earlier_or_later_save_and_no_litter(one, tmp_path, monkeypatch):
    crashes = []

    def crash():
        crashes.append(tmp_path / str(len(crashes)))
        shutil.copytree(one.ram, crashes[-1] / "slots", symlinks=True)

    await one.save(A, FIRST)
    await one.flush()
    await one.save(B, SECOND, replaces=A)
    await one.settle()
    with before_each_step(monkeypatch, crash):
        await one.wait(0)
        await one.load(B)
        await one.settle()

    found = []
    for root in crashes:
        async with ToyFolder(root, shared=True) as restarted:
            found.append(await restarted.load(B))
            for name in (A, B):
                await restarted.unlink(name)
        assert [path.name for path in files_in(restarted.ram)] == ["pieces.lock"]
    assert {*found} == {FIRST, toy_file(ids(900), [600, 896])}


async def test_the_user_s_own_files_and_links_are_never_touched(one):
    (one.ram / "manifests").mkdir()
    (one.ram / "manifests" / "mine.yaml").touch()
    (one.ram / C).write_bytes(b"whole")
    (one.ram / "model.bin").symlink_to("unplugged/model.bin")
    before = {*files_in(one.ram)}
    await one.save(A, FIRST)
    await one.wait(0)
    await one.unlink(A)
    assert before <= {*files_in(one.ram)}


async def test_a_link_in_place_of_the_tiers_folder_is_not_followed(one, tmp_path):
    (tmp_path / "elsewhere" / "pieces").mkdir(parents=True)
    (tmp_path / "elsewhere" / "pieces" / "mine").touch()
    one.disk.symlink_to(tmp_path / "elsewhere")
    await one.tidy()
    with pytest.raises(StepFailed):
        await one.save(A, FIRST)
    assert [path.name for path in files_in(tmp_path / "elsewhere")] == ["mine"]


async def test_a_user_s_folder_is_measured_and_trimmed_from_outside(one):
    for name, data in ((A, FIRST), (B, SECOND)):
        await one.save(name, data)
        await one.wait(0)
    files = idle.saved_files(one.ram)
    assert sum(file.size for file in files.values()) == folder_size(one.ram)
    idle.delete_saved(one.ram, {A: files[A]})
    assert idle.saved_files(one.ram)[B].size == folder_size(one.ram)
    assert await one.load(B) == SECOND
