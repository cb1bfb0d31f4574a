"""A plan's steps, on a real engine whose slots are not as the mirror has them."""

import pytest

from milepost.config import BackendSettings
from milepost.core.entry import Entry
from milepost.core.plan import Plan, Restore, Save, Scrub
from milepost.core.slot_files import SlotFile
from milepost.engines.client import BackendClient, open_sessions
from milepost.engines.llamacpp.driver import LlamaDriver
from milepost.store.executor import PlanExecutor
from rig.paced import Pace
from tests.support.client import client_of
from tests.support.prompts import prompt

FILE = SlotFile("milepost-0-0.bin", "0", Entry(prompt([1, 2, 3]), 0.0), 100, 3)
ENDLESS = {"prompt": [5], "id_slot": 0, "stream": True, "n_predict": 15_000, "ignore_eos": True}


@pytest.mark.parametrize("steps", [(Save(0, FILE), Scrub(1)), (Scrub(0), Restore(0, FILE), Scrub(1))])
async def test_a_step_on_a_slot_that_turns_out_to_be_running_a_request_is_left_out(llama, tmp_path, steps):
    engine = await llama("attention", "-np", 2, "--slot-save-path", tmp_path, pace=Pace(step_ms=20))
    async with open_sessions(5, 0) as sessions, client_of(engine.url) as client:
        driver = LlamaDriver(BackendClient(BackendSettings(engine.url, "A"), sessions))
        executor = PlanExecutor(driver, other_requests=lambda: 1)
        async with client.open(ENDLESS, "/completion") as reply:
            await reply.content.readany()
            await executor.run(Plan(steps))
            assert await driver.busy_slots() == {0}
    assert (executor.begun, executor.progress.complete, executor.progress.restored) == (["scrub"], True, None)
