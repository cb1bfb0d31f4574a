"""A few of the days of `benchmarks.differential`, on real engines."""

import asyncio
from typing import get_args

import pytest

from rig.differential.day import Incident, Mode
from rig.differential.drawing import draw_day
from rig.differential.judge import judge, own_prompt
from rig.differential.player import play_both
from rig.differential.waits import Timeline

SEEDS = (64, 78, 92)  # short days, on each of which release 0.2.0 fails
# The judge leaves out the time for which Milepost had no core. Even so, only a request that is stuck counts here.
MAX_WAIT_SECONDS = 30


@pytest.mark.real
async def test_what_is_served_directly_is_served_through_milepost_with_the_same_prompt(tmp_path):
    days = [draw_day(seed) for seed in SEEDS]
    assert {day.setup.mode for day in days} == set(get_args(Mode))
    assert {type(incident) for day in days for incident in day.incidents} == set(get_args(Incident))

    async with asyncio.TaskGroup() as group:
        plays = [group.create_task(play_both(day, tmp_path / str(day.seed), {})) for day in days]

    for day, play in zip(days, plays, strict=True):
        direct, proxied = play.result()
        assert judge(day, direct, proxied, MAX_WAIT_SECONDS) == [], f"benchmarks.differential --replay {day.seed}"
        # The judge had something to go by. A template may drop an ask's mark, so not every answer can be traced.
        served = [attempt for attempt in direct.attempts if attempt.outcome == "served"]
        timeline = Timeline(day.setup, direct, {})
        traced = [attempt for attempt in served if own_prompt(direct, attempt) and timeline.tasks_of(attempt.ask)]
        assert len(traced) > len(served) / 2
        assert any(attempt.words for attempt in traced)
        assert proxied.activity.tasks
