"""A scratch file takes a save's memory in advance, and gives it back."""

import pytest

from milepost.store.io import warming
from tests.support.toy_files import A, ToyFolder, files_in, ids, toy_file

FILE = toy_file(ids(600))


@pytest.fixture
async def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(warming, "CHUNK_BYTES", 1_000)
    monkeypatch.setattr(warming, "SAVE_TIMEOUT", 3600)
    async with ToyFolder(tmp_path, ram_budget=len(FILE)) as opened:
        yield opened
    assert not files_in(opened.ram)


def sizes(folder):
    return [path.stat().st_size for path in files_in(folder.ram)]


async def test_the_scratch_file_counts_against_the_budget_until_the_save_takes_its_place(folder):
    await folder.warm(len(FILE), lambda: False)
    assert sizes(folder) == [folder.ram_bytes] == [len(FILE)]
    await folder.save(A, FILE)
    assert sizes(folder) == [folder.ram_bytes] == [len(FILE)]
    assert folder.in_ram(A)


async def test_nothing_is_warmed_beyond_the_budget(folder):
    await folder.warm(len(FILE) + 1, lambda: False)
    assert sizes(folder) == []


async def test_filling_ends_when_the_engine_is_wanted(folder):
    await folder.warm(len(FILE), lambda: sum(sizes(folder)) >= 2_000)
    assert (sizes(folder), folder.ram_bytes) == ([], 0)


@pytest.mark.parametrize("is_stopped", [True, False])
async def test_a_full_scratch_file_goes_if_no_save_follows(folder, monkeypatch, is_stopped):
    stop = []
    if not is_stopped:
        monkeypatch.setattr(warming, "SAVE_TIMEOUT", warming.STOP_POLL)
    await folder.warm(len(FILE), lambda: any(stop))
    stop.append(is_stopped)
    await folder.settle()
    assert (sizes(folder), folder.ram_bytes) == ([], 0)
