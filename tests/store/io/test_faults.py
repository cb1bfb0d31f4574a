"""Crashes, failures and damage cost the tiers a miss, and never a wrong file."""

import asyncio
import errno
import os
import shutil
import threading
from contextlib import contextmanager, suppress
from itertools import count

import pytest

from milepost.core.protocols import StepFailed
from milepost.store.io import idle
from tests.support.client import until
from tests.support.toy_files import PLENTY, A, B, ToyFolder, files_in, ids, toy_file

FIRST = toy_file(ids(300), [100])
SECOND = toy_file(ids(600), [100, 300])
STEPS = ("open", "pwrite", "preadv", "fsync", "link", "rename", "replace", "unlink", "ftruncate", "posix_fallocate")


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@contextmanager
def before_each_step(monkeypatch, action):
    """Call `action` before each system call of the tiers' threads, one at a time."""
    lock = threading.RLock()
    acting = []

    def watched(function):
        def call(*arguments, **options):
            with lock:
                if not acting and threading.current_thread().name.startswith("tiers"):
                    acting.append(True)
                    try:
                        action()
                    finally:
                        acting.clear()
                return function(*arguments, **options)

        return call

    with monkeypatch.context() as patch:
        for name in STEPS:
            if hasattr(os, name):
                patch.setattr(os, name, watched(getattr(os, name)))
        yield


async def test_a_kill_at_any_step_leaves_the_conversation_s_earlier_or_later_save(tmp_path, monkeypatch):
    crashes = []

    def crash():
        crashes.append(tmp_path / str(len(crashes)))
        shutil.copytree(folder.disk, crashes[-1] / "disk")

    async with ToyFolder(tmp_path) as folder:
        await folder.save(A, FIRST)
        await folder.flush()
        with before_each_step(monkeypatch, crash):
            await folder.save(B, SECOND, replaces=A)
            catalogued_from = len(crashes)
            await folder.wait(100)
            await folder.shrink(PLENTY)
            await folder.load(B)

    found = []
    for index, root in enumerate(crashes):
        async with ToyFolder(root) as restarted:
            found.append(await restarted.load(A if index < catalogued_from else B))
            assert restarted.disk_bytes == sum(path.stat().st_size for path in files_in(restarted.disk))
    assert found == sorted(found, key=len)
    assert {*found} == {FIRST, SECOND}


@pytest.mark.parametrize("ram_budget", [PLENTY, 0])
async def test_a_failure_at_any_step_costs_at_most_a_miss_and_leaks_nothing(tmp_path, monkeypatch, ram_budget):
    for fatal in count():
        steps = count()

        def fail(steps=steps, fatal=fatal):
            if next(steps) == fatal:
                raise OSError(errno.ENOSPC, "No space left on device")

        async with ToyFolder(tmp_path / str(fatal), ram_budget) as folder:
            await folder.save(A, FIRST)
            with before_each_step(monkeypatch, fail), suppress(StepFailed):
                await folder.save(B, SECOND, replaces=A)
                await folder.shrink(PLENTY)
                assert await folder.load(B, 400) == toy_file(ids(300), [100])
                assert await folder.load(B) == SECOND
            with suppress(StepFailed):
                assert await folder.load(B) == SECOND
            await folder.save(B, SECOND)
            await folder.shrink(PLENTY)
            assert await folder.load(B) == SECOND
            await folder.unlink(A)
            await folder.unlink(B)
            await folder.settle()
            assert (folder.ram_bytes, folder.disk_bytes) == (0, 0)
        if next(steps) <= fatal:
            break
    assert fatal > 20


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("damage", [flip, os.unlink, lambda path: os.truncate(path, 10)])
async def test_any_damaged_file_on_disk_is_a_miss_that_the_next_save_mends(tmp_path, damage):
    async with ToyFolder(tmp_path) as intact:
        await intact.save(A, SECOND)
        await intact.flush()
    for index, path in enumerate(files_in(intact.disk)):
        root = tmp_path / str(index)
        shutil.copytree(intact.disk, root / "disk")
        damage(root / path.relative_to(tmp_path))
        async with ToyFolder(root) as folder:
            with pytest.raises(StepFailed):
                await folder.load(A)
            await folder.settle()
            assert not files_in(folder.ram)
            await folder.save(B, SECOND, replaces=A)
            await folder.shrink(PLENTY)
            assert await folder.load(B) == SECOND


async def test_pieces_that_a_cleaner_of_caches_took_are_written_again(tmp_path):
    async with ToyFolder(tmp_path) as folder:
        await folder.save(A, FIRST)
        await folder.flush()
        shutil.rmtree(folder.disk / "pieces")
        await folder.save(B, SECOND, replaces=A)
        await folder.shrink(PLENTY)
        assert await folder.load(B) == SECOND


async def test_with_a_full_disk_ram_goes_on_holding_the_latest_conversations(tmp_path):
    async with ToyFolder(tmp_path, ram_budget=len(SECOND)) as folder:
        folder.limit_disk(0)
        await folder.save(A, FIRST)
        await folder.save(B, SECOND)
        assert (folder.names, idle.folder_bytes(folder.disk)) == ({B}, 0)
        assert await folder.load(B) == SECOND


async def test_a_file_that_is_unlinked_as_its_build_starts_is_never_built_from_freed_memory(tmp_path):
    async with ToyFolder(tmp_path) as folder:
        await folder.save(A, toy_file(ids(600), has_state=False))
        async with folder._room.lock:
            loading = asyncio.create_task(folder.load(A, 400))
            await until(lambda: folder._room.lock._waiters)  # it has laid the file out, and asks for room
            await folder.unlink(A)
        with pytest.raises(StepFailed, match="deleted"):
            await loading


@pytest.mark.parametrize("tokens", [None, 400])
async def test_a_stage_that_is_cancelled_at_any_step_leaves_nothing_pinned(tmp_path, monkeypatch, tokens):
    loop = asyncio.get_running_loop()
    async with ToyFolder(tmp_path) as folder:
        await folder.save(A, SECOND)
        await folder.shrink(PLENTY)
        for fatal in range(12):
            steps = count()
            loading = asyncio.create_task(folder.load(A, tokens))

            def cancel(steps=steps, fatal=fatal, loading=loading):
                if next(steps) == fatal:
                    loop.call_soon_threadsafe(loading.cancel)

            with before_each_step(monkeypatch, cancel):
                await asyncio.wait([loading])
            assert loading.cancelled()
            await folder.settle()
            await folder.shrink(PLENTY)
            assert (folder.ram_bytes, files_in(folder.ram)) == (0, [])
