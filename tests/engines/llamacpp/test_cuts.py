"""The checkpoints that `milepost run` adds to a real engine's own or keeps for it, and what the answers say."""

import asyncio
import json
import random
import sys

import pytest

from milepost.core.protocols import StepFailed
from milepost.engines.base import Prefilled
from milepost.engines.llamacpp.cuts import as_uncut, prefill_cuts
from rig.agents import say
from rig.make_models import model_path
from rig.one_server import probed
from rig.paced import Pace
from rig.run_server import RunServer, llama_command, tokens_read
from rig.servers import counter
from tests.support.client import client_of

needs_tiers = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a RAM file system")
PACE = Pace(prefill=200_000, step_ms=1)


@pytest.fixture
def start(launch, tmp_path):
    async def run(*flags):
        command = llama_command("-m", model_path("hybrid"), "-c", 65536, *flags)
        server = await launch(
            RunServer(command, "--prompt-cache-budget", "8GiB", folder=tmp_path, env=PACE.environment())
        )
        await probed(server)
        return server

    return run


def session_with_files_last(turns):
    """Aider's layout: the history grows between a map of the repository and the files, which change at every turn."""
    rng = random.Random(1)
    history = [say("system", 300, rng), say("user", 2000, rng), say("assistant", 2, rng)]
    for _ in range(turns):
        question = say("user", 20, rng)
        yield [*history, say("user", 600, rng), say("assistant", 2, rng), question]
        history += [question, say("assistant", 150, rng)]


async def answers(url, prompts, **fields):
    found = []
    async with client_of(url) as client:
        for messages in prompts:
            result = await client.post({"messages": messages, "max_tokens": 4, "temperature": 0, **fields})
            assert result.status == 200, result.body
            found.append(json.loads(result.body))
    return found


@needs_tiers
async def test_a_session_that_keeps_its_files_last_prefills_under_half_as_much(start, llama):
    prompts = list(session_with_files_last(6))
    run, direct = await asyncio.gather(start(), llama("hybrid", pace=PACE))
    before = await tokens_read(run.engines[0])
    through, _ = await asyncio.gather(answers(run.url, prompts), answers(direct.url, prompts))
    prefilled = await tokens_read(run.engines[0]) - before

    assert prefilled <= await direct.tokens_read() / 2
    assert sum(answer["timings"]["prompt_n"] for answer in through) == prefilled


@pytest.mark.real
@needs_tiers
async def test_a_branch_inside_a_document_resumes_there_and_no_token_is_prefilled_twice(start):
    rng = random.Random(1)
    system, document = say("system", 600, rng), say("user", 34_000, rng)
    start_of_it = {"role": "user", "content": document["content"][: len(document["content"]) * 2 // 3]}
    run = await start()
    before = await tokens_read(run.engines[0])

    (whole,) = await answers(run.url, [[system, document]])
    assert await tokens_read(run.engines[0]) - before == whole["usage"]["prompt_tokens"]
    assert whole["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
    (branch,) = await answers(run.url, [[system, start_of_it]])
    assert branch["timings"]["cache_n"] > 17_000

    cuts = await counter(run.url, "milepost_steps_total", step="prime")
    await answers(run.url, [[system, say("user", 34_000, rng)]], return_progress=True)
    assert await counter(run.url, "milepost_steps_total", step="prime") == cuts


@pytest.mark.real
@needs_tiers
async def test_a_compaction_resumes_at_a_checkpoint_that_the_engine_dropped_in_a_run_with_no_pauses(start):
    rng = random.Random(1)
    history = [say("system", 600, rng)]
    for _ in range(6):
        history += [say("user", 9000, rng), say("assistant", 2, rng)]
    turns = [history[:end] for end in range(2, len(history), 2)]
    run = await start("--ctx-checkpoints", 6)
    *_, compacted = await answers(run.url, [*turns, [*history[:3], say("user", 20, rng)]])
    assert compacted["timings"]["cache_n"] > 9000


def test_an_answer_counts_the_tokens_and_the_time_of_its_cuts_and_keeps_its_text():
    timings = {"cache_n": 900, "prompt_n": 100, "prompt_ms": 100.0, "prompt_per_second": 1000.0, "predicted_n": 4}
    counts = {"usage": {"cached_tokens": 900}, "timings": timings}
    text = json.dumps(counts, separators=(",", ":"))
    chunk = json.dumps({"content": text, **counts}, separators=(",", ":")).encode()
    corrected = json.loads(as_uncut(chunk, Prefilled(cached=200, seconds=0.3)))
    assert corrected["content"] == text
    assert corrected["usage"] == {"cached_tokens": 200}
    changed = {"cache_n": 200, "prompt_n": 800, "prompt_ms": 400, "prompt_per_second": 2000, "prompt_per_token_ms": 0.5}
    assert corrected["timings"] == timings | changed


@pytest.mark.parametrize("working", [0, 1])
async def test_a_cut_that_fails_ends_the_cuts_and_not_the_request(working):
    asked = []

    class Driver:
        async def prefill(self, slot, ids):
            asked.append(len(ids))
            if len(asked) > working:
                raise StepFailed("no room")
            return Prefilled(0, 1.0)

    correction = await prefill_cuts(Driver(), 0, range(100), [10, 20, 30])
    assert asked == [10, 20][: working + 1]
    assert (correction is not None) == bool(working)
