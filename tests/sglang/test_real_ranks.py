"""A real SGLang with two data-parallel ranks, in a network namespace that has only loopback."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from rig.tools import find_program

pytestmark = pytest.mark.timeout(1200)
ROOT = Path(__file__).parents[2]


def keeps_its_cache(turns):
    return all(turn["reused"] >= 200 * number for number, turn in enumerate(turns))


def test_a_conversation_on_messages_keeps_its_rank(tmp_path):
    namespace = [find_program("unshare"), "--map-root-user", "--net"]
    loopback_up = ["sh", "-c", '"$0" link set lo up && exec "$@"', find_program("ip")]
    command = [*namespace, *loopback_up, sys.executable, "-m", "tests.sglang.two_ranks", tmp_path]
    seen = json.loads(subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout)

    assert not keeps_its_cache(seen["direct"])  # left to itself, it gives the ranks turns
    for turns in (*seen["routed"], seen["named"]):
        assert keeps_its_cache(turns), turns
        assert len({turn["backend"] for turn in turns}) == 1
    assert seen["named"][0]["backend"].endswith("/1")
