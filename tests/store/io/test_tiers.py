"""What the tiers keep, write and build."""

import asyncio
import os
import stat

import pytest
from xxhash import xxh3_128_hexdigest

from milepost.core.protocols import StepFailed
from milepost.store.io import idle
from tests.support.toy_files import PLENTY, ROW, STATE, A, B, C, ToyFolder, files_in, ids, toy_file

FIRST = toy_file(ids(600), [100, 596])
SECOND = toy_file(ids(900), [896])
UNRELATED = toy_file(ids(600, branch_at=0), [100, 596])


@pytest.fixture
async def folder(tmp_path):
    async with ToyFolder(tmp_path) as opened:
        yield opened
    assert not files_in(opened.ram)


async def test_a_later_save_and_a_branch_write_only_what_is_new(folder):
    await folder.save(A, FIRST)
    await folder.flush()
    assert (folder.written["rows"], folder.written["states"]) == (600 * ROW, 3 * STATE)
    await folder.save(B, SECOND, replaces=A)
    await folder.flush()
    assert (folder.written["rows"], folder.written["states"]) == ((600 + 900 - 512) * ROW, 5 * STATE)
    await folder.save(C, toy_file(ids(800, branch_at=780), [100]))
    await folder.flush()
    assert (folder.written["rows"], folder.written["states"]) == ((988 + 800 - 768) * ROW, 6 * STATE)
    assert folder.disk_bytes == idle.folder_bytes(folder.disk)
    assert {stat.S_IMODE(path.stat().st_mode) for path in files_in(folder.disk) + files_in(folder.ram)} == {0o600}


@pytest.mark.parametrize("earlier_file", ["unflushed", "flushed", "on disk only"])
async def test_inherited_checkpoints_outlive_the_earlier_file(folder, tmp_path, earlier_file):
    await folder.save(A, FIRST)
    if earlier_file == "flushed":
        await folder.flush()
    if earlier_file == "on disk only":
        await folder.shrink(PLENTY)
    saved = await folder.save(B, SECOND, replaces=A, keep=lambda positions: [100, 600, 896])
    await folder.settle()

    assert (saved.thinned.before, saved.thinned.after) == ((896,), (100, 600, 896))
    assert len(files_in(folder.ram)) == 1
    assert await folder.load(B) == SECOND
    assert await folder.load(B, 700) == toy_file(ids(600), [100])
    await folder.flush()
    await folder.settle()
    assert folder.ram_bytes == len(SECOND)
    assert folder.disk_bytes <= saved.size
    async with ToyFolder(tmp_path) as restarted:
        assert restarted.names == {B}
        assert await restarted.load(B) == toy_file(ids(900), [600, 896])
        assert await restarted.load(B, 599) == toy_file(ids(100))


async def test_nothing_is_inherited_from_beyond_where_the_tokens_part(folder):
    await folder.save(A, FIRST)
    await folder.flush()
    branch = ids(900, branch_at=511)
    saved = await folder.save(B, toy_file(branch), replaces=A)
    await folder.shrink(PLENTY)
    assert saved.thinned.after == (100,)
    assert await folder.load(B) == toy_file(branch, [100])


async def test_nothing_is_inherited_from_a_file_of_another_shape(folder):
    await folder.save(A, FIRST)
    saved = await folder.save(B, toy_file(ids(900), has_state=False), replaces=A)
    assert saved.thinned.after == ()
    assert await folder.load(B, 333) == toy_file(ids(333), has_state=False)


async def test_rows_are_written_at_once_and_states_when_they_are_due(folder):
    await folder.save(A, FIRST)
    await folder.wait(9)
    assert folder.written == {"rows": 512 * ROW, "states": 0, "manifests": 0}
    await folder.save(B, SECOND, replaces=A, keep=lambda positions: [])
    await folder.wait(1)
    assert folder.written["states"] == STATE
    await folder.save(A, toy_file(ids(950)), replaces=B, keep=lambda positions: [])
    await folder.wait(39)
    assert folder.written["states"] == STATE
    await folder.wait(1)
    assert folder.written["states"] == 2 * STATE


