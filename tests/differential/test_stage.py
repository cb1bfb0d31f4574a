"""An incident really happens."""

import json
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest

from rig.differential.day import ClockJump
from rig.differential.drawing import draw_day
from rig.differential.stage import Serve

YEAR = timedelta(days=365)


@pytest.mark.real
async def test_a_clock_jump_moves_milepost_s_wall_clock(tmp_path):
    arm = Serve(replace(draw_day(0).setup, engine_flags=()), tmp_path, {})
    try:
        await arm.start()
        await arm.bring_about(ClockJump(0, int(YEAR.total_seconds())))
        await arm.front.stop()
    finally:
        await arm.stop()
    first, *_, last = (json.loads(line) for line in arm.front.log().splitlines() if line.startswith("{"))
    now = datetime.now(UTC)
    assert datetime.fromisoformat(first["timestamp"]) <= now
    assert datetime.fromisoformat(last["timestamp"]) > now + YEAR / 2
