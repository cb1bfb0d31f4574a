"""A sample of `benchmarks.crashes`: after SIGKILL or damage, `milepost run` answers as a cold engine does."""

import sys

import pytest

from rig.crashes import Bench
from rig.kill_points import KillPoint

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a RAM file system")


@pytest.mark.real
async def test_a_kill_loses_nothing_that_was_on_disk_and_damage_costs_only_a_miss(tmp_path):
    async with Bench.prepared("hybrid", tmp_path) as bench:
        for change in ("os.pwrite in pieces/", "os.rename in manifests/"):
            killed = await bench.kill(KillPoint(min(step for step in bench.steps if step.startswith(change))))
            assert (killed.struck, killed.faults) == (True, [])
        damaged = await bench.damage("whole blocks of rows", "flipped")
    assert (damaged.struck, damaged.faults, damaged.resumed) == (True, [], 0)
