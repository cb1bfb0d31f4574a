"""Milepost beside sticky sessions, where those do well. Time is virtual, and every run is seeded."""

import json

import pytest

from milepost.sim.clock import in_virtual_time
from milepost.sim.engines import Machine
from milepost.sim.replay import Contender, replay
from milepost.sim.trace import read_trace, staggered
from milepost.store.limits import StoreLimits

BLOCK = 512


def appending_agents(tmp_path, *, agents, turns, first_blocks, pause, spread):
    """Agents that add two blocks on each turn, and share nothing."""
    lengths = [first_blocks + 2 * turn for turn in range(turns)]
    requests = [
        {"t": pause * turn, "in": BLOCK * blocks, "out": 100, "hash_ids": [*range(blocks)]}
        for turn, blocks in enumerate(lengths)
    ]
    path = tmp_path / "agents.jsonl"
    path.write_text(f"{json.dumps({'block_size': BLOCK, 'requests': requests})}\n" * agents)
    return staggered(read_trace([path]), 1, spread, seed=1)


def reuse(requests, router):
    contender = Contender(router, 2, StoreLimits())
    result = in_virtual_time(replay(requests, Machine(), contender, in_flight=0, on_reply=lambda: None))
    return 1 - result.read / sum(request.prompt.tokens for request in requests)


@pytest.mark.parametrize(("router", "allowed_loss"), [("hints", 0.005), ("store", 0.06)])
def test_agents_that_only_append_keep_their_cache_on_two_busy_backends(tmp_path, router, allowed_loss):
    requests = appending_agents(tmp_path, agents=30, turns=20, first_blocks=16, pause=3, spread=600)
    assert reuse(requests, router) >= reuse(requests, "sticky") - allowed_loss
