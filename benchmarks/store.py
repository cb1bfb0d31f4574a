"""The experiments that the retention rules were published with, on one real llama-server.

    python -m benchmarks.store [side routes branch compaction smollm2]

`side`        a 12.7k-token turn, an unrelated 2.7k request, then a 14.7k turn that extends the first
`routes`      the same through Messages and Responses, streamed, with the engine and Milepost restarted before the end
`branch`      a cold 11,200-token conversation, a branch at its middle, then the whole again, each after a side request
`compaction`  80 turns to 7,700 tokens, a side request, then the first 55 and a new instruction
`smollm2`     `side` at a quarter of its size, on a real model
"""

import argparse
import asyncio
import tempfile
from collections.abc import AsyncIterator, Callable, Sequence
from itertools import count, product
from pathlib import Path

from benchmarks.report import Row, grouped, print_json, print_table, span
from rig.dialogues import branch, compaction, side_request
from rig.make_models import ARCHITECTURES
from rig.one_server import MOUNTED, ONE_SLOT, Served, rig

FORMATS = {"prompt": ",", "read": ",", "share": ".1%", "seconds": ".2f"}
COLUMNS = {
    "Case": "{case}",
    "Prompt": "{prompt}",
    "Prefilled": "{read}",
    "Reused": "{share} of {of}",
    "Seconds": "{seconds}",
}


def row(case: str, served: Served, whole: Served | None = None) -> Row:
    share, of = served.reused / (whole or served).prompt, "the first turn" if whole else "the prompt"
    return {"case": case, "prompt": served.prompt, "read": served.read, "share": share, "of": of} | {
        "seconds": served.seconds
    }


async def run_side(folder: Callable[[], Path]) -> AsyncIterator[Row]:
    for kind, steer in product(ARCHITECTURES, ("store", "off")):
        async with rig(kind, folder(), flags=("--steer", steer)) as made:
            first, last = await side_request(made)
        yield row(f"side request, `--steer {steer}`", last, first) | {"model": kind}


async def run_routes(folder: Callable[[], Path]) -> AsyncIterator[Row]:
    for kind, route in product(ARCHITECTURES, ("messages", "responses")):
        async with rig(kind, folder()) as made:
            made.route, made.stream = route, True
            first, last = await side_request(made, restart=True)
        yield row("side request, streamed, both restarted", last, first) | {"model": kind, "route": route}


async def run_branch(folder: Callable[[], Path]) -> AsyncIterator[Row]:
    for policy in ("log", "lru"):
        flags = (*MOUNTED, "--prompt-cache-policy", policy, "--prompt-cache", 6)
        async with rig("hybrid", folder(), (*ONE_SLOT, "--checkpoint-min-step", 1024), flags) as made:
            branched, returned = await branch(made)
        yield row(f"branch, `{policy}`", branched)
        yield row("return, either policy", returned)


async def run_compaction(folder: Callable[[], Path]) -> AsyncIterator[Row]:
    for policy in ("spread", "lru"):
        flags = (*MOUNTED, "--prompt-cache-policy", policy, "--prompt-cache", 14)
        async with rig("hybrid", folder(), (*ONE_SLOT, "--checkpoint-min-step", 1024), flags) as made:
            compacted, turn = await compaction(made)
        yield row(f"compaction, `{policy}`, turns of {turn}", compacted)


async def run_smollm2(folder: Callable[[], Path]) -> AsyncIterator[Row]:
    for steer in ("store", "off"):
        async with rig("smollm2", folder(), (*ONE_SLOT, "-t", 2, "-c", 8192), ("--steer", steer)) as made:
            first, last = await side_request(made, scale=0.25)
        yield row(f"side request, SmolLM2, `--steer {steer}`", last, first)


EXPERIMENTS = {"side": run_side, "routes": run_routes, "branch": run_branch, "compaction": run_compaction} | {
    "smollm2": run_smollm2
}


async def run(names: Sequence[str], scratch: Path) -> None:
    numbers, rows = count(), []
    for name in names:
        async for result in EXPERIMENTS[name](lambda: scratch / str(next(numbers))):
            rows.append(result)
            print_json(result)
    table = [
        runs[0] | {key: span(runs, key, spec) for key, spec in FORMATS.items()}
        for runs in grouped(rows, "case").values()
    ]
    print_table(table, COLUMNS)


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
