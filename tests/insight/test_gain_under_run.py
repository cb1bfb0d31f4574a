"""The gain under `milepost run`, which turns off the prompt cache that a direct connection would have."""

import random

import pytest

from rig.agents import say
from rig.make_models import model_path
from rig.one_server import probed
from rig.paced import Pace
from rig.run_server import RunServer, llama_command
from tests.support.admin import admin
from tests.support.client import client_of

TOKENS = 2000


@pytest.mark.real
@pytest.mark.parametrize(("flags", "gains"), [((), False), (("--cache-ram", 0), True)])
async def test_what_the_engine_s_own_prompt_cache_would_have_kept_is_no_gain(launch, tmp_path, flags, gains):
    command = llama_command("-m", model_path("attention"), "-np", 1, *flags)
    pace = Pace(prefill=50_000, step_ms=1)
    run = await launch(RunServer(command, "--prompt-cache-budget", "1GiB", folder=tmp_path, env=pace.environment()))
    await probed(run)
    first, second = ([say("user", TOKENS, random.Random(seed))] for seed in range(2))
    async with client_of(run.url) as client:
        for messages in (first, second, first):
            assert (await client.post({"messages": messages, "max_tokens": 1})).status == 200
        await client.metric_reaches("in_flight", 0)
    stats = await admin(run, "GET", "stats")
    assert stats["tokens_reused"] > TOKENS - 100
    assert (stats["tokens_saved"] > TOKENS / 2) == gains
