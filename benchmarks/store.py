"""The experiments that the retention rules were published with, on one real llama-server.

    python -m benchmarks.store [side routes branch compaction smollm2]

`side`        a 12.7k-token turn, an unrelated 2.7k request, then a 14.7k turn that extends the first
`routes`      the same through Messages and Responses, streamed, across restarts, and with two slots
`branch`      a cold 11,200-token conversation, a branch at its middle, then the whole again, each after a side request
`compaction`  80 turns to 7,700 tokens, a side request, then the first 55 and a new instruction
`smollm2`     `side` at a quarter of its size, on a real model
"""

import argparse
import asyncio
import random
import tempfile
from collections.abc import AsyncIterator, Callable, Sequence
from itertools import count, product
from pathlib import Path

from benchmarks.report import Row, print_json, print_table
from rig.agents import FRAME_TOKENS, Message, say
from rig.make_models import ARCHITECTURES
from rig.one_server import MOUNTED, ONE_SLOT, Rig, Served, rig

COLUMNS = {"Case": "{case}", "Prompt": "{prompt:,}", "Read": "{read:,}", "Reused": "{share:.1%} of {of}"} | {
    "Seconds": "{seconds:.2f}"
}


def dialogue(system_tokens: int, total: int, turns: int, seed: int = 1) -> list[Message]:
    """About `total` tokens, ending with the user's message."""
    rng = random.Random(seed)
    each = (total - system_tokens) // (2 * turns - 1) - FRAME_TOKENS
    messages = [say("user" if number % 2 == 0 else "assistant", each, rng) for number in range(2 * turns - 1)]
    return [say("system", system_tokens, rng), *messages]


def extended(messages: Sequence[Message], tokens: int, seed: int = 2) -> list[Message]:
    rng = random.Random(seed)
    return [*messages, say("assistant", 20, rng), say("user", tokens - 30, rng)]


async def aside(rig: Rig, seed: int) -> None:
    await rig.send(dialogue(60, 700, 1, seed=seed))


async def side_request(
    rig: Rig, scale: float = 1, restart: bool = False, direct: bool = False
) -> tuple[Served, Served]:
    """The first turn and the last."""
    conversation = dialogue(int(1000 * scale), int(12_700 * scale), 6)
    first = await rig.send(conversation, direct=direct)
    await rig.send(dialogue(60, int(2700 * scale), 1, seed=3), direct=direct)
    if restart:
        await rig.restart_both()
    return first, await rig.send(extended(conversation, int(2000 * scale)), direct=direct)


async def branch(rig: Rig, scale: float = 1) -> tuple[Served, Served]:
    """The branch and the return."""
    conversation = dialogue(int(1000 * scale), int(11_200 * scale), int(52 * scale))
    await rig.send(conversation)
    middle = 1 + 2 * round(len(conversation) * (5600 - 1000) / (11_200 - 1000) / 2)
    await aside(rig, seed=5)
    branched = await rig.send([*conversation[:middle], say("user", 40, random.Random(4))])
    await aside(rig, seed=6)
    return branched, await rig.send(conversation)


async def compaction(rig: Rig, scale: float = 1) -> tuple[Served, int]:
    """The compacted request, and the tokens in a turn."""
    turns = int(80 * scale)
    conversation = dialogue(int(400 * scale), int(7700 * scale), turns)
    served = [await rig.send(conversation[: 2 * turn]) for turn in range(1, turns + 1)]
    await aside(rig, seed=5)
    compacted = [*conversation[: 1 + 2 * int(55 * scale)], say("user", 40, random.Random(4))]
    return await rig.send(compacted), served[-1].prompt - served[-2].prompt


def row(case: str, served: Served, whole: Served | None = None) -> Row:
    share, of = served.reused / (whole or served).prompt, "the first turn" if whole else "the prompt"
    return {"case": case, "prompt": served.prompt, "read": served.read, "share": share, "of": of} | {
        "seconds": served.seconds
    }


async def run_side(folder: Callable[[], Path]) -> AsyncIterator[Row]:
    for kind, steer in product(ARCHITECTURES, ("store", "off")):
        async with rig(kind, folder(), flags=("--steer", steer)) as made:
            first, last = await side_request(made)
        yield row(f"side request, {kind}, --steer {steer}", last, first)


async def run_routes(folder: Callable[[], Path]) -> AsyncIterator[Row]:
    cases = [("messages", False), ("responses", False), ("chat", True), ("messages", True), ("responses", True)]
    for kind, (route, restart) in product(ARCHITECTURES, cases):
        async with rig(kind, folder()) as made:
            made.route, made.stream = route, True
            first, last = await side_request(made, restart=restart)
        yield row(f"side request, {kind}, {route} streamed{', both restarted' * restart}", last, first)
    for kind, direct in product(ARCHITECTURES, (False, True)):
        async with rig(kind, folder(), ("-np", 2, "--cache-ram", 0)) as made:
            made.route = "messages"
            first, last = await side_request(made, direct=direct)
        yield row(f"side request, {kind}, messages, two slots{', direct' * direct}", last, first)


async def run_branch(folder: Callable[[], Path]) -> AsyncIterator[Row]:
    for policy in ("log", "lru"):
        flags = (*MOUNTED, "--prompt-cache-policy", policy, "--prompt-cache", 6)
        async with rig("hybrid", folder(), (*ONE_SLOT, "--checkpoint-min-step", 1024), flags) as made:
            branched, returned = await branch(made)
        yield row(f"branch, {policy}", branched)
        yield row(f"return, {policy}", returned)


async def run_compaction(folder: Callable[[], Path]) -> AsyncIterator[Row]:
    for policy in ("spread", "lru"):
        flags = (*MOUNTED, "--prompt-cache-policy", policy, "--prompt-cache", 14)
        async with rig("hybrid", folder(), (*ONE_SLOT, "--checkpoint-min-step", 1024), flags) as made:
            compacted, turn = await compaction(made)
        yield row(f"compaction, {policy}, turns of {turn}", compacted)


async def run_smollm2(folder: Callable[[], Path]) -> AsyncIterator[Row]:
    for steer in ("store", "off"):
        async with rig("smollm2", folder(), (*ONE_SLOT, "-t", 2, "-c", 8192), ("--steer", steer)) as made:
            first, last = await side_request(made, scale=0.25)
        yield row(f"first turn, SmolLM2, --steer {steer}", first)
        yield row(f"side request, SmolLM2, --steer {steer}", last, first)


EXPERIMENTS = {"side": run_side, "routes": run_routes, "branch": run_branch, "compaction": run_compaction} | {
    "smollm2": run_smollm2
}


async def run(names: Sequence[str], scratch: Path) -> None:
    numbers, rows = count(), []
    for name in names:
        async for result in EXPERIMENTS[name](lambda: scratch / str(next(numbers))):
            rows.append(result)
            print_json(result)
    print_table(rows, COLUMNS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="EXPERIMENT", default=[*EXPERIMENTS])
    names = parser.parse_args().names
    if unknown := set(names) - set(EXPERIMENTS):
        parser.error(f"unknown experiment {unknown.pop()!r}: choose from {', '.join(EXPERIMENTS)}")
    with tempfile.TemporaryDirectory(prefix="milepost-") as scratch:
        asyncio.run(run(names, Path(scratch)))


if __name__ == "__main__":
    main()
