"""A plan's steps, on a real engine whose slots are not as the mirror has them."""

import errno
import os
from contextlib import asynccontextmanager

import pytest

from milepost.config import BackendSettings
from milepost.core.entry import Entry
from milepost.core.plan import Plan, Restore, Save, Scrub
from milepost.core.slot_files import SlotFile
from milepost.engines.client import BackendClient, open_sessions
from milepost.engines.llamacpp.driver import LlamaDriver
from milepost.store.io.executor import PlanExecutor
from milepost.store.io.threads import Threads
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
        executor = PlanExecutor(driver, other_requests=lambda: [None])
        async with client.open(ENDLESS, "/completion") as reply:
            await reply.content.readany()
            await executor.run(Plan(steps))
            assert await driver.busy_slots() == {0}
    assert (executor.begun, executor.progress.complete, executor.progress.restored) == (["scrub"], True, None)


@pytest.mark.parametrize(("named", "taken"), [([0], ["scrub"]), ([0, None], [])])
async def test_where_slots_are_not_shown_no_step_is_taken_beside_a_request_that_named_none(llama, named, taken):
    engine = await llama("attention", "-np", 3, "--no-slots")
    async with open_sessions(5, 0) as sessions:
        driver = LlamaDriver(BackendClient(BackendSettings(engine.url, "A"), sessions))
        await (executor := PlanExecutor(driver, other_requests=lambda: named)).run(Plan((Scrub(1),)))
    assert executor.begun == taken


@pytest.mark.parametrize(("code", "restored"), [(errno.ENOSPC, None), (errno.ETIMEDOUT, None), (errno.EIO, False)])
async def test_a_file_is_held_to_be_bad_only_for_a_fault_of_its_own(code, restored):
    threads = Threads()

    def build():
        raise OSError(code, os.strerror(code))

    class FailingKeeper:
        @asynccontextmanager
        async def staged(self, step):
            yield await threads.run(build)

    executor = PlanExecutor(driver=None, keeper=FailingKeeper())
    await executor.run(Plan((Restore(0, FILE),)))
    await threads.close()
    assert executor.failures == [("restore", os.strerror(code))]
    assert executor.progress.restored is restored
