"""A sliding-window model's files are restored only to an engine that then answers rightly."""

import random
import shlex
from dataclasses import replace

import aiohttp
import pytest

from milepost.admin.advice import FIX_WINDOW, engine_advice
from milepost.core.file_sizes import FileSizes
from milepost.core.slot_files import Capabilities, CompatGroup, Weights
from milepost.engines.launch import Command
from milepost.engines.llamacpp import router
from milepost.engines.llamacpp.sources import FlagSources
from milepost.engines.llamacpp.window import WindowFlags
from milepost.store.changes import FilesProbed
from milepost.store.limits import StoreLimits
from milepost.store.store import CheckpointStore
from milepost.store.upkeep.probe import probe_files
from rig.agents import say
from rig.make_models import model_path
from rig.one_server import ONE_SLOT
from rig.run_server import RunServer, llama_command
from rig.same_answers import LEAST_NOISE, MARGIN, answer_of, difference
from tests.store.weights import hide_process, slots_in, store_before, store_of
from tests.support.client import until

RNG = random.Random(0)
FIRST = [say("user", 1100, RNG)]
ASIDE = [say("user", 20, RNG)]
# Its first batch has two physical ones, and the second is too short to go round the window.
LONG_TURN = [*FIRST, say("assistant", 1150, RNG), say("user", 4, RNG)]
BRANCH = [{"role": "user", "content": " ".join(FIRST[0]["content"].split(" ")[:700])}]


async def probed(proxy):
    """Wait until the engine restores or has been refused, and return the reason for that."""

    def capabilities():
        known = store_of(proxy).backends.get("gpu0")
        return known.capabilities if known else Capabilities()

    await until(lambda: capabilities().resumes or capabilities().reason)
    return capabilities().reason


@pytest.mark.real
@pytest.mark.parametrize(
    ("flags", "turn", "remedy"),
    [
        (("--batch-size", 2048), LONG_TURN, "start it with --batch-size 512"),
        (("--swa-full",), BRANCH, "start it without --swa-full"),
        (("--batch-size", 512), LONG_TURN, None),
    ],
)
async def test_a_conversation_that_has_left_its_slot_gets_a_cold_engine_s_answer(llama, tmp_path, flags, turn, remedy):
    engine = await llama("window", *ONE_SLOT, *flags, "--slot-save-path", slots_in(tmp_path))
    async with store_before(engine, folder=tmp_path, mounted=False) as client, aiohttp.ClientSession() as http:
        proxy = client.proxy
        reason = await probed(proxy)
        for messages in (FIRST, ASIDE):
            await answer_of(http, proxy.url, messages, max_tokens=1)
        answer, cached = await answer_of(http, proxy.url, turn, max_tokens=1)
        advice = list(
            engine_advice(proxy.context.fleet.backends["gpu0"], proxy.context.settings, reason, lacks_counts=False)
        )
        expected, _ = await answer_of(http, engine.url, turn, max_tokens=1, cache_prompt=False)
    assert difference(answer, expected) <= MARGIN * LEAST_NOISE
    if remedy:
        assert (advice[0].title.endswith(remedy), advice[0].fix) == (True, FIX_WINDOW)
    else:
        assert cached > 1000


@pytest.mark.real
@pytest.mark.parametrize(
    ("kind", "old", "is_refused"), [("window", False, True), ("window", True, True), ("hybrid", True, False)]
)
async def test_an_engine_whose_flags_cannot_be_seen_is_refused_once_its_files_show_a_window(
    llama, tmp_path, monkeypatch, kind, old, is_refused
):
    hide_process(monkeypatch, vocabulary=128)
    engine = await llama(kind, "-np", 2, "-c", 2048, "--slot-save-path", slots_in(tmp_path), old=old)
    async with store_before(engine, folder=tmp_path) as client:
        reason = await probed(client.proxy)
        if is_refused:
            backend = client.proxy.context.fleet.backends["gpu0"]
            tried, _ = await probe_files(backend, [], None, client.proxy.context.settings)
            assert tried.reason == reason
            assert reason.endswith("--batch-size 512 and with --kv-unified, and say so in its [[backend]] table")
    assert bool(reason) == is_refused


@pytest.mark.real
async def test_under_run_a_preset_s_own_physical_batch_changes_no_answer(launch, llama, tmp_path):
    presets = tmp_path / "presets.ini"
    presets.write_text(f"[tiny]\nmodel = {model_path('window').absolute()}\nubatch-size = 512\n")
    run = await launch(RunServer(llama_command("--models-preset", presets, "-c", 4096, *ONE_SLOT), folder=tmp_path))
    cold = await llama("window", *ONE_SLOT)
    async with aiohttp.ClientSession() as http:
        await answer_of(http, run.url, ASIDE, max_tokens=1)
        await until(lambda: "backend saves checkpoints" in run.log() or "--batch-size 512" in run.log())
        for messages in (FIRST, ASIDE):
            await answer_of(http, run.url, messages, max_tokens=1)
        answer, _ = await answer_of(http, run.url, LONG_TURN, max_tokens=1)
        expected, _ = await answer_of(http, cold.url, LONG_TURN, max_tokens=1)
    assert difference(answer, expected) <= MARGIN * LEAST_NOISE


def test_an_engine_is_refused_when_another_s_probe_shows_that_their_model_has_a_window():
    unmeasured = CompatGroup("b", Weights("m"), FileSizes(0, 1))
    measured = replace(unmeasured, id="a", sizes=FileSizes(100, 512, 50, 256), resumes="checkpoints")
    store = CheckpointStore(StoreLimits())
    store._record_probe(FilesProbed("B", Capabilities(group="b", window_fault="why"), unmeasured))
    store._record_probe(FilesProbed("A", Capabilities(group="a", resumes="checkpoints"), measured, absorbs="b"))
    assert store.backends["A"].capabilities.resumes == "checkpoints"
    assert store.backends["B"].capabilities == Capabilities(reason="why")


@pytest.mark.parametrize(
    ("command", "variables", "remedy"),
    [
        ("", {}, "with --batch-size 512"),
        ("-ub 1024", {"LLAMA_ARG_BATCH": "2048"}, "with --batch-size 1024"),  # as a router's preset gives
        ("", {"LLAMA_ARG_BATCH": "512"}, None),
        ("-b 256", {}, None),
        ("-np 1 -b 1024 -ub 1024", {}, None),  # as Ollama starts its runners
        ("-np 2 -b 512", {}, "with --kv-unified"),
        ("-np 2 -b 512", {"LLAMA_ARG_KV_UNIFIED": "on"}, None),
        ("-b 512", {"LLAMA_ARG_SWA_FULL": "1"}, "without --swa-full"),
        ("-b 512 --gpt-oss-20b-default", {}, "with --batch-size 2048 and with --kv-unified"),
        ("--gpt-oss-20b-default -b 2048 -np 1", {}, None),
    ],
)
def test_the_flags_count_wherever_the_engine_finds_them(tmp_path, command, variables, remedy):
    environ = {"XDG_CONFIG_HOME": str(tmp_path), **variables}
    assert WindowFlags.of(FlagSources(Command(shlex.split(command), 0, environ))).remedy() == remedy


def test_a_router_s_listing_shows_a_full_window_cache():
    assert [router.options_in(words)["swa_full"] for words in ([], ["--swa-full"])] == [False, True]
