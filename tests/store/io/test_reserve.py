"""A scratch file holds the next save's memory, and never stands in anything's way."""

import pytest

from milepost.store.io import reserve
from tests.support.toy_files import PLENTY, A, ToyFolder, files_in, ids, toy_file

FILE = toy_file(ids(600))


@pytest.fixture
async def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(reserve, "CHUNK_BYTES", 1_000)
    async with ToyFolder(tmp_path, ram_budget=len(FILE) + 2_000) as opened:
        yield opened
    assert not files_in(opened.ram)


async def sizes_with(folder, wanted):
    """Return the sizes of the files in RAM, once the reserve has been topped up."""
    folder.reserve(wanted)
    for _ in range(2):
        await folder.settle()
        await folder._reserve.top_up()
    assert folder.reserve(wanted)
    sizes = sorted(path.stat().st_size for path in files_in(folder.ram))
    assert sum(sizes) == folder.ram_bytes
    return sizes


async def test_a_save_takes_the_reserve_s_place_which_then_gets_only_the_room_that_is_free(folder):
    assert await sizes_with(folder, len(FILE)) == [len(FILE)]
    await folder.save(A, FILE)
    assert await sizes_with(folder, len(FILE)) == [2_000, len(FILE)]


async def test_a_build_takes_its_place_too(folder):
    await folder.save(A, FILE)
    await folder.shrink(PLENTY)
    await sizes_with(folder, len(FILE))
    await folder.load(A)
    assert folder.in_ram(A)


async def test_it_does_not_grow_while_the_engine_writes(folder):
    await folder.make_room(A, 1)
    folder.reserve(1_000)
    await folder._reserve.top_up()
    assert not folder.reserve(1_000)
    assert folder.ram_bytes == 1


async def test_it_is_the_first_to_go_under_pressure(folder):
    await folder.save(A, FILE)
    await sizes_with(folder, 2_000)
    assert await folder.shrink(1) == 2_000
    assert folder.in_ram(A)


async def test_it_goes_when_no_save_is_expected(folder):
    await sizes_with(folder, 2_000)
    assert await sizes_with(folder, 0) == []
