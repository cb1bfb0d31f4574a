"""Steering must change no answer."""

import random
import sys

import aiohttp
import pytest

from milepost.app import serving
from milepost.config import Settings
from milepost.engines.settings import backend_settings
from milepost.store import older_builds
from rig.agents import say
from rig.dialogues import extended
from rig.faults import FAULTS, fault_run
from rig.make_models import model_path
from rig.one_server import ONE_SLOT
from rig.run_server import RunServer, llama_command
from rig.same_answers import (
    LEAST_NOISE,
    MARGIN,
    REFERENCE_FLAGS,
    answer_of,
    difference,
    first_token,
    tiers_trial,
    trial,
)
from tests.store.weights import measured

pytestmark = pytest.mark.real


@pytest.mark.parametrize(
    ("kind", "replicas", "old"),
    [("hybrid", 3, False), ("window", 1, False), ("attention", 1, False), ("window", 1, True)],
)
async def test_random_traffic_gets_a_cold_engine_s_answers(tmp_path, kind, replicas, old):
    verdict = await trial(kind, seed=2, steps=24, folder=tmp_path, replicas=replicas, old=old)
    assert (verdict.errors, verdict.same) == (0, True)
    assert verdict.replies >= 24


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a RAM file system")
@pytest.mark.parametrize("kind", ["hybrid", "window", "attention"])
async def test_files_that_the_tiers_cut_and_build_give_a_cold_engine_s_answers(tmp_path, kind):
    verdict = await tiers_trial(kind, seed=2, steps=24, folder=tmp_path)
    assert (verdict.errors, verdict.same) == (0, True)


@pytest.mark.timeout(300)
async def test_no_fault_of_redis_a_replica_or_a_backend_fails_a_bystander_or_changes_an_answer(tmp_path):
    found = await fault_run("hybrid", [*FAULTS], seconds=1, turns=4, folder=tmp_path)
    assert (found["unexcused"], found["aborted"], found["leases"], found["same"]) == (0, 0, 0, True)
    assert found["after"] >= 0.9 * found["before"]


@pytest.mark.parametrize("guarded", [True, False])
async def test_on_an_old_build_only_the_scrub_keeps_a_stale_checkpoint_out_of_a_restored_slot(
    llama, tmp_path, monkeypatch, guarded
):
    if not guarded:
        monkeypatch.setattr(older_builds, "scrubs_before_restore", lambda _: False)
    rng = random.Random(1)
    system, question = say("system", 2000, rng), say("user", 4, rng)
    edited = {"role": "system", "content": " ".join(system["content"].split(" ")[:-600]) + " anew"}
    engine = await llama("window", *ONE_SLOT, "--slot-save-path", tmp_path, old=True)
    cold = await llama("window", *ONE_SLOT, old=True)
    settings = Settings((backend_settings(url=engine.url, name="A", cache_ram=0),), port=0, steer="store")
    async with serving(settings) as proxy, aiohttp.ClientSession() as http:
        await measured(proxy)
        # The stranger leaves a checkpoint just before the edit, and the restore does not remove it.
        chat = [system, say("user", 40, rng)]
        for messages in (chat, [say("system", 1325, rng), say("user", 60, rng)], extended(chat, 40)):
            await first_token(http, proxy.url, messages, max_tokens=1)
        assert "restore" in proxy.context.state.ledger.history.records[-1].steps
        answer = await first_token(http, proxy.url, [edited, question], max_tokens=2)
        wanted = await first_token(http, cold.url, [edited, question], max_tokens=2)
    assert (difference(answer, wanted) <= MARGIN * LEAST_NOISE) == guarded


async def test_under_run_a_long_branch_from_a_window_s_checkpoint_gets_a_cold_engine_s_answer(launch, llama, tmp_path):
    rng = random.Random(0)
    system = say("system", 1100, rng)
    branch = [system, say("user", 300, rng), say("assistant", 8, rng), say("user", 500, rng)]
    branch += [say("assistant", 8, rng), say("user", 320, rng)]
    run = await launch(RunServer(llama_command("-m", model_path("window"), "-np", 1), folder=tmp_path))
    cold = await llama("window", *REFERENCE_FLAGS)
    async with aiohttp.ClientSession() as http:
        await answer_of(http, run.url, [system, say("user", 900, rng)], max_tokens=1)
        answer, cached = await answer_of(http, run.url, branch, max_tokens=1)
        expected, _ = await answer_of(http, cold.url, branch, max_tokens=1)
    assert cached > 1000
    assert difference(answer, expected) < 0.03
