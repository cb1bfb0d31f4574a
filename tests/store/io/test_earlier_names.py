"""The catalogue's file is a moment behind, so a conversation's earlier name stays for as long as that lists it."""

import pytest

from tests.support.toy_files import A, B, ToyFolder, ids, toy_file

FIRST = toy_file(ids(300), [100])
SECOND = toy_file(ids(600), [100, 300])


@pytest.mark.parametrize(("recorded", "left"), [({A}, {A, B}), ({B}, {B})])
async def test_a_flush_deletes_the_earlier_save_only_once_a_crash_would_find_the_later(tmp_path, recorded, left):
    async with ToyFolder(tmp_path) as folder:
        folder.spare_recorded(recorded.__contains__)
        await folder.save(A, FIRST)
        await folder.flush()
        await folder.save(B, SECOND, replaces=A)
        await folder.flush()
    async with ToyFolder(tmp_path) as restarted:
        assert restarted.names == left


async def test_the_earlier_save_gives_way_to_the_budget(tmp_path):
    async with ToyFolder(tmp_path) as folder:
        folder.spare_recorded(lambda _: True)
        await folder.save(A, FIRST)
        await folder.flush()
        budget = folder.disk_bytes
        await folder.save(B, toy_file(ids(300, branch_at=0), [100]), replaces=A)
        folder.limit_disk(budget + 1000)
        await folder.flush()
        assert folder.disk_bytes <= budget + 1000
