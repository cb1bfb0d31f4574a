"""What steering saves on a simulated Strata with plain `lru`, no parking and a save path.

python -m benchmarks.branches

Each trial grows a conversation turn by turn on a fresh engine, then edits one of its turns, drawn at random.
"""

import argparse
import asyncio
import random
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass

from benchmarks.report import Row, print_table
from milepost.logs import configure
from rig.engines import ChainCache, StrataEngine
from rig.published import CHUNK, side_request
from rig.simulated import Rig, conversation, rigged, say

PREFILL_RATE = 2860.0  # as published: 178,823 tokens in 62.5 s


@dataclass(frozen=True, slots=True)
class Shape:
    trials: int = 20
    turns: int = 80
    turn_tokens: int = 1_450
    system_tokens: int = 5_000
    context: int = 262_144
    seed: int = 1


def steered(engine: StrataEngine, steer: str) -> AbstractAsyncContextManager[Rig]:
    return rigged((engine, {"prefill_rate": PREFILL_RATE}), steer=steer, tokenizer="estimate")


async def branches(steer: str, shape: Shape) -> Row:
    rng = random.Random(shape.seed)
    row: Row = {"steer": steer, "branches": 0, "total": 0, "saves": 0}
    for trial in range(shape.trials):
        sizes = [rng.randint(shape.turn_tokens // 2, shape.turn_tokens * 3 // 2) for _ in range(shape.turns)]
        turns = conversation(shape.system_tokens, sizes, f"{shape.seed}/{trial}")
        edited = [*turns[rng.randrange(1, shape.turns)][:-1], say("user", 200, "edit")]
        engine = StrataEngine(ChainCache(chunk=CHUNK), files={}, context=shape.context)
        async with steered(engine, steer) as rig:
            for messages in turns:
                await rig.chat(messages)
            row["branches"] += (await rig.chat(edited)).read
        row["total"] += engine.tokens_read
        row["saves"] += engine.saves
    return row


async def after_a_side_request(steer: str) -> float:
    """The share of the first turn that the second reuses, with an unmarked request in between."""
    async with steered(StrataEngine(ChainCache(chunk=CHUNK), files={}), steer) as rig:
        first, _, second = [await rig.chat(messages) for messages in side_request()]
    return second.reused / first.tokens


async def run(shape: Shape) -> list[Row]:
    rows = [
        await branches(steer, shape) | {"side": await after_a_side_request(steer)}
        for steer in ("off", "hints", "store")
    ]
    return [row | {"share": row["branches"] / rows[0]["branches"]} for row in rows]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=1)
    seed = parser.parse_args().seed
    configure("warning", "console")
    columns = {
        "`--steer`": "{steer}",
        "Prefilled by branches": "{branches:,}",
        "Of unsteered": "{share:.0%}",
        "In all": "{total:,}",
        "Saves": "{saves}",
        "Reused after a side request": "{side:.1%}",
    }
    print_table(asyncio.run(run(Shape(seed=seed))), columns)


if __name__ == "__main__":
    main()
