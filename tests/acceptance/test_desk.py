"""Small versions of the scenes of `benchmarks.desk`. They count tokens and bytes, and leave the seconds to it."""

import sys
from dataclasses import replace

import pytest

from rig.desk import SCENES, Desk
from rig.desk_servers import Arm, Setup
from rig.paced import Pace
from rig.servers import counter
from tests.support.client import until

pytestmark = [pytest.mark.real, pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a RAM file system")]

SCALE = 1 / 16
SETUP = Setup("hybrid", Pace(prefill=50_000, step_ms=0.2), milepost_flags=("--prompt-cache-budget", "8GiB"))
SLACK = 32  # tokens that a turn may prefill besides its message: the template's own, and the end of the last reply


async def play(name, arm_name, folder):
    scene = replace(SCENES[name].scaled(SCALE), turns=4, pause=0.02)
    folder.mkdir(exist_ok=True)
    arm = Arm(arm_name, SETUP, scene.context, folder)
    desk = Desk(arm.url, scene, seed=1)
    saves = None
    async with arm.running():
        if arm_name == "run":
            await until(lambda: "bytes_per_token" in arm.servers[0].log())
        await desk.play()
        if arm_name == "run":
            saves = await counter(arm.url, "milepost_steps_total", step="save")
    if scene.restarts:
        async with arm.running():
            await desk.resume()
    return [request for request in desk.requests if request.timed], saves


def prefilled_again(requests):
    assert [request.error for request in requests] == [None] * len(requests)
    return max(request.prefilled - request.new for request in requests)


@pytest.mark.parametrize("name", ["solo", "delegate", "team-262144", "restart"])
async def test_no_turn_prefills_more_than_what_is_new(name, tmp_path):
    requests, _ = await play(name, "run", tmp_path)
    assert prefilled_again(requests) <= SLACK


async def test_a_team_that_outgrows_the_pool_takes_turns_in_it_without_errors(tmp_path):
    requests, saves = await play("team-131072", "run", tmp_path)
    assert saves
    assert prefilled_again(requests) < SCENES["team-131072"].scaled(SCALE).tokens // 4


async def test_a_direct_connection_prefills_the_whole_conversation_after_a_restart(tmp_path):
    requests, _ = await play("restart", "direct", tmp_path)
    assert prefilled_again(requests) > SCENES["restart"].scaled(SCALE).tokens
