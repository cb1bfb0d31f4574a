"""Two models take turns on llama.cpp's router with `--models-max 1`, so that every request swaps them.

    python -m benchmarks.swaps
    python -m benchmarks.swaps --system 1500 --turn 100

The floor is each conversation's last prompt: every token read once. Tokens read are by the engine's own counters, and
so include Milepost's probe of each new process.
"""

import argparse
import asyncio
import tempfile
import time
from contextlib import AsyncExitStack
from pathlib import Path

from benchmarks.report import Row, print_json, print_table
from rig.router import Conversation, LlamaRouter
from rig.servers import MilepostServer

MODELS = {"a": "hybrid", "b": "attention"}


async def run(arm: str, options: argparse.Namespace, folder: Path) -> Row:
    conversations = [Conversation.begin(model, options.system) for model in MODELS]
    read = probes = 0
    async with AsyncExitStack() as stack:
        router = await stack.enter_async_context(LlamaRouter(MODELS, "--models-max", 1, "-c", 32768, folder=folder))
        url = router.url
        if arm == "store":
            proxy = MilepostServer([url], "--steer", "store", "--checkpoint-dir", router.slots, folder=folder)
            url = (await stack.enter_async_context(proxy)).url
        started = time.perf_counter()
        for conversation in conversations * options.rounds:
            await conversation.turn(url, options.turn)
            by_process = await router.tokens_read(conversation.model)
            read += by_process
            probes += by_process - (conversation.tokens - conversation.cached)
        seconds = round(time.perf_counter() - started, 1)
    floor = sum(conversation.tokens for conversation in conversations)
    return {"arm": arm, "read": read, "probes": probes, "floor": floor, "ratio": read / floor, "seconds": seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--arms", nargs="+", choices=("direct", "store"), default=["direct", "store"])
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--system", type=int, default=6000, metavar="TOKENS", help="default: about Codex's")
    parser.add_argument("--turn", type=int, default=600, metavar="TOKENS")
    options = parser.parse_args()
    rows = []
    for arm in options.arms:
        with tempfile.TemporaryDirectory(prefix="milepost-") as folder:
            rows.append(asyncio.run(run(arm, options, Path(folder))))
        print_json(rows[-1])
    columns = {"Arm": "{arm}", "Tokens read": "{read:,}", "Of those, probes": "{probes:,}", "Floor": "{floor:,}"}
    print_table(rows, columns | {"Read / floor": "{ratio:.2f}", "Seconds": "{seconds}"})


if __name__ == "__main__":
    main()
