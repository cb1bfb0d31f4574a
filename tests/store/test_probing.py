"""A probe holds up no request and loses no conversation."""

import asyncio

import pytest

from milepost.engines.llamacpp import probe
from milepost.engines.llamacpp.driver import LlamaDriver
from milepost.engines.slots.weights import has_kind
from milepost.store.upkeep import turns
from rig.dialogues import dialogue, extended
from rig.one_server import ONE_SLOT, Rig
from rig.paced import Pace
from tests.store.weights import group_of, hide_process, last_request, measured, slots_in, store_before, store_of
from tests.support.client import until
from tests.support.resuming import resumed_limit

CHAT, OTHER = dialogue(200, 1000, 2), dialogue(60, 200, 1, seed=3)
HELLO = [{"role": "user", "content": "hello"}]


class Steps:
    """The probes' prompts. Those for the backend whose name is `held` wait for `go_on`."""

    def __init__(self):
        self.lengths, self.held, self.go_on = [], None, asyncio.Event()


@pytest.fixture
def steps(monkeypatch):
    seen, complete = Steps(), LlamaDriver.complete

    async def noted(driver, slot, ids, **options):
        seen.lengths.append(len(ids))
        if seen.held and driver._client._base == seen.held.url:
            await seen.go_on.wait()
        return await complete(driver, slot, ids, **options)

    monkeypatch.setattr(LlamaDriver, "complete", noted)
    monkeypatch.setattr(turns, "IDLE_SECONDS", 0)
    return seen


async def test_a_slow_engine_is_given_no_step_that_would_keep_a_request_waiting(
    llama, tmp_path, steps, log, monkeypatch
):
    engine = await llama("hybrid", *ONE_SLOT, "--slot-save-path", slots_in(tmp_path), pace=Pace(prefill=100))
    async with store_before(engine, folder=tmp_path) as client:
        monkeypatch.setattr(probe, "MAX_STEP_SECONDS", 0.04)  # in which this engine prefills fewer than four tokens
        await until(lambda: any("measured at its first restore" in record["event"] for record in log))
        await client.send(HELLO)
    assert 0 < max(steps.lengths) < 4


@pytest.mark.parametrize("flags", [ONE_SLOT, ("--cache-ram", 1)], ids=["one slot", "one pool"])
async def test_a_long_probe_gives_way_at_its_next_step_and_first_saves_what_it_displaces(
    llama, tmp_path, steps, monkeypatch, flags
):
    hide_process(monkeypatch)
    engine = await llama("hybrid", *flags, "--slot-save-path", slots_in(tmp_path))
    async with store_before(engine, folder=tmp_path) as client:
        await until(lambda: probe.CHUNK in steps.lengths)
        steps.held, taken = engine, len(steps.lengths)
        await until(lambda: len(steps.lengths) > taken)
        sending = asyncio.create_task(client.send(CHAT))
        await until(lambda: len(client.proxy.context.queue))
        steps.go_on.set()
        steps.go_on.clear()  # so a second step would never end
        await sending
        await until(lambda: len(steps.lengths) > taken + 1)
        steps.go_on.set()
        await client.send(extended(CHAT, 50))
        assert (await last_request(client)).cached > 900
        assert not has_kind(group_of(client.proxy).fingerprints, "answers")


async def test_a_trial_of_several_steps_stops_after_the_one_in_progress(llama, tmp_path, steps):
    steps.held = engine = await llama("hybrid", *ONE_SLOT, "--slot-save-path", slots_in(tmp_path))
    async with store_before(engine, folder=tmp_path) as client:
        await until(lambda: steps.lengths)
        sending = asyncio.create_task(client.send(CHAT))
        await until(lambda: len(client.proxy.context.queue))
        steps.go_on.set()
        steps.go_on.clear()
        await until(sending.done)
        steps.go_on.set()
        await measured(client.proxy)


async def test_a_probe_leaves_alone_a_conversation_that_cannot_be_saved(llama, tmp_path, steps, monkeypatch):
    hide_process(monkeypatch)
    engine, asked = await llama("hybrid", *ONE_SLOT, "--slot-save-path", slots_in(tmp_path)), []
    async with store_before(engine, folder=tmp_path, prompt_cache_budget=100_000) as client:
        await measured(client.proxy, quiet=False)
        await client.send(CHAT)
        inspect = LlamaDriver.inspect
        monkeypatch.setattr(LlamaDriver, "inspect", lambda driver: asked.append(driver) or inspect(driver))
        await client.send(longer := extended(CHAT, 50))
        await until(lambda: asked)  # the probe has looked for a slot
        assert (await client.send(extended(longer, 50))).read < resumed_limit(50)


async def test_a_probe_leaves_alone_what_a_slot_held_before_milepost_started(llama, tmp_path, steps, monkeypatch):
    engine, asked = await llama("hybrid", *ONE_SLOT, "--slot-save-path", slots_in(tmp_path)), []
    await Rig(engine, None, tmp_path).send(CHAT, direct=True)
    inspect = LlamaDriver.inspect
    monkeypatch.setattr(LlamaDriver, "inspect", lambda driver: asked.append(driver) or inspect(driver))
    async with store_before(engine, folder=tmp_path) as client:
        await until(lambda: asked)
        await client.send(extended(CHAT, 50))
        assert (await last_request(client)).cached > 900


async def test_one_backend_s_probe_holds_up_neither_another_s_nor_its_requests(llama, tmp_path, steps):
    slots = slots_in(tmp_path)
    steps.held, fast = [await llama(kind, *ONE_SLOT, "--slot-save-path", slots) for kind in ("window", "hybrid")]
    async with store_before(fast, steps.held, folder=tmp_path) as client:
        await until(lambda: client.proxy.context.state.ledger.backends["gpu1"].preparing)
        await measured(client.proxy, "gpu0", quiet=False)
        assert (await client.send(CHAT)).read > 900
        assert group_of(client.proxy, "gpu1").resumes is None
        steps.go_on.set()


@pytest.mark.parametrize("kind", ["hybrid", "attention"])
async def test_a_first_reply_before_any_probe_is_saved_and_only_its_next_turn_waits_for_one(
    llama, tmp_path, steps, monkeypatch, kind
):
    monkeypatch.setattr(turns.Turns, "_is_quiet", lambda _: False)
    engine = await llama(kind, *ONE_SLOT, "--slot-save-path", slots_in(tmp_path))
    async with store_before(engine, folder=tmp_path) as client:
        await client.send(CHAT)
    await engine.restart()
    async with store_before(engine, folder=tmp_path) as client:
        await client.send(OTHER)
        assert steps.lengths == []
        await client.send(extended(CHAT, 50))
        assert (await last_request(client)).cached > 900
        assert {file.trimmable for file in store_of(client.proxy).catalogue.files.values()} == {kind == "attention"}
    await engine.restart()
    steps.lengths.clear()
    async with store_before(engine, folder=tmp_path) as client:
        await client.send(extended(CHAT, 80))
        assert ((await last_request(client)).cached > 900, steps.lengths) == (True, [])
