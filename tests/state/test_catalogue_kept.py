from dataclasses import replace

import pytest

from milepost.store.store import CheckpointStore
from milepost.store.upkeep import catalogue_format
from milepost.store.upkeep.catalogue_file import CatalogueFile, catalogue_kept
from tests.state.scenes import RULES, eventually, serve, turn


@pytest.mark.parametrize(("ending", "left"), [("stop", 2), ("kill", 2), ("power cut", 1)])
async def test_after_a_power_cut_only_files_with_a_hash_are_kept(join, tmp_path, ending, left):
    state, path = await join(None), tmp_path / "catalogue.msgpack"
    catalogue = state.ledger.store.catalogue
    async with catalogue_kept(state.ledger.store, CatalogueFile(tmp_path, 1), lambda: ["slots"]):
        for name in "abc":
            await serve(state, turn(name), "slots")
        catalogue.put(replace(next(iter(catalogue.files.values())), hash="abc"))
        await eventually(path.exists)
        running = catalogue_format.load(path.read_bytes())
    if ending != "stop":
        path.write_bytes(catalogue_format.dump(replace(running, booted=running.booted - 600 * (ending != "kill"))))
    async with catalogue_kept(store := CheckpointStore(RULES), CatalogueFile(tmp_path, 1), lambda: ["slots"]):
        assert len(store.catalogue.files) == left
