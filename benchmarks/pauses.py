"""Count what a user waits for after each tool loop, directly and through `milepost run`.

    python -m benchmarks.pauses

An agent does several tasks on the paced hybrid model, under Qwen3.5's own template. The table gives the tokens that
the engine prefilled between the user's message and its answer, from the second task on, and all that it prefilled.
"""

import argparse
import asyncio
import tempfile
from pathlib import Path

from benchmarks.report import Row, print_json, print_table
from rig.one_server import ROUTES
from rig.paced import Pace
from rig.pauses import Agent, bench, play

COLUMNS = {
    "Dialect": "{dialect}",
    "Connection": "{arm}",
    "The user waits for": "{waits}",
    "Limit": "{allowed}",
    "Prefilled in all": "{read:,}",
}


async def measure(dialect: str, options: argparse.Namespace, *, direct: bool) -> Row:
    with tempfile.TemporaryDirectory(prefix="milepost-") as folder:
        async with bench(Path(folder), Pace(), direct=direct) as served:
            agent = Agent(served.url, dialect, stream=True, steps=options.steps, result_tokens=options.result_tokens)
            before = await served.tokens_read()
            waits = await play(agent, options.tasks, options.pause)
            read = await served.tokens_read() - before
    return {
        "dialect": dialect,
        "arm": "Direct" if direct else "`milepost run`",
        "waits": "; ".join(f"{wait.prefilled:,}" for wait in waits),
        "allowed": min(wait.allowed for wait in waits),
        "read": read,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--dialects", nargs="+", choices=ROUTES, default=list(ROUTES))
    parser.add_argument("--tasks", type=int, default=3)
    parser.add_argument("--steps", type=int, default=6, help="calls of a tool in each task")
    parser.add_argument("--result-tokens", type=int, default=1000, help="the length of a tool's result")
    parser.add_argument("--pause", type=float, default=5.0, help="seconds for which the user reads each answer")
    options = parser.parse_args()
    rows = []
    for dialect in options.dialects:
        for direct in (True, False):
            rows.append(asyncio.run(measure(dialect, options, direct=direct)))
            print_json(rows[-1])
    print_table(rows, COLUMNS)


if __name__ == "__main__":
    main()
