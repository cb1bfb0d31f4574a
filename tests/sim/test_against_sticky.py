"""Milepost beside sticky sessions, where those do well. Time is virtual, and every run is seeded."""

import pytest

from milepost.sim.clock import in_virtual_time
from milepost.sim.engines import Machine
from milepost.sim.replay import Contender, replay
from milepost.sim.trace import read_trace, staggered
from milepost.store.limits import StoreLimits
from rig.appending_agents import SPREAD_SECONDS, write_trace


@pytest.mark.parametrize("router", ["hints", "store"])
def test_agents_that_only_append_do_as_well_as_sticky_sessions_on_two_busy_backends(tmp_path, router):
    requests = staggered(read_trace([write_trace(tmp_path)]), 1, SPREAD_SECONDS, seed=1)
    sticky, ours = (
        in_virtual_time(
            replay(requests, Machine(), Contender(name, 2, StoreLimits()), in_flight=0, on_reply=lambda: None)
        )
        for name in ("sticky", router)
    )
    half_a_point = 0.005 * sum(request.prompt.tokens for request in requests)
    assert ours.read <= sticky.read + half_a_point
    assert ours.mean_first_token <= 1.1 * sticky.mean_first_token  # one seed may be that far from the mean of nine
