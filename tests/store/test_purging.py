import asyncio
from array import array

from milepost.core.entry import Entry
from milepost.core.plan import Plan, Save
from milepost.core.prompt import Prompt
from milepost.core.slot_files import SlotFile
from milepost.store.limits import StoreLimits
from milepost.store.store import CheckpointStore
from milepost.store.upkeep.purging import wait_for_saves


async def test_a_deletion_waits_for_a_save_of_its_own_conversation_alone():
    prompt = Prompt(b"keys", array("I", [100]))
    store = CheckpointStore(StoreLimits())
    store.catalogue.plans[1] = Plan((Save(0, SlotFile("name", "group", Entry(prompt, 0.0), 1, 100)),))
    await wait_for_saves(store, {prompt.chain + 1})
    waiting = asyncio.create_task(wait_for_saves(store, {prompt.chain}))
    await asyncio.sleep(0)
    assert not waiting.done()
    store.catalogue.plans.clear()
    await waiting
