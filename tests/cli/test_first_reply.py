"""A conversation that has had only its first turn is saved, however that turn ends."""

import asyncio
import json
import signal

import pytest

from rig.dialogues import dialogue, extended
from rig.make_models import model_path
from rig.paced import Pace
from rig.run_server import RunServer, llama_command
from tests.support.client import client_of

OPENING = dialogue(500, 2500, 1)
PACE = Pace(prefill=2000, step_ms=5)  # slow enough for a save to repay itself on any disk


def stop(run):
    run.process.send_signal(signal.SIGINT)


async def stops_after_it(run, client):
    await client.post({"messages": OPENING, "max_tokens": 4})
    stop(run)


async def stops_during_it(run, client):
    async with client.open({"messages": OPENING, "max_tokens": 60, "stream": True}) as reply:
        await reply.content.readline()
        stop(run)
        assert b"[DONE]" in await reply.read()


async def cuts_it_short(run, client):
    async with client.open({"messages": OPENING, "stream": True}) as reply:
        await reply.content.readline()
        stop(run)
        await asyncio.to_thread(run.process.wait)


async def is_cancelled(run, client):
    async with client.open({"messages": OPENING, "stream": True}) as reply:
        await reply.content.readline()
        reply.close()
    stop(run)


@pytest.mark.real
@pytest.mark.parametrize(
    ("ending", "drain_seconds"), [(stops_after_it, 60), (stops_during_it, 60), (cuts_it_short, 0), (is_cancelled, 60)]
)
async def test_a_first_turn_outlives_the_stop(launch, tmp_path, ending, drain_seconds):
    command = llama_command("-m", model_path("hybrid"), "-c", 16384)

    def start():
        return launch(RunServer(command, "--drain-timeout", drain_seconds, folder=tmp_path, env=PACE.environment()))

    first = await start()
    async with client_of(first.url) as client:
        await ending(first, client)
    assert await asyncio.to_thread(first.process.wait) == 0

    async with client_of((await start()).url) as client:
        result = await client.post({"messages": extended(OPENING, 60), "max_tokens": 1})
    assert json.loads(result.body)["usage"]["prompt_tokens_details"]["cached_tokens"] > 2400