async def test_a_busy_conversation_writes_little_more_than_is_kept_and_all_of_it_once_it_is_quiet(folder, tmp_path):
    """A state here is worth 125 rows and in a 35B hybrid 3,300, so these 2,400 tokens stand for 63,000."""
    names = [A, B]
    for length in range(1_680, 2_401, 12):  # three minutes
        data = toy_file(ids(length), [500, length - 8, length - 4])
        await folder.save(names[0], data, replaces=names[1], keep=lambda positions: [positions[0], *positions[-5:]])
        await folder.wait(3)
        names.reverse()
    await folder.wait(37)
    await folder.wait(10)
    assert folder.written["rows"] + folder.written["states"] <= 1.6 * folder.disk_bytes
    async with ToyFolder(tmp_path) as after_a_crash:
        assert await after_a_crash.load(names[1], 2_385) == toy_file(ids(2_384), [2_380])


async def test_the_background_task_writes_without_being_asked(tmp_path):
    folder = ToyFolder(tmp_path)
    await folder.open()
    await folder.save(A, FIRST)
    folder.time = 10
    while not folder.written["manifests"]:  # noqa: ASYNC110
        await asyncio.sleep(0.05)
    await folder.close()


async def test_a_flush_that_has_begun_finishes_though_the_conversation_is_saved_again(folder, tmp_path):
    await folder.save(A, FIRST)
    await folder.wait(0)
    await folder._disk.write_some(folder._files[A], 1)
    await folder.save(B, SECOND, replaces=A)
    await folder.wait(0)
    assert len(files_in(folder.ram)) == 1
    async with ToyFolder(tmp_path) as after_a_crash:
        assert await after_a_crash.load(B) == toy_file(ids(600), [596])


async def test_the_least_recently_used_file_leaves_ram_and_is_built_when_it_is_wanted(folder):
    folder.ram_budget = 2 * len(FIRST)
    await folder.save(A, FIRST)
    await folder.save(B, UNRELATED)
    await folder.load(A)
    await folder.save(C, FIRST)
    assert [folder.in_ram(name) for name in (A, B, C)] == [True, False, True]
    assert await folder.load(B) == UNRELATED
    await folder.settle()
    assert folder.ram_bytes == sum(path.stat().st_size for path in files_in(folder.ram)) == folder.ram_budget


async def test_a_file_that_is_being_restored_keeps_its_ram(folder):
    folder.ram_budget = len(FIRST)
    await folder.save(A, FIRST)
    async with folder.stage(A) as staged:
        await folder.save(B, UNRELATED)
        assert not folder.in_ram(B)
        assert await folder.shrink(1) == 0
        assert folder.in_ram(A)
        assert (folder.ram / staged.name).read_bytes() == FIRST
    assert await folder.shrink(1) == len(FIRST)


async def test_without_ram_files_pass_through_the_disk_and_go_once_they_have_served(folder):
    folder.ram_budget = 0
    await folder.save(A, FIRST)
    await folder.save(B, SECOND, replaces=A)
    assert all(path.is_symlink() for path in files_in(folder.ram))
    assert {stat.S_IMODE(path.stat().st_mode) for path in files_in(folder.disk)} == {0o600}
    assert await folder.load(B) == SECOND
    await folder.wait(0)
    assert files_in(folder.ram) + files_in(folder.disk / "overflow") == []

    assert await folder.load(B, 700) == toy_file(ids(600), [596])
    folder.prefetch(B)
    await folder.settle()
    assert (len(files_in(folder.disk / "overflow")), folder.ram_bytes) == (1, 0)
    assert await folder.load(B) == toy_file(ids(900), [600, 896])
    await folder.settle()
    assert files_in(folder.ram) + files_in(folder.disk / "overflow") == []


async def test_what_overflowed_before_a_crash_is_deleted_at_the_next_start(folder, tmp_path):
    folder.ram_budget = 0
    await folder.save(A, FIRST)
    async with ToyFolder(tmp_path) as restarted:
        assert files_in(restarted.disk) == []


async def test_a_marker_stays_under_its_name_across_restarts(tmp_path):
    marker = "milepost-a-marker.bin"
    async with ToyFolder(tmp_path) as folder:
        for contents in (b"first", b"again"):
            (folder.ram / marker).write_bytes(contents)
            await folder.keep_marker(marker)
    assert files_in(folder.ram) == []
    async with ToyFolder(tmp_path) as folder:
        assert ((folder.ram / marker).read_bytes(), folder.names) == (b"again", set())
        await folder.unlink(marker)
        assert files_in(folder.ram) + files_in(folder.disk) == []


async def test_unlinking_a_save_that_failed_gives_its_room_back(folder):
    await folder.make_room(A, 1_000)
    assert folder.ram_bytes == 1_000
    await folder.unlink(A)
    assert (folder.ram_bytes, files_in(folder.ram)) == (0, [])


