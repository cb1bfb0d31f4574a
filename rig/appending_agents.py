"""A trace of agents that only append, with short pauses, on which plain sticky sessions do as well as can be."""

import json
from pathlib import Path

AGENTS = 30
TURNS = 20
BLOCK = 512  # tokens
FIRST_BLOCKS = 16
BLOCKS_IN_A_TURN = 2
OUTPUT_TOKENS = 100
PAUSE_SECONDS = 3
SPREAD_SECONDS = 600  # over which they should start, to keep two of the simulator's default backends busy


def write_trace(folder: Path) -> Path:
    """Write the trace for `milepost simulate`, and return its path. The agents share no prefix."""
    requests = []
    for turn in range(TURNS):
        blocks = FIRST_BLOCKS + BLOCKS_IN_A_TURN * turn
        requests.append(
            {"t": PAUSE_SECONDS * turn, "in": BLOCK * blocks, "out": OUTPUT_TOKENS, "hash_ids": [*range(blocks)]}
        )
    path = folder / "appending.jsonl"
    path.write_text(f"{json.dumps({'block_size': BLOCK, 'requests': requests})}\n" * AGENTS)
    return path
