"""A few of the days of `benchmarks.differential`, on real engines."""

import asyncio
from typing import get_args

from rig.differential.day import Incident, Mode
from rig.differential.drawing import draw_day
from rig.differential.judge import judge, own_prompt
from rig.differential.player import play_both
from rig.differential.waits import Timeline

SEEDS = (4, 33, 59, 60)
# The judge leaves out the time for which Milepost had no core. Even so, only a request that is stuck counts here.
MAX_WAIT_SECONDS = 30


async def test_what_is_served_directly_is_served_through_milepost_with_the_same_prompt(tmp_path):
    days = [draw_day(seed) for seed in SEEDS]
    assert {day.setup.mode for day in days} == set(get_args(Mode))
    assert {type(incident) for day in days for incident in day.incidents} == set(get_args(Incident))

    async with asyncio.TaskGroup() as group:
        plays = [group.create_task(play_both(day, tmp_path / str(day.seed), {})) for day in days]

    for day, play in zip(days, plays, strict=True):
        direct, proxied = play.result()
        assert judge(day, direct, proxied, MAX_WAIT_SECONDS) == [], f"benchmarks.differential --replay {day.seed}"
        # The judge had something to go by: every answer is traced to a prompt, and to a slot.
        served = [attempt for attempt in direct.attempts if attempt.outcome == "served"]
        assert sum(attempt.words for attempt in served) > 0
        assert all(own_prompt(direct, attempt) for attempt in served)
        assert all(Timeline(day.setup, direct, {}).tasks_of(attempt.ask) for attempt in served)