async def test_a_prefetched_file_is_the_last_to_make_room_in_ram(folder):
    await folder.save(A, FIRST)
    await folder.flush()
    await folder.save(B, UNRELATED)
    folder.ram_budget = len(FIRST) + len(UNRELATED)
    folder.prefetch(A)
    await folder.make_room(C, len(FIRST))
    assert (folder.in_ram(A), folder.in_ram(B)) == (True, False)


async def test_a_stage_joins_a_prefetch(folder):
    await folder.save(A, FIRST)
    await folder.shrink(PLENTY)
    folder.prefetch(A)
    async with folder.stage(A) as one, folder.stage(A) as other:
        assert (one.built, other.built) == (True, False)
        assert [path.name for path in files_in(folder.ram)] == [one.name]


@pytest.mark.parametrize("flushed", [False, True])
async def test_a_plain_unlink_deletes_the_conversation_and_its_earlier_saves_at_once(folder, flushed):
    await folder.save(A, FIRST)
    await folder.flush()
    await folder.save(B, SECOND, replaces=A)
    await folder.wait(100 * flushed)
    await folder.unlink(B)
    assert files_in(folder.disk) + files_in(folder.ram) == []
    assert (folder.disk_bytes, folder.ram_bytes) == (0, 0)


async def test_a_name_that_is_used_again_never_resolves_to_its_former_conversation(folder, tmp_path):
    await folder.save(A, FIRST)
    await folder.flush()
    await folder.save(B, SECOND, replaces=A)
    await folder.save(A, UNRELATED)
    await folder.settle()
    async with ToyFolder(tmp_path) as after_a_crash:
        assert after_a_crash.names == {B}
        assert await after_a_crash.load(B) == FIRST


async def test_the_disk_budget_is_hard_and_a_fallback_gives_way_to_it(folder):
    await folder.save(A, FIRST)
    await folder.flush()
    saved = await folder.save(B, UNRELATED, replaces=A)
    folder.limit_disk(saved.size)
    await folder.flush()
    await folder.save(C, SECOND)
    with pytest.raises(StepFailed, match="budget"):
        await folder.flush()
    assert idle.folder_bytes(folder.disk) <= saved.size


async def test_a_file_of_unknown_layout_is_kept_whole(folder, tmp_path, monkeypatch):
    monkeypatch.setattr("milepost.store.io.contents.MAX_BLOCK_BYTES", 1_000)
    unknown = b"x" + os.urandom(2_500)
    assert (await folder.save(A, unknown)).thinned is None
    assert not (await folder.save(B, FIRST, keep=None)).split
    await folder.flush()
    async with ToyFolder(tmp_path) as restarted:
        assert (await restarted.load(A, 5), await restarted.load(B, 100)) == (unknown, FIRST)


async def test_an_earlier_release_s_file_is_checked_and_staged_without_a_copy(tmp_path):
    folder = ToyFolder(tmp_path)
    (folder.disk / A).write_bytes(FIRST)
    async with folder:
        assert (folder.has(A), folder.disk_bytes) == (True, len(FIRST))
        assert await folder.load(A) == FIRST
        async with folder.stage(A, size=len(FIRST), digest=xxh3_128_hexdigest(FIRST)) as staged:
            assert (folder.ram / staged.name).samefile(folder.disk / A)
        for wrong in ({"size": len(FIRST) + 1}, {"digest": xxh3_128_hexdigest(SECOND)}):
            with pytest.raises(StepFailed, match="changed"):
                await folder.load(A, **wrong)
        await folder.save(B, SECOND, replaces=A)
        assert (folder.names, files_in(folder.disk)) == ({B}, [])


async def test_idle_folders_lose_their_oldest_conversations_first_but_no_piece_that_another_needs(tmp_path):
    async with ToyFolder(tmp_path) as folder:
        for time, (name, data) in enumerate([(A, FIRST), (B, SECOND), (C, UNRELATED)], start=1):
            await folder.save(name, data)
            await folder.flush()
            os.utime(folder.disk / "manifests" / name, (time, time))
    size = idle.folder_bytes(folder.disk)
    assert idle.trim([folder.disk], size) == size

    size = idle.trim([folder.disk], size - 1)
    assert size == idle.folder_bytes(folder.disk)
    async with ToyFolder(tmp_path) as folder:
        assert folder.names == {B, C}
    idle.trim([folder.disk], size - 1, pinned=[folder.disk / B])
    async with ToyFolder(tmp_path) as folder:
        assert folder.names == {B}
        assert await folder.load(B) == SECOND
    assert (idle.trim([folder.disk], 0), files_in(folder.disk)) == (0, [])
